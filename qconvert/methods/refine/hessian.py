"""The second moments of a linear's inputs, which GPTQ calls its Hessian."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qconvert.methods.refine.gradient_stats import clipping_weights

_ROWS_AT_ONCE = 4096
_PANEL = 4096
_KEPT_ROWS = 512
_KEPT_OF_EACH = 32


class Hessian:
    """Holds the tokens themselves while that takes less memory, as it does for an expert."""

    def __init__(self) -> None:
        self._count = 0
        self._waiting: list[Tensor] = []
        self._due: list[Tensor] = []
        self._sum: Tensor | None = None
        self._kept: list[Tensor] = []

    def add(self, inputs: Tensor, may_defer: bool = False) -> None:
        """Deferred, the products are the same ones, and only taken later."""
        x = inputs.flatten(0, -2).float()
        sizes = torch.linalg.vector_norm(x, dim=1).square()
        x = (x * clipping_weights(sizes).sqrt()[:, None]).bfloat16()
        self._count += len(x)
        self._waiting.append(x)
        if sum(map(len, self._kept)) < _KEPT_ROWS:
            step = max(1, min(len(x), _KEPT_ROWS) // _KEPT_OF_EACH)
            self._kept.append(x[::step][:_KEPT_ROWS].clone())
        if sum(map(len, self._waiting)) >= max(2 * x.shape[1], _ROWS_AT_ONCE):
            self._cut_into_pieces()
        if not may_defer:
            self._add_up()

    def some_tokens(self) -> Tensor:
        return torch.cat(self._kept).float()

    def mean(self) -> Tensor:
        """Can be asked for once."""
        self._cut_into_pieces()
        self._add_up()
        assert self._sum is not None
        total, self._sum = self._sum, None
        for rows, columns in _lower_panels(len(total)):
            if rows != columns:
                total[columns, rows] = total[rows, columns].T
        return total.div_(self._count)

    def _cut_into_pieces(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._due += torch.cat(waiting).split(_ROWS_AT_ONCE) if waiting else ()

    def _add_up(self) -> None:
        due, self._due = self._due, []
        for piece in due:
            x, width = piece if _multiplies_bf16(piece.device) else piece.float(), piece.shape[1]
            if self._sum is None:
                self._sum = x.new_zeros(width, width, dtype=torch.float32)
            for rows, columns in _lower_panels(width):
                self._sum[rows, columns] += _product(x[:, rows], x[:, columns])


def _lower_panels(width: int) -> Iterator[tuple[slice, slice]]:
    """Half the work, and no second matrix of the whole size, which is 3.3 GB in a 70B model."""
    spans = [slice(start, start + _PANEL) for start in range(0, width, _PANEL)]
    return ((rows, columns) for at, rows in enumerate(spans) for columns in spans[: at + 1])


def _multiplies_bf16(device: torch.device) -> bool:
    """Into fp32, on tensor cores. The tokens are held in bf16, so their products are exact."""
    if device.type != "cuda":
        return device.type != "cpu"
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype != torch.float32:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    if not left.is_cpu:
        return left.T @ right
    return torch.from_numpy(left.numpy().T @ right.numpy())  # numpy sees if they are the same
