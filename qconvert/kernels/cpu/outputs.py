"""From sums of products to the output: scales, bias and the one rounding."""

from dataclasses import dataclass

from qconvert.formats.schemes import FORMATS
from qconvert.kernels.cpu.inputs import RoundedInput
from qconvert.kernels.cpu.weights import missing_factor
from qconvert.kernels.simd.floats import load_floats, store_floats
from qconvert.kernels.simd.jit import Kernel
from qconvert.kernels.simd.vectors import F32, F64, LANES, Code, Pointer, Value


@dataclass(frozen=True)
class Output:
    storage: str
    weight_scale: Pointer
    bias: Pointer | None
    y: Pointer
    columns: Value

    def write(
        self, sums: Pointer, row_scale: Value, row: Value, first: Value, length: Value
    ) -> None:
        """Part of a row, from column `first` on. `sums` is read in whole vectors."""
        for at, available in sums.code.vectors(length):
            values = (sums + at).load(LANES).to(F32) * missing_factor(self.storage)
            if FORMATS[self.storage].has_row_scales:
                values *= (self.weight_scale + first + at).load(LANES, available)
            values *= row_scale
            if self.bias is not None:
                values += load_floats(self.bias + first + at, available)
            store_floats(self.y + row * self.columns + first + at, values, available)


@Kernel
def write_panel(
    code: Code,
    storage: str,
    weight_scale: Pointer,
    x: Pointer,
    x_stride: Value,
    bias: Pointer | None,
    y: Pointer,
    m: Value,
    n: Value,
    first: Value,
    length: Value,
    sums: Pointer,
    stride: Value,
) -> None:
    output = Output(storage, weight_scale, bias, y, n)
    for row in code.shared_range(m, batch=8):
        row_scale = RoundedInput(x, x_stride).scale(row).load()
        output.write(sums + row * stride, row_scale, row, first, length)


@Kernel
def accumulate(code: Code, part: Pointer, count: Value, totals: Pointer, start: Value) -> None:
    """Adds fp32 to float64 without the converted copy that torch would make. `start` 0 resets."""
    for at in code.shared_range(count, batch=1024, step=LANES):
        before = (totals + at).load(LANES).where(start.compare(">", 0), 0.0)
        (totals + at).store(before + (part + at).load(LANES).to(F64))
