"""The commands that end in one report on one checkpoint: plan, quantize, verify and repair."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import typer

import qconvert
from qconvert import options
from qconvert.cli.flags import Json, Verbose, with_flags
from qconvert.cli.output import print_json
from qconvert.reports.report import EXIT_STATUS, Report


@with_flags(options.PlanOptions, options.PageOptions)
def plan(*, verbose: Verbose = False, as_json: Json = False, **given: Any) -> None:
    """Say what quantize would do and need. Reads only the config and the tensors' headers."""
    report = _report(qconvert.plan, given, given["model"], None)
    _finish(report, as_json, verbose, _next_command(report.plan, given) if report.plan else None)


def _next_command(plan: dict[str, Any], given: dict[str, Any]) -> str:
    """The one that carries the plan out, or that measures a model that is served as it is."""
    values = options.PlanOptions(**given).changed()
    if not plan["is_written"]:
        kept = values.keys() & options.VerifyOptions.declared().keys() - {"columns"}
        values = {key: x for key, x in values.items() if key in kept}
        return options.command_line("verify", given["model"], values)
    if values.pop("quantization", None):
        values["kv_cache"] = plan["kv_cache"]
    return options.command_line("quantize", given["model"], values)


@with_flags(options.QuantizeOptions, options.PageOptions)
def quantize(*, verbose: Verbose = False, as_json: Json = False, **given: Any) -> None:
    """Quantize a model for a target GPU, then verify what was written."""
    _finish(_report(qconvert.quantize, given, given["model"], given["output"]), as_json, verbose)


@with_flags(options.VerifyOptions, options.PageOptions)
def verify(*, verbose: Verbose = False, as_json: Json = False, **given: Any) -> None:
    """Run a checkpoint beside its original, and say what is wrong, where, and what to do."""
    _finish(_report(qconvert.verify, given, None, given["checkpoint"]), as_json, verbose)


@with_flags(options.RepairOptions, options.PageOptions)
def repair(*, verbose: Verbose = False, as_json: Json = False, **given: Any) -> None:
    """Repair a quantized checkpoint into a new folder, then verify it."""
    _finish(_report(qconvert.repair, given, given["checkpoint"], given["output"]), as_json, verbose)


def _report(
    function: Callable[..., Report],
    given: dict[str, Any],
    source: str | None,
    checkpoint: str | Path | None,
) -> Report:
    """`checkpoint` is written, or verified."""
    from qconvert.reports.files import write_pages

    junit, html = take_pages(given, source, [checkpoint])
    report = function(**given)
    write_pages({str(source or checkpoint): report}, junit, html)
    return report


def take_pages(
    given: dict[str, Any], source: str | None, checkpoints: Sequence[str | Path | None]
) -> tuple[Path | None, Path | None]:
    """Takes `--junit` and `--html` out of `given`, and makes sure that they may be written."""
    from qconvert.reports.files import check_pages, recorded_original, void_pages

    junit, html = given.pop("junit"), given.pop("html")
    if junit or html:
        originals = [recorded_original(x) for x in (source, *checkpoints) if x is not None]
        read = [source, given.get("reference"), given.get("adapter"), *originals]
        void_pages(junit, html, read)
        check_pages(junit, html, read, checkpoints)
    return junit, html


def _finish(report: Report, as_json: bool, verbose: bool, planned: str | None = None) -> NoReturn:
    """`planned` is the command that carries a plan out."""
    if as_json:
        print_json(report.to_dict())
    elif planned:
        from qconvert.reports.plan import print_plan

        print_plan(report, planned, verbose)
    else:
        from qconvert.reports.terminal import print_report

        print_report(report, verbose)
    raise typer.Exit(EXIT_STATUS[report.verdict])
