"""The command line: it parses, calls the library and prints.

A command imports what it needs as it runs, so that --help is quick.
"""

import gc
import io
import os
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from qconvert import errors
from qconvert.cli.adapt import adapt
from qconvert.cli.bench import bench
from qconvert.cli.checkpoints import plan, quantize, repair, verify
from qconvert.cli.command import Command
from qconvert.cli.compare import compare
from qconvert.cli.explain import explain
from qconvert.cli.glossary import OVERVIEW, SCHEMES_AND_METHODS
from qconvert.cli.output import print_json
from qconvert.cli.run import run
from qconvert.cli.targets import targets
from qconvert.errors import QconvertError
from qconvert.progress import say
from qconvert.reports.report import REPORT_FORMAT
from qconvert.reports.text import printable
from qconvert.version import __version__

COULD_NOT_RUN = 2

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (quantize, verify, compare, explain, plan, repair, adapt, run, targets, bench):
    _epilog = SCHEMES_AND_METHODS if _command in (quantize, plan) else None
    app.command(cls=Command, epilog=_epilog)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qconvert {__version__}")
        raise typer.Exit


@app.callback(epilog=OVERVIEW)
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantize a Hugging Face model for a target GPU, and verify it before serving."""


def main() -> None:
    gc.set_threshold(100_000)  # by default, a model's 100,000 tensors are walked over and over
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may be in any script, unlike a terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="qconvert")
    except SystemExit as stop:
        if stop.code == COULD_NOT_RUN:  # typer has said what is wrong
            _print_json_error(QconvertError("the command line is not valid", "see stderr"))
        raise
    except Exception as error:  # uncaught, it would exit with 1: "the checkpoint failed"
        _stop(error)


def _stop(error: Exception) -> NoReturn:
    if os.environ.get("QCONVERT_DEBUG"):
        traceback.print_exception(error)
    problem = errors.explain(error)
    say(printable(f"error: {problem.message}\n hint: {problem.hint}"))
    _print_json_error(problem)
    sys.exit(COULD_NOT_RUN)


def _print_json_error(problem: QconvertError) -> None:
    if "--json" in sys.argv[1:]:
        details = {"message": problem.message, "hint": problem.hint}
        print_json({"format": REPORT_FORMAT, "error": details})
