from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qconvert
from qconvert.cli import options
from qconvert.cli.output import check_files, finish
from qconvert.reports.terminal import print_report


def repair(
    checkpoint: Annotated[str, Argument(help="A folder or a Hub id, made by any tool.")],
    target: options.Target,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new folder.")],
    tp: options.RecordedTp = None,
    server: options.Server = None,
    kv_cache: options.KvCache = "auto",
    calibration: options.Calibration = None,
    columns: options.Columns = None,
    samples: options.CalibrationSamples = None,
    seq_len: options.SeqLen = None,
    reference: Annotated[
        str | None,
        Option(help="The original model: to compare with, and to restore what is lost from."),
    ] = None,
    restore_vision: Annotated[
        bool, Option("--restore-vision", help="Take the reference's tower even if none is faulty.")
    ] = False,
    no_reference: options.NoReference = False,
    strict: options.Strict = False,
    no_verify: options.NoVerify = False,
    overwrite: options.Overwrite = False,
    push_to: options.PushTo = None,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Mend a quantized checkpoint into a new folder, then verify it."""
    check_files(junit, html, checkpoint, reference, output)
    report = qconvert.repair(
        checkpoint,
        target=target,
        output=output,
        tp=tp,
        server=server,
        kv_cache=kv_cache,
        calibration=calibration,
        columns=columns,
        samples=samples,
        seq_len=seq_len,
        reference=reference,
        restore_vision=restore_vision,
        no_reference=no_reference,
        strict=strict,
        no_verify=no_verify,
        overwrite=overwrite,
        push_to=push_to,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    finish(report, checkpoint, as_json, junit, html, lambda: print_report(report, verbose))
