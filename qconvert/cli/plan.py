import shlex
from typing import Annotated

from typer import Argument, Context

import qconvert
from qconvert.cli import options
from qconvert.cli.output import check_files, finish

_NOT_REPEATED = ("model", "verbose", "as_json", "junit", "html")


def plan(
    context: Context,
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    target: options.Target,
    scheme: options.Scheme = "auto",
    tp: options.Tp = 1,
    server: options.Server = None,
    gpu_memory: options.GpuMemory = None,
    kv_cache: options.KvCache = "auto",
    method: options.Method = "auto",
    tokenizer: options.Tokenizer = None,
    ignore: options.Ignore = None,
    quantize_vision: options.QuantizeVision = False,
    max_size: options.MaxSize = None,
    strict: options.Strict = False,
    device: options.Device = "auto",
    verbose: options.Verbose = False,
    as_json: options.Json = False,
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Say what quantize would do and need. Reads only the config and the tensors' headers."""
    check_files(junit, html, model)
    report = qconvert.plan(
        model,
        target=target,
        scheme=scheme,
        tp=tp,
        server=server,
        gpu_memory=gpu_memory,
        kv_cache=kv_cache,
        method=method,
        tokenizer=tokenizer,
        ignore=ignore or (),
        quantize_vision=quantize_vision,
        max_size=max_size,
        strict=strict,
        device=device,
    )
    from qconvert.reports.plan import print_plan

    command = _as_quantize(context, model)
    finish(report, model, as_json, junit, html, lambda: print_plan(report, command, verbose))


def _as_quantize(context: Context, model: str) -> str:
    words = ["qconvert", "quantize", model]
    for option in context.command.params:
        value = context.params.get(option.name or "")
        if value and value != option.default and option.name not in _NOT_REPEATED:
            for one in value if isinstance(value, list | tuple) else [value]:
                words += [option.opts[0]] if one is True else [option.opts[0], str(one)]
    return shlex.join(words)
