"""Every stored scale, never a sample: one bad value is enough, and a server checks none."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qconvert import rules, thresholds
from qconvert.checkpoint.floats import READABLE_DTYPES, SCALE_SUFFIXES, read_floats
from qconvert.checkpoint.quantization.dialects import suffixes_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.static.e8m0_scales import check_exponents
from qconvert.findings import Finding, Severity
from qconvert.formats.schemes import Scheme
from qconvert.models.layout import Linear

_SINGLE_SCALES = (
    *("_global_scale", ".weight_scale_2", ".input_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".output_scale", ".scale"),
)
_RECALIBRATE = "run `qconvert repair`, which calibrates it, or with --reference restores a tower"
_NVFP4_RANGE = 448 * 6

_BATCH_BYTES = 1 << 22
# Positive floats are ordered as their bits are. These are the bits of 2^-18 and 2^18, between
# which no rule here objects, or of the type's own finite limits where those are nearer.
_ORDINARY = {
    "F32": (np.uint32, 109 << 23, 145 << 23),
    "BF16": (np.uint16, 109 << 7, 145 << 7),
    "F16": (np.uint16, 0x0040, 0x7BFF),
    "F8_E4M3": (np.uint8, 0x01, 0x7E),
}


def check_scales(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Goes by names alone, so it also serves formats that qconvert cannot run."""
    names = [
        name
        for name, spec in checkpoint.specs.items()
        if name.endswith(SCALE_SUFFIXES) and spec.dtype in READABLE_DTYPES and spec.size
    ]
    for name in _unusual(checkpoint, names):
        yield from _check_scale(checkpoint, name, read_floats(checkpoint, name))
    yield from check_exponents(checkpoint)


def _check_scale(checkpoint: Checkpoint, name: str, values: np.ndarray) -> Iterator[Finding]:
    def finding(code: str, bad: np.ndarray, effect: str, severity: Severity = "error") -> Finding:
        first = np.argwhere(bad)[0].tolist()
        count = f" (and {bad.sum() - 1} more)" if bad.sum() > 1 else ""
        message = f"{name}{first} is {values[tuple(first)]:g}{count}: {effect}"
        return rules.finding(code, name, message, severity=severity)

    if not np.isfinite(values).all():
        effect = 'the logits become NaN, and replies empty or "!!!!"'
        yield finding("scale-not-finite", ~np.isfinite(values), effect)
    elif name.endswith(_SINGLE_SCALES) and values.min() <= 0:
        yield finding("scale-not-positive", values <= 0, "servers divide by it without a check")
    elif name.endswith(("_global_scale", ".weight_scale_2", ".input_scale")):
        limits = thresholds.LEAST_SCALE_RANGE, thresholds.MOST_SCALE_RANGE
        # The first kind divides, and the others multiply. NVFP4's range is at most 21 times that
        # of int8, so one pair of limits serves.
        divides = name.endswith("_global_scale")
        low, high = sorted(_NVFP4_RANGE / x if divides else x / _NVFP4_RANGE for x in limits)
        if (outside := (values < low) | (values > high)).any():
            found = finding("scale-implausible", outside, "it cannot have come from real data")
            yield replace(found, fix=_RECALIBRATE) if "input_global" in name else found
    elif values.min() < 0 and checkpoint.specs[name].dtype == "F8_E4M3":
        yield finding("scale-not-positive", values < 0, "tensor cores take block scales unsigned")
    elif values.min() < 0 and name.endswith((".weight_scale", "_scale_inv")):
        effect = "that is sound only if the codes were rounded with it"
        yield finding("scale-not-positive", values < 0, effect, "warning")
    elif values.min() == 0 and (erased := _erases_codes(checkpoint, name, values == 0)).any():
        yield finding("scale-not-positive", erased, "it erases weights that are not zero")


