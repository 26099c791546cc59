"""What a release takes in a compressed-tensors config.

The release's own parser runs on made-up groups, with the classes of the library that it pins.
"""

import ast
import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, cast
from unittest.mock import MagicMock

import torch
from packaging.specifiers import SpecifierSet

from qconvert.checkpoint.quantization.compressed_tensors import STRATEGIES, form_of
from qconvert.servers.releases.faults import ONE_FORMAT, REFUSES_GROUP_ORDER
from qconvert.servers.releases.quantization import ONLY_KEYS, REFUSES

from ..index import download, published
from ..source import Source, Unreadable, unpack
from ..syntax import constants, function, run
from . import pins

SERVERS = ("vllm", "sglang")

_LIBRARY = "compressed-tensors"
_FOLDERS = {"vllm": "model_executor", "sglang": "srt"}
_PARSER = "_quantization_scheme_map_from_config"
_PLAIN = {"type": "float", "num_bits": 8, "strategy": "channel"}
_ORDERED = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
_TIMINGS = (
    *((strategy, False) for strategy in STRATEGIES if strategy != "token"),
    *((strategy, True) for strategy in ("tensor", "token", "group", "tensor_group")),
    ("tensor_group", "local"),
)


def read(source: Source) -> dict[str, Any]:
    cache, pin = source.settings.cache, SpecifierSet(pins.read(source).get(_LIBRARY, ""))
    allowed = list(pin.filter(published(_LIBRARY, cache)))
    with tempfile.TemporaryDirectory() as scratch:
        unpack(download(f"{_LIBRARY}=={allowed[-1]}", cache), Path(scratch))
        library = _import_library(Path(scratch))
    parse = _parser(source, library)

    def refuses(arguments: dict[str, Any]) -> bool:
        try:
            parse({"weights": arguments})
        except (ValueError, AssertionError):
            return True
        return False

    if refuses(_PLAIN):
        raise Unreadable(f"{_PARSER} refuses plain fp8 weights")
    own_format = parse({"weights": _PLAIN, "format": "float-quantized"}).get("format")
    found: dict[str, Any] = {ONE_FORMAT: not own_format}
    if len(allowed) == 1:  # or another version may take what this one refuses
        is_strict = refuses(_PLAIN | {"made_up": 1})
        found[ONLY_KEYS] = is_strict and sorted(library["QuantizationArgs"].model_fields)
        found[REFUSES_GROUP_ORDER] = refuses(_ORDERED | {"actorder": "group"})
        found |= {REFUSES + form_of(x): refuses(x) for x in _forms()}
    return {key: value for key, value in found.items() if value}


def _forms() -> Iterator[dict[str, Any]]:
    """Those that a valid config may have."""
    for strategy, dynamic in _TIMINGS:
        arguments = _PLAIN | {"strategy": strategy, "dynamic": dynamic}
        if strategy == "block":
            yield from (arguments | {"block_structure": x} for x in ([128, 128], "128x128"))
        else:
            yield arguments | ({"group_size": 16} if "group" in strategy else {})


def _import_library(root: Path) -> dict[str, Any]:
    """Only its models of the config: the packages' own files need the transformers of their day."""
    for name in [x for x in sys.modules if x.startswith("compressed_tensors")]:
        del sys.modules[name]
    for folder in ("", "quantization", "config", "utils"):
        package = ModuleType(f"compressed_tensors.{folder}".rstrip("."))
        package.__path__ = [str(root / "compressed_tensors" / folder)]
        sys.modules[package.__name__] = package
    helpers = ast.parse((root / "compressed_tensors/utils/helpers.py").read_bytes())
    aliasable = run((x for x in helpers.body if getattr(x, "name", "") == "Aliasable"), {})
    stand_in = MagicMock(Aliasable=aliasable["Aliasable"], deprecated=lambda *_, **__: lambda x: x)
    vars(sys.modules["compressed_tensors.utils"])["Aliasable"] = stand_in.Aliasable
    sys.modules["compressed_tensors.utils.helpers"] = stand_in
    vars(torch)["compile"] = lambda function=None, **_: function or (lambda x: x)  # for speed
    sys.modules["loguru"] = MagicMock()  # or it would warn of what is tried
    sys.modules["compressed_tensors.registry"] = MagicMock(RegistryMixin=type("Mixin", (), {}))
    modules = ("config.base", "quantization.quant_args")
    imported = (importlib.import_module(f"compressed_tensors.{x}") for x in modules)
    return {name: value for module in imported for name, value in vars(module).items()}


def _parser(source: Source, library: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
    folder = f"{_FOLDERS[source.name]}/layers/quantization/compressed_tensors"
    own, helpers = (source.tree(f"{folder}/{x}.py") for x in ("compressed_tensors", "utils"))
    wanted = [function(own, _PARSER), function(helpers, "is_activation_quantization_format")]
    parse = run(wanted, library | constants(own) | {"cast": cast})[_PARSER]

    def parse_group(group: dict[str, Any]) -> Any:
        groups = {"group_0": {"targets": ["Linear"], **group}}
        return parse(None, {"format": "pack-quantized", "config_groups": groups})["Linear"]

    return parse_group
