from typing import Annotated

from typer import Argument, Option

import qconvert
from qconvert.cli import options
from qconvert.cli.output import check_files, finish
from qconvert.reports.terminal import print_report


def verify(
    checkpoint: Annotated[str, Argument(help="A folder or a Hub id, made by any tool.")],
    reference: Annotated[
        str | None, Option(help="The original model; by default the one in qconvert.json.")
    ] = None,
    target: Annotated[str | None, Option(help=options.TARGET_HELP)] = None,
    tp: options.RecordedTp = None,
    server: options.Server = None,
    static: Annotated[
        bool, Option("--static", help="Check the config, headers and scales; run nothing.")
    ] = False,
    no_reference: options.NoReference = False,
    data: Annotated[
        str | None, Option(help="Evaluation text or images in place of the bundled probes.")
    ] = None,
    columns: options.Columns = None,
    samples: Annotated[int | None, Option(help="Evaluate on this many rows; 8 by default.")] = None,
    seq_len: options.SeqLen = None,
    kv_cache_dtype: Annotated[
        str, Option(help="As for vLLM: auto, fp8, fp8_e4m3, fp8_e5m2, bfloat16 or float16.")
    ] = "auto",
    dtype: Annotated[str, Option(help="As for vLLM: auto, bfloat16, float16 or float32.")] = "auto",
    endpoint: options.Endpoint = None,
    max_kl: options.MaxKl = None,
    strict: options.Strict = False,
    require_native: options.RequireNative = False,
    push_to: options.PushTo = None,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Run a checkpoint beside its original, and say what is wrong, where, and what to do."""
    check_files(junit, html, reference=reference, checkpoint=checkpoint)
    report = qconvert.verify(
        checkpoint,
        reference=reference,
        target=target,
        tp=tp,
        server=server,
        static=static,
        no_reference=no_reference,
        data=data,
        columns=columns,
        samples=samples,
        seq_len=seq_len,
        kv_cache_dtype=kv_cache_dtype,
        dtype=dtype,
        endpoint=endpoint,
        max_kl=max_kl,
        strict=strict,
        require_native=require_native,
        push_to=push_to,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    finish(report, checkpoint, as_json, junit, html, lambda: print_report(report, verbose))
