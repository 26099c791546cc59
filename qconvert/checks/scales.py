"""Every stored scale, never a sample: one bad value is enough, and a server checks none."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.numbers import READABLE_DTYPES, SCALE_SUFFIXES, read_floats
from qconvert.findings import QUANTIZE_AGAIN, Finding, Severity

_SINGLE_SCALES = ("_global_scale", ".input_scale", ".q_scale", ".k_scale", ".v_scale")
_RECALIBRATE = "run `qconvert repair`, which calibrates it, or with --reference restores a tower"
_NVFP4_RANGE = 448 * 6
# The largest value that a global scale stands for. No trained layer comes near either limit.
_PLAUSIBLE_RANGE = (2.0**-20, 2.0**30)
# Unequal global scales shrink a part of a fused matrix. Within this, rounding costs far more.
_NEGLIGIBLE_RATIO = 1.01


def check_scales(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Goes by names alone, so it also serves formats that qconvert cannot run."""
    for name, spec in checkpoint.specs.items():
        if name.endswith(SCALE_SUFFIXES) and spec.dtype in READABLE_DTYPES and spec.size:
            yield from _check_scale(checkpoint, name, read_floats(checkpoint, name))


def _check_scale(checkpoint: Checkpoint, name: str, values: np.ndarray) -> Iterator[Finding]:
    def finding(code: str, bad: np.ndarray, effect: str, severity: Severity = "error") -> Finding:
        first = np.argwhere(bad)[0].tolist()
        count = f" (and {bad.sum() - 1} more)" if bad.sum() > 1 else ""
        message = f"{name}{first} is {values[tuple(first)]:g}{count}: {effect}"
        return Finding(code, severity, name, message, QUANTIZE_AGAIN)

    if not np.isfinite(values).all():
        effect = 'the logits become NaN, and replies empty or "!!!!"'
        yield finding("scale-not-finite", ~np.isfinite(values), effect)
    elif name.endswith(_SINGLE_SCALES) and values.min() <= 0:
        yield finding("scale-not-positive", values <= 0, "servers divide by it without a check")
    elif name.endswith("_global_scale"):
        low, high = (_NVFP4_RANGE / limit for limit in reversed(_PLAUSIBLE_RANGE))
        if (outside := (values < low) | (values > high)).any():
            found = finding("scale-implausible", outside, "it cannot have come from real data")
            yield replace(found, fix=_RECALIBRATE) if "input_global" in name else found
    elif values.min() < 0 and checkpoint.specs[name].dtype == "F8_E4M3":
        yield finding("scale-not-positive", values < 0, "tensor cores take block scales unsigned")
    elif values.min() < 0 and name.endswith(".weight_scale"):
        effect = "that is sound only if the codes were rounded with it"
        yield finding("scale-not-positive", values < 0, effect, "warning")
    elif values.min() == 0 and (erased := _erases_codes(checkpoint, name, values == 0)).any():
        yield finding("scale-not-positive", erased, "it erases weights that are not zero")


def _erases_codes(checkpoint: Checkpoint, name: str, is_zero: np.ndarray) -> np.ndarray:
    """A zero scale is harmless over zero codes. Where the layout is unclear, it counts as harm."""
    module = name.rpartition(".")[0]
    codes = next(
        (
            f"{module}.{s}"
            for s in ("weight_packed", "weight")
            if f"{module}.{s}" in checkpoint.specs
        ),
        None,
    )
    if codes is None or is_zero.ndim != 2:
        return is_zero
    spec = checkpoint.specs[codes]
    magnitude_bits = {"U8": 0x77, "F8_E4M3": 0x7F, "I8": 0xFF}.get(spec.dtype)
    if magnitude_bits is None or spec.shape[0] != len(is_zero) or spec.size % is_zero.size:
        return is_zero
    groups = (checkpoint.read(codes) & magnitude_bits).reshape(*is_zero.shape, -1)
    return is_zero & groups.any(axis=2)


def check_fused_scales(contents: Contents) -> Iterator[Finding]:
    """vLLM keeps one NVFP4 global scale of a fused matrix, and rescales nothing."""
    for fused, group in contents.layout.fused_groups.items():
        scheme = contents.schemes.get(group[0].name)
        for suffix in scheme.suffixes if scheme else ():
            if len(group) == 1 or not suffix.endswith("_global_scale"):
                continue
            names = [f"{linear.name}.{suffix}" for linear in group]
            scales = {name: read_floats(contents.checkpoint, name).item() for name in names}
            ratio = max(scales.values()) / min(scales.values())
            if ratio == 1:
                continue
            is_weight = suffix.startswith("weight")
            is_gates = is_weight and group[0].expert is not None
            kept = names[0] if is_gates else max(names, key=scales.__getitem__)
            odd = names[-1] if is_gates else min(names, key=scales.__getitem__)
            effect = "misscales these weights" if is_weight else "narrows the input's range"
            yield Finding(
                "fused-scale-mismatch",
                "error" if is_weight and ratio > _NEGLIGIBLE_RATIO else "warning",
                odd,
                f"{odd} differs {ratio:.4g} times from {kept}; vLLM uses that one for all of "
                f"{fused}, which {effect}",
                "run `qconvert repair`, which gives each fused group one global scale",
            )
