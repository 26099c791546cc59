"""Pieces of text that every form of report shares."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qconvert.findings import Finding

# Control characters steer terminals, and XML cannot hold them or lone surrogates at all. The marks
# of direction reorder the text around them, and so could make one name or reply read as another.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]"
)
_PLACES_SHOWN = 3


def describe_evidence(kinds: Sequence[str], details: Mapping[str, Any] | None = None) -> str:
    """`details` tell more of some kinds."""
    told = {kind: f" ({x})" for kind, x in (details or {}).items() if x}
    return ", ".join(kind + told.get(kind, "") for kind in kinds) or "none"


def printable(text: str) -> str:
    """Names and replies come from the files, so they must never act as anything but text."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


def table_lines(
    titles: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int
) -> Iterator[str]:
    """Plain text that is never wrapped. Columns after the first `text_columns` align right."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    for row in [titles, *rows]:
        yield "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()


def finding_lines(finding: Finding, verbose: bool = False) -> list[str]:
    places = [finding.where, *finding.also][: None if verbose else _PLACES_SHOWN]
    more = f" and {finding.count - len(places)} more" if finding.count > len(places) else ""
    return [
        f"{finding.severity}[{finding.code}]: {finding.message}",
        f"  --> {', '.join(dict.fromkeys(places))}{more}",
        f"  fix: {finding.fix}",
    ]


def describe_shares(plan: Mapping[str, Any] | None) -> str:
    """Empty unless the weights are in several schemes."""
    shares = (plan or {}).get("shares") or {}
    return ", ".join(f"{x:.1%} {name}" for name, x in shares.items()) if len(shares) > 1 else ""


def describe_trial(trial: Mapping[str, Any]) -> str:
    cache = "an fp8" if trial["kv_cache"] == "fp8" else "a 16-bit"
    made = f"{size(trial['bytes'])} with {cache} cache"
    if trial["kl"] is None:
        return f"{made} gives outputs that are not finite"
    verdict = "under the target" if trial["meets"] else "over the target"
    bound = f"{trial['bound']:.3g}" + " on the bundled probes" * trial.get("is_of_probes", False)
    return f"{made} has KL {trial['kl']:.3g}, or {bound} with the margin: {verdict}"


def search_lines(target: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    """Of a plan's `target_kl`: its outcome, and then each trial. Empty before the search."""
    if not (target and target["trials"]):
        return []
    trials = ((f"trial {at}", describe_trial(x)) for at, x in enumerate(target["trials"], 1))
    return [("target", _outcome(target)), *trials]


def _outcome(target: Mapping[str, Any]) -> str:
    trials = target["trials"]
    count = f"{len(trials)} trial{'s' * (len(trials) > 1)}"
    data = "the calibration data" if target["data"] == "calibration" else "bundled text"
    data = f"{target['samples']} held-out samples of {data}"
    if not (met := target["met"]):
        return f"KL {target['limit']:g} was not met in {count}, on {data}"
    found = f"{met['kl']:.3g} +- {met['stderr']:.2g}"
    return f"KL {target['limit']:g} is met after {count}: {found} on {data}"
