"""The end of `quantize` and `repair`: verify what was written, and record the verdict in it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qconvert import rules
from qconvert.calibration.data.rows import Row
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.output.redaction import store_record
from qconvert.checkpoint.record import read_record
from qconvert.commands.publish import update_card
from qconvert.commands.verify import verify
from qconvert.errors import QconvertError, explain
from qconvert.findings import Finding
from qconvert.options import VerifyOptions, WriteOptions
from qconvert.reports.report import Report, conclude


def passed_on(options: WriteOptions, rows: Sequence[Row]) -> dict[str, Any]:
    """The options of `verify` among those of the command that writes. It pushes for itself.

    The record names the adapter, at the commit that was merged.
    No audio is bundled, so calibration `rows` that have some are what it is verified on.
    """
    shared = options.shared_with(VerifyOptions) | {"static": options.no_verify}
    if any(row.sounds for row in rows) and not options.no_verify:
        shared |= {"data": options.calibration, "columns": options.columns}
    return {key: x for key, x in shared.items() if key not in ("checkpoint", "push_to", "adapter")}


def verify_written(
    folder: Path,
    source_bytes: int,
    notes: Sequence[Finding] = (),
    plan: dict[str, Any] | None = None,
    **settings: Any,
) -> Report:
    """`notes` come from the making. The checkpoint is whole, and stays whatever happens here."""
    record = read_record(locate(folder))
    assert record is not None
    # `quantize` has just read its source, so even a large one from the Hub is at hand.
    is_compared = not (settings.get("no_reference") or settings.get("static"))
    if is_compared and not record.repair and record.source.revision:
        settings.setdefault("reference", str(record.source))
    if members := (plan or {}).get("fleet"):  # the record has only their architectures
        settings.setdefault("target", ",".join(x["name"] for x in members))
    try:
        report = verify(folder, **settings)
    except QconvertError as error:
        message = f"{folder} was written, but not verified: {error.message}"
        raise QconvertError(message, error.hint) from error
    except Exception as error:
        problem = explain(error)
        message = f"the checkpoint was written, but verifying it stopped: {problem.message}"
        fix = f"run `qconvert verify` on it; {problem.hint}"
        crash = rules.finding("verifier-crashed", str(folder), message, fix)
        report = Report(target=record.options.target, tp=record.options.tp, findings=[crash])
        report.checkpoint, report.skipped = str(folder), ["verification: it crashed"]
    report.source = report.source or record.source.for_report()
    if report.sizes:
        report.sizes["source"] = source_bytes
    found = {finding.code for finding in report.findings}
    if new := [note for note in notes if note.code not in found]:
        report.findings += new
        conclude(report, report.verdict == "pass", settings.get("strict", False))
    report.plan = plan
    report.capacity = (plan or {}).get("capacity", report.capacity)  # it knows the very card
    if record.repair:
        errors = [x.message for x in report.findings if x.severity == "error"]
        report.repair = record.repair | {"not_mended": record.repair["not_mended"] or errors}
    record_verdict(folder, report, settings.get("static", False))
    return report


def record_verdict(folder: Path, report: Report, is_static: bool) -> None:
    """In the record and the model card. To pass the static checks alone is no verdict."""
    record = read_record(locate(folder))
    assert record is not None
    if is_static and report.verdict == "pass":
        judged = replace(record, verdict=None, report=None)
    else:  # without the time, so that the same work gives the same checkpoint, file for file
        timeless = report.to_dict() | {"created": None}
        judged = replace(record, verdict=report.verdict, report=timeless)
    update_card(folder, judged)
    store_record(folder, judged, folder.name)
