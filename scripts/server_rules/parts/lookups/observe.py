"""What one of SGLang's classes asks the config about, for each matrix of a tiny model."""

import inspect
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import Tensor, nn

from qconvert.servers.sglang.modules import table_key
from qconvert.servers.vllm.architectures.names import pattern_of

from ...child import in_a_line
from ..architectures.no_gpu import OnCpu
from ..architectures.published import as_published, supply_key
from ..architectures.stand_ins import quantization_config

_FIRST_MARK = 0x3000  # the bits of a small bfloat16, from which the marks count up
_MOST_REFUSALS = 60
_FULL = "full_attention"
# transformers saves some families under other wrappers than their makers did.
SPELLINGS: tuple[Callable[[str], str], ...] = (
    lambda name: name,
    lambda name: name.removeprefix("model.").replace(".", ".vision_model.", 1),
    lambda name: name.removeprefix("model.").replace("language_model.", "language_model.model."),
    lambda name: f"model.{name}",
)


class Built:
    """`asked` has each module that looked itself up, with its name and the parts of that name.

    `in_16_bits` makes the config ignore every module, so that a 16-bit model loads.
    """

    def __init__(self, folder: Path, config: Mapping[str, Any], in_16_bits: bool) -> None:
        self.asked: dict[nn.Module, tuple[str, list[str]]] = {}
        self.mappers: list[Any] = []
        ask = CompressedTensorsConfig.get_quant_method

        def asking(config: Any, layer: nn.Module, prefix: str) -> Any:
            parts = config.packed_modules_mapping.get(prefix.rpartition(".")[2], [])
            self.asked[layer] = prefix, list(parts)
            return ask(config, layer, prefix)

        plain = {
            "get_scheme_dict": lambda *_, **__: None,
            "apply_weight_name_mapper": lambda _, mapper: self.mappers.append(mapper),
        }
        changes: dict[str, Any] = {"get_quant_method": asking, **(plain if in_16_bits else {})}
        noting = patch.multiple(CompressedTensorsConfig, **changes)
        with tempfile.TemporaryDirectory() as name, noting, OnCpu():
            for file in (x for x in folder.iterdir() if x.name != "config.json"):
                Path(name, file.name).symlink_to(file.resolve())
            Path(name, "config.json").write_text(json.dumps(config), encoding="utf-8")
            model_config, how = ModelConfig(name, dtype="bfloat16"), LoadConfig()
            with set_default_torch_dtype(torch.bfloat16):
                declared = loader._get_quantization_config(model_config, how)
                self.model = loader._initialize_model(model_config, how, declared)


def observe(folder: Path) -> dict[str, Any]:
    """`modules` gives each stored module its names: none, if it is always built in 16 bits."""
    config = with_published_keys(json.loads((folder / "config.json").read_bytes()))
    declared = {"quantization_config": quantization_config("fp8-dynamic", False)}
    try:
        built = build(folder, config | declared)
    except Exception as error:
        build(folder, config)  # if this fails too, the tiny model is at fault
        return {"refusal": in_a_line(error)}
    sources = _sources(built.model, folder)
    modules: dict[str, set[str]] = {}
    fusions: dict[str, list[str]] = {}
    for path, module in built.model.named_modules():
        is_asking = isinstance(module, LinearBase | FusedMoE | ParallelLMHead)
        name, parts = built.asked.get(module, (None, [])) if is_asking else (None, [])
        if is_asking or isinstance(module, nn.Linear) or sources[module]:
            for stored in _stored_names(path, module, sources[module]):
                modules.setdefault(stored, set()).update([] if name is None else [pattern_of(name)])
        fusions |= {name.rpartition(".")[2]: parts} if name and parts else {}
    code = "".join(inspect.getsource(sys.modules[x.__module__]) for x in _own_classes(built.model))
    row = {
        "modules": {stored: sorted(names) for stored, names in modules.items()},
        "fusions": fusions,
        "renames": [_rules(x) for x in built.mappers],
        "loads_by_fallback": _is_fallback(built.model) and _loads_as_stored(built.model, folder),
        "whole_tower": "mm_enable_dp_encoder" in code,
    }
    return {key: value for key, value in row.items() if value}


def build(folder: Path, config: Mapping[str, Any], in_16_bits: bool = True) -> Built:
    while True:
        try:
            return Built(folder, config, in_16_bits)
        except AttributeError as error:
            if not supply_key(error):
                raise


