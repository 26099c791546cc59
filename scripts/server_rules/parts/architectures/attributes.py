"""What vLLM's registry lists, and what a class declares or its source shows without being built."""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from vllm.config import model as model_config
from vllm.model_executor.models import registry

_OTHER_PLATFORMS = {"amd", "cpu", "tpu", "xpu"}
_DRAFT_FILE = re.compile(r"mtp|eagle|dspark|dflash")
_LINEAR = re.compile(r"(^|\.)\w*Linear$")
_NEVER_QUANTIZED = ("nn.Linear", "GateLinear")


def is_draft(architecture: str) -> bool:
    return architecture in registry._SPECULATIVE_DECODING_MODELS


def is_pooling(architecture: str) -> bool:
    tables = ("EMBEDDING", "LATE_INTERACTION", "REWARD", "TOKEN_CLASSIFICATION")
    pooling = {
        name
        for table in (*tables, "SEQUENCE_CLASSIFICATION")
        for name in getattr(registry, f"_{table}_MODELS", ())
    }
    generating = {*registry._TEXT_GENERATION_MODELS, *registry._MULTIMODAL_MODELS}
    default = model_config.try_match_architecture_defaults(architecture)
    is_by_suffix = default is not None and default[1][0] == "pooling"
    return architecture not in generating and (architecture in pooling or is_by_suffix)


def declared(architecture: str) -> dict[str, Any]:
    model_class = registry.ModelRegistry.models[architecture].load_model_cls()
    is_backend = model_class.__module__.startswith("vllm.model_executor.models.transformers")
    runner = "draft" if is_draft(architecture) else "generate"
    info = registry._ModelInfo.from_model_cls(model_class)
    renames = mapper_rules(getattr(model_class, "hf_to_vllm_mapper", None))
    row = {
        "class": f"{model_class.__module__.removeprefix('vllm.')}.{model_class.__name__}",
        "backend": "transformers" if is_backend else "native",
        "runner": "pooling" if runner != "draft" and is_pooling(architecture) else runner,
        "renames": renames,
        "config_renames": [[rule for rule in renames if rule[2] is not None]] if renames else [],
        "fusions": getattr(model_class, "packed_modules_mapping", None) or {},
        "stacked_adapters": bool(getattr(model_class, "is_3d_moe_weight", False)),
        "whole_tower": info.supports_multimodal_encoder_tp_data,
    }
    # A multimodal class takes its decoder from elsewhere, and its own names may mean other layers.
    if not (is_backend or info.supports_multimodal):
        row["plain_paths"] = _plain_paths(model_class, runner == "draft")
    return row


def mapper_rules(mapper: Any) -> list[list[Any]]:
    """Each rule's kind, what it looks for and what it puts there, in the order of their use.

    A `regex` is searched for. So is a `renaming`, which is transformers' and applies only once.
    """
    if not hasattr(mapper, "orig_to_new_prefix"):
        return []
    rules: list[list[Any]] = []
    for each in getattr(mapper, "orig_to_new_renaming", ()):
        scope = [each.scope_prefix] if getattr(each, "scope_prefix", None) else []
        pairs = zip(each.source_patterns, each.target_patterns, strict=False)
        rules += [["renaming", old, new, *scope] for old, new in pairs]
    rules += [["regex", old.pattern, new] for old, new in mapper.orig_to_new_regex.items()]
    for kind in ("substr", "prefix", "suffix"):
        rules += [[kind, *pair] for pair in getattr(mapper, f"orig_to_new_{kind}").items()]
    return rules


def _plain_paths(model_class: type, is_one_file: bool) -> list[str]:
    """The ends of the names of linear layers that its source never gives a quantization config."""
    classes = [x for file in _source_files(model_class, is_one_file) for x in _classes(file)]
    holders = defaultdict(set)
    for _, attribute, call in (found for x in classes for found in _assignments(x)):
        holders[ast.unparse(call.func)].add(attribute)
    is_plain: dict[str, bool] = defaultdict(lambda: True)
    for owner, attribute, call in (found for x in classes for found in _assignments(x)):
        if _LINEAR.search(callee := ast.unparse(call.func)):
            given = [ast.unparse(x) for x in (*call.args, *call.keywords)]
            asks = any(re.match(r"\*\*|(\w+=)?(?!None).*quant(?!_config=None)", x) for x in given)
            for holder in holders[owner] or ["#"]:
                is_plain[f"{holder}.{attribute}"] &= callee.endswith(_NEVER_QUANTIZED) or not asks
    return sorted(path for path, plain in is_plain.items() if plain)


def _source_files(model_class: type, is_one_file: bool) -> list[Path]:
    file = Path(inspect.getfile(model_class))
    if "model_executor" in file.parts or is_one_file:
        return [file]
    package = next(x for x in file.parents if x.parent.name == "models")
    files = (x for x in package.rglob("*.py") if not _OTHER_PLATFORMS & set(x.parts))
    return sorted(x for x in files if not _DRAFT_FILE.search(x.name))


@cache
def _classes(file: Path) -> list[ast.ClassDef]:
    tree = ast.parse(file.read_text(encoding="utf-8"))
    return [node for node in tree.body if isinstance(node, ast.ClassDef)]


def _assignments(owner: ast.ClassDef) -> Iterator[tuple[str, str, ast.Call]]:
    for node in ast.walk(owner):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            target = node.targets[0]
            if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                yield owner.name, target.attr, node.value
