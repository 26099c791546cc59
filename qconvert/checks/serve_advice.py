"""The serve command, and the releases that it is for. Neither may go against a warning.

No list says which warning is about which flag. A warning is about a flag if it is gone once the
flag is, so each flag is tried another way, and a new rule needs nothing here.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from qconvert.checks.compatibility import doubts, oldest_server
from qconvert.checks.start import Start
from qconvert.checks.static.kv_cache import check_kv_scales
from qconvert.options import flag
from qconvert.reports.report import Report
from qconvert.servers.base import Launch, Release
from qconvert.servers.faults import check_faults
from qconvert.servers.interface import server_of, tables_of
from qconvert.servers.versions import parse_server

# These ask for a flag, and speak against none.
_FOR_A_FLAG = ("kv-flag-needed", "server-flag-needed", "tower-unsplit", "kv-scale-unused")
_OF_LOSS = {"loss-large", "answer-flipped"}


def advise(report: Report, asked: Start, without_audio: bool) -> None:
    """Fills in `serve_command` and `serve_terms`, once the report has all its findings."""
    start, changed = asked, {}
    if any(x.severity == "warning" for x in report.findings):
        for name, value in _other_ways(asked):
            other = replace(start, **{name: value})
            if codes := _settled(report, start, other, name):
                start, changed[name] = other, codes
    launch = start.launch(without_audio)
    cache = start.served_cache
    if start.needs_cache_flag and (codes := _lost_to(report, "kv_cache_dtype")):
        launch, cache = replace(launch, kv_cache_dtype="auto"), start.served_dtype
        changed["kv_cache_dtype"] = codes
    oldest = parse_server(report.oldest_server) if report.oldest_server else None
    if changed and start.target:
        oldest = oldest_server(start.candidate, start.target, start.tp)
    is_doubted = bool(doubts(start.findings))
    first = _first_to_take(launch, start, oldest) if oldest else None
    is_open_ended = first is not None and (is_doubted or first <= start.release)
    release = first if is_open_ended else start.release if oldest and not is_doubted else None
    report.serve_command = server_of(start.release).serve_command(launch)
    report.serve_terms = {
        "release": release and str(release),
        "or_later": is_open_ended,
        "is_doubted": is_doubted and not release,
        "kv_cache_dtype": cache,
        "changed": [
            {"flag": flag(x), "asked": getattr(asked, x), "given": getattr(launch, x), "for": codes}
            for x, codes in changed.items()
        ],
    }


def _other_ways(asked: Start) -> Iterator[tuple[str, Any]]:
    """Each goes towards 16 bits, where nothing is lost that the checkpoint had."""
    if asked.served_dtype == "float16":
        yield "dtype", "bfloat16"
    if asked.kv_cache_dtype != "auto":
        yield "kv_cache_dtype", "auto"
    if asked.served_cache.startswith("fp8") and not asked.needs_cache_flag:
        plain = "float16" if asked.served_dtype == "float16" else "bfloat16"
        if plain in tables_of(asked.release).caches.plain:
            yield "kv_cache_dtype", plain
    if asked.quantization:
        yield "quantization", None


def _settled(report: Report, start: Start, other: Start, name: str) -> list[str]:
    """The codes of the warnings that the other way ends, unless it brings one of its own."""
    before, after = _problems(start), _problems(other)
    if after - before:
        return []
    codes = {code for code, _ in before - after}
    if name == "dtype":
        codes |= _warnings(report) & {"fp16-overflow"}
    elif _rounds(start, name) and not _rounds(other, name):
        codes |= {*_lost_to(report, name)}
    return sorted(codes)


def _problems(start: Start) -> set[tuple[str, str]]:
    assert start.contents
    found = [*start.findings, *check_kv_scales(start.contents, start.kv_cache_dtype)]
    return {(x.code, x.where) for x in found if x.severity != "note" and x.code not in _FOR_A_FLAG}


def _rounds(start: Start, name: str) -> bool:
    if name == "quantization":
        return bool(start.contents and start.contents.is_online)
    return start.served_cache.startswith("fp8")


def _lost_to(report: Report, name: str) -> list[str]:
    """The warnings of a loss that was measured, if this flag is its largest cause."""
    causes = report.breakdown.get("causes") or {}
    is_cache = not report.schemes or max(causes, key=causes.__getitem__, default="") == "kv_cache"
    return sorted(_warnings(report) & _OF_LOSS) if is_cache == (name == "kv_cache_dtype") else []


def _warnings(report: Report) -> set[str]:
    return {x.code for x in report.findings if x.severity == "warning"}


def _first_to_take(launch: Launch, start: Start, oldest: Release) -> Release | None:
    """From this release on, each needs this very command, and none is suspected to fail."""
    needs = start.needs(start.release)

    def takes(release: Release) -> bool:
        found = list(check_faults(replace(served, server=release)))
        lacks_flag = launch.kv_cache_dtype == "auto" and any(
            x.code == "kv-flag-needed" for x in found
        )
        return not (doubts(found) or lacks_flag) and start.needs(release) == needs

    served = replace(start.candidate.served, target=start.target)
    known = [x for x in tables_of(start.release).releases if x >= oldest]
    return min(takewhile(takes, reversed(known)), default=None)


def common_terms(each: Sequence[Mapping[str, Any] | None]) -> dict[str, Any] | None:
    """Those that hold for all the members of a fleet."""
    terms = [x for x in each if x]
    if len(terms) < len(each):
        return None
    releases = {x["release"] for x in terms}
    is_open_ended = all(x["or_later"] for x in terms)
    is_shared = is_open_ended or (len(releases) == 1 and None not in releases)
    changed = [change for x in terms for change in x["changed"]]
    caches = {x["kv_cache_dtype"] for x in terms}
    return {
        "release": str(max(map(parse_server, releases))) if is_shared else None,
        "or_later": is_open_ended,
        "is_doubted": any(x["is_doubted"] for x in terms),
        "kv_cache_dtype": caches.pop() if len(caches) == 1 else None,
        "changed": [x for at, x in enumerate(changed) if x not in changed[:at]],
    }
