"""Weighs a row's blame, where it has several, by what the report's author says."""

from dataclasses import replace

from qconvert.checks.logs.facts import Setup
from qconvert.findings import Blame
from qconvert.rules import LoggedError


def weighed(row: LoggedError, setup: Setup) -> LoggedError:
    """Files that another release serves are sound. Nobody has tried those that the author made."""
    if "release" in row.blame and setup.works_in and not row.served:
        others: list[Blame] = [x for x in row.blame if x not in ("release", "checkpoint")]
        back = f"use the release that the report says works: `pip install {setup.works_in}`"
        cure = [back, "try the newest: {upgrade}"] if not others else [back, *row.cure]
        sglang_cure = [back, *row.sglang_cure] if others and row.sglang_cure else []
        return replace(row, blame=["release", *others], cure=cure, sglang_cure=sglang_cure)
    if setup.is_home_made and row.shows_in_files and row.blame == ["release", "checkpoint"]:
        return replace(row, blame=["checkpoint", "release"], cure=row.cure[::-1])
    return row
