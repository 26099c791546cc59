"""Prints a result, and ends the command with its status."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import typer

from qconvert.reports.files import check_pages, recorded_original, void_pages, write_pages
from qconvert.reports.report import EXIT_STATUS, Report


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def check_files(
    junit: Path | None,
    html: Path | None,
    source: str | None = None,
    reference: str | None = None,
    checkpoint: str | Path | None = None,
) -> None:
    """Before the work. `checkpoint` is the one that is written, or verified."""
    if junit or html:
        originals = [recorded_original(x) for x in (source, checkpoint) if x is not None]
        void_pages(junit, html, [source, reference, *originals])
        check_pages(junit, html, [source, reference, *originals], [checkpoint])


def finish(
    report: Report,
    name: str,
    as_json: bool,
    junit: Path | None,
    html: Path | None,
    print_text: Callable[[], None],
) -> NoReturn:
    write_pages({name: report}, junit, html)
    if as_json:
        print_json(report.to_dict())
    else:
        print_text()
    raise typer.Exit(EXIT_STATUS[report.verdict])
