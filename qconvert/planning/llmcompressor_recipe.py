"""An llmcompressor recipe file: what it asks for, read without importing llmcompressor."""

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from qconvert import rules
from qconvert.checkpoint.json_files import Malformed, strings, typed
from qconvert.checkpoint.quantization.compressed_tensors import recognise
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat, matches
from qconvert.errors import QconvertError, failing_as
from qconvert.findings import Finding
from qconvert.formats.schemes import SCHEMES, Scheme, parse_scheme
from qconvert.models import roles
from qconvert.models.layout import Layout, grouped
from qconvert.planning.size_budget import Choice
from qconvert.yaml_files import read_yaml

QUANTIZERS = ("QuantizationModifier", "GPTQModifier", "AutoRoundModifier")
# They change weights in place, under their own names.
_SMOOTHERS = ("SmoothQuantModifier", "LogarithmicEqualizationModifier", "AWQModifier")
# What the plan decides, and so takes the place of.
_PLANNED = ("config_groups", "scheme", "targets", "ignore", "kv_cache_scheme")
_SUFFIXES = (".yaml", ".yml", ".json")
_PYTHON_TAG = "tag:yaml.org,2002:python/"
_ENUMS = "compressed_tensors.quantization.quant_args"
_STAGE = re.compile(r".*_stage(_\d+)?")
_ONE_OF_OURS = f"to run its steps in another format, pass --scheme {', '.join(SCHEMES)}"


@dataclass(frozen=True)
class Group:
    """`scheme` is None for a format that qconvert does not write. `tuning` is by side."""

    scheme: Scheme | None
    described: str
    targets: tuple[str, ...]
    tuning: Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Step:
    """A modifier. One with `groups` quantizes, and `arguments` then lack what the plan decides."""

    modifier: str
    arguments: Mapping[str, Any]
    groups: tuple[Group, ...] = ()
    ignore: tuple[str, ...] = ()


@dataclass(frozen=True)
class LlmcompressorRecipe:
    path: Path
    steps: tuple[Step, ...]
    has_kv_cache: bool

    @property
    def scheme(self) -> Scheme:
        """That of its first group."""
        groups = [group for step in self.steps for group in step.groups]
        for group in groups:
            if group.scheme is None:
                message = f"{self.path} asks for {group.described}, which qconvert does not write"
                raise QconvertError(message, _ONE_OF_OURS)
        assert groups[0].scheme
        return groups[0].scheme

    def choices(self, layout: Layout, override: Scheme | None) -> dict[str, Choice]:
        """By unit. `override` takes the place of its formats."""
        wanted = {unit: override or x.scheme for unit, (_, x) in self.groups_of(layout).items()}
        return {x.unit: wanted.get(x.unit) for x in layout.linears.values() if not x.expert}

    def groups_of(self, layout: Layout) -> dict[str, tuple[Step, Group]]:
        """For each unit of which it quantizes every module."""
        asked, found = self.asked_of(layout), {}
        for unit, members in grouped(layout.linears.values(), lambda x: x.unit).items():
            if len(each := [asked[x.name] for x in members if x.name in asked]) == len(members):
                if len({group.described for _, group in each}) > 1:
                    why = f"gives the parts of {unit} different formats, and servers fuse them"
                    raise QconvertError(f"{self.path} {why}", "put them in one group")
                found[unit] = each[0]
        if not found:
            raise QconvertError(
                f"{self.path} quantizes none of this model's layers", "check its targets and ignore"
            )
        return found

    def asked_of(self, layout: Layout) -> dict[str, tuple[Step, Group]]:
        """By module. A name wins over a class, and a later step over an earlier one."""
        found = {}
        with failing_as(str(self.path), "correct the pattern", InvalidConfig):
            for module in filter(None, (*layout.linears, layout.head)):
                names = layout.spellings(module)
                for step in self.steps:
                    if group := _group_for(step, names):
                        found[module] = step, group
        return found

    def remarks(self, layout: Layout, kept: Container[str]) -> Iterator[Finding]:
        """`kept` are the modules that the plan quantizes, or that --ignore names."""
        for module in self.asked_of(layout):
            linear = layout.linears.get(module)
            # transformers builds a router as no linear layer, so no recipe reaches one.
            if module in kept or (linear and linear.path.endswith(".gate")):
                continue
            if linear is None or linear.role.group == roles.GATES:
                why, fix = "qconvert never quantizes the head or a gate", "nothing"
            elif linear.stack.is_tower:
                why, fix = "it is in the vision tower", "to take that in, pass --quantize-vision"
            else:
                why = (
                    f"a server gives all of {linear.unit} one scheme, and the recipe ignores a part"
                )
                fix = "nothing, or ignore none of it"
            message = f"{module} stays in 16 bits, though the recipe covers it: {why}"
            yield rules.finding("recipe-narrowed", module, message, fix)


