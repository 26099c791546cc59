"""Forms of packed integers that suit the kernels, made once as a weight is loaded."""

from dataclasses import replace

import torch
from torch import Tensor

from qconvert.formats.packed_int import PackedInt
from qconvert.formats.weight import QuantizedWeight


class Nibbles(PackedInt):
    """Codes of 4 bits, two to an int8 in two's complement. The even column is the low half."""

    codes_per_byte = 2

    def decode(self, weight: QuantizedWeight) -> Tensor:
        halves = torch.stack([weight.codes << 4, weight.codes], 2).flatten(1)
        return super().decode(replace(weight, format=PackedInt(), codes=halves >> 4))


NIBBLES = Nibbles()


def on_device(weight: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    """A CPU's loops are quicker with a byte for each code. A GPU's wait for memory."""
    moved = weight.to(device)
    return moved if device.type == "cpu" else in_nibbles(moved)


def has_four_bits(codes: Tensor) -> bool:
    low, high = torch.aminmax(codes)
    return bool(low >= -8 and high <= 7)


def in_nibbles(weight: QuantizedWeight) -> QuantizedWeight:
    """The weight itself unless it has integers of 4 bits, in rows of whole bytes."""
    format, codes = weight.format, weight.codes
    if not format.is_packed_in_words or format is NIBBLES or codes.shape[1] % 2:
        return weight
    if not has_four_bits(codes):
        return weight
    return replace(weight, format=NIBBLES, codes=codes[:, 0::2] & 0xF | codes[:, 1::2] << 4)


def sorted_by_group(weight: QuantizedWeight) -> tuple[QuantizedWeight, Tensor | None]:
    """Without its index, if its groups are of one size, and the order that inputs then need.

    The kernels otherwise look up a scale for each value.
    """
    index, groups = weight.group_index, weight.scale.shape[-1]
    if index is None or len(index) % groups:
        return weight, None
    ascending, order = index.sort(stable=True)
    even = torch.arange(len(index), device=index.device) // (len(index) // groups)
    if not torch.equal(ascending, even):
        return weight, None
    if torch.equal(index, even):
        return replace(weight, group_index=None), None
    codes = weight.codes.gather(1, order.expand_as(weight.codes))
    return replace(weight, codes=codes, group_index=None), order
