"""Decoding of stored weights to fp32. Row scales and global scales are left to the output."""

from dataclasses import dataclass

from qconvert.formats.schemes import FP8_BLOCK, NVFP4_GROUP, Storage
from qconvert.kernels.cpu.jit import Kernel
from qconvert.kernels.cpu.vectors import F16, F32, I16, LANES, Code, Pointer, Value

# A code moved into the bits of an fp16 is too small by the difference of the exponent biases.
_E4M3_FROM_FP16 = 2.0**8
_E2M1_FROM_FP16 = 2.0**14
_PREFETCHED_ROWS = 4


@dataclass(frozen=True)
class StoredWeight:
    """A `QuantizedWeight` as a kernel sees it."""

    storage: Storage
    codes: Pointer
    scale: Pointer
    columns: Value

    def decode(self, row: Value, start: Value, length: Value, target: Pointer) -> None:
        """Part of a row, padded with zeros to whole vectors. `start` is a multiple of 128."""
        first = row * self.columns + start
        if self.storage == "nvfp4":
            self._decode_nvfp4(first, length, target)
            return
        codes = self.codes + first
        for at, available in target.code.vectors(length):
            (codes + at + self.columns * _PREFETCHED_ROWS).prefetch()
            stored = (codes + at).load(LANES, available)
            values = stored.to(F32) if self.storage == "int8" else _widen_e4m3(stored)
            if self.storage == "fp8-block":
                blocks_in_row = (self.columns + FP8_BLOCK - 1) // FP8_BLOCK
                scales = self.scale + (row // FP8_BLOCK * blocks_in_row + start // FP8_BLOCK)
                values *= (scales + at // FP8_BLOCK).load()
            (target + at).store(values)

    def _decode_nvfp4(self, first: Value, length: Value, target: Pointer) -> None:
        code = target.code
        factors = code.stack(F32, LANES)
        codes, scales = self.codes + first // 2, self.scale + first // NVFP4_GROUP
        for span, available in code.vectors(length // NVFP4_GROUP):
            (scales + span + self.columns // NVFP4_GROUP * _PREFETCHED_ROWS).prefetch()
            factors.store(_widen_e4m3((scales + span).load(LANES, available)) * _E2M1_FROM_FP16)
            for index in code.range(0, available or LANES):
                packed = codes + (span + index) * (NVFP4_GROUP // 2)
                (packed + self.columns // 2 * _PREFETCHED_ROWS).prefetch()
                values = _e2m1_as_fp16(packed.load(NVFP4_GROUP // 2)).to(F32)
                (target + (span + index) * NVFP4_GROUP).store(values * (factors + index).load())


def _widen_e4m3(codes: Value) -> Value:
    bits = codes.to(I16) << 7
    # Bit 14, the top of the exponent, now repeats the sign. Clear it, except in the NaN code:
    # only there does adding one carry into it.
    bits ^= (bits + 0x80) & 0x4000
    return bits.view(F16).to(F32) * _E4M3_FROM_FP16


def _e2m1_as_fp16(packed: Value) -> Value:
    # Each byte fills two 16-bit lanes; a multiplication then lifts one nibble to the top of each.
    doubled = packed.pick(index // 4 for index in range(2 * LANES)).view(I16)
    lifted = doubled * packed.code.constant(I16, *[1 << 12, 1] * (LANES // 2))
    sign_and_magnitude = 0x8E00 - (1 << 16)
    return ((lifted >> 3) & sign_and_magnitude).view(F16)


@Kernel
def decode_panel(
    code: Code,
    storage: Storage,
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
        weight.decode(first_row + row, start, length, panel + row * stride)
