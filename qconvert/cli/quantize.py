from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qconvert
from qconvert.cli import options
from qconvert.cli.output import check_files, finish
from qconvert.reports.terminal import print_report


def quantize(
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    target: options.Target,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="By default ./NAME-SCHEME-TARGET."),
    ] = None,
    scheme: options.Scheme = "auto",
    tp: options.Tp = 1,
    server: options.Server = None,
    gpu_memory: options.GpuMemory = None,
    kv_cache: options.KvCache = "auto",
    method: options.Method = "auto",
    calibration: options.Calibration = None,
    columns: options.Columns = None,
    samples: options.CalibrationSamples = None,
    seq_len: options.SeqLen = None,
    tokenizer: options.Tokenizer = None,
    ignore: options.Ignore = None,
    quantize_vision: options.QuantizeVision = False,
    max_size: options.MaxSize = None,
    max_kl: options.MaxKl = None,
    strict: options.Strict = False,
    require_native: options.RequireNative = False,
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
    """Quantize a model for a target GPU, then verify what was written."""
    check_files(junit, html, model, checkpoint=output)
    report = qconvert.quantize(
        model,
        target=target,
        output=output,
        scheme=scheme,
        tp=tp,
        server=server,
        gpu_memory=gpu_memory,
        kv_cache=kv_cache,
        method=method,
        calibration=calibration,
        columns=columns,
        samples=samples,
        seq_len=seq_len,
        tokenizer=tokenizer,
        ignore=ignore or (),
        quantize_vision=quantize_vision,
        max_size=max_size,
        max_kl=max_kl,
        strict=strict,
        require_native=require_native,
        no_verify=no_verify,
        overwrite=overwrite,
        push_to=push_to,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    finish(report, model, as_json, junit, html, lambda: print_report(report, verbose))
