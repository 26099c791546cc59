"""The layers that SGLang's class loads in 16 bits, but not in some scheme."""

from collections.abc import Iterator, Mapping

from qconvert import rules
from qconvert.findings import Finding
from qconvert.formats.schemes import FP8_BLOCKWISE, FP8_DYNAMIC, NVFP4A16, SUGGESTED, Scheme
from qconvert.models.layout import Layout
from qconvert.servers.base import Release
from qconvert.servers.generated import part
from qconvert.servers.sglang.modules import (
    key_of,
    leading_modules,
    lookup_of,
    seen_class,
    was_built,
)
from qconvert.servers.vllm.architectures.names import pattern_of

# Each stands for the schemes whose scales have its shape.
TRIED = (FP8_DYNAMIC, FP8_BLOCKWISE, NVFP4A16)
WHOLE = ""  # in place of a module, for the schemes in which the class cannot be built


def may_take(layout: Layout, module: str, scheme: Scheme) -> bool:
    """Whether a plan may give it this scheme. Experts that load in none are left to fail it."""
    failing = _failing(layout, key_of(layout, module))
    if layout.linears[module].expert is not None and len(failing) == len(TRIED):
        return True
    is_apart = scheme.format.has_global_scale and _is_fused_with_others(layout, module)
    # Its classes go wrong where they look for a `weight`, which packed integers lack too.
    like = NVFP4A16 if scheme.format.is_packed_in_words else scheme
    return not is_apart and _tried_as(FP8_DYNAMIC if scheme.per_tensor else like) not in failing


def check_schemes(
    layout: Layout, schemes: Mapping[str, Scheme], release: Release
) -> Iterator[Finding]:
    """For compressed-tensors."""
    if schemes and (refusal := seen_class(layout.architectures).get("refusal")):
        message = f"takes no compressed-tensors for {layout.architectures[0]}: `{refusal}`"
        yield _cannot_load("architectures", message, "serve the original model", release)
    unbuilt = _failing(layout, WHOLE)
    for scheme in (x for x in dict.fromkeys(schemes.values()) if _tried_as(x) in unbuilt):
        others = " or ".join(x.name for x in TRIED if x.name not in unbuilt)
        where = ", for a --target on which SGLang runs such experts" * bool(layout.experts)
        fix = f"quantize with --scheme {others}{where}" if others else "serve the original model"
        message = (
            f"SGLang could not build a tiny {layout.architectures[0]} in {scheme.name} "
            "(unconfirmed: at other sizes it may take other code)"
        )
        yield rules.finding("server-fault-build", "architectures", message, fix)
    for module in (x for x in leading_modules(layout) if x in schemes):
        if _tried_as(schemes[module]) in (failing := _failing(layout, key_of(layout, module))):
            others = " or ".join(x.name for x in SUGGESTED if _tried_as(x) not in failing)
            fix = f"quantize the original again: this layer takes {others or 'only 16 bits'}"
            if not others and key_of(layout, module).endswith("experts"):
                fix = "serve the original model, or choose another --server"
            message = f"does not load {module} in {schemes[module].name}"
            yield _cannot_load(module, message, fix, release)


def _cannot_load(where: str, message: str, fix: str, release: Release) -> Finding:
    if was_built(release):
        return rules.finding("server-cannot-load", where, f"{release.title} {message}", fix)
    newest = part("sglang", "lookups").releases[-1]
    message = f"{newest.title} {message} (unconfirmed for {release.version})"
    return rules.finding("server-fault", where, message, fix, severity="warning")


def _failing(layout: Layout, key: str) -> list[str]:
    table = part("sglang", "quantized_layers")
    rows = (table.get(table.releases[-1], name, {}) for name in layout.architectures)
    return next((row[key] for row in rows if key in row), [])


def _tried_as(scheme: Scheme) -> str | None:
    if scheme.format.has_e8m0_scales and scheme.is_sub_byte:
        return NVFP4A16.name
    shape = scheme.weights.strategy, scheme.weights.group
    alike = (x for x in TRIED if (x.weights.strategy, x.weights.group) == shape)
    return None if scheme.format.is_packed_in_words else next((x.name for x in alike), None)


def _is_fused_with_others(layout: Layout, module: str) -> bool:
    """With more than the layout fuses it, so that they would not share a global scale."""
    linear, lookup = layout.linears[module], lookup_of(layout, module)
    if not (lookup and lookup.is_seen and lookup.kind == "Linear"):
        return False
    if "#" not in pattern_of(lookup.name):  # it is given no name of its own, as are many others
        return False
    rows = seen_class(layout.architectures)["modules"].values()
    parts = sum(pattern_of(lookup.name) in names for names in rows)
    return parts > len(layout.served_groups[linear.fused_name])