def _group_for(step: Step, names: set[str]) -> Group | None:
    def has(entries: tuple[str, ...]) -> bool:
        return any(matches(entry, name) for entry in entries for name in names)

    if not step.groups or "Linear" in step.ignore or has(step.ignore):
        return None
    by_class = (group for group in step.groups if "Linear" in group.targets)
    return next((group for group in step.groups if has(group.targets)), next(by_class, None))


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
for _enum in ("QuantizationType", "QuantizationStrategy", "DynamicType", "ActivationOrdering"):
    _Loader.add_constructor(f"{_PYTHON_TAG}object/apply:{_ENUMS}.{_enum}", _value)


def is_recipe_path(text: str | Path) -> bool:
    return Path(text).suffix.lower() in _SUFFIXES


def read_llmcompressor_recipe(path: Path) -> LlmcompressorRecipe:
    if not path.is_file():
        raise QconvertError(f"--method: {path} does not exist", "give an llmcompressor recipe")
    content = read_yaml(path, _Loader)
    with failing_as(f"{path} is not a valid recipe", "correct it", Malformed, InvalidConfig):
        modifiers = list(_modifiers(content)) if isinstance(content, dict) else []
        steps = tuple(step for name, given in modifiers for step in _steps(path, name, given))
    if not any(step.groups for step in steps):
        raise QconvertError(
            f"{path} has no llmcompressor modifier that quantizes weights",
            "give a recipe.yaml as llmcompressor saves it, with *_stage and *_modifiers keys",
        )
    has_kv_cache = any(given.get("kv_cache_scheme") for _, given in modifiers)
    return LlmcompressorRecipe(path.resolve(), steps, has_kv_cache)


def _modifiers(content: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for stage in (key for key in content if _STAGE.fullmatch(str(key))):
        groups = typed(content, stage, dict, {})
        for key in (key for key in groups if str(key).endswith("_modifiers")):
            for name in typed(groups, key, dict, {}):
                yield str(name), typed(groups[key], name, dict, {})


def _steps(path: Path, name: str, given: Mapping[str, Any]) -> Iterator[Step]:
    if name not in (*QUANTIZERS, *_SMOOTHERS):
        raise QconvertError(
            f"{path} uses {name:.60}; qconvert runs only {', '.join(QUANTIZERS + _SMOOTHERS)}",
            "remove it, or run llmcompressor itself and then `qconvert verify`",
        )
    groups = tuple(_groups(given))
    if name in _SMOOTHERS and not groups:
        yield Step(name, given)
        return
    arguments = {key: value for key, value in given.items() if key not in _PLANNED}
    if name in _SMOOTHERS:  # AWQ used to quantize as well
        yield Step(name, {k: v for k, v in arguments.items() if "observer" not in k})
        name, arguments = QUANTIZERS[0], {k: v for k, v in arguments.items() if "observer" in k}
    if groups:
        yield Step(name, arguments, groups, _names(given, "ignore", []))


def _names(given: Mapping[str, Any], key: str, default: list[str]) -> tuple[str, ...]:
    value = given.get(key)
    return (value,) if isinstance(value, str) else tuple(strings(given, key, default))


def _groups(given: Mapping[str, Any]) -> Iterator[Group]:
    presets = given.get("scheme")
    if isinstance(presets, str):
        presets = {presets: list(_names(given, "targets", ["Linear"]))}
    for preset in typed({"scheme": presets}, "scheme", dict, {}):
        yield Group(_preset(str(preset)), f"{preset!s:.60}", _names(presets or {}, preset, []), {})
    groups = typed(given, "config_groups", dict, {}) if not presets else {}
    for name in groups:
        group = typed(groups, name, dict)
        if group.get("weights"):
            sides = (side for side in ("weights", "input_activations") if group.get(side))
            tuning = {side: _tuning(typed(group, side, dict)) for side in sides}
            yield Group(*_recognised(name, group), _names(group, "targets", ["Linear"]), tuning)


def _preset(name: str) -> Scheme | None:
    """llmcompressor's FP8 has static scales, unlike what the option of that name stands for."""
    with suppress(QconvertError):
        return None if name.upper() in ("FP8", "NONE") else parse_scheme(name)
    return None


def _recognised(name: str, group: Mapping[str, Any]) -> tuple[Scheme | None, str]:
    try:
        scheme = recognise(name, {**group, "format": None})
    except UnknownFormat as error:
        return None, f"a format in which {error}"
    return None if scheme.is_read_only else scheme, scheme.name


def _tuning(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What steers the search, and leaves no trace in the format."""
    keys = ("observer", "observer_kwargs")
    order = {"actorder": "static"} if arguments.get("actorder") else {}
    return {key: arguments[key] for key in keys if arguments.get(key)} | order
