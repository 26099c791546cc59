"""Decoding of stored weights to fp32. Row scales and global scales are left to the output."""

from collections.abc import Iterator
from dataclasses import dataclass

from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.nvfp4 import NVFP4_GROUP
from qconvert.formats.schemes import FORMATS
from qconvert.kernels.simd.jit import Kernel
from qconvert.kernels.simd.vectors import F16, F32, I16, LANES, Code, Pointer, Value

# A code moved into the bits of an fp16 is too small by the difference of the exponent biases.
_E4M3_FROM_FP16 = 2.0**8
_E2M1_FROM_FP16 = 2.0**14
_PREFETCHED_ROWS = 4

# A column, and the next 16 values of each row.
Vectors = Iterator[tuple[Value, Iterator[Value]]]


@dataclass(frozen=True)
class StoredWeight:
    """A `QuantizedWeight` as a kernel sees it."""

    storage: str
    codes: Pointer
    scale: Pointer
    columns: Value

    def vectors(self, rows: list[Value], start: Value, length: Value) -> Vectors:
        """Loops over `length` columns, padded with zeros. `start` is a multiple of 128.

        The values are still to be multiplied by `missing_factor`.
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

    def _nvfp4_vectors(self, rows: list[Value], start: Value, length: Value) -> Vectors:
        code = length.code
        group_bytes, groups_in_row = NVFP4_GROUP // 2, self.columns // NVFP4_GROUP
        firsts = [row * groups_in_row + start // NVFP4_GROUP for row in rows]
        factors = [code.stack(F32, LANES) for _ in rows]

        def read(group: Value, factor: Pointer) -> Value:
            packed = self.codes + group * group_bytes
            (packed + groups_in_row * (group_bytes * _PREFETCHED_ROWS)).prefetch()
            return _e2m1_as_fp16(packed.load(group_bytes)).to(F32) * factor.load()

        for span, available in code.vectors(length // NVFP4_GROUP):
            for first, row_factors in zip(firsts, factors, strict=True):
                scales = self.scale + first + span
                (scales + groups_in_row * _PREFETCHED_ROWS).prefetch()
                row_factors.store(_e4m3_as_fp16(scales.load(LANES, available)).to(F32))
            for index in code.range(0, available or LANES):
                places = zip(firsts, factors, strict=True)
                yield (
                    (span + index) * NVFP4_GROUP,
                    (read(f + span + index, s + index) for f, s in places),
                )


# By format: the loop that reads it, and its `missing_factor`.
_DECODERS = {
    "int8": (StoredWeight._byte_vectors, 1.0),
    "fp8": (StoredWeight._byte_vectors, _E4M3_FROM_FP16),
    "fp8-block": (StoredWeight._byte_vectors, _E4M3_FROM_FP16),
    "nvfp4": (StoredWeight._nvfp4_vectors, _E2M1_FROM_FP16 * _E4M3_FROM_FP16),
}


def missing_factor(storage: str) -> float:
    """What decoded values lack. A power of two, so the sums can take it without a rounding."""
    return _DECODERS[storage][1]


def _e4m3_as_fp16(codes: Value) -> Value:
    bits = codes.to(I16) << 7
    # Bit 14, the top of the exponent, now repeats the sign. Clear it, except in the NaN code:
    # only there does adding one carry into it.
    return (bits ^ ((bits + 0x80) & 0x4000)).view(F16)


def _e2m1_as_fp16(packed: Value) -> Value:
    # Each byte fills two 16-bit lanes; a multiplication then lifts one nibble to the top of each.
    doubled = packed.pick(index // 4 for index in range(2 * LANES)).view(I16)
    lifted = doubled * packed.code.constant(I16, *[1 << 12, 1] * (LANES // 2))
    sign_and_magnitude = 0x8E00 - (1 << 16)
    return ((lifted >> 3) & sign_and_magnitude).view(F16)


@Kernel
def decode_panel(
    code: Code,
    storage: str,
    codes: Pointer,
    scale: Pointer,
    columns: Value,
    first_row: Value,
    rows: Value,
    start: Value,
    length: Value,
    panel: Pointer,
    stride: Value,
) -> None:
    weight = StoredWeight(storage, codes, scale, columns)
    for row in code.shared_range(rows, batch=32):
        for at, (values,) in weight.vectors([first_row + row], start, length):
            (panel + row * stride + at).store(values)
