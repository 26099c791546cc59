"""What a recipe asks for, and of which of a model's layers."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from qconvert import rules
from qconvert.checkpoint.quantization.declared import InvalidConfig, matches
from qconvert.errors import QconvertError, failing_as
from qconvert.findings import Finding
from qconvert.formats.schemes import UNQUANTIZED, Scheme
from qconvert.models import roles
from qconvert.models.layout import Layout, grouped
from qconvert.planning.llmcompressor_recipe.formats import Group
from qconvert.planning.size_budget import Choice

ROUNDING, GPTQ, AUTOROUND = QUANTIZERS = (
    "QuantizationModifier",
    "GPTQModifier",
    "AutoRoundModifier",
)
AWQ = "AWQModifier"
# They change weights in place, under their own names.
SMOOTHERS = ("SmoothQuantModifier", "LogarithmicEqualizationModifier", AWQ)
SPINQUANT, QUIP = ROTATORS = ("SpinQuantModifier", "QuIPModifier")
_ONE_OF_OURS = "change that, or run its steps in another format with --scheme, such as w4a16"


@dataclass(frozen=True)
class Step:
    """A modifier. One with `groups` quantizes, and `arguments` then lack what the plan decides."""

    modifier: str
    arguments: Mapping[str, Any]
    groups: tuple[Group, ...] = ()
    ignore: tuple[str, ...] = ()

    @property
    def weighs_columns(self) -> bool:
        """Whether an observer of weights needs the layer's inputs."""
        named = [x for key, x in self.arguments.items() if "observer" in key]
        named += [x.tuning.get("weights", {}).get("observer") for x in self.groups]
        return "imatrix" in str(named)


class Cache(NamedTuple):
    key: str
    is_per_head: bool


@dataclass(frozen=True)
class LlmcompressorRecipe:
    """With no `steps`, it asks for KV scales alone."""

    path: Path
    steps: tuple[Step, ...]
    cache: Cache | None

    @property
    def groups(self) -> list[Group]:
        return [group for step in self.steps for group in step.groups]

    @property
    def scheme(self) -> Scheme:
        """That of its first group."""
        for group in (x for x in self.groups if x.scheme is None):
            raise refusal(self.path, group.fault, _ONE_OF_OURS)
        return next((x.scheme for x in self.groups if x.scheme), UNQUANTIZED)

    @property
    def rotates(self) -> bool:
        return any(x.modifier in ROTATORS for x in self.steps)

    @property
    def rounds_alone(self) -> bool:
        """Whether llmcompressor needs nothing but one fused matrix at a time."""
        is_static = any(x.scheme and x.scheme.static_inputs for x in self.groups)
        return not (
            is_static or any(x.modifier != ROUNDING or x.weighs_columns for x in self.steps)
        )

    def kv_cache(self, given: str, override: Scheme | None) -> str:
        """What `--kv-cache` stands for beside it. KV scales alone are never given up unasked."""
        if not self.steps and (override or given == "none"):
            flag = "--scheme" if override else "--kv-cache none"
            why = f"it asks for KV scales alone, which does not go with {flag}"
            raise refusal(self.path, why, f"drop {flag}")
        if given != "auto" or not self.cache:
            return "none" if given == "auto" else given
        return "auto" if self.steps else "fp8"

    def choices(self, layout: Layout, override: Scheme | None) -> dict[str, Choice]:
        """By unit. `override` takes the place of its formats."""
        if not self.steps:
            return {}
        wanted = {unit: override or x.scheme for unit, (_, x) in self.groups_of(layout).items()}
        return {x.unit: wanted.get(x.unit) for x in layout.linears.values() if not x.expert}

    def groups_of(self, layout: Layout) -> dict[str, tuple[Step, Group]]:
        """For each unit of which it quantizes every module."""
        asked, found = self.asked_of(layout), {}
        for unit, members in grouped(layout.linears.values(), lambda x: x.unit).items():
            if len(each := [asked[x.name] for x in members if x.name in asked]) == len(members):
                if len(formats := {x.scheme or x.fault: x.key for _, x in each}) > 1:
                    keys = " and ".join(dict.fromkeys(formats.values()))
                    why = f"{keys}: the parts of {unit} differ in format, and servers fuse them"
                    raise refusal(self.path, why, "put them in one group")
                found[unit] = each[0]
        if self.steps and not found:
            why = f"the targets of {self.groups[0].key} cover none of this model's layers"
            fix = "check its targets and ignore; qconvert quantizes neither embeddings nor the head"
            raise refusal(self.path, why, fix)
        return found

    def asked_of(self, layout: Layout) -> dict[str, tuple[Step, Group]]:
        """By module. A later step wins over an earlier one."""
        found = {}
        kinds = dict.fromkeys(filter(None, (*layout.linears, layout.head)), "Linear")
        with failing_as(str(self.path), "correct the pattern", InvalidConfig):
            for module, kind in ({layout.embeddings: "Embedding"} | kinds).items():
                names = names_of(layout, module)
                for step in self.steps:
                    if group := _group_for(step, names, kind):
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
                why, fix = "qconvert never quantizes the head, the embeddings or a gate", "nothing"
            elif linear.stack.is_tower:
                why, fix = "it is in the vision tower", "to take that in, pass --quantize-vision"
            else:
                why = (
                    f"a server gives all of {linear.unit} one scheme, and the recipe ignores a part"
                )
                fix = "nothing, or ignore none of it"
            message = f"{module} stays in 16 bits, though the recipe covers it: {why}"
            yield rules.finding("recipe-narrowed", module, message, fix)


def refusal(path: Path, why: str, fix: str) -> QconvertError:
    return QconvertError(f"{path}: {why}", fix)


def names_of(layout: Layout, module: str) -> set[str]:
    """Also the name that llmcompressor gives an expert's matrix, which transformers stacks."""
    names, linear = layout.spellings(module), layout.linears.get(module)
    if linear is None or linear.expert is None:
        return names
    is_gated = len(layout.fused_groups[linear.fused_name]) > 1
    place = 2 if linear.role.split == "columns" else linear.role.position if is_gated else 1
    owners = {x.rpartition(".")[0] for x in names if x.rpartition(".")[0].endswith("experts")}
    return names | {f"{owner}.{linear.expert}.{roles.GATED[place]}" for owner in owners}


def is_named(entries: tuple[str, ...], names: set[str], kind: str) -> bool:
    return kind in entries or any(matches(entry, name) for entry in entries for name in names)


def _group_for(step: Step, names: set[str], kind: str) -> Group | None:
    """As in compressed-tensors: a whole name, then the patterns in sorted order, then a class."""
    if not step.groups or is_named(step.ignore, names, kind):
        return None
    by_target = {target: group for group in step.groups for target in group.targets}
    hits = (x for x in by_target if any(matches(x, name) for name in names))
    return by_target.get(min(hits, key=lambda x: ("re:" in x, x), default=kind))