def _is_fallback(model: nn.Module) -> bool:
    return type(model).__name__.startswith("Transformers")


def _loads_as_stored(model: Any, folder: Path) -> bool:
    tensors = {name: _filled(shape, 0) for name, shape in _shapes(folder).items()}
    with torch.no_grad(), OnCpu():
        return not load_all(model, tensors)


def _shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as shard:
            shapes |= {x: shard.get_slice(x).get_shape() for x in shard.keys()}  # noqa: SIM118
    return shapes


def _own_classes(model: nn.Module) -> list[type]:
    return [x for x in type(model).__mro__ if x.__module__.startswith("sglang.srt.models.")]


def with_published_keys(saved: Mapping[str, Any]) -> dict[str, Any]:
    """With the keys that SGLang reads, and that transformers no longer saves."""
    config = as_published(saved)
    text, vision = config.get("text_config", config), config.get("vision_config") or {}
    kinds, rope = text.get("layer_types") or [], text.get("rope_parameters") or {}
    usual = {
        **dict.fromkeys(["moe_layer_freq", "decoder_sparse_step"], 1),
        "full_attention_interval": kinds.index(_FULL) + 1 if _FULL in kinds else 1,
        "position_embedding_type": "absolute",
        "use_mixed_mlp_moe": 0,
        "is_moe_layer": [kind == "sparse" for kind in text.get("mlp_layer_types") or ()],
        "hidden_act": text.get("hidden_activation"),
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
    }
    text |= {key: value for key, value in usual.items() if value not in (None, [])} | text
    vision |= {"in_chans": 3}
    return config


def _stored_names(path: str, module: nn.Module, found: list[str]) -> list[str]:
    """One that no tensor reached goes by its own path, which is what the loader would look for."""
    if isinstance(module, FusedMoE):
        found = [x.partition(".experts.")[0] + ".experts" for x in found if ".experts." in x]
    return sorted({table_key(x) for x in found or [path]})


def _rules(mapper: Any) -> dict[str, Any]:
    rules = {x: getattr(mapper, f"orig_to_new_{x}") for x in ("substr", "prefix", "suffix")}
    return {kind: dict(pairs) for kind, pairs in rules.items() if pairs}


def _sources(model: Any, folder: Path) -> dict[nn.Module, list[str]]:
    """The stored matrices that reach each module. Each is filled with a value of its own."""
    shapes = _shapes(folder)
    marked = [x for x, shape in shapes.items() if len(shape) in (2, 3)]
    marks = {name: _FIRST_MARK + number for number, name in enumerate(marked)}
    with torch.no_grad(), OnCpu():
        for parameter in model.parameters():
            parameter.zero_()
        left = dict(shapes)
        for respelled in SPELLINGS:
            load_all(model, {respelled(k): _filled(x, marks.get(k, 0)) for k, x in left.items()})
            found = {module: _marks_in(module, marked) for module in model.modules()}
            placed = {name for names in found.values() for name in names}
            if not (left := {x: shapes[x] for x in marked if x not in placed}):
                break
    return {module: [x.removesuffix(".weight") for x in names] for module, names in found.items()}


def _marks_in(module: nn.Module, marked: list[str]) -> list[str]:
    matrices = (x for x in module.parameters(False) if x.ndim > 1 and x.dtype.is_floating_point)
    edges = (x.data[..., 0].bfloat16().contiguous().view(torch.int16) for x in matrices)
    numbers = {y - _FIRST_MARK for x in edges for y in x.unique().tolist()}
    return [marked[x] for x in sorted(numbers) if 0 <= x < len(marked)]


def _filled(shape: list[int], bits: int) -> Tensor:
    return torch.full(shape, bits, dtype=torch.int16).view(torch.bfloat16)


def load_all(model: Any, tensors: dict[str, Tensor]) -> list[Exception]:
    """Goes on after a tensor that the loader dies on, without those of the same pattern."""

    def handing_out() -> Iterator[tuple[str, Tensor]]:
        while tensors:
            last[:] = [next(iter(tensors))]
            yield last[0], tensors.pop(last[0])

    last: list[str] = []
    errors = []
    for _ in range(_MOST_REFUSALS):
        try:
            model.load_weights(handing_out())
        except Exception as error:
            errors.append(error)
            fatal = [pattern_of(name) for name in last]
            tensors = {k: x for k, x in tensors.items() if pattern_of(k) not in fatal}
        if not tensors:
            break
    return errors
