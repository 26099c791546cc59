"""Reads a recipe's file, as this release of llmcompressor or an earlier one saved it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from qconvert.checkpoint.json_files import Malformed, strings, typed
from qconvert.checkpoint.quantization.compressed_tensors import arguments_in
from qconvert.checkpoint.quantization.declared import InvalidConfig
from qconvert.errors import QconvertError, failing_as
from qconvert.planning.llmcompressor_recipe.formats import (
    Group,
    is_reordered,
    preset_group,
    spelled_group,
)
from qconvert.planning.llmcompressor_recipe.recipe import (
    AUTOROUND,
    AWQ,
    GPTQ,
    QUANTIZERS,
    ROTATORS,
    ROUNDING,
    SMOOTHERS,
    Cache,
    LlmcompressorRecipe,
    Step,
    refusal,
)
from qconvert.yaml_files import read_yaml

# What the plan decides, and so takes the place of.
_PLANNED = ("config_groups", "scheme", "targets", "ignore", "kv_cache_scheme")
# Saved by some releases, and refused by others. They change no result.
_SCHEDULING = (
    *("sequential_update", "sequential_targets", "offload_hessians"),
    *("requires_calibration_data", "bypass_divisibility_checks"),
)
_FOLDED_INTO_OBSERVERS = "IMatrixGatherer"
_SUFFIXES = (".yaml", ".yml", ".json")
_PYTHON_TAG = "tag:yaml.org,2002:python/"
_ENUMS = "compressed_tensors.quantization.quant_args"
_DEPTH = 12  # the targets of a transform lie ten levels down
_NOT_GIVEN = object()
_STAGE = re.compile(r".*_stage(_\d+)?")
_CACHE = {"num_bits": (8,), "type": ("float",), "strategy": ("tensor", "attn_head")}
_CACHE_FLAGS = {"symmetric": (True,), "dynamic": (False,)}

_Modifier = tuple[str, Mapping[str, Any]]


class _Loader(yaml.SafeLoader):
    """llmcompressor saves tuples, devices and enums with Python's tags. They are read as data."""


