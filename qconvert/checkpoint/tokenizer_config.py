"""A tokenizer's settings as transformers 4 spells them, which 5 reads too."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qconvert.checkpoint.json_files import json_bytes, loosely, read_json, read_table, sync
from qconvert.errors import QconvertError

SETTINGS_FILE, CORE_FILE = "tokenizer_config.json", "tokenizer.json"
FLAGS = {"add_bos_token": 0, "add_eos_token": -1}  # with the end of a text that each is about

_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_NAMED = re.compile(r"(?!(bos|eos|unk|sep|pad|cls|mask)_)\w+_token")  # such as image_token
_NEW_CLASSES = ("TokenizersBackend", "PythonBackend", "Qwen3_5Tokenizer")
# In transformers 4 these rewrite the file's post-processor from flags, which 5 does not save.
_STARTS_WITH_BOS = {
    **dict.fromkeys(["Llama", "CodeLlama", "Gemma", "Cohere"], True),
    "GPTNeoX": False,
}

Core = Callable[[], Mapping[str, Any]]


def old_spellings(settings: Mapping[str, Any], core: Core) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each key that transformers 4 gets wrong: what it does, and the values that correct it.

    `core` reads tokenizer.json, which is large and rarely needed.
    """
    found: dict[str, tuple[str, dict[str, Any]]] = {}
    kind, extra = settings.get("tokenizer_class"), settings.get(_EXTRA, {})
    if kind in _NEW_CLASSES:
        effect = f"has no class {kind}, and stops"
        found["tokenizer_class"] = effect, {"tokenizer_class": "PreTrainedTokenizerFast"}
    named = {k: x for k, x in settings.items() if _NAMED.fullmatch(k) and isinstance(x, str)}
    if not isinstance(extra, dict):
        listed = {_ADDITIONAL: extra} if extra and isinstance(extra, list) else {}
        found[_EXTRA] = f"takes only a dictionary as {_EXTRA}, and stops", {_EXTRA: named} | listed
    elif named.keys() - extra.keys() and settings.get("processor_class") == "Gemma3Processor":
        effect = f"finds the tokens that its processor needs only under {_EXTRA}"
        found[_EXTRA] = effect, {_EXTRA: named | extra}
    if "backend" in settings and (obeyed := obeyed_flags(settings)) and (content := core()):
        for key, end in FLAGS.items():
            adds = adds_token(content.get("post_processor"), end)
            if key not in settings and adds != obeyed[key]:
                found[key] = f"takes {key} as {obeyed[key]}, unlike {CORE_FILE}", {key: adds}
    return found


def obeyed_flags(settings: Mapping[str, Any]) -> dict[str, bool]:
    """Each of `FLAGS` as transformers 4 takes it. Empty for a class that ignores them."""
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    if kind not in _STARTS_WITH_BOS:
        return {}
    usual = {"add_bos_token": _STARTS_WITH_BOS[kind], "add_eos_token": False}
    return {key: bool(settings.get(key, default)) for key, default in usual.items()}


def respell_tokenizer(folder: Path) -> list[str]:
    """In an output that is being written. Returns the keys that it changed."""
    path, core = folder / SETTINGS_FILE, folder / CORE_FILE
    try:
        settings = read_json(path)
        found = old_spellings(settings, lambda: read_table(core) if core.exists() else {})
    except QconvertError:  # absent or damaged, which `verify` reports
        return []
    if not core.exists():  # the plain class reads nothing else
        found.pop("tokenizer_class", None)
    if found:
        for _, values in found.values():
            settings |= values
        path.write_bytes(json_bytes(settings))
        sync(path)
    return list(found)


def adds_token(processor: Any, end: int) -> bool:
    """Whether a post-processor puts a special token at the start (0) or end (-1) of a text."""
    if not isinstance(processor, dict):
        return False
    steps = [processor, *loosely(processor, "processors", list)]
    templates = (loosely(step, "single", list) for step in steps if isinstance(step, dict))
    return any(x and isinstance(x[end], dict) and "SpecialToken" in x[end] for x in templates)
