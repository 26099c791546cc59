"""Weighs a row's blame by what the run had switched on, and by what the report's author says."""

from dataclasses import replace

from qconvert.checks.logs.facts import Setup
from qconvert.checks.logs.features import involved, way_around
from qconvert.findings import Blame
from qconvert.rules import LoggedError

# Faults of a kernel or a loader, which another code path may not have.
_AVOIDABLE = (
    "server-fault",
    "server-fault-experts",
    "tensor-shape",
    "toolkit-missing",
    "platform-kernel-refused",
    "attention-unsupported",
)


def weighed(row: LoggedError, setup: Setup, place: str) -> LoggedError:
    """`place` is the error with its innermost frames. The result's `cure` is for this server."""
    cure = row.sglang_cure if setup.server == "sglang" and row.sglang_cure else row.cure
    row = replace(row, cure=cure, sglang_cure=[])
    is_avoidable = row.code in _AVOIDABLE or (row.is_general and row.code == "scheme-unsupported")
    if is_avoidable and not row.served:
        row = _by_features(row, setup, place)
    return _by_claims(row, setup)


def _by_features(row: LoggedError, setup: Setup, place: str) -> LoggedError:
    features = involved(setup.features, place)
    # Neither a library nor a kernel has run while tensors are loaded.
    around = [] if row.shows_in_files else way_around(place, setup.server)
    cure = [row.cure[0], *(x for x in around if x not in row.cure), *row.cure[1:]]
    if not features or "{serve}" in cure[0]:  # that command has none of them
        return replace(row, cure=cure)
    likely = [name for x, name in features.items() if x.is_likely]
    names = " and ".join(f"`{x}`" for x in likely or features.values())
    at = 0 if likely and row.code != "toolkit-missing" else 1
    blame: list[Blame] = [x for x in row.blame if x != "flags"]
    blame.insert(at, "flags")
    cure.insert(at, f"start it without {names}")
    cause = f"{row.cause}; the code that failed depends on {names}, which may be the cause"
    return replace(row, blame=blame, cause=cause, cure=cure)


def _by_claims(row: LoggedError, setup: Setup) -> LoggedError:
    """Files that another release serves are sound. Nobody has tried those that the author made."""
    if "release" in row.blame and setup.works_in and not row.served:
        others: list[Blame] = [x for x in row.blame if x not in ("release", "checkpoint")]
        back = f"use the release that the report says works: `pip install {setup.works_in}`"
        cure = [back, "try the newest: {upgrade}"] if not others else [back, *row.cure]
        return replace(row, blame=["release", *others], cure=cure)
    if setup.is_home_made and row.shows_in_files and row.blame == ["release", "checkpoint"]:
        return replace(row, blame=["checkpoint", "release"], cure=row.cure[::-1])
    return row