def _items(loader: Any, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


def _value(loader: Any, node: Any) -> str:
    """An enum is saved as a list of its value alone."""
    match _items(loader, node):
        case [str(value)]:
            return value
    problem = "an enum needs one word in its list"
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.add_constructor(f"{_PYTHON_TAG}tuple", _items)
_Loader.add_constructor(
    f"{_PYTHON_TAG}object/apply:torch.device",
    lambda loader, node: ":".join(map(str, _items(loader, node))),
)
_Loader.add_constructor(
    f"{_PYTHON_TAG}object/apply:llmcompressor.sentinel.Sentinel", lambda *_: _NOT_GIVEN
)
for _enum in ("QuantizationType", "QuantizationStrategy", "DynamicType", "ActivationOrdering"):
    _Loader.add_constructor(f"{_PYTHON_TAG}object/apply:{_ENUMS}.{_enum}", _value)


def is_recipe_path(text: str | Path) -> bool:
    return Path(text).suffix.lower() in _SUFFIXES


def read_llmcompressor_recipe(path: Path) -> LlmcompressorRecipe:
    if not path.is_file():
        raise QconvertError(f"--method: {path} does not exist", "give an llmcompressor recipe")
    content = read_yaml(path, _Loader, _DEPTH)
    with failing_as(f"{path} is not a valid recipe", "correct it", Malformed, InvalidConfig):
        modifiers = list(_modifiers(content)) if isinstance(content, dict) else []
        steps = [step for x in _with_formats(modifiers) for step in _steps(path, *x)]
        caches = [x for name, given in modifiers for x in _caches(path, name, given)]
    if not any(step.groups for step in steps) and (steps or not caches):
        raise QconvertError(
            f"{path} has no llmcompressor modifier that quantizes weights",
            "give a recipe.yaml as llmcompressor saves it, with *_stage and *_modifiers keys",
        )
    return LlmcompressorRecipe(path.resolve(), tuple(steps), caches[-1] if caches else None)


def _modifiers(content: Mapping[str, Any]) -> Iterator[_Modifier]:
    for stage in (key for key in content if _STAGE.fullmatch(str(key))):
        groups = typed(content, stage, dict, {})
        for key in (key for key in groups if str(key).endswith("_modifiers")):
            for name in (x for x in typed(groups, key, dict, {}) if x != _FOLDED_INTO_OBSERVERS):
                given = typed(groups[key], name, dict, {})
                kept = (k for k, x in given.items() if k not in _SCHEDULING and x is not _NOT_GIVEN)
                yield str(name), {k: given[k] for k in kept}


def _with_formats(modifiers: list[_Modifier]) -> Iterator[_Modifier]:
    """A solver that names no format works on what the modifier before it chose."""
    chosen: dict[str, Any] = {}
    for name, given in modifiers:
        if given.get("scheme") or given.get("config_groups"):
            chosen = {k: x for k, x in given.items() if k in _PLANNED or "observer" in k}
        elif name in (GPTQ, AUTOROUND):
            ignore = [*names_in(chosen, "ignore", []), *names_in(given, "ignore", [])]
            given = {**given, **chosen, "ignore": ignore}
        yield name, given


def _steps(path: Path, name: str, given: Mapping[str, Any]) -> list[Step]:
    if name not in (known := (*QUANTIZERS, *SMOOTHERS, *ROTATORS)):
        fix = "remove it, or run llmcompressor itself and then `qconvert verify`"
        raise refusal(path, f"{name:.60} is none of {', '.join(known)}", fix)
    if name not in (*QUANTIZERS, AWQ):
        return [Step(name, given)]
    arguments = {key: value for key, value in given.items() if key not in _PLANNED}
    groups, ignore, steps = tuple(_groups(name, given)), names_in(given, "ignore", []), []
    if name == AWQ:  # it used to quantize as well
        steps.append(Step(name, {k: x for k, x in arguments.items() if "observer" not in k}))
        name, arguments = ROUNDING, {k: x for k, x in arguments.items() if "observer" in k}
    if is_reordered(arguments.get("actorder")):  # the scheme says so now
        arguments["actorder"] = "static"
    if groups:
        return [*steps, Step(name, arguments, groups, ignore)]
    if name != ROUNDING:
        raise refusal(path, f"{name} has no scheme or config_groups for weights", "give it one")
    return steps


def names_in(given: Mapping[str, Any], key: str, default: list[str]) -> tuple[str, ...]:
    value = given.get(key)
    return (value,) if isinstance(value, str) else tuple(strings(given, key, default))


def _groups(modifier: str, given: Mapping[str, Any]) -> Iterator[Group]:
    """Those that quantize weights."""
    is_asked = modifier == GPTQ and is_reordered(given.get("actorder"))
    order_key = f"{modifier}.actorder" * is_asked
    presets = given.get("scheme")
    if isinstance(presets, str):
        presets = {presets: list(names_in(given, "targets", ["Linear"]))}
    for preset in typed({"scheme": presets}, "scheme", dict, {}):
        if str(preset).upper() != "UNQUANTIZED":
            targets = names_in(presets or {}, preset, [])
            yield preset_group(f"{modifier}.scheme", str(preset), targets, order_key)
    for key, group in _spelled(modifier, given):
        targets = names_in(group, "targets", ["Linear"])
        if group.get("weights"):
            yield spelled_group(key, group, targets, order_key if modifier == GPTQ else None)
        elif not _is_for_attention(group):
            for side in filter(group.get, ("input_activations", "output_activations")):
                fault = f"{key}.{side} is set beside 16-bit weights, which no server runs"
                yield Group(key, None, targets, {}, fault)


def _spelled(modifier: str, given: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A saved recipe may spell its preset out as well."""
    groups = {} if given.get("scheme") else typed(given, "config_groups", dict, {})
    for name in groups:
        yield f"{modifier}.config_groups.{name!s:.60}", typed(groups, name, dict)


def _is_for_attention(group: Mapping[str, Any]) -> bool:
    targets = names_in(group, "targets", ["Linear"])
    names_it = (re.search(r"(Attention|attention|attn)\$?$", x) for x in targets)
    return all(names_it) and not (group.get("weights") or group.get("output_activations"))


def _caches(path: Path, modifier: str, given: Mapping[str, Any]) -> Iterator[Cache]:
    """Servers round attention's inputs only as a part of the cache."""
    sides = {f"{modifier}.kv_cache_scheme": typed(given, "kv_cache_scheme", dict, {})}
    for key, group in _spelled(modifier, given):
        if _is_for_attention(group):
            sides[f"{key}.input_activations"] = typed(group, "input_activations", dict, {})
    for key, side in sides.items():
        if how := arguments_in(key, side):
            values = how.bits, how.type, how.strategy, how.symmetric, how.dynamic
            for (name, taken), value in zip((_CACHE | _CACHE_FLAGS).items(), values, strict=True):
                if value not in taken:
                    why = f"{key}.{name} is {value}, and vLLM loads no such cache"
                    raise refusal(path, why, f"make it {' or '.join(map(str, taken)).lower()}")
            yield Cache(key, is_per_head=how.strategy == "attn_head")
