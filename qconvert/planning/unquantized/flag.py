"""`--quantization fp8`: the layers that the server rounds while loading, and what then fails."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from qconvert import rules
from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.checkpoint.quantization.dialects import dialect_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.findings import Finding, has_error
from qconvert.formats.schemes import Scheme, TensorSpec
from qconvert.models.layout import Layout
from qconvert.models.ranks import rank_matrix
from qconvert.options import command_line
from qconvert.planning.gpu_memory import Load, measure_load
from qconvert.planning.padding import plan_padding
from qconvert.planning.servability import check_servable
from qconvert.planning.shapes import check_split
from qconvert.servers.base import Release
from qconvert.servers.deployment import Deployment
from qconvert.servers.faults import check_faults
from qconvert.servers.interface import server_of
from qconvert.servers.served_model import served_model
from qconvert.targets.gpus import ROCM, Target

FLAG = "--quantization fp8"
_OF_SHAPES = ("shape-unsupported", "tp-indivisible")


def online_schemes(layout: Layout, target: Target | None, release: Release) -> dict[str, Scheme]:
    """Every layer that the server's class builds with its config, in towers and routers too."""
    if layout.blueprint.draft:
        message = f"--scheme none and {FLAG} are for a model that is served, and this is a draft"
        raise QconvertError(message, "give its target model, or name another --scheme")
    server = server_of(release)
    dense, in_experts = (server.online_scheme(target, x) for x in (False, True))
    is_plain = cache(
        lambda module: layout.is_speculative(module) or server.needs_no_entry(layout, module)
    )
    firsts: dict[str, str] = {}  # a layer's experts, which may be thousands, are built as one
    schemes = {}
    everything = Quantization(dialect_of(dense), (("Linear", dense),))
    for name in server.module_schemes(layout, everything):
        linear = layout.linears.get(name)
        if not is_plain(firsts.setdefault(linear.unit, name) if linear else name):
            schemes[name] = in_experts if linear and linear.expert is not None else dense
    return schemes


def check_flag(method: str | None, has_codes: bool, release: Release) -> Iterator[Finding]:
    """`method` is the one that the checkpoint's config names."""
    if method in (None, "fp8"):
        return
    fix = f"serve it without {FLAG}: the server finds the method in the config"
    if not has_codes:
        fix += "; for that flag, write it with --scheme none --kv-cache none"
    if server_of(release).overrides_flag(str(method)):
        message = f"{release.title} passes over {FLAG}, since the config names {method}"
        yield rules.finding(
            "quantization-conflict", "--quantization", message, fix, severity="warning"
        )
        return
    message = (
        f"{release.title} refuses {FLAG} for this checkpoint: `Quantization method specified in "
        f"the model config ({method}) does not match the quantization method specified`"
    )
    yield rules.finding("quantization-conflict", "--quantization", message, fix)


def check_online(
    config: Mapping[str, Any], layout: Layout, deployment: Deployment
) -> Iterator[Finding]:
    """All that the flag adds to the findings on a 16-bit model with a 16-bit cache, on one GPU."""
    target, release = deployment.target, deployment.server
    schemes, server = online_schemes(layout, target, release), server_of(release)
    dtype = server.dtype(config, target)
    yield from check_faults(served_model(config, layout, schemes, target, release, dtype))
    yield from server.check_dtype(config, target, "auto", is_quantized=True)
    yield from as_online(check_servable(layout, schemes, deployment), layout, schemes, deployment)


