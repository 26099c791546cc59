"""What a server does on all the members of a fleet: the schemes that suit, and the findings."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from qconvert.findings import MAX_PLACES_LISTED, Finding, has_error, merge
from qconvert.formats.schemes import FP8_DYNAMIC, INT8, SUGGESTED, Scheme
from qconvert.servers.base import Release
from qconvert.servers.deployment import Deployment
from qconvert.servers.lookup import default_scheme
from qconvert.servers.support import support
from qconvert.targets.fleet import Member, architectures, fleet_name, listing
from qconvert.targets.gpus import Target

# From the best to the worst. A server that lacks its flag crashes or replies nonsense, which is
# worse than 16-bit arithmetic. A kernel that widens the weights at every call is slower than that.
STANDINGS = ("native", "fallback", "flag", "dequantized", "unconfirmed", "no")
_WIDENING = "fallback", "dequantized"
_OF_ONE_KERNEL = {
    "server-flag-needed": "start the server on {} with that setting",
    "scheme-unconfirmed": "try it on {}",
}


def standings(
    scheme: Scheme, targets: Iterable[Target], server: Release, has_experts: bool = False
) -> list[str]:
    """How it fares on each GPU, in dense layers and in any experts. The worst comes first."""
    kinds = (False, True) if has_experts else (False,)
    found = (support(scheme, target, server, experts) for target in targets for experts in kinds)
    named = (
        "dequantized" if x.kernel and (x.status, x.kernel.mode) == _WIDENING else x.status
        for x in found
    )
    return sorted(named, key=STANDINGS.index, reverse=True)


def runs_as_intended(scheme: Scheme, target: Target, server: Release) -> bool:
    return standings(scheme, [target], server) == ["native"]


def common_scheme(targets: Sequence[Target], server: Release, has_experts: bool = False) -> Scheme:
    """For `--scheme auto`: the one of 8 bits under which the worst-served member fares best."""
    if len(set(targets)) == 1:
        return default_scheme(targets[0], server, has_experts)

    def ranks(scheme: Scheme) -> list[int]:
        return list(map(STANDINGS.index, standings(scheme, targets, server, has_experts)))

    # One of 4 bits is a member's default only where the server has no kernel for 8.
    defaults = (default_scheme(target, server, has_experts) for target in targets)
    return min((FP8_DYNAMIC, INT8, *defaults), key=ranks)


def on_each_member(
    deployment: Deployment,
    check: Callable[[Deployment], Iterable[Finding]],
    schemes: Collection[Scheme] = (),
    has_experts: bool = False,
) -> list[Finding]:
    """`check` judges one GPU. Given the checkpoint's `schemes`, the remedies suit all of them."""
    if not deployment.fleet:
        return list(check(deployment))
    found = dict(zip(deployment.fleet, map(merge, map(check, deployment.members)), strict=True))
    return combined(with_common_remedies(found, deployment.server, schemes, has_experts))


def combined(by_member: Mapping[Member, Sequence[Finding]]) -> list[Finding]:
    """One finding for each kind of fault. Unless all have it alike, it names who has it."""
    kinds: dict[tuple[str, str], dict[Finding, list[Member]]] = {}
    for member, findings in by_member.items():
        for x in merge(findings):
            kinds.setdefault((x.code, x.severity), {}).setdefault(x, []).append(member)
    return merge(_as_one(variants, len(by_member)) for variants in kinds.values())


def _as_one(variants: Mapping[Finding, Sequence[Member]], members: int) -> Finding:
    first, *_ = variants
    if len(variants[first]) == members:
        return first
    told = (_naming(who, x) for x, who in variants.items())
    places = list(dict.fromkeys(place for x in variants for place in (x.where, *x.also)))
    return replace(
        first,
        message="; ".join(told),
        fix="; ".join(dict.fromkeys(x.fix for x in variants)),
        count=max(len(places), *(x.count for x in variants)),
        also=tuple(places[1 : MAX_PLACES_LISTED + 1]),
    )


def _naming(members: Sequence[Member], finding: Finding) -> str:
    """A finding about the GPU itself may name its architecture already."""
    who, place = f"on {listing([x.label for x in members])}", f"on {finding.where}"
    is_named = finding.where == members[0].target.name and place in finding.message
    return finding.message.replace(place, who, 1) if is_named else f"{who}, {finding.message}"


def with_common_remedies(
    by_member: Mapping[Member, Sequence[Finding]],
    server: Release,
    schemes: Collection[Scheme],
    has_experts: bool,
) -> dict[Member, list[Finding]]:
    """A check knows one GPU, so the scheme that it suggests may fail on the next."""
    targets = architectures(by_member)
    worst = {x: standings(x, targets, server, has_experts)[0] for x in SUGGESTED}
    running = " or ".join(x.name for x, how in worst.items() if how in STANDINGS[:3])
    plain = " or ".join(x.name for x, how in worst.items() if how in STANDINGS[:2])
    native = " or ".join(x.name for x, how in worst.items() if how == "native" and x.inputs)
    unaffected = [x for x, findings in by_member.items() if not has_error(findings)]

    def remedy(finding: Finding, member: Member) -> str:
        own = f"--target {member.target.name} "
        fix = finding.fix.replace(own, f"--target {fleet_name(by_member)} ")
        if finding.code == "scheme-fallback":
            if native:
                return f"for speed, quantize with --scheme {native}, native on every member"
            return "no scheme is native on every member; for speed, make a checkpoint for each"
        if finding.code in _OF_ONE_KERNEL:
            fix = _OF_ONE_KERNEL[finding.code].format(member.label)
            return fix + f", or quantize with --scheme {plain}" * bool(plain)
        if finding.severity != "error":
            return fix
        fixes = [] if finding.code == "scheme-unsupported" else [fix]
        own_worst = (standings(x, [member.target], server, has_experts)[0] for x in schemes)
        is_of_scheme = not fixes or (finding.subject == "server" and "no" in own_worst)
        if running and is_of_scheme and not (fixes and fix.endswith(f"--scheme {running}")):
            fixes.append(f"quantize with --scheme {running}, which every member runs")
        if unaffected:
            fixes.append(f"keep only {listing([x.label for x in unaffected])} in --target")
        return "; or ".join(fixes) or "no scheme runs on every member: make a checkpoint for each"

    return {
        member: [replace(x, fix=remedy(x, member)) for x in findings]
        for member, findings in by_member.items()
    }
