from typing import Any

import typer

import qconvert
from qconvert import options
from qconvert.cli.checkpoints import take_pages
from qconvert.cli.flags import Json, Verbose, with_flags
from qconvert.cli.output import print_json
from qconvert.reports.report import EXIT_STATUS


@with_flags(options.CompareOptions, options.PageOptions)
def compare(*, verbose: Verbose = False, as_json: Json = False, **given: Any) -> None:
    """Judge several checkpoints of one model on the same tokens, and recommend one."""
    from qconvert.reports.compare.terminal import print_comparison
    from qconvert.reports.files import write_pages

    junit, html = take_pages(given, None, given["checkpoints"])
    result = qconvert.compare(**given)
    write_pages(result.reports, junit, html, result.created, result)
    if as_json:
        print_json(result.to_dict())
    else:
        print_comparison(result, verbose)
    raise typer.Exit(EXIT_STATUS[result.verdict])