def as_online(
    findings: Iterable[Finding],
    layout: Layout,
    schemes: Mapping[str, Scheme],
    deployment: Deployment,
) -> Iterator[Finding]:
    """With the server's own words for a shape, and with the matrices that lie outside blocks."""
    layout = server_of(deployment.server).as_built(layout)
    for finding in findings:
        group = layout.served_groups.get(finding.where)
        if finding.code == "scheme-fallback":  # it is what was asked for, and has no fault
            finding = replace(finding, severity="note")
        elif finding.code == "shape-unsupported" and group:
            first, matrix = group[0], rank_matrix(group, deployment.tp)
            words = _error_of(matrix.parts, matrix.columns, schemes[first.name], deployment)
            if first.expert is None:
                finding = replace(finding, message=finding.message + words)
                finding = _unless_unseen(finding, layout, first.name, deployment.server)
        yield finding
    for name in (x for x in layout.other_matrices if x in schemes):
        rows, columns = layout.shape_of(name)  # no share of a misfit fits, however it is split
        kernel = deployment.kernel(schemes[name], False)
        if kernel and (rows % kernel.needs_rows or columns % kernel.needs_columns):
            message = (
                f"{name} is {rows} x {columns}, and {kernel.name} needs multiples of "
                f"{kernel.needs_rows} x {kernel.needs_columns}"
            ) + _error_of((rows,), columns, schemes[name], deployment)
            found = rules.finding("shape-unsupported", name, message)
            yield _unless_unseen(found, layout, name, deployment.server)


def _error_of(parts: tuple[int, ...], columns: int, scheme: Scheme, deployment: Deployment) -> str:
    """On ROCm both servers hand the transposed weight to torch._scaled_mm, which says this."""
    kernel = deployment.kernel(scheme, False)
    if not (kernel and deployment.target.is_in(ROCM)):
        return ""
    if columns % kernel.needs_columns:
        return "; it stops with `Expected trailing dimension of mat1 to be divisible by 16`"
    words = f"; it stops with `mat2 shape ({columns}x{sum(parts)}) must be divisible by 16`"
    alone = f", or `mat2 shape ({columns}x{parts[0]})` in a release that does not fuse its parts"
    return words + alone * (len(parts) > 1)


def _unless_unseen(finding: Finding, layout: Layout, module: str, release: Release) -> Finding:
    """Some classes keep their towers in 16 bits, and only building one shows which."""
    if not layout.is_multimodal(module) or server_of(release).asked_name(layout, module):
        return finding
    message = f"{finding.message} (not confirmed: the server may keep this layer in 16 bits)"
    return replace(finding, message=message, severity="warning")


def with_cure(
    findings: Iterable[Finding],
    source: Checkpoint,
    layout: Layout,
    deployment: Deployment,
    is_online: bool,
) -> list[Finding]:
    """For a 16-bit model as it is: a finding on shapes gets the command that pads it."""
    findings = list(findings)
    if not any(x.code in _OF_SHAPES for x in findings):
        return findings
    schemes = online_schemes(layout, deployment.target, deployment.server)
    padded = padded_layout(source, layout, schemes, deployment)
    left = list(check_split(padded, {}, deployment.tp, deployment.server))
    if is_online and not has_error(left):
        left = list(check_online(source.config, padded, deployment))
    if not any(x.code in _OF_SHAPES for x in left):
        command = command_for("quantize", source, deployment, scheme="none", kv_cache="none")
        fix = f"run `{command}`, and serve its padded 16-bit copy with the same flags"
        return [replace(x, fix=fix) if x.code in _OF_SHAPES else x for x in findings]
    fix = (
        f"padding cannot fix this: serve it without {FLAG}, or see what "
        f"`{command_for('plan', source, deployment)}` would quantize"
    )
    return [replace(x, fix=fix) if x.code == "shape-unsupported" else x for x in findings]


def command_for(name: str, source: Checkpoint, deployment: Deployment, **options: str) -> str:
    place = source.location
    model = f"{place.name}@{place.revision}" if place.revision else place.name
    where = {"target": deployment.target_name, "tp": deployment.tp, "server": deployment.server}
    trust = {"trust_remote_code": source.is_trusted or None}
    return command_line(name, model, {**options, **where, **trust})


def padded_layout(
    source: Checkpoint, layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> Layout:
    padding = plan_padding(layout, source, schemes, deployment)
    return layout.with_widths(padding.padded_widths) if padding else layout


def online_load(
    layout: Layout, schemes: Mapping[str, Scheme], outputs: Mapping[str, TensorSpec]
) -> Load:
    in_blocks = {name: x for name, x in schemes.items() if name in layout.linears}
    weights = (f"{name}.weight" for name in in_blocks)
    codes = {name: TensorSpec("F8_E4M3", outputs[name].shape) for name in weights}
    return measure_load(layout, in_blocks, {**outputs, **codes})
