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


def write_files(reports: Mapping[str, Report], junit: Path | None, html: Path | None) -> None:
    if junit:
        write_junit(junit, reports)
    if html:
        from qconvert.reports.html import write_html

        write_html(html, reports)


def finish(
    report: Report,
    name: str,
    as_json: bool,
    junit: Path | None,
    html: Path | None = None,
    with_plan: bool = False,
) -> NoReturn:
    write_files({name: report}, junit, html)
    if as_json:
        print_json(report.to_dict())
    else:
        if with_plan and report.plan:
            from qconvert.reports.plan import describe_plan

            show(f"{describe_plan(report.plan)}\n")
        print_report(report)
    raise typer.Exit(EXIT_STATUS[report.verdict])
