"""The model types that the transformers of a release may lack, or that it cannot fall back on.

Every series of transformers is read, at its last patch. A type that none of them has gets no row.
"""

import ast
import json
import re
import zipfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from qconvert.servers.releases.libraries import MAJORS

from ..index import download, published
from ..source import Source, Unreadable, parsed
from ..syntax import assignments, functions, strings
from . import pins
from .registry import CONFIG_CODE

SERVERS = ("vllm", "sglang")

_OWN_TYPE = re.compile(r'^\s+model_type\b[^=\n]*= ?"([\w.-]+)"', re.M)
_TOKENIZER = "transformers/tokenization_utils_base.py"
_NEVER = "999"  # a version that no upper bound allows


class Library(NamedTuple):
    """One version of transformers. A server can replace the attention of its `backends`."""

    types: list[str]
    backends: list[str]
    tokenizer_methods: list[str]


def read(source: Source) -> dict[str, Any]:
    cache, pin = source.settings.cache, SpecifierSet(pins.read(source)["transformers"])
    versions = published("transformers", cache)
    if not (pinned := list(pin.filter(versions))):
        raise Unreadable(f"the index has no transformers{pin}")
    later = _last_patches([x for x in versions if x >= pinned[0]])
    read = {x: _library(x, cache) for x in sorted({pinned[0], *_last_patches(pinned), *later})}
    needed = _tokenizer_methods(source) & set(read[pinned[0]].tokenizer_methods)
    allowed = [x for x in read if x in pin and needed <= set(read[x].tokenizer_methods)]
    is_closed = _NEVER not in pin or allowed[-1].major < pinned[-1].major
    own, asks_backend = _own_types(source), _asks_for_backend(source)
    rows: dict[str, Any] = {MAJORS: sorted({x.major for x in allowed})}
    for name in {x for library in read.values() for x in library.types}:
        knowing = [x for x, library in read.items() if name in library.types]
        may_fall_back = any(name in read[x].backends for x in allowed) or (
            not asks_backend and any(x in knowing for x in allowed)
        )
        is_late = name not in own and knowing[0] > allowed[0]
        row = {
            "needs": is_late and f"{knowing[0].major}.{knowing[0].minor}",
            "is_lacking": is_late and is_closed and knowing[0] > allowed[-1],
            "has_no_fallback": is_closed and not may_fall_back,
        }
        rows[name] = {key: value for key, value in row.items() if value} or None
    return rows


def _last_patches(versions: list[Version]) -> list[Version]:
    return [max(series) for _, series in groupby(versions, lambda x: x.release[:2])]


def _library(version: Version, cache: Path) -> Library:
    if not (file := cache / f"transformers-{version}.json").exists():
        with zipfile.ZipFile(download(f"transformers=={version}", cache)) as wheel:
            file.write_text(json.dumps(_read_wheel(wheel)), encoding="utf-8")
    return Library(*json.loads(file.read_bytes()))


def _read_wheel(wheel: zipfile.ZipFile) -> Library:
    """A type has the backend if any class in the folder of its config has it."""
    names = wheel.namelist()

    def in_models(pattern: str) -> Iterator[tuple[str, str]]:
        for name in (x for x in names if re.search(rf"/models/.*/{pattern}\.py$", x)):
            yield name.rpartition("/")[0], wheel.read(name).decode()

    classes: dict[str, str] = {}
    for _, text in in_models("(configuration_auto|auto_mappings)"):
        classes |= dict(re.findall(r'\(\s*"([\w.-]+)",\s*"(\w+Config)",?\s*\)', text))
    if not classes:
        raise Unreadable(f"{wheel.filename} maps no model type to a config")
    flag = re.compile(r"_supports_attention_backend = True")
    folders = {folder for folder, text in in_models(r"modeling_\w+") if flag.search(text)}
    configs = (text for folder, text in in_models(r"configuration_\w+") if folder in folders)
    fit = {x for text in configs for x in re.findall(r"^class (\w+)", text, re.M)}
    methods = sorted(functions(ast.parse(wheel.read(_TOKENIZER))))
    return Library(sorted(classes), sorted(x for x in classes if classes[x] in fit), methods)


def _tokenizer_methods(source: Source) -> set[str]:
    """What it reads of every tokenizer. A version without one cannot serve, whatever the pin."""
    for file in source.files("transformers_utils/tokenizer.py", "tokenizers/hf.py"):
        if caching := functions(parsed(file)).get("get_cached_tokenizer"):
            values = (value for _, value in assignments(caching.body))
            read = (x for x in values if isinstance(x, ast.Attribute))
            return {x.attr for x in read if ast.unparse(x.value) == "tokenizer"}
    return set()


def _own_types(source: Source) -> set[str]:
    """Those that it has a config class for, or that the code which loads a config names."""
    found = set()
    for file in source.files(*CONFIG_CODE):
        text = file.read_text(encoding="utf-8")
        found |= set(_OWN_TYPE.findall(text))
        if re.search(r"_CONFIG_REGISTRY|AutoConfig\.(register|from_pretrained)", text):
            found |= strings(tree := parsed(file))
            found |= {x.arg for x in ast.walk(tree) if isinstance(x, ast.keyword) and x.arg}
    return found


def _asks_for_backend(source: Source) -> bool:
    """Whether it falls back only on a class that says that its attention can be replaced."""
    files = source.files("*/model_loader/utils.py", "model_executor/models/registry.py")
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    return "is_backend_compatible" in text and "_can_set_attn_implementation" not in text
