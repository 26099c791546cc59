"""The second moments of a linear's inputs, which GPTQ calls its Hessian."""

import torch
from torch import Tensor

from qconvert.methods.refine.traces import tamed

_ROWS_AT_ONCE = 4096
_KEPT_ROWS = 512
_KEPT_OF_EACH = 32


class Moments:
    """Holds the tokens themselves while that takes less memory, as it does for an expert."""

    def __init__(self) -> None:
        self._count = 0
        self._waiting: list[Tensor] = []
        self._sum: Tensor | None = None
        self._kept: list[Tensor] = []

    def add(self, inputs: Tensor) -> None:
        x = inputs.flatten(0, -2).float()
        x = (x * tamed(torch.linalg.vector_norm(x, dim=1).square()).sqrt()[:, None]).bfloat16()
        self._count += len(x)
        self._waiting.append(x)
        if sum(map(len, self._kept)) < _KEPT_ROWS:
            self._kept.append(
                x[:: max(1, min(len(x), _KEPT_ROWS) // _KEPT_OF_EACH)][:_KEPT_ROWS].clone()
            )
        if sum(map(len, self._waiting)) >= max(2 * x.shape[1], _ROWS_AT_ONCE):
            self._add_up()

    def some_tokens(self) -> Tensor:
        return torch.cat(self._kept).float()

    def mean(self) -> Tensor:
        """Can be asked for once."""
        self._add_up()
        assert self._sum is not None
        total, self._sum = self._sum, None
        return total.div_(self._count)

    def _add_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        for piece in torch.cat(waiting).split(_ROWS_AT_ONCE) if waiting else ():
            product = _gram(piece.float())
            self._sum = product if self._sum is None else self._sum.add_(product)


def _gram(x: Tensor) -> Tensor:
    if not x.is_cpu:
        return x.T @ x
    values = x.numpy()  # numpy sees the symmetry, and does half the work
    return torch.from_numpy(values.T @ values)
