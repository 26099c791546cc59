"""The result of `compare`, for people: the pick, the table, the doubts, and how to serve it."""

from collections.abc import Iterator
from shutil import get_terminal_size
from textwrap import fill

from qconvert.reports import serving
from qconvert.reports.accuracy.lines import accuracy_lines, exchange_lines
from qconvert.reports.compare.result import Comparison
from qconvert.reports.compare.table import Table, headline, table_of
from qconvert.reports.figures import cache_trade
from qconvert.reports.terminal import (
    evidence_line,
    how_to_serve,
    labelled,
    print_facts,
    print_findings,
    print_report,
    show,
)
from qconvert.reports.text import printable, table_lines

_WIDEST_TEXT = 100


def print_comparison(result: Comparison, verbose: bool = False) -> None:
    width, table = get_terminal_size().columns, table_of(result)
    judged = next((x for x in result.candidates if x.target), None)
    where = f" for {judged.target}" if judged else ""
    show(f"{result.verdict.upper()}{where}: {headline(result)}\n", result.verdict)
    show("\n".join([*_table_lines(table, width), ""]))
    for text in filter(None, (table.caption, *result.notes)):
        show(f"{_wrapped(text, width)}\n")
    if verbose:
        for path, report in result.reports.items():
            show(f"{path}:")
            print_report(report, verbose)
            show("")
        return
    if result.pick is not None:
        report = result.candidates[result.pick]
        accuracy = labelled("accuracy", accuracy_lines(report.task))
        trade = labelled("cache loss", cache_trade(report))
        print_facts([*accuracy, *serving.capacity_lines(report.capacity), *trade])
        if report.serve_command:
            show(how_to_serve(report))
        print_findings(x for x in report.findings if x.severity != "note")
        if report.task and (lines := list(exchange_lines(report.task, verbose))):
            show("\n".join(lines))
    show("--verbose adds each candidate's own report, with the fix for each finding.")
    if result.pick is not None:
        show(evidence_line(result.candidates[result.pick]))


def _table_lines(table: Table, width: int) -> Iterator[str]:
    """Names that leave the figures no room get lines of their own, and are never cut."""
    names = [printable(x.name).replace("\n", "\\n").replace("\t", "\\t") for x in table.rows]
    figures = [[x.cells[title] for title in table.titles] for x in table.rows]
    whole = [
        [name, x.verdict, *own] for name, x, own in zip(names, table.rows, figures, strict=True)
    ]
    titles, *lines = table_lines(["candidate", "", *table.titles], whole, 2)
    if max(map(len, [titles, *lines])) > width:
        titles, *lines = (f"  {x}" for x in table_lines(table.titles, figures, 0))
        lines = [
            f"{name}{f': {x.verdict}' * bool(x.verdict)}\n{line}"
            for name, x, line in zip(names, table.rows, lines, strict=True)
        ]
    yield titles
    for row, line in zip(table.rows, lines, strict=True):
        yield line
        yield from [_wrapped(row.reason, width, "    ")] * bool(row.reason)


def _wrapped(text: str, width: int, indent: str = "") -> str:
    return fill(
        printable(text),
        min(width, _WIDEST_TEXT),
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
