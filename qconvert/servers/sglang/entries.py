"""Which scheme SGLang builds for each stored module, and where that is not what the files hold."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from qconvert import rules
from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.checkpoint.quantization.qweight.gptq import GptqQuantization
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.models import roles
from qconvert.models.layout import Layout
from qconvert.servers.base import Release
from qconvert.servers.qweight.facts import MATCHES_PARTS, fact
from qconvert.servers.sglang.matching import Answer, Matching, Refusal, matching_of
from qconvert.servers.sglang.modules import (
    Lookup,
    by_stored_name,
    leading_modules,
    lookup_of,
    renamed_entry,
    was_built,
)


def declared_schemes(layout: Layout, declared: Quantization, release: Release) -> dict[str, Scheme]:
    """Where SGLang's answer is a refusal, or not known, each module's own entry counts."""
    answers, found = _answers(layout, declared, release), {}
    for module in leading_modules(layout):
        lookup, answer = answers.get(module, (None, None))
        is_sure = lookup is not None and _is_sure(layout, module, lookup, release)
        if is_sure and not isinstance(answer, Refusal):
            found[module] = answer
        else:
            found[module] = _as_written(layout, declared, module)
    firsts = {(x.block, x.path): found[x.name] for x in layout.linears.values() if x.expert == 0}
    found |= {k: firsts[x.block, x.path] for k, x in layout.linears.items() if x.expert}
    later = (x for x in layout.other_matrices if x not in found)
    found |= {module: _as_written(layout, declared, module) for module in later}
    every = (*layout.linears, *layout.other_matrices)
    return {module: scheme for module in every if (scheme := found[module])}


def check_entries(
    layout: Layout, declared: Quantization, schemes: Mapping[str, Scheme], release: Release
) -> Iterator[Finding]:
    """`schemes` are those in which the modules are stored."""
    for module, (lookup, answer) in _answers(layout, declared, release).items():
        held = schemes.get(module)
        if answer == held or (
            not held and (declared.skips_plain or needs_no_entry(layout, module))
        ):
            continue
        if isinstance(answer, Refusal):
            effect = f"stops: {answer.why}"
        else:
            effect = f"builds it in {_named(answer)}, but it is stored in {_named(held)}"
        message = f"{release.title} looks {module} up as `{lookup.name}`, and {effect}"
        if _is_sure(layout, module, lookup, release):
            yield rules.finding("entries-misread", module, message)
        else:
            message += " (unconfirmed: its class in this release was not built)"
            yield rules.finding("entries-misread", module, message, severity="warning")


def is_always_16_bit(layout: Layout, module: str, release: Release, only_if_sure: bool) -> bool:
    """An older release may have asked about what the newest does not."""
    if (lookup := lookup_of(layout, module)) is not None:
        return lookup.kind == "head" and not matching_of(release).targets_head
    return not only_if_sure or was_built(release) or by_stored_name(layout, module) is None


def needs_no_entry(layout: Layout, module: str) -> bool:
    """Whether a 16-bit module may be absent from `ignore`. Most classes' routers may."""
    if (lookup := lookup_of(layout, module)) is None:
        return True
    linear = layout.linears.get(module)
    is_gate = linear.role.group == roles.GATES if linear else module.endswith(".gate")
    return is_gate and not lookup.is_seen


def _named(scheme: Scheme | None) -> str:
    return scheme.name if scheme else "16 bits"


def _is_sure(layout: Layout, module: str, lookup: Lookup, release: Release) -> bool:
    """An older release is taken to ask under the same name only if that is the stored one."""
    usual = by_stored_name(layout, module)
    return lookup.is_seen and (was_built(release) or bool(usual and usual.name == lookup.name))


def _as_written(layout: Layout, declared: Quantization, module: str) -> Scheme | None:
    if (usual := by_stored_name(layout, module)) is None:
        return declared.scheme_of(module, module, "")
    kind = "ParallelLMHead" if usual.kind == "head" else "Linear"
    fused = module if usual.kind == "experts" else usual.name
    names = ((x, fused if x == module else x) for x in layout.spellings(module))
    if any(declared.dialect.ignores(declared, *pair) for pair in names):
        return None
    return declared.scheme_of(module, fused, kind)


def _answers(
    layout: Layout, declared: Quantization, release: Release
) -> dict[str, tuple[Lookup, Answer]]:
    """For the modules that ask. MTP layers are built only for speculative decoding."""
    asking = (x for x in leading_modules(layout) if not layout.is_speculative(x))
    lookups = {x: lookup for x in asking if (lookup := lookup_of(layout, x))}
    targets = ((renamed_entry(layout, entry), scheme) for entry, scheme in declared.targets)
    config = replace(
        declared,
        targets=tuple((entry, scheme) for entry, scheme in targets if entry is not None),
        ignore=tuple(filter(None, (renamed_entry(layout, x) for x in declared.ignore))),
    )
    if isinstance(config, GptqQuantization):
        config = replace(config, matches_parts=bool(fact(release, MATCHES_PARTS)))
    found = _matched(config, frozenset(lookups.values()), matching_of(release))
    return {module: (lookup, found[lookup]) for module, lookup in lookups.items()}


@lru_cache(8)  # every release is asked, and few differ in their rules
def _matched(
    config: Quantization, lookups: frozenset[Lookup], matching: Matching
) -> dict[Lookup, Answer]:
    return {lookup: matching.answer(config, lookup) for lookup in lookups}
