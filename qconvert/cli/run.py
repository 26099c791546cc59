import sys
from pathlib import Path
from typing import Annotated
from uuid import uuid4

from typer import Argument, Exit, Option

import qconvert
from qconvert.cli import options
from qconvert.cli.output import print_json
from qconvert.reports import github
from qconvert.reports.summary import Summary, print_summary


def _print_schema(asked: bool) -> None:
    if asked:
        from qconvert.batch.recipe import json_schema

        print_json(json_schema())
        raise Exit


def run(
    recipes: Annotated[list[Path], Argument(help="YAML recipes, or folders of them.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Holds a folder for each job.")
    ] = Path("qconvert-runs"),
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a key of the recipes for this run, such as model=runs/checkpoint-600.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the jobs and their plans; write nothing.")
    ] = False,
    baseline: Annotated[
        Path | None,
        Option(metavar="FILE", help="An earlier summary.json: fail a job that has become worse."),
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the jobs over this Ray cluster.")
    ] = None,
    push_to: Annotated[
        str | None,
        Option(
            metavar="REPO", help="Upload each checkpoint that passes: OWNER, or OWNER/{name}-x."
        ),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Do every job anew, even if nothing has changed.")
    ] = False,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
    junit: options.Junit = None,
    html: options.Html = None,
    schema: Annotated[
        bool,
        Option(
            "--schema", callback=_print_schema, is_eager=True, help="Print recipes' JSON Schema."
        ),
    ] = False,
) -> None:
    """Quantize and verify what has changed in some recipes, going on past any job that fails."""
    summary = qconvert.run(
        recipes,
        output=output,
        overrides=overrides or (),
        dry_run=dry_run,
        baseline=baseline,
        ray=ray,
        push_to=push_to,
        overwrite=overwrite,
        device=device,
        trust_remote_code=trust_remote_code,
        junit=junit,
        html=html,
    )
    if as_json:
        print_json(summary.to_dict())
    elif github.is_in_actions():
        _print_as_text(summary, verbose)
    else:
        print_summary(summary, verbose)
    if github.is_in_actions():
        for line in github.annotations(summary):  # the runner reads both streams
            print(line, file=sys.stderr if as_json else sys.stdout)
        github.add_step_summary(summary)
    raise Exit(0 if summary.verdict == "pass" else 1)


def _print_as_text(summary: Summary, verbose: bool) -> None:
    """Messages quote the checkpoint's files, and the runner would obey commands in them."""
    token = uuid4().hex
    print(f"::stop-commands::{token}")
    print_summary(summary, verbose)
    print(f"::{token}::")
