"""How SGLang matches a config's entries against the name that a module asks under.

The rules are those of layers/quantization/compressed_tensors/utils.py, and for other tools' formats
those of layers/quantization/utils.py and modelopt_quant.py.
"""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.checkpoint.quantization.modelopt import is_mixed
from qconvert.checkpoint.quantization.qweight.storage import Qweight
from qconvert.formats.schemes import Scheme
from qconvert.servers.base import Release
from qconvert.servers.sglang.kernels import dispatch
from qconvert.servers.sglang.modules import Lookup

_IN_VLM = "model.language_model."
_USUAL_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class Refusal(NamedTuple):
    """SGLang stops while it builds the module."""

    why: str


Answer = Scheme | Refusal | None

_UNMATCHED = Refusal(
    "neither `targets` nor `ignore` matches it (`Unable to find matching target`)",
)
_MIXED = Refusal("the config treats its parts differently")


@dataclass(frozen=True)
class Matching:
    """The rules in which releases differ."""

    suffixes: bool  # a plain entry of `ignore` matches the end of a name, from a dot
    substrings: bool  # or any part of it, in any case
    usual_fusions: bool  # qkv_proj and gate_up_proj have their parts, declared or not
    fused_patterns: bool  # a pattern may name a matrix whose parts are declared
    wrapped_parts: bool  # a part may be listed as `q_proj.linear`
    ignores_experts: bool
    targets_experts: bool  # or else all experts take the scheme of `Linear`
    targets_head: bool

    def answer(self, config: Quantization, lookup: Lookup) -> Answer:
        if not config.targets:
            return None
        if isinstance(config.dialect, Qweight):
            return _of_qweight(config, lookup)
        if config.dialect.name != "compressed-tensors":
            return _of_other_tool(config, lookup)
        if lookup.kind == "head":
            return self._of_head(config, lookup.name) if self.targets_head else None
        if lookup.kind == "Linear":
            return self._of_linear(config, lookup)
        if not self.targets_experts:
            if self.ignores_experts and self._is_listed(config, lookup.name):
                return None
            return dict(config.targets).get("Linear", _UNMATCHED)
        first, *others = (self._of_linear(config, Lookup(x, "experts")) for x in lookup.texts)
        return first if all(x == first for x in others) else _MIXED

    def _of_linear(self, config: Quantization, lookup: Lookup) -> Answer:
        """A target is tried on the name, then on the class, and only then on the parts."""
        if (is_ignored := self._ignores(config, lookup)) is not False:
            return None if is_ignored else _MIXED
        if scheme := _targeted(config, lookup.name):
            return scheme
        classes = ("linear",) if lookup.kind == "Linear" else ("linear", "fusedmoe")
        if scheme := next((x for entry, x in config.targets if entry.lower() in classes), None):
            return scheme
        each = {_targeted(config, part) for part in lookup.with_leaves(lookup.parts)}
        return _UNMATCHED if not each or None in each else each.pop() if len(each) == 1 else _MIXED

    def _ignores(self, config: Quantization, lookup: Lookup) -> bool | None:
        """None if it lists only some of the parts."""
        name, parts = lookup.name, lookup.parts
        is_named = self._is_listed(config, name)
        plain = (x for x in config.ignore if not x.startswith("re:"))
        if name in config.ignore or (is_named and not parts):
            return True
        if self.fused_patterns and any(name.endswith(f".{entry}") for entry in plain):
            return True
        if not parts and self.usual_fusions:
            parts = _USUAL_PARTS.get(name.rpartition(".")[2], ())
        ends = ("", ".linear") if self.wrapped_parts else ("",)
        each = {
            any(self._is_listed(config, part + end) for end in ends)
            for part in lookup.with_leaves(parts)
        }
        return None if len(each) > 1 else True in each or (is_named and self.fused_patterns)

    def _is_listed(self, config: Quantization, name: str) -> bool:
        return any(self._matches(config, entry, name) for entry in config.ignore)

    def _matches(self, config: Quantization, entry: str, name: str) -> bool:
        if entry.startswith("re:"):
            return config.matcher.matches(entry, name)
        if self.substrings:
            return entry.lower() in name.lower()
        return entry == name or (self.suffixes and name.endswith(f".{entry}"))

    def _of_head(self, config: Quantization, name: str) -> Answer:
        """The class `Linear` does not cover it, and it need be in neither list."""
        named = (x for entry, x in config.targets if self._matches(config, entry, name))
        scheme = None if self._is_listed(config, name) else next(named, None)
        is_refused = scheme is not None and scheme.weights.block
        return Refusal("it takes no head in blocks") if is_refused else scheme


