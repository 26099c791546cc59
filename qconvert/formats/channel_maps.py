"""What a checkpoint does to a layer's channels as it runs: AWQ's factors, and rotations."""

from dataclasses import dataclass

from qconvert.formats.lazy_torch import Tensor


@dataclass(frozen=True)
class ChannelMaps:
    """`factors` multiply the input's channels. The matrices multiply each block of channels."""

    factors: Tensor | None = None
    of_input: Tensor | None = None
    of_output: Tensor | None = None

    def before(self, x: Tensor) -> Tensor:
        x = x if self.factors is None else x * self.factors.to(x.dtype)
        return _in_blocks(x, self.of_input)

    def after(self, y: Tensor) -> Tensor:
        return _in_blocks(y, self.of_output)

    def with_inputs_folded(self, rows: Tensor) -> Tensor:
        """Rows of a weight, as they would be if the input were left alone."""
        rows = _in_blocks(rows, None if self.of_input is None else self.of_input.T)
        return rows if self.factors is None else rows * self.factors.to(rows.dtype)

    def folded(self, weight: Tensor) -> Tensor:
        """The weight of a plain layer that computes the same."""
        return self.after(self.with_inputs_folded(weight).T).T


def _in_blocks(x: Tensor, matrix: Tensor | None) -> Tensor:
    if matrix is None:
        return x
    return (x.float().unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2).to(x.dtype)
