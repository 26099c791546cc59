"""Verifying for a fleet: members that compute alike share a run, and all share one report."""

from collections.abc import Callable, Hashable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Generic, TypeVar

from qconvert.checks.contents import Contents
from qconvert.checks.serve_advice import common_terms
from qconvert.planning.servability import member_kernels
from qconvert.progress import say
from qconvert.reports.report import Report, conclude
from qconvert.servers.deployment import Deployment
from qconvert.servers.fleet import combined, with_common_remedies
from qconvert.servers.versions import parse_server
from qconvert.targets.fleet import Member, fleet_name, listing

T = TypeVar("T")

_APPENDED = ("findings", "skipped")
_OF_A_MEMBER = (
    *("target", "verdict", "dtype", "kv_cache_dtype", "execution", "metrics", "skipped"),
    *("oldest_server", "serve_command", "serve_terms", "task"),
)
_VERDICTS = ("pass", "incomplete", "fail")


@dataclass
class SharedRuns(Generic[T]):
    """For each arithmetic: the member that ran it, what that added to its report, the result."""

    _done: dict[Hashable, tuple[str | None, dict[str, Any], T]] = field(default_factory=dict)

    def once(self, arithmetic: Hashable, report: Report, run: Callable[[], T]) -> T:
        """`run` fills in `report`. A later member with the same arithmetic gets a copy of that."""
        if arithmetic not in self._done:
            before = deepcopy(vars(report))
            result = run()
            changed = {key: x for key, x in vars(report).items() if x != before[key]}
            changed |= {key: getattr(report, key)[len(before[key]) :] for key in _APPENDED}
            self._done[arithmetic] = report.target, deepcopy(changed), result
            return result
        first, changed, result = self._done[arithmetic]
        say(f"{report.target} computes as {first} does, so that run judges both.")
        for key, value in deepcopy(changed).items():
            setattr(report, key, getattr(report, key) + value if key in _APPENDED else value)
        report.execution["native"] = False  # this machine is at most the first
        return result


def worst_member(reports: Mapping[Member, Report]) -> Member:
    """Of those that were run, if any was: by the verdict, and then by the loss."""

    def badness(member: Member) -> tuple[float, ...]:
        verdict, metrics = reports[member].verdict, reports[member].metrics
        losses = (metrics.get(x, 0) for x in ("kl_mean", "score_error", "perplexity"))
        was_run = bool(reports[member].execution["device"])
        return was_run, _VERDICTS.index(verdict), -metrics.get("cosine_mean", 1), *losses

    return max(reports, key=badness)


def fleet_report(
    reports: Mapping[Member, Report], contents: Contents | None, strict: bool
) -> Report:
    """From each member's concluded report. Its figures are those of the worst member."""
    worst = reports[worst_member(reports)]
    server, own = parse_server(worst.server), list(reports.values())
    schemes = set(contents.schemes.values()) if contents else set()
    has_experts = bool(contents and contents.layout.experts)
    found = {member: x.findings for member, x in reports.items()}
    findings = with_common_remedies(found, server, schemes, has_experts)

    def entry(member: Member) -> dict[str, Any]:
        deployment = Deployment(member.target, server, worst.tp, False)
        kernels = member_kernels(contents.layout, contents.schemes, deployment) if contents else []
        copied = {key: deepcopy(getattr(reports[member], key)) for key in _OF_A_MEMBER}
        told = list(map(asdict, findings[member]))
        copied["samples"] = deepcopy(reports[member].breakdown.get("samples", []))
        return {"name": member.name, **copied, "kernels": kernels, "findings": told}

    oldest = [x.oldest_server for x in own]
    report = replace(
        worst,
        target=fleet_name(reports),
        execution=worst.execution | {"native": False},  # no machine is every member
        findings=combined(findings),
        skipped=_skipped(reports),
        serve_command=max(own, key=_caution).serve_command,
        serve_terms=common_terms([x.serve_terms for x in own]),
        oldest_server=str(max(map(parse_server, oldest))) if all(oldest) else None,
        fleet=list(map(entry, reports)),
        capacity=[x for each in {x.target: x for x in own}.values() for x in each.capacity],
    )
    return conclude(report, all(x.verdict != "incomplete" for x in own), strict)


def _caution(report: Report) -> tuple[int, int]:
    """Of commands that differ, one that heeds a warning, or else has a flag too many, is safest."""
    return len((report.serve_terms or {}).get("changed", ())), len(report.serve_command or "")


def _skipped(reports: Mapping[Member, Report]) -> list[str]:
    who: dict[str, list[str]] = {}
    for member, report in reports.items():
        for what in dict.fromkeys(report.skipped):
            who.setdefault(what, []).append(member.label)
    return [x if len(who[x]) == len(reports) else f"for {listing(who[x])}, {x}" for x in who]