def _erases_codes(checkpoint: Checkpoint, name: str, is_zero: np.ndarray) -> np.ndarray:
    """A zero scale is harmless over zero codes. Where the layout is unclear, it counts as harm."""
    module = name.rpartition(".")[0]
    names = (f"{module}.weight_packed", f"{module}.weight")
    codes = next((x for x in names if x in checkpoint.specs), None)
    if codes is None:
        return is_zero
    spec = checkpoint.specs[codes]
    if is_zero.size == 1 and spec.dtype in ("I8", "F8_E4M3"):
        return is_zero & checkpoint.read(codes).any()
    if is_zero.ndim != 2:
        return is_zero
    magnitude_bits = {"U8": 0x77, "F8_E4M3": 0x7F, "I8": 0xFF}.get(spec.dtype)
    if magnitude_bits is None or spec.shape[0] != len(is_zero) or spec.size % is_zero.size:
        return is_zero
    groups = (checkpoint.read(codes) & magnitude_bits).reshape(*is_zero.shape, -1)
    return is_zero & groups.any(axis=2)


def check_fused_scales(contents: Contents) -> Iterator[Finding]:
    """A server keeps one global or input scale of a fused matrix, and rescales nothing."""
    for fused, group in contents.layout.fused_groups.items():
        if len(group) == 1 or not (scheme := contents.schemes.get(group[0].name)):
            continue
        for suffix in suffixes_of(scheme):
            if not suffix.endswith(("_global_scale", "_scale_2", "input_scale")):
                continue
            names = [f"{linear.name}.{suffix}" for linear in group]
            scales = {name: read_floats(contents.checkpoint, name).item() for name in names}
            if max(scales.values()) != min(scales.values()):
                yield _mismatch(fused, group[0], scheme, scales, contents.server.product)


def _mismatch(
    fused: str, first: Linear, scheme: Scheme, scales: dict[str, float], server: str
) -> Finding:
    names = list(scales)
    is_weight = ".weight_" in names[0]
    kept = max(names, key=scales.__getitem__)
    if is_weight and first.expert is not None:
        kept = names[0]
    elif scheme.integer_inputs:
        kept = max(names)  # the last to be loaded
    ratios = {name: max(x / scales[kept], scales[kept] / x) for name, x in scales.items()}
    odd = max(names, key=ratios.__getitem__)
    # Name the one that stands alone, even where the server follows it.
    is_outvoted = len(names) > 2 and sum(x == ratios[odd] for x in ratios.values()) > 1
    is_wider = scales[kept] > scales[odd] and "global" not in kept
    effect = f"{'widens' if is_wider else 'narrows'} the input's range"
    return rules.finding(
        "fused-scale-mismatch",
        kept if is_outvoted else odd,
        f"{odd} differs {ratios[odd]:.4g} times from {kept}; {server} uses that one for all of "
        f"{fused}, which {'misscales these weights' if is_weight else effect}",
        severity="error" if is_weight and ratios[odd] > thresholds.FUSED_SCALE_RATIO else "warning",
    )


def _unusual(checkpoint: Checkpoint, names: Sequence[str]) -> list[str]:
    """Those that deserve a closer look, told at the speed of reading them. None may be empty."""
    ordinary: set[str] = set()
    for dtype, batch in _batches(checkpoint, names):
        word, least, most = _ORDINARY[dtype]
        parts = [checkpoint.read(name) for name in batch]
        bits = np.concatenate(parts).view(word)
        starts = np.cumsum([0, *map(len, parts[:-1])]) // bits.itemsize
        lows, highs = np.minimum.reduceat(bits, starts), np.maximum.reduceat(bits, starts)
        ordinary.update(batch[at] for at in np.flatnonzero((lows >= least) & (highs <= most)))
    return [name for name in names if name not in ordinary]


def _batches(checkpoint: Checkpoint, names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    waiting, sizes = defaultdict[str, list[str]](list), defaultdict[str, int](int)
    for name in names:
        spec = checkpoint.specs[name]
        if spec.dtype in _ORDINARY:
            waiting[spec.dtype].append(name)
            sizes[spec.dtype] += spec.nbytes
            if sizes[spec.dtype] >= _BATCH_BYTES:
                sizes[spec.dtype] = 0
                yield spec.dtype, waiting.pop(spec.dtype)
    yield from waiting.items()
