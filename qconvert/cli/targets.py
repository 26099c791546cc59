from typing import Annotated

from typer import Option

from qconvert.cli.flags import Json
from qconvert.cli.output import print_json


def targets(
    target: Annotated[
        str | None,
        Option(
            help="Give the details of one GPU: sm120, h100, mi300x, cpu, or auto. "
            "For a list, h100,a100, also what all of them run."
        ),
    ] = None,
    server: Annotated[
        str | None,
        Option(help="The server, such as vllm==0.9.1 or sglang; by default the newest vLLM."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print what each GPU runs natively, by fallback, with a flag or not at all."""
    from qconvert.commands.device import resolve_fleet
    from qconvert.reports.targets import print_details, print_overview, targets_document
    from qconvert.servers.versions import parse_server
    from qconvert.targets.fleet import architectures
    from qconvert.targets.gpus import TARGETS

    chosen = (
        list(TARGETS.values()) if target is None else architectures(resolve_fleet(target, "auto"))
    )
    is_fleet = target is not None and len(chosen) > 1
    document = targets_document(chosen, parse_server(server), is_fleet)
    if as_json:
        print_json(document)
    elif target is None:
        print_overview(document)
    else:
        print_details(document)
