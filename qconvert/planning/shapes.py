"""Whether each rank's matrices suit their scheme and kernel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from qconvert import rules
from qconvert.checkpoint.quantization.dialects import dialect_of
from qconvert.findings import Finding, Severity
from qconvert.formats.packed_int import GROUPS
from qconvert.formats.schemes import Scheme, packed
from qconvert.models import roles
from qconvert.models.layout import TOWER_WIDTH, Layout, Linear
from qconvert.models.ranks import RankMatrix, head_counts, heads_divide, rank_matrix, ranks_of
from qconvert.servers.base import Release, ServingKernel
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import server_of
from qconvert.servers.qweight.facts import packing_of
from qconvert.servers.qweight.kernels import LEAST_EXPERT_GROUP
from qconvert.servers.vllm.kernels import REFINED_BLOCK, has_refined_blocks
from qconvert.servers.vllm.lora import fused_widths

LARGEST_TP = 64


@dataclass(frozen=True)
class Misfit:
    why: str
    is_confirmed: bool = True


def aligned_width(width: int, multiple: int) -> int:
    return width + -width % multiple


def kernel_for(linear: Linear, scheme: Scheme, deployment: Deployment) -> ServingKernel | None:
    return deployment.kernel(scheme, linear.expert is not None)


def kernels_for(
    linear: Linear, scheme: Scheme, deployment: Deployment
) -> list[ServingKernel | None]:
    """One for each member of a fleet."""
    return [kernel_for(linear, scheme, member) for member in deployment.members]


def width_multiples(scheme: Scheme, kernel: ServingKernel) -> tuple[int, int]:
    """What a rank's share of an MLP's width must be a multiple of, and what is best."""
    group = math.lcm(scheme.weights.group or 1, *scheme.weights.block)
    group = 1 if dialect_of(scheme).deals_whole_groups else group
    needs = math.lcm(group, kernel.needs_width, kernel.needs_rows, kernel.needs_columns)
    return needs, math.lcm(needs, kernel.prefers)


def can_split(layout: Layout, tp: int, server: Release) -> bool:
    """What no padding changes."""
    tower_divides = layout.tower is None or layout.tower.heads % tp == 0
    return heads_divide(layout, tp) and (
        tower_divides or bool(server_of(server).tower_flags(layout, tp))
    )


def check_split(
    layout: Layout, schemes: Mapping[str, Scheme], tp: int, server: Release
) -> Iterator[Finding]:
    """What forbids this tp on every target."""
    pad = f"quantize or repair with --tp {tp}, which pads the MLP"
    if not can_split(layout, tp, server):
        yield _indivisible_heads(layout, tp, server)
        return
    if layout.tower and (flags := server_of(server).tower_flags(layout, tp)):
        message = f"the tower's {layout.tower.heads} heads cannot be split over {tp} ranks"
        fix = f"start {server.product} with `{' '.join(flags)}`"
        yield rules.finding("tower-unsplit", "vision_config", message, fix)
    uneven, is_odd_tower = False, server_of(server).breaks_tower_multiple(layout)
    for key, width in layout.widths.items():
        stack = layout.tower if key == TOWER_WIDTH and layout.tower else layout.decoder
        if width % ranks_of(stack, tp):
            uneven = True
            message = f"the MLP width {width} cannot be split over {tp} ranks"
            yield rules.finding("tp-indivisible", key, message, pad)
    for name, (first, *_) in layout.served_groups.items():
        is_output = first.role.width == "mlp" and first.role.split == "columns"
        if is_output and not first.width_key and first.columns % ranks_of(first.stack, tp):
            uneven = True
            message = f"the MLP width {first.columns} cannot be split over {tp} ranks"
            yield rules.finding("tp-indivisible", name, message, "use another --tp")
    for name, group in layout.served_groups.items():
        if not uneven and (scheme := schemes.get(group[0].name)):
            if why := _cut_scale_group(group, scheme, tp):
                fix = _with_other_groups(group, scheme, tp) or _without_padding(scheme)
                fix = pad if _can_pad(layout, group[0], scheme) else fix
                yield rules.finding("shape-unsupported", name, f"{name} {why}", fix)
            elif group[0].role.group == roles.TOWER_MLP and is_odd_tower:
                yield _siglip_finding(layout, name, server)


def _indivisible_heads(layout: Layout, tp: int, server: Release) -> Finding:
    sizes = [str(size) for size in range(1, LARGEST_TP + 1) if can_split(layout, size, server)]
    heads = f"{layout.decoder.heads} attention heads and {layout.decoder.kv_heads} KV heads"
    key = next((key for key, count in head_counts(layout).items() if count % tp), None)
    if key and key != "num_attention_heads":
        heads = f"linear attention's {head_counts(layout)[key]} heads"
    elif layout.tower and heads_divide(layout, tp):
        key, heads = "vision_config", f"the tower's {layout.tower.heads} heads"
    message, fix = f"{heads} cannot be split over {tp} ranks", f"use --tp {' or '.join(sizes)}"
    return rules.finding("tp-indivisible", key or "num_attention_heads", message, fix)


def _siglip_finding(layout: Layout, name: str, server: Release) -> Finding:
    message = (
        f"{name} is quantized, but {server.product} builds SigLIP's MLP in 16 bits unless its "
        f"sizes {layout.tower_sizes} divide by {server_of(server).tower_multiple(layout)}"
    )
    fix = "run `qconvert repair`, which pads it"
    return rules.finding("shape-unsupported", name, message, fix)


def _without_padding(scheme: Scheme) -> str:
    if scheme.is_read_only:
        return "serve it with another --tp or on another GPU, or quantize the original model again"
    return "padding cannot fix this: choose another --scheme or --tp"


def _with_other_groups(group: Sequence[Linear], scheme: Scheme, tp: int) -> str:
    """Those that suit this matrix. A plan goes on to try them on the whole model."""
    if not scheme.format.is_packed_in_words:
        return ""
    others = (packed(scheme.weights.bits, size) for size in (*sorted(GROUPS, reverse=True), 0))
    names = " or ".join(x.name for x in others if not _cut_scale_group(group, x, tp))
    return names and f"use another --tp, or quantize the original model with --scheme {names}"


def _can_pad(layout: Layout, linear: Linear, scheme: Scheme) -> bool:
    group = scheme.weights.group or 1
    has_key = linear.width_key is not None
    return has_key and linear.stack.hidden % group == 0 and not scheme.is_read_only


def _cut_scale_group(group: Sequence[Linear], scheme: Scheme, tp: int) -> str | None:
    """Weights that share a scale cannot lie on two ranks, nor in two projections."""
    matrix, first = rank_matrix(group, tp), group[0]
    is_split = first.role.split != "none" and ranks_of(first.stack, tp) > 1
    cuts: tuple[int, ...] = ()
    how, by_columns = scheme.weights, first.role.split == "columns"
    size = how.block[by_columns] if how.block else how.group
    if first.expert is not None and has_refined_blocks(scheme):
        size = REFINED_BLOCK
    elif first.expert is not None and packing_of(scheme) and size and not first.columns % size:
        size = math.gcd(size, LEAST_EXPERT_GROUP)
    if how.group:  # with a group index, every rank holds all the scales
        is_whole = how.reordered or dialect_of(scheme).deals_whole_groups
        cuts = (first.columns if is_whole else matrix.columns,)
    elif how.block and by_columns:
        cuts = (matrix.columns,) if is_split else ()
    elif how.block:
        cuts = matrix.parts if is_split else matrix.parts[:-1]
    what = f"groups of {size}"
    if not any(cut % size for cut in cuts):
        if how.symmetric or not scheme.format.is_packed_in_words:
            return None
        size, cuts = 32 // how.bits, matrix.parts if is_split else matrix.parts[:-1]
        what = f"words of {size} zero points"
        if not any(cut % size for cut in cuts):
            return None
    shape = f"{' + '.join(map(str, matrix.parts))} x {matrix.columns}"
    return f"is {shape} on each rank at tp {tp}, which cuts through one of {scheme.name}'s {what}"


def misfit(group: Sequence[Linear], scheme: Scheme, deployment: Deployment) -> Misfit | None:
    """Why the server cannot run this matrix in this scheme, if its shape is the reason."""
    if why := _cut_scale_group(group, scheme, deployment.tp):
        return Misfit(why)
    found = filter(None, (_kernel_misfit(group, scheme, x) for x in deployment.members))
    return max(found, key=lambda x: x.is_confirmed, default=None)


def _kernel_misfit(
    group: Sequence[Linear], scheme: Scheme, deployment: Deployment
) -> Misfit | None:
    kernel = kernel_for(group[0], scheme, deployment)
    matrix = rank_matrix(group, deployment.tp)
    if kernel is None or not (need := _unmet_need(matrix, group[0], kernel)):
        return None
    if (other := kernel.in_float16) and not _unmet_need(matrix, group[0], other):
        need += ", unless it is served with `--dtype float16`"
    return Misfit(
        f"is {matrix.rows} x {matrix.columns} on each rank at tp {deployment.tp}, and "
        f"{scheme.name} on {deployment.target.name} needs {need}"
        + (f" (not confirmed: {kernel.shapes_unconfirmed})" if kernel.shapes_unconfirmed else ""),
        not kernel.shapes_unconfirmed,
    )


def _unmet_need(matrix: RankMatrix, first: Linear, kernel: ServingKernel) -> str | None:
    width = matrix.columns if first.role.split == "columns" else matrix.parts[0]
    needs = (
        ("rows", matrix.rows, kernel.needs_rows),
        ("columns", matrix.columns, kernel.needs_columns),
        ("the width", width if first.role.width == "mlp" else 0, kernel.needs_width),
        ("the hidden size", first.stack.hidden, kernel.needs_hidden),
    )
    unmet = (f"{what} in multiples of {of}" for what, size, of in needs if size % of)
    if min(matrix.rows, matrix.columns) < kernel.least_size:
        return f"at least {kernel.least_size} rows and columns"
    either = kernel.needs_either
    rows = aligned_width(matrix.rows, max(1, either // 2))  # where the server pads them itself
    is_tiled = rows % either == 0 or matrix.columns % either == 0
    return next(unmet, None if is_tiled else f"rows or columns in multiples of {either}")


def check_shapes(
    layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> Iterator[Finding]:
    fused = fused_widths(layout, deployment)
    for name, group in layout.served_groups.items():
        first, scheme = group[0], schemes.get(group[0].name)
        if not scheme or not (kernel := kernel_for(first, scheme, deployment)):
            continue
        tp = ranks_of(first.stack, deployment.tp)
        width = layout.widths.get(first.width_key or "", 0)
        _, prefers = width_multiples(scheme, kernel)
        padded = aligned_width(width, prefers * tp)
        pad = (
            f"run `qconvert repair`, or quantize, with --target {deployment.target.name} "
            f"--tp {deployment.tp}, which pads the MLP to {padded}"
        )
        if found := misfit(group, scheme, deployment):
            fix = pad if padded != width and not scheme.is_read_only else _without_padding(scheme)
            severity: Severity = "error" if found.is_confirmed else "warning"
            yield rules.finding(
                "shape-unsupported", name, f"{name} {found.why}", fix, severity=severity
            )
        elif padded != width and first.role.split == "columns" and not scheme.is_read_only:
            matrix = rank_matrix(group, deployment.tp)
            message = (
                f"{name} is {matrix.rows} x {matrix.columns} on each rank at tp {deployment.tp}; "
                f"{kernel.name} is faster on multiples of {prefers}"
            )
            if first.width_key in fused:
                pad = (
                    f"--method refine pads the MLP to {padded}, and LoRA adapters then need `adapt`"
                )
            yield rules.finding("shape-slow", name, message, pad)
