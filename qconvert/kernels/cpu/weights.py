"""Decoding of stored weights to fp32. Row scales and global scales are left to the output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.int8 import EXACT_TERMS
from qconvert.formats.mx import E8M0_NAN
from qconvert.formats.schemes import FORMATS
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.simd.floats import held_as
from qconvert.kernels.simd.jit import Argument, Kernel
from qconvert.kernels.simd.vectors import F16, F32, I16, I32, LANES, Code, Pointer, Value, Variable

# A code moved into the bits of an fp16 is too small by the difference of the exponent biases.
_E4M3_FROM_FP16 = 2.0**8
_E2M1_FROM_FP16 = 2.0**14
_PREFETCHED_ROWS = 4

# A column, and the next 16 values of each row.
Vectors = Iterator[tuple[Value, Iterator[Value]]]


def stored_operands(weight: QuantizedWeight, dtype: torch.dtype) -> tuple[Argument, ...]:
    """What a kernel makes a `StoredWeight` of, for inputs of `dtype`."""
    columns = weight.shape[1]
    if not weight.format.is_packed_in_words:
        return weight.storage, weight.codes, weight.scale, columns
    common = weight.storage, weight.codes, weight.scale.to(dtype).float(), columns
    groups, index = weight.scale.shape[1], weight.group_index
    if index is None and groups > 1 and columns // groups % LANES:
        index = torch.arange(columns, device="cpu") // (columns // groups)
    return *common, str(dtype).removeprefix("torch."), groups, weight.zero_point, index


@dataclass(frozen=True)
class StoredWeight:
    """A `QuantizedWeight` as a kernel sees it. Only packed integers have the last four."""

    storage: str
    codes: Pointer
    scale: Pointer
    columns: Value
    dtype: str = "float32"
    groups: Value | None = None
    zero_point: Pointer | None = None
    group_index: Pointer | None = None

    def vectors(self, rows: list[Value], start: Value, length: Value) -> Vectors:
        """Loops over `length` columns, padded with zeros. `start` is a multiple of 128.

        `length` is at most `EXACT_TERMS`. The values still lack their `missing_factor`.
        """
        return _DECODERS[self.storage][0](self, rows, start, length)

    def _byte_vectors(self, rows: list[Value], start: Value, length: Value) -> Vectors:
        format = FORMATS[self.storage]
        blocks_in_row = (self.columns + FP8_BLOCK - 1) // FP8_BLOCK

        def read(row: Value, at: Value, available: Value | None) -> Value:
            codes = self.codes + (row * self.columns + start) + at
            (codes + self.columns * _PREFETCHED_ROWS).prefetch()
            stored = codes.load(LANES, available)
            values = (_e4m3_as_fp16(stored) if format.code_dtype == "F8_E4M3" else stored).to(F32)
            if format.has_row_scales:
                return values
            scales = self.scale + (row // FP8_BLOCK * blocks_in_row + start // FP8_BLOCK)
            return values * (scales + at // FP8_BLOCK).load()

        for at, available in length.code.vectors(length):
            yield at, (read(row, at, available) for row in rows)

    def _microscaled_vectors(self, rows: list[Value], start: Value, length: Value) -> Vectors:
        """Each small group has a scale of one byte, and 16 of those are widened at a time."""
        code, format = length.code, FORMATS[self.storage]
        assert format.block
        group, per_byte = format.block[1], format.codes_per_byte
        groups_in_row, per_group = self.columns // group, group // LANES
        firsts = [row * groups_in_row + start // group for row in rows]
        factors = [code.stack(F32, LANES) for _ in rows]
        widen = _e4m3_as_fp16 if per_byte == 1 else _e2m1_as_fp16

        def read(vector: Value, factor: Pointer) -> Value:
            codes = self.codes + vector * (LANES // per_byte)
            (codes + self.columns * (_PREFETCHED_ROWS // per_byte)).prefetch()
            return widen(codes.load(LANES // per_byte)).to(F32) * factor.load()

        for span, available in code.vectors(length // group):
            for first, row_factors in zip(firsts, factors, strict=True):
                scales = self.scale + first + span
                (scales + groups_in_row * _PREFETCHED_ROWS).prefetch()
                stored = scales.load(LANES, available)
                is_e8m0 = format.has_e8m0_scales
                row_factors.store(_widen_e8m0(stored) if is_e8m0 else _e4m3_as_fp16(stored).to(F32))
            for index in code.range(0, (available or LANES) * per_group):
                places, at = zip(firsts, factors, strict=True), span * per_group + index
                yield (
                    at * LANES,
                    (read(f * per_group + at, s + index // per_group) for f, s in places),
                )

    def _integer_vectors(self, rows: list[Value], start: Value, length: Value) -> Vectors:
        assert self.groups is not None
        if self.group_index is not None:
            yield from self._indexed_vectors(rows, start, length)
            return
        code, width = length.code, self.columns // self.groups
        # One flat loop is quicker than one for each group, whose scale serves few vectors.
        per_group, first = (width + LANES - 1) // LANES, start // width
        group, left = Variable(first), Variable(per_group - (start - first * width) // LANES)
        scales = [self.scale + row * self.groups for row in rows]
        zeros = [self.zero_point and self.zero_point + row * self.groups for row in rows]

        def read(i: int, now: Value, at: Value, available: Value | None) -> Value:
            zero = zeros[i]
            scale, shift = (scales[i] + now).load(), (zero + now).load() if zero else None
            return self._dequantized(rows[i], scale, shift, start + at, available)

        for at, available in code.vectors(length):
            now, is_last = group.get(), left.get().compare("==", 1)
            group.set((now + 1).where(is_last, now))
            left.set(per_group.where(is_last, left.get() - 1))
            yield at, (read(i, now, at, available) for i in range(len(rows)))

    def _indexed_vectors(self, rows: list[Value], start: Value, length: Value) -> Vectors:
        """Any column may be in any group, so their scales are first looked up one by one."""
        assert self.groups is not None and self.group_index is not None
        code = length.code
        scales = [code.stack(F32, EXACT_TERMS) for _ in rows]
        zeros = [self.zero_point and code.stack(F32, EXACT_TERMS) for _ in rows]
        for column in code.range(0, length):
            group = (self.group_index + start + column).load()
            for row, scale, zero in zip(rows, scales, zeros, strict=True):
                (scale + column).store((self.scale + row * self.groups + group).load())
                if self.zero_point and zero:
                    (zero + column).store((self.zero_point + row * self.groups + group).load())

        def read(i: int, at: Value, available: Value | None) -> Value:
            scale, zero = (scales[i] + at).load(LANES, available), zeros[i]
            shift = (zero + at).load(LANES, available) if zero else None
            return self._dequantized(rows[i], scale, shift, start + at, available)

        for at, available in code.vectors(length):
            yield at, (read(i, at, available) for i in range(len(rows)))

    def _dequantized(
        self, row: Value, scale: Value, zero: Value | None, column: Value, available: Value | None
    ) -> Value:
        codes = self.codes + row * self.columns + column
        (codes + self.columns * _PREFETCHED_ROWS).prefetch()
        values = codes.load(LANES, available).to(F32)
        values = held_as(self.dtype, (values if zero is None else values - zero) * scale)
        if available is None:
            return values
        lanes = row.code.constant(I32, *range(LANES))
        return values.where(lanes.compare("<", available.to(I32)), 0.0)


# By format: the loop that reads it, and its `missing_factor`.
_DECODERS = {
    "int8": (StoredWeight._byte_vectors, 1.0),
    "fp8": (StoredWeight._byte_vectors, _E4M3_FROM_FP16),
    "fp8-block": (StoredWeight._byte_vectors, _E4M3_FROM_FP16),
    "nvfp4": (StoredWeight._microscaled_vectors, _E2M1_FROM_FP16 * _E4M3_FROM_FP16),
    "mxfp4": (StoredWeight._microscaled_vectors, _E2M1_FROM_FP16),
    "mxfp8": (StoredWeight._microscaled_vectors, _E4M3_FROM_FP16),
    "packed-int": (StoredWeight._integer_vectors, 1.0),
}


def missing_factor(storage: str) -> float:
    """What decoded values lack. A power of two, so the sums can take it without a rounding."""
    return _DECODERS[storage][1]


def _e4m3_as_fp16(codes: Value) -> Value:
    bits = codes.to(I16) << 7
    # Bit 14, the top of the exponent, now repeats the sign. Clear it, except in the NaN code:
    # only there does adding one carry into it.
    return (bits ^ ((bits + 0x80) & 0x4000)).view(F16)


def _widen_e8m0(scales: Value) -> Value:
    exponents = scales.to(I32) & 0xFF
    powers = (exponents << 23).at_least(1 << 22).view(F32)
    return powers.unless(exponents.compare("==", E8M0_NAN), float("nan"))


def _e2m1_as_fp16(packed: Value) -> Value:
    # Each byte fills two 16-bit lanes; a multiplication then lifts one nibble to the top of each.
    doubled = packed.pick(index // 4 for index in range(2 * LANES)).view(I16)
    lifted = doubled * packed.code.constant(I16, *[1 << 12, 1] * (LANES // 2))
    sign_and_magnitude = 0x8E00 - (1 << 16)
    return ((lifted >> 3) & sign_and_magnitude).view(F16)


@Kernel
def decode_panel(
    code: Code,
    first_row: Value,
    rows: Value,
    start: Value,
    length: Value,
    panel: Pointer,
    stride: Value,
    *stored: Any,
) -> None:
    weight = StoredWeight(*stored)
    for row in code.shared_range(rows, batch=32):
        for at, (values,) in weight.vectors([first_row + row], start, length):
            (panel + row * stride + at).store(values)
