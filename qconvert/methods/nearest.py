"""Nearest rounding, at the speed of the disk: small pieces, on several threads, without torch."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial

import numpy as np

from qconvert.checkpoint.header import natural_order
from qconvert.checkpoint.hub.prefetch import prefetching
from qconvert.checkpoint.output.write import ShardWriter
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.checkpoint.quantization.packing import pack_zero_points
from qconvert.checkpoint.row_chunks import pieces
from qconvert.errors import not_finite
from qconvert.formats.mx import E8M0_NAN
from qconvert.formats.narrowing import narrow
from qconvert.formats.weight import encode
from qconvert.kernels.simd.encoders import ARRAY_TYPES, encoder_of, largest_magnitude
from qconvert.planning.plan import Plan
from qconvert.progress import progress

_MOST_THREADS = 8
_DECODED_BYTES = 1 << 28  # at once, of a source in fp8 or with stacked experts


@dataclass(frozen=True)
class _Task:
    """`reads` are tensors of the source."""

    reads: Sequence[str]
    run: Callable[[], None]


def write_nearest(plan: Plan, scales: Mapping[str, float], writer: ShardWriter) -> None:
    """Writes what `writer` lacks. `scales` are the tensors that come from calibration."""
    for name, scale in scales.items():
        writer.put(
            name, np.array([scale], np.int8 if plan.outputs[name].dtype == "I8" else np.float32)
        )
    source = plan.source
    tasks = sorted(_tasks(plan, writer), key=lambda task: natural_order(task.reads[0]))
    at_once = max(2, _DECODED_BYTES // (source.largest_derived or 1))
    total = sum(spec.nbytes for spec in source.specs.values())
    threads = min(os.cpu_count() or 1, _MOST_THREADS, at_once)

    def size(task: _Task) -> int:
        return sum(source.specs[name].nbytes for name in task.reads)

    def shards(task: _Task) -> Iterator[str]:
        return (source.shard_of[source.stacked_name(x) or x] for x in task.reads)

    with (
        prefetching(source, (shard for task in tasks for shard in shards(task))),
        progress("Quantizing", total, "write") as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        advance(total - sum(map(size, tasks)), is_skipped=True)
        running: deque[tuple[Future[None], int]] = deque()

        def wait_until(left: int) -> None:
            while len(running) > left:
                future, nbytes = running.popleft()
                future.result()
                advance(nbytes)

        try:
            for task in tasks:
                for shard in shards(task):  # on this thread, Ctrl-C can end the wait
                    if not source.location.is_local(shard):
                        source.location.path(shard)
                running.append((pool.submit(task.run), size(task)))
                wait_until(8 * threads)
            wait_until(0)
        finally:
            pool.shutdown(cancel_futures=True)


def _tasks(plan: Plan, writer: ShardWriter) -> Iterator[_Task]:
    by_recipe = _recipe_rounding(plan) if plan.method.recipe and plan.schemes else None
    for group in plan.layout.fused_groups.values():
        modules = [x.name for x in group]
        if modules[0] in plan.schemes and any(writer.lacks(f"{x}.weight_scale") for x in modules):
            reads = [f"{module}.weight" for module in modules]
            scheme = plan.schemes[modules[0]]
            round_group = _round_compiled if encoder_of(scheme) else _round_in_torch
            yield _Task(reads, partial(by_recipe or partial(round_group, plan), modules, writer))
    for name in filter(writer.lacks, plan.copied):
        yield _Task([name], partial(_copy, plan, name, writer))


def _recipe_rounding(plan: Plan) -> Callable[[Sequence[str], ShardWriter], None]:
    with redirect_stdout(sys.stderr):  # llmcompressor prints as it is imported
        from qconvert.methods.llmcompressor.alone import recipe_rounding

        return recipe_rounding(plan)


def _pieces(plan: Plan, name: str, multiple: int = 1) -> Iterator[np.ndarray]:
    along = plan.padding.tensors.get(name) if plan.padding else None
    kind = ARRAY_TYPES.get(plan.source.specs[name].dtype, np.uint8)
    return (piece.view(kind) for piece in pieces(plan.source, name, along, multiple))


def _finite_magnitude(plan: Plan, name: str, values: np.ndarray) -> float:
    if not math.isfinite(largest := largest_magnitude(values)):
        raise not_finite(name, plan.source.name)
    return largest


def _copy(plan: Plan, name: str, writer: ShardWriter) -> None:
    start, dtype = 0, plan.outputs[name].dtype
    for piece in _pieces(plan, name):
        if piece.dtype != np.uint8 and not plan.outputs[name].is_bound:
            _finite_magnitude(plan, name, piece)
        if name in plan.cast.names:
            piece = narrow(name, piece, dtype)
        writer.put(name, piece, start)
        start += piece.nbytes


def _round_compiled(plan: Plan, modules: Sequence[str], writer: ShardWriter) -> None:
    scheme = plan.schemes[modules[0]]
    format, suffixes = scheme.format, COMPRESSED_TENSORS.suffixes(scheme)
    encoder = encoder_of(scheme)
    assert encoder
    for module, whole in zip(modules, _whole_scales(plan, modules), strict=True):
        name, written, beside = f"{module}.weight", 0, []
        for piece in _pieces(plan, name, format.block_rows):
            codes, *rest = encoder(piece, whole)
            writer.put(f"{module}.{suffixes.codes}", codes, written)
            written += codes.nbytes
            beside.append(rest)
        if format.has_global_scale or scheme.per_tensor:
            suffix = suffixes.scale if scheme.per_tensor else suffixes.global_scale
            writer.put(f"{module}.{suffix}", np.array([whole], np.float32))
        if not scheme.per_tensor:
            _put_scales(plan, module, writer, *map(np.concatenate, zip(*beside, strict=True)))


def _whole_scales(plan: Plan, modules: Sequence[str]) -> list[float]:
    """Each part's global scale, or its only one. A server shares it among fused floats."""
    scheme = plan.schemes[modules[0]]
    if not (scheme.format.has_global_scale or scheme.per_tensor):
        return [1.0] * len(modules)
    names = (f"{module}.weight" for module in modules)
    sizes = [max(_finite_magnitude(plan, x, piece) for piece in _pieces(plan, x)) for x in names]
    if scheme.weights.type == "float":
        sizes = [max(sizes)] * len(sizes)
    return list(
        map(scheme.format.tensor_scale if scheme.per_tensor else scheme.format.divisor, sizes)
    )