def matching_of(release: Release) -> Matching:
    return Matching(**dispatch().get(release, "matching"))


def _targeted(config: Quantization, name: str) -> Scheme | None:
    return next((x for entry, x in config.targets if config.matcher.matches(entry, name)), None)


def _of_qweight(config: Quantization, lookup: Lookup) -> Answer:
    """AWQ and GPTQ, which it matches as vLLM does."""
    name = lookup.name
    if lookup.kind == "experts":
        return config.scheme_of(first := f"{name}.0.down_proj", first, "Linear")
    if lookup.kind == "head":
        return config.scheme_of(name, name, "ParallelLMHead")
    parts = lookup.parts or _USUAL_PARTS.get(name.rpartition(".")[2], ())
    each = {config.scheme_of(x, name, "Linear") for x in lookup.with_leaves(parts) or [name]}
    return _MIXED if len(each) > 1 else each.pop()


def _of_other_tool(config: Quantization, lookup: Lookup) -> Answer:
    """All that is not ignored has the one scheme, but in ModelOpt's mixes."""
    is_modelopt, name = config.dialect.name == "modelopt", lookup.name
    entries = [x.rstrip(".") for x in config.ignore]
    entries = entries if is_modelopt else [x.removeprefix("model.") for x in entries]

    def is_skipped(text: str) -> bool:
        return any(f".{entry}." in f".{text}." for entry in entries)

    if is_modelopt:
        texts = (name, name.removeprefix("language_model."), *name.split("."))
        globs = (re.sub(r"[?[]", r"[\g<0>]", x) for x in entries)  # only `*` is a wildcard
        if any(fnmatchcase(text, glob) for glob in globs for text in texts):
            return None
    if is_skipped(name) or (lookup.kind == "head" and not is_modelopt):
        return None
    if lookup.kind == "experts" and not is_modelopt and any(name in x for x in config.ignore):
        return None
    parts = lookup.parts or _USUAL_PARTS.get(name.rpartition(".")[2], ())
    each = set(map(is_skipped, lookup.with_leaves(parts)))
    if True in each:
        return _MIXED if len(each) > 1 else None
    return _in_mix(config, lookup) if is_mixed(config) else config.targets[0][1]


def _in_mix(config: Quantization, lookup: Lookup) -> Answer:
    """A fused matrix takes the algorithm of those of its parts that are listed."""
    listed = dict(config.targets)

    def scheme_of(name: str) -> Scheme | None:
        names = [*config.dialect.names_tried(name, name), name.replace("model.", _IN_VLM, 1)]
        leaf = name.rpartition(".")[2]
        return next((listed[x] for x in names if x in listed and x.endswith(leaf)), None)

    if whole := scheme_of(lookup.name):
        return whole
    leaves = lookup.parts or _USUAL_PARTS.get(lookup.name.rpartition(".")[2], ())
    parts = set(filter(None, map(scheme_of, lookup.with_leaves(leaves))))
    if parts and not lookup.parts:
        return Refusal("its class does not say what is fused in that, so it is built in 16 bits")
    return (
        Refusal("`Mixed quant_algo within fused layer`")
        if len(parts) > 1
        else next(iter(parts), None)
    )
