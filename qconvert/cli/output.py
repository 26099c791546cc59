"""Prints a result, and ends the command with its status."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import typer

from qconvert.reports.junit import write_junit
from qconvert.reports.report import EXIT_STATUS, Report
from qconvert.reports.terminal import print_report, show


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def finish(
    report: Report, name: str, as_json: bool, junit: Path | None, with_plan: bool = False
) -> NoReturn:
    if junit:
        write_junit(junit, {name: report})
    if as_json:
        print_json(report.to_dict())
    else:
        if with_plan and report.plan:
            from qconvert.reports.plan import describe_plan

            show(f"{describe_plan(report.plan)}\n")
        print_report(report)
    raise typer.Exit(EXIT_STATUS[report.verdict])