def _put_scales(
    plan: Plan, module: str, writer: ShardWriter, scale: np.ndarray, zeros: np.ndarray | None = None
) -> None:
    scheme = plan.schemes[module]
    if scale.dtype == np.float32:
        _finite_magnitude(plan, f"{module}.weight", scale)
    elif scheme.format.has_e8m0_scales and scale.max(initial=0) == E8M0_NAN:
        raise not_finite(f"{module}.weight", plan.source.name)
    if zeros is not None:
        writer.put(f"{module}.weight_zero_point", pack_zero_points(zeros, scheme.weights.bits))
    if scheme.format.is_packed_in_words:
        writer.put(f"{module}.weight_shape", np.array(plan.padded.shape_of(module), np.int64))
        scale = narrow(f"{module}.weight", scale, "BF16")
    writer.put(f"{module}.weight_scale", scale)


def _round_in_torch(plan: Plan, modules: Sequence[str], writer: ShardWriter) -> None:
    """For a format that has no compiled encoder."""
    from qconvert.methods.source import put_weight, read_padded

    scheme, shared = plan.schemes[modules[0]], None
    weights = {module: read_padded(plan, f"{module}.weight") for module in modules}
    if scheme.format.has_global_scale:
        shared = scheme.format.global_scale(max(x.abs().max().item() for x in weights.values()))
    for module, weight in weights.items():
        put_weight(writer, module, scheme, encode(scheme, weight, shared))
