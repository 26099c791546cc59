"""Which linears are quantized, and in which scheme."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from qconvert.checkpoint.quantization.declared import InvalidConfig, matches
from qconvert.errors import QconvertError, failing_as
from qconvert.formats.packed_int import GROUPS
from qconvert.formats.schemes import FP8_DYNAMIC, INT8, SCHEMES, Scheme, packed, scheme_for
from qconvert.models import roles
from qconvert.models.layout import Layout, Linear
from qconvert.planning.shapes import kernels_for, misfit
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import Server, server_of
from qconvert.servers.loaders.tensors import loader_of_layout

Substitutes = dict[str, tuple[Scheme | None, str]]


def select(layout: Layout, ignored: Mapping[str, list[str]], quantize_vision: bool) -> list[str]:
    """Routers and gates decide much with few weights, so they always stay in 16 bits."""
    in_tower = [x for x in layout.linears.values() if x.stack.is_tower]
    if quantize_vision and not in_tower:
        has_tower = layout.tower or any(map(layout.is_multimodal, layout.other_matrices))
        why = (
            "does not know the layers of its tower" if has_tower else "finds no vision tower in it"
        )
        raise QconvertError(f"--quantize-vision: qconvert {why}", "drop --quantize-vision")
    left_alone = {module for modules in ignored.values() for module in modules}
    chosen = [
        name
        for name, linear in layout.linears.items()
        if linear.role.group != roles.GATES
        and (quantize_vision or not linear.stack.is_tower)
        and name not in left_alone
    ]
    if not chosen:
        raise QconvertError("--ignore leaves nothing to quantize", "narrow the patterns")
    return chosen


def substitute(
    padded: Layout, schemes: Mapping[str, Scheme], deployment: Deployment, withheld: Collection[str]
) -> Substitutes:
    """For each unit that its scheme does not fit even when padded: another scheme, and why.

    fp8-block gives way to fp8-dynamic, which is as large and nearly as exact. A tower's layer may
    stay in 16 bits. One whose padding is `withheld` takes the smallest scheme that fits, and
    one that the server cannot load takes any that it can. Each first tries the plainer kinds of
    its own scheme, as do experts that have no kernel in it. Anything else is left as it is, and so
    fails the plan.
    """
    server, product, reasons = server_of(deployment.server), deployment.server.product, {}
    for name, group in padded.served_groups.items():
        if scheme := schemes.get(group[0].name):
            found = misfit(group, scheme, deployment)
            if not _is_asked(server, padded, group[0].name):
                reasons[group[0].unit] = f"{product} builds {name} in 16 bits"
            elif not all(server.loads(padded, x.name, scheme) for x in group):
                reasons[group[0].unit] = f"{product} cannot load {group[0].unit} in {scheme.name}"
            elif _lacks_kernel(group[0], scheme, deployment):
                pair = f"experts in {scheme.name} on {deployment.target_name}"
                reasons[group[0].unit] = f"{deployment.server.title} has no kernel for {pair}"
            elif found and found.is_confirmed:
                reasons[group[0].unit] = f"{name} {found.why}"
    substitutes: Substitutes = {}
    for unit, why in reasons.items():
        groups = [g for g in padded.served_groups.values() if g[0].unit == unit]
        first = groups[0][0]
        own = schemes[first.name]
        others = [FP8_DYNAMIC] if own.weights.block else []
        if others and not own.inputs:
            others.insert(0, scheme_for(FP8_DYNAMIC.weights, None))
        is_asked = _is_asked(server, padded, first.name)
        is_refused = not is_asked or not _all_load(server, padded, groups, own)
        others = [FP8_DYNAMIC, INT8] if is_refused else others
        if is_unpadded := first.width_key in withheld:
            weight_only = (x for x in SCHEMES.values() if x.weights == own.weights and not x.inputs)
            others = [*weight_only, FP8_DYNAMIC, INT8]
            why += ", and the original's LoRA adapters would not fit it padded"
        is_lacking = _lacks_kernel(first, own, deployment)
        if is_refused or is_unpadded or is_lacking or first.stack.is_tower:
            others = [*plainer_kinds(own), *others]
        fitting = (
            other
            for other in others
            if all(kernels_for(first, other, deployment))
            and is_asked
            and _all_load(server, padded, groups, other)
            and not any(misfit(group, other, deployment) for group in groups)
        )
        if (other := next(fitting, None)) or is_unpadded or is_refused or first.stack.is_tower:
            substitutes[unit] = other, why
    return substitutes | _namesakes(server, padded, schemes, substitutes)


def plainer_kinds(scheme: Scheme) -> list[Scheme]:
    """Of the same size, and taken by more kernels or for more shapes. The nearest comes first."""
    how = scheme.weights
    if scheme.format.is_packed_in_words:
        groups = sorted(GROUPS, key=lambda x: (x > (how.group or x), abs(x - (how.group or 2**20))))
        kinds = [packed(how.bits, x, even) for x in groups for even in (how.symmetric, True)]
    elif how.bits == 8 and not how.group:
        usual = (x for x in SCHEMES.values() if x.format is scheme.format)
        kinds = [next(usual)]
    else:
        kinds = []
    return [x for x in dict.fromkeys(kinds) if x != scheme]


def _lacks_kernel(linear: Linear, scheme: Scheme, deployment: Deployment) -> bool:
    """In experts alone. Where dense layers lack one too, another --scheme is the remedy."""
    if linear.expert is None or all(kernels_for(linear, scheme, deployment)):
        return False
    return all(x.kernel(scheme, False) for x in deployment.members)


def _is_asked(server: Server, layout: Layout, module: str) -> bool:
    """An older release may build in 16 bits what the newest does not."""
    is_plain = loader_of_layout(layout, server.release).builds_plain(module)
    return not is_plain and server.can_quantize(layout, module)


def _all_load(server: Server, layout: Layout, groups: list[list[Linear]], scheme: Scheme) -> bool:
    return all(server.loads(layout, x.name, scheme) for group in groups for x in group)


def _namesakes(
    server: Server, layout: Layout, schemes: Mapping[str, Scheme], substitutes: Substitutes
) -> Substitutes:
    """Some classes look several layers up under one name, so no config can tell them apart."""
    product = server.release.product
    by_name: dict[str, dict[str, Scheme | None]] = defaultdict(dict)
    for first, *_ in layout.served_groups.values():
        if first.expert is None and (name := server.asked_name(layout, first.name)) is not None:
            own = (
                substitutes[first.unit][0] if first.unit in substitutes else schemes.get(first.name)
            )
            by_name[name][first.unit] = own
    return {
        unit: (None, f"{product} cannot tell {unit} from a layer that is stored otherwise")
        for units in by_name.values()
        for unit, scheme in units.items()
        if scheme and len(set(units.values())) > 1
    }


def resolve_ignore(layout: Layout, patterns: Sequence[str]) -> dict[str, list[str]]:
    """The linears for each pattern. A server gives q, k and v one scheme, and so all experts."""
    modules = [*layout.linears, *layout.other_matrices, layout.head]
    resolved = {}
    for pattern in patterns:
        with failing_as("--ignore", "correct the pattern", InvalidConfig):
            hits = [module for module in modules if _selects(pattern, module)]
        if not hits and pattern != "lm_head":
            raise QconvertError(
                f"--ignore {pattern!r} matches no module",
                f"give a name such as {list(layout.linears)[-1]}, a glob such as '*.down_proj', "
                "or 're:' and a regular expression",
            )
        units = {layout.linears[hit].unit for hit in hits if hit in layout.linears}
        resolved[pattern] = [x.name for x in layout.linears.values() if x.unit in units]
    return resolved


def _selects(pattern: str, module: str) -> bool:
    if pattern.startswith("re:"):
        return matches(pattern, module)
    return fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*")
