"""From sums of products to the output: scales, bias and the one rounding."""

from qconvert.kernels.cpu.floats import load_floats, store_floats
from qconvert.kernels.cpu.jit import Kernel
from qconvert.kernels.cpu.vectors import F32, F64, LANES, Code, Pointer, Value


@Kernel
def finish(
    code: Code,
    sums: Pointer,
    rows: Value,
    columns: Value,
    stride: Value,
    channel_scales: Pointer | None,
    row_scales: Pointer,
    bias: Pointer | None,
    y: Pointer,
    y_stride: Value,
    first: Value,
) -> None:
    """Writes the columns of `y` from `first` on. The rows of `sums` hold whole vectors."""
    for row in code.shared_range(rows, batch=8):
        row_scale = (row_scales + row).load()
        for at, available in code.vectors(columns):
            values = (sums + row * stride + at).load(LANES).to(F32)
            if channel_scales is not None:
                values *= (channel_scales + first + at).load(LANES, available)
            values *= row_scale
            if bias is not None:
                values += load_floats(bias + first + at, available)
            store_floats(y + row * y_stride + first + at, values, available)


@Kernel
def accumulate(code: Code, part: Pointer, count: Value, totals: Pointer, is_first: Value) -> None:
    """Adds fp32 to float64, without the converted copy that torch would make."""
    for at in code.shared_range(count, batch=1024, step=LANES):
        before = (totals + at).load(LANES).where(is_first.compare("==", 0), 0.0)
        (totals + at).store(before + (part + at).load(LANES).to(F64))
