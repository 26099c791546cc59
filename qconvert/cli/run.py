import sys
from typing import Annotated, Any
from uuid import uuid4

from typer import Exit, Option

import qconvert
from qconvert.cli.flags import Json, Verbose, with_flags
from qconvert.cli.output import print_json
from qconvert.options import RunOptions


def _print_schema(asked: bool) -> None:
    if asked:
        from qconvert.batch.recipe import json_schema

        print_json(json_schema())
        raise Exit


@with_flags(RunOptions)
def run(
    *,
    verbose: Verbose = False,
    as_json: Json = False,
    schema: Annotated[
        bool,
        Option(
            "--schema", callback=_print_schema, is_eager=True, help="Print recipes' JSON Schema."
        ),
    ] = False,
    **given: Any,
) -> None:
    """Quantize and verify what has changed in some recipes, going on past any job that fails."""
    from qconvert.reports import github
    from qconvert.reports.summary import print_summary

    summary = qconvert.run(**given)
    if as_json:
        print_json(summary.to_dict())
    elif github.is_in_actions():
        # Messages quote the checkpoint's files, and the runner would obey commands in them.
        print(f"::stop-commands::{(token := uuid4().hex)}")
        print_summary(summary, verbose)
        print(f"::{token}::")
    else:
        print_summary(summary, verbose)
    if github.is_in_actions():
        for line in github.annotations(summary):  # the runner reads both streams
            print(line, file=sys.stderr if as_json else sys.stdout)
        github.add_step_summary(summary)
    raise Exit(0 if summary.verdict == "pass" else 1)
