"""The architectures that a release has a class for, and what it says of others."""

import ast
import re
from pathlib import Path
from typing import Any

from qconvert.servers.releases.registry import REFUSES_FLOAT16, SUFFIXES

from ..source import Source, Unreadable, parsed
from ..syntax import assignments, constants

SERVERS = ("vllm", "sglang")

# The code that reads a config.json, and may rewrite it before the registry is asked.
CONFIG_CODE = (
    *("transformers_utils/config*.py", "transformers_utils/configs/**/*.py", "config.py"),
    *("config/model.py", "config/__init__.py", "models/**/config*.py"),
    *("srt/configs/**/*.py", "srt/**/hf_transformers*.py", "srt/**/hf_transformers/*.py"),
    *("model_executor/model_loader/utils.py", "srt/model_loader/utils.py"),
)
_REGISTRY = "model_executor/models/registry.py"
_CLASS_NAME = re.compile(r'"([A-Z]\w+(?:For[A-Z]\w+|Model))"')


def read(source: Source) -> dict[str, Any]:
    texts = (file.read_text(encoding="utf-8") for file in source.files(*CONFIG_CODE))
    named = {x: {"is_named": True} for text in texts for x in _CLASS_NAME.findall(text)}
    return named | (_of_vllm(source) if source.name == "vllm" else _of_sglang(source))


def _of_vllm(source: Source) -> dict[str, Any]:
    tables = constants(source.tree(_REGISTRY))
    if "_VLLM_MODELS" not in tables:
        raise Unreadable("its registry has no _VLLM_MODELS that is made of literals")
    rows: dict[str, Any] = {
        **{x: {"removed": y} for x, y in tables.get("_PREVIOUSLY_SUPPORTED_MODELS", {}).items()},
        **{x: {"plugin": y} for x, y in tables.get("_OOT_SUPPORTED_MODELS", {}).items()},
    }
    for name, (module, served_by) in tables["_VLLM_MODELS"].items():
        is_draft = name in tables["_SPECULATIVE_DECODING_MODELS"]
        row = {
            "class": f"{module}.{served_by}",
            "is_backend": module == "transformers",
            "is_multimodal": name in tables["_MULTIMODAL_MODELS"],
            "is_quantized_draft": is_draft and _follows_own_config(source, module),
        }
        rows[name] = {key: value for key, value in row.items() if value}
    settings: dict[str, Any] = {}
    for file in source.files("config.py", "config/__init__.py", "config/model.py"):
        settings |= constants(parsed(file))
    suffixes = {end: runner for end, (runner, _) in settings.get("_SUFFIX_TO_DEFAULTS", ())}
    if not suffixes and '"ForSequenceClassification"' in source.text(_REGISTRY):  # before the table
        suffixes = {"ForCausalLM": "generate", "ForSequenceClassification": "pooling"}
    overflowing = sorted(settings.get("_FLOAT16_NOT_SUPPORTED_MODELS", ()))
    return rows | {SUFFIXES: suffixes or None, REFUSES_FLOAT16: overflowing or None}


def _follows_own_config(source: Source, module: str) -> bool:
    """Whether a draft takes its own quantization config, and reads no codes as if 16-bit."""
    path = f"model_executor/models/{module}.py"
    text = source.text(path) if source.has(path) else ""
    reads_raw = re.search(r"\.(fc|\w+_proj)\.weight\b(?!\")", text) and "quant_method" not in text
    return "get_draft_quant_config(" in text and not reads_raw


def _of_sglang(source: Source) -> dict[str, Any]:
    rows = {
        name: {"class": f"{file.stem}.{name}"}
        for file in source.files("srt/models/*.py")
        for name in _entry_classes(file)
    }
    if not rows:
        raise Unreadable("no file of its models has an EntryClass")
    return rows


def _entry_classes(file: Path) -> list[str]:
    """They are registered under their own names, whatever this file calls them."""
    text = file.read_text(encoding="utf-8")
    start = re.search(r"^EntryClass\b", text, re.M)
    if not (start or re.search(r"^ +EntryClass\b", text, re.M)):
        return []
    tree = ast.parse(text[start.start() if start else 0 :])  # whole files would take minutes
    values = (value for name, value in assignments(ast.walk(tree)) if name == "EntryClass")
    names = [x.id for value in values for x in ast.walk(value) if isinstance(x, ast.Name)]
    aliases = (re.search(rf"^(?:{x} = (\w+)$|.*\b(\w+) as {x}\b)", text, re.M) for x in names)
    return [x[1] or x[2] if x else name for name, x in zip(names, aliases, strict=True)]
