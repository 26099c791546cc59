"""A quantized weight in memory, and the way to it and back."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import divide

if TYPE_CHECKING:
    from qconvert.formats.base import Format
    from qconvert.formats.inputs import InputRounding
    from qconvert.formats.schemes import Scheme

# Encoding a piece that stays in the CPU's cache is several times faster than a whole matrix.
_CPU_PIECE_ELEMENTS = 1 << 18
_GPU_PIECE_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class QuantizedWeight:
    """All tensors are contiguous and on one device. The format gives their types and shapes.

    The global scales are divisors, fp32 `[1]`; the input's exists only where inputs are rounded.
    """

    format: "Format"
    codes: Tensor
    scale: Tensor
    global_scale: Tensor | None = None
    input_global_scale: Tensor | None = None
    zero_point: Tensor | None = None
    group_index: Tensor | None = None
    inputs: "InputRounding | None" = None  # as it is served, if not in the format's own way

    @property
    def storage(self) -> str:
        return self.format.name

    @property
    def shape(self) -> tuple[int, int]:
        rows, stored_columns = self.codes.shape
        return rows, stored_columns * self.format.codes_per_byte

    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by the names of the fields."""
        return {field: x for field, x in vars(self).items() if torch.is_tensor(x)}

    def to(self, device: "torch.device | str") -> "QuantizedWeight":
        moved: dict[str, Any] = {field: x.to(device) for field, x in self.tensors().items()}
        return replace(self, **moved)

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """A view of some rows. `start` lies on the edge of a scale's block."""
        step = self.format.block_rows
        scale = self.scale[start // step : -(-stop // step)]
        zero_point = None if self.zero_point is None else self.zero_point[start:stop]
        return replace(self, codes=self.codes[start:stop], scale=scale, zero_point=zero_point)

    def columns(self, start: int, stop: int) -> "QuantizedWeight":
        """A copy of some columns: one rank's share. `start` lies on the edge of a scale's group."""
        return self.format.columns(self, start, stop)


def rows_at_once(x: Tensor) -> int:
    """Of matrices that are worked on piece by piece. With a batch, that many rows of each."""
    elements = _CPU_PIECE_ELEMENTS << 2 if x.is_cpu else _GPU_PIECE_ELEMENTS
    return max(1, elements * x.shape[-2] // max(1, x.numel()))


def encode(
    scheme: "Scheme",
    weight: Tensor,
    global_scale: Tensor | None = None,
    input_global_scale: Tensor | None = None,
) -> QuantizedWeight:
    """Round a finite weight to nearest. A global scale defaults to the weight's own."""
    format = scheme.format
    if scheme.per_tensor:
        return encode_tensor(format, weight, format.tensor_scale(largest_magnitude(weight)))
    if format.has_global_scale and global_scale is None:
        global_scale = format.global_scale(largest_magnitude(weight))
    divisor = None if global_scale is None else global_scale.to(weight.device)
    elements = _CPU_PIECE_ELEMENTS if weight.is_cpu else _GPU_PIECE_ELEMENTS
    step = max(1, elements // weight.shape[1])
    step += -step % format.block_rows
    pieces = [format.encode(x.float(), scheme.weights, divisor) for x in weight.split(step)]
    by_row = pieces[0].tensors().keys() & {"codes", "scale", "zero_point"}
    joined: dict[str, Any] = {key: torch.cat([getattr(x, key) for x in pieces]) for key in by_row}
    return replace(pieces[0], **joined, input_global_scale=input_global_scale).to(weight.device)


def encode_tensor(format: "Format", weight: Tensor, scale: float) -> QuantizedWeight:
    """Round with one given scale, which every channel then carries."""
    scaled = divide(weight.float(), scale)
    scales = scaled.new_full((len(weight), 1), scale)
    return QuantizedWeight(format, format.to_codes(scaled), scales)


def with_scale(weight: QuantizedWeight, scale: float) -> QuantizedWeight:
    """A per-tensor weight rounded again under another scale, through fp16 as vLLM does it."""
    if weight.scale[0] == scale:
        return weight
    return encode_tensor(weight.format, decode(weight).half(), scale)


def decode(weight: QuantizedWeight) -> Tensor:
    """The fp32 matrix that the codes and scales stand for."""
    return weight.format.decode(weight)


def round_trip(scheme: "Scheme", weight: Tensor, peak: float | None = None) -> Tensor:
    """What nearest rounding makes of a weight of any width.

    Where it is only some rows of a matrix, `peak` is the largest magnitude in them all.
    """
    format, stored = scheme.format, storable(scheme.format, weight)
    if peak and scheme.per_tensor:
        encoded = encode_tensor(format, stored, format.tensor_scale(peak))
    else:
        divisor = format.global_scale(peak) if peak and format.has_global_scale else None
        encoded = encode(scheme, stored, divisor)
    return decode(encoded)[:, : weight.shape[1]]


def input_round_trip(format: "Format", x: Tensor, divisor: Tensor | None = None) -> Tensor:
    """What a kernel makes of inputs of any width. A global scale defaults to one that fits them."""
    if format.has_global_scale and divisor is None:
        divisor = format.global_scale(largest_magnitude(x))
    divisor = None if divisor is None else divisor.to(x.device)
    return format.round_input(storable(format, x), divisor)[:, : x.shape[1]]


def storable(format: "Format", x: Tensor) -> Tensor:
    """With zeros up to a width that the format can hold."""
    return torch.nn.functional.pad(x, (0, -x.shape[1] % format.column_multiple))


def largest_magnitudes(x: Tensor, *dims: int) -> Tensor:
    """max |x| along `dims`, in fp32, without a copy of `x`."""
    return torch.maximum(-x.amin(dims), x.amax(dims)).float()


def largest_magnitude(x: Tensor) -> float:
    """max |x| without a copy of `x`; NaN if it holds one."""
    low, high = torch.aminmax(x)
    return torch.maximum(-low, high).item()
