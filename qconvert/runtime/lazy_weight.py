"""A tensor that stays on disk until a model's code reads it, and then only the rows asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

# Given some rows' numbers, or None for all, it reads them.
ReadRows = Callable[[Tensor | None], Tensor]


class LazyWeight(Tensor):
    """Models ask their layers' weights for a type or a device, and a few for values too."""

    read: ReadRows
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, read: ReadRows) -> "LazyWeight":
        lazy = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        lazy.read = read
        return lazy

    def values(self, rows: Tensor | None = None) -> Tensor:
        return self.read(rows).to(self.device, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is aten.embedding.default:
            rows, places = args[1].unique(return_inverse=True)
            return torch.embedding(args[0].values(rows), places)
        if op is aten.select.int and args[1] == 0:
            return args[0].values(torch.tensor([args[2]]))[0]
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs or {}))
        return op(*args, **kwargs)
