from typing import Any

import typer

import qconvert
from qconvert import options
from qconvert.cli.flags import Json, Verbose, with_flags
from qconvert.cli.output import print_json

_NOT_RECOGNISED = 3


@with_flags(options.ExplainOptions)
def explain(*, verbose: Verbose = False, as_json: Json = False, **given: Any) -> None:
    """Read a server's log or a bug report: what failed, whose fault it is, and what to type."""
    from qconvert.reports.explanation import print_explanation

    explanation = qconvert.explain(**given)
    if as_json:
        print_json(explanation.to_dict())
    else:
        print_explanation(explanation, verbose)
    raise typer.Exit(0 if explanation.findings else _NOT_RECOGNISED)
