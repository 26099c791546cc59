"""Reading and writing a model's float types as fp32 vectors. bf16 is held as 16-bit integers."""

from qconvert.kernels.cpu.vectors import F32, I16, I32, LANES, Pointer, Value

_BF16_NAN = 0x7FC0


def load_floats(source: Pointer, available: Value | None) -> Value:
    stored = source.load(LANES, available)
    return (stored.to(I32) << 16).view(F32) if source.element == I16 else stored.to(F32)


def store_floats(target: Pointer, values: Value, available: Value | None) -> None:
    if target.element != I16:
        target.store(values.to(target.element), available)
        return
    bits = values.view(I32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    is_number = values.compare("==", values)
    target.store(nearest_even.where(is_number, _BF16_NAN).to(I16), available)
