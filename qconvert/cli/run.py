from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import qconvert
from qconvert.cli import options
from qconvert.cli.output import print_json, write_files
from qconvert.reports.summary import print_summary


def run(
    recipes: Annotated[list[Path], Argument(help="YAML recipes, or folders of them.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Holds a folder for each job.")
    ] = Path("qconvert-runs"),
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Quantize and verify each job of some recipes, going on past any that fails."""
    summary = qconvert.run(
        recipes,
        output=output,
        overwrite=overwrite,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    write_files(summary.reports, junit, html)
    if as_json:
        print_json(summary.to_dict())
    else:
        print_summary(summary)
    raise Exit(0 if summary.verdict == "pass" else 1)
