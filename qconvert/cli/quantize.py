from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qconvert
from qconvert.cli import options
from qconvert.cli.output import finish


def quantize(
    model: Annotated[str, Argument(help="A folder, or a Hub id: org/name or org/name@revision.")],
    target: Annotated[str, Option(help=options.TARGET_HELP)],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="By default ./NAME-SCHEME-TARGET."),
    ] = None,
    scheme: Annotated[
        str, Option(help="auto, int8, fp8-dynamic, nvfp4, nvfp4a16 or fp8-block.")
    ] = "auto",
    tp: Annotated[int, Option(help="The tensor-parallel size to be served.")] = 1,
    kv_cache: Annotated[
        str, Option(help="fp8 (calibrated scales), none, or auto: fp8 where the target serves it.")
    ] = "auto",
    method: Annotated[str, Option(help="auto or nearest.")] = "auto",
    calibration: Annotated[
        str | None,
        Option(help="A .jsonl, .json, .txt, .csv or .parquet file, a folder or a Hub data set."),
    ] = None,
    samples: Annotated[
        int | None, Option(help="Calibrate on this many rows; 48 by default.")
    ] = None,
    seq_len: options.SeqLen = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Modules to leave in 16 bits: a name, a glob or re:REGEX."),
    ] = None,
    max_kl: options.MaxKl = None,
    strict: options.Strict = False,
    require_native: options.RequireNative = False,
    no_verify: Annotated[
        bool, Option("--no-verify", help="Do not run the result; only check its files.")
    ] = False,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
    junit: options.Junit = None,
) -> None:
    """Quantize a model for a target GPU, then verify what was written."""
    report = qconvert.quantize(
        model,
        target=target,
        output=output,
        scheme=scheme,
        tp=tp,
        kv_cache=kv_cache,
        method=method,
        calibration=calibration,
        samples=samples,
        seq_len=seq_len,
        ignore=ignore or (),
        max_kl=max_kl,
        strict=strict,
        require_native=require_native,
        no_verify=no_verify,
        overwrite=overwrite,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    finish(report, model, as_json, junit)
