"""What each member of a fleet gives up, against the plan that it would have alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from qconvert.errors import QconvertError
from qconvert.findings import has_error
from qconvert.planning.gpu_memory import cache_tokens
from qconvert.planning.plan import Alone, Plan
from qconvert.planning.servability import member_kernels, server_needs
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import server_of
from qconvert.targets.fleet import Member

Cost = tuple[str, str]  # what differs, and how

_SHOWN = 0.0005  # a smaller change, such as the few bytes of KV scales, would print as 0.0%


def with_compromises(plan: Plan, plan_for: Callable[[Member], Plan]) -> Plan:
    """Both plans are compared before any mix is measured, so a mix adds no difference."""
    deployment, alone = plan.deployment, {}
    for member, here in zip(deployment.fleet, deployment.members, strict=False):
        try:
            own = plan_for(member)
        except QconvertError:
            continue
        if not has_error(own.findings):
            alone[member] = Alone(
                scheme=own.scheme.name,
                kernels=member_kernels(own.padded, own.schemes, own.deployment),
                kv_cache="fp8" if own.kv_scales else "none",
                output_bytes=own.output_bytes,
                cache_tokens=cache_tokens(own.padded, own.load, own.deployment),
                costs=dict(_costs(plan, here, own)),
            )
    return replace(plan, alone=alone)


def _costs(shared: Plan, here: Deployment, own: Plan) -> Iterator[Cost]:
    if not any(x.is_online for x in own.schemes.values()):  # or each server chooses its own
        yield from _differs("scheme", *(_schemes(x) for x in (shared, own)))
    served = (shared, here), (own, own.deployment)
    yield from _differs("arithmetic", *(_arithmetic(*x) for x in served))
    dtype = server_of(here.server).dtype
    yield from _differs("dtype", *(dtype(x.config, here.target) for x in (shared, own)))
    needed, otherwise = (server_needs(x.padded, x.schemes, on) for x, on in served)
    if needed != otherwise and any(needed):
        yield "flags", f"the server needs `{' '.join([*needed[0], *needed[1]])}`"
    yield from _differs("kv_cache", *map(_cache, (shared, own)))
    widths = shared.padded.widths
    if changed := [key for key, width in own.padded.widths.items() if width != widths[key]]:
        told = (f"{x} {widths[x]} in place of {own.padded.widths[x]}" for x in changed)
        yield "padding", ", ".join(told)
    if own.fits_adapters and not shared.fits_adapters:
        yield "adapters", "the original's LoRA adapters need `qconvert adapt`"
    if not shared.budget and abs(change := shared.output_bytes / own.output_bytes - 1) >= _SHOWN:
        yield "size", f"{abs(change):.1%} {'larger' if change > 0 else 'smaller'}"
    tokens, more = (cache_tokens(x.padded, x.load, on) for x, on in served)
    if tokens is not None and more is not None and tokens < more * (1 - _SHOWN):
        yield "cache_tokens", f"room for {tokens:,} tokens of cache in place of {more:,}"


def _differs(what: str, shared: str, own: str) -> Iterator[Cost]:
    if shared != own:
        yield what, f"{shared} in place of {own}"


def _schemes(plan: Plan) -> str:
    return _mix([x.name for x in (plan.budget.schemes if plan.budget else plan.schemes.values())])


def _arithmetic(plan: Plan, deployment: Deployment) -> str:
    modes = [x["mode"] or "none" for x in member_kernels(plan.padded, plan.schemes, deployment)]
    return _mix(sorted(modes))


def _mix(names: Sequence[str]) -> str:
    return " with ".join(dict.fromkeys(names))


def _cache(plan: Plan) -> str:
    kinds = {kind for _, kind in plan.kv_scales.values()}
    if not kinds:
        return "16-bit"
    return "fp8" + " with no scale for queries" * ("q" not in kinds)
