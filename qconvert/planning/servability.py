"""Whether vLLM can serve given schemes and shapes on a target: for plans and checkpoints."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from qconvert.findings import Finding, has_error
from qconvert.formats.schemes import FP8_BLOCK, NVFP4_GROUP, SCHEMES, Scheme
from qconvert.layout.model import WIDTH_KEY, Layout, Linear
from qconvert.layout.ranks import RankMatrix, heads_divide, rank_matrix
from qconvert.targets.gpus import Target
from qconvert.targets.serving import VLLM_VERSION, ServingKernel, serving_kernel

_LARGEST_TP = 64
_CANNOT_PAD = "padding cannot mend this: choose another --scheme or --tp"


@dataclass(frozen=True)
class Deployment:
    target: Target
    tp: int
    fp8_kv: bool
    per_head_kv: bool = False


def check_servable(
    layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> Iterator[Finding]:
    """`schemes` holds the quantized modules."""
    target, tp = deployment.target, deployment.tp
    for scheme in dict.fromkeys(schemes.values()):
        yield from _check_kernel(scheme, target)
    if deployment.fp8_kv:
        yield from _check_kv_cache(target)
    if deployment.per_head_kv and not target.per_head_kv:
        message = f"KV scales for each head need FlashAttention 3, which {target.name} lacks"
        fix = "quantize again with --kv-cache fp8, which writes one scale for each layer"
        yield Finding("kv-cache-unsupported", "error", target.name, message, fix)
    split_faults = list(check_split(layout, schemes, tp))
    yield from split_faults or _check_shapes(layout, schemes, target, tp)


def check_split(layout: Layout, schemes: Mapping[str, Scheme], tp: int) -> Iterator[Finding]:
    """What forbids this tp on every target."""
    pad = f"quantize with --tp {tp}, which pads the MLP"
    if not heads_divide(layout, tp):
        sizes = [str(size) for size in range(1, _LARGEST_TP + 1) if heads_divide(layout, size)]
        heads = f"{layout.heads} attention heads and {layout.kv_heads} KV heads"
        message = f"{heads} cannot be split over {tp} ranks"
        fix = f"use --tp {' or '.join(sizes)}"
        yield Finding("tp-indivisible", "error", "num_attention_heads", message, fix)
        return
    if layout.width % tp:
        message = f"the MLP width {layout.width} cannot be split over {tp} ranks"
        yield Finding("tp-indivisible", "error", WIDTH_KEY, message, pad)
        return
    for name, group in layout.fused_groups().items():
        scheme = schemes.get(group[0].name)
        matrix = rank_matrix(layout, group, tp)
        if scheme and (size := _cut_scale_group(matrix, group[0], scheme, tp)):
            shape = f"{' + '.join(map(str, matrix.parts))} x {matrix.columns}"
            message = (
                f"{name} is {shape} on each rank at tp {tp}, which cuts through one of "
                f"{scheme.name}'s groups of {size}"
            )
            fix = pad if group[0].role.width == "mlp" else _CANNOT_PAD
            yield Finding("shape-unsupported", "error", name, message, fix)


def _cut_scale_group(matrix: RankMatrix, first: Linear, scheme: Scheme, tp: int) -> int | None:
    """Weights that share a scale cannot lie on two ranks, nor in two projections."""
    if scheme.storage == "nvfp4":
        return NVFP4_GROUP if matrix.columns % NVFP4_GROUP else None
    if scheme.storage != "fp8-block":
        return None
    if first.role.split == "columns":
        cuts: tuple[int, ...] = (matrix.columns,) if tp > 1 else ()
    else:
        cuts = matrix.parts if tp > 1 else matrix.parts[:-1]
    return FP8_BLOCK if any(size % FP8_BLOCK for size in cuts) else None


def aligned_width(width: int, multiple: int, tp: int) -> int:
    return width + -width % (multiple * tp)


def _native_schemes(target: Target) -> str:
    kernels = {name: serving_kernel(scheme, target) for name, scheme in SCHEMES.items()}
    return " or ".join(
        name
        for name, kernel in kernels.items()
        if kernel and kernel.mode == "native" and not kernel.server_flags and not kernel.unconfirmed
    )


def _check_kernel(scheme: Scheme, target: Target) -> Iterator[Finding]:
    kernel = serving_kernel(scheme, target)
    pair = f"{scheme.name} on {target.name}"
    alternative = f"quantize with --scheme {_native_schemes(target)}"
    if kernel is None:
        message = f"vLLM {VLLM_VERSION} has no kernel for {pair}"
        yield Finding("scheme-unsupported", "error", target.name, message, alternative)
    elif kernel.server_flags:
        flags = " ".join(kernel.server_flags)
        message = f"vLLM's default kernel fails for {pair}: the server needs `{flags}`"
        fix = f"start vLLM with `{flags}`, or {alternative}"
        yield Finding("server-flag-needed", "warning", target.name, message, fix, "server")
    elif kernel.unconfirmed:
        message = f"{pair} may not run: {kernel.unconfirmed}"
        yield Finding("scheme-unconfirmed", "warning", target.name, message, alternative)
    elif kernel.mode != "native" and not scheme.gemm.endswith("weight-only"):
        message = f"{pair} saves memory but not arithmetic: it runs {kernel.mode} ({kernel.name})"
        yield Finding(
            "scheme-fallback", "warning", target.name, message, f"for speed, {alternative}"
        )


def _check_kv_cache(target: Target) -> Iterator[Finding]:
    sixteen_bit = "bfloat16" if target.has_bf16 else "float16"
    fix = f"quantize with --kv-cache none, or serve with --kv-cache-dtype {sixteen_bit}"
    if target.fp8_kv == "no":
        message = f"vLLM has no fp8 KV cache on {target.name}, and fails at start-up"
        yield Finding("kv-cache-unsupported", "error", target.name, message, fix)
    elif target.fp8_kv == "unconfirmed":
        message = f"vLLM's fp8 KV cache is not known to run on every {target.name} machine"
        yield Finding("kv-cache-unsupported", "warning", target.name, message, fix)


def _check_shapes(
    layout: Layout, schemes: Mapping[str, Scheme], target: Target, tp: int
) -> Iterator[Finding]:
    for name, group in layout.fused_groups().items():
        scheme = schemes.get(group[0].name)
        kernel = serving_kernel(scheme, target) if scheme else None
        if not scheme or not kernel:
            continue
        matrix = rank_matrix(layout, group, tp)
        seen = f"{name} is {matrix.rows} x {matrix.columns} on each rank at tp {tp}"
        padded = aligned_width(layout.width, kernel.prefers, tp)
        paddable = group[0].role.width == "mlp" and padded != layout.width
        pad = f"quantize with --target {target.name} --tp {tp}, which pads the MLP to {padded}"
        if need := _unmet_need(matrix, kernel):
            message = f"{seen}, and {scheme.name} on {target.name} needs {need}"
            fix = pad if paddable else _CANNOT_PAD
            yield Finding("shape-unsupported", "error", name, message, fix)
        elif paddable and group[0].role.split == "columns":
            message = f"{seen}; {kernel.name} is faster on multiples of {kernel.prefers}"
            yield Finding("shape-slow", "note", name, message, pad)


def _unmet_need(matrix: RankMatrix, kernel: ServingKernel) -> str | None:
    if matrix.rows % kernel.needs_rows:
        return f"rows in multiples of {kernel.needs_rows}"
    if matrix.columns % kernel.needs_columns:
        return f"columns in multiples of {kernel.needs_columns}"
    return None


def describe_support(layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment) -> str:
    """In a few words, how a checkpoint fares on a target."""
    findings = list(check_servable(layout, schemes, deployment))
    if has_error(findings):
        return "will not run"
    codes = {finding.code for finding in findings if finding.severity == "warning"}
    if "server-flag-needed" in codes:
        return "needs a server flag"
    if "scheme-fallback" in codes:
        return "runs by fallback"
    return "may run" if codes else "runs"
