"""What CUDA refuses, and what it costs, for one call of an operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scripts.simulated.counts import COUNTS, asking_line

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_COPIES = ("copy_", "_to_copy")
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "addmv", "dot")
_WITHOUT_KERNEL = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "detach")
# Their result's value or shape is needed on the host, or an error code is.
_WAITING = (
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("bincount", "_unique2", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh"),
    *("_linalg_svd", "cholesky_solve"),
)


def check_devices(name: str, given: Sequence[Any], tensors: Sequence[Tensor]) -> None:
    """A lone number on the CPU may join any operation, and indices may be on the CPU."""
    if name in _COPIES or len(tensors) < 2:
        return
    if name in _INDEXING:
        indices = [x for x in given[1] if x is not None and x.is_cpu]
        tensors = [x for x in tensors if not any(x is index for index in indices)]
    is_written = name.endswith("_") or name in _INDEXING
    bound = [x for x in tensors if x.ndim or not x.is_cpu or (is_written and x is given[0])]
    if len(devices := {x.device for x in bound}) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} got {found} "
            f"at {asking_line()}"
        )


def count(operator: Any, name: str, given: Sequence[Any], tensors: Sequence[Tensor]) -> None:
    if operator.is_view or name in _WITHOUT_KERNEL:
        return
    COUNTS.add("operations")
    if any(x.dtype == torch.float64 and not x.is_cpu for x in tensors):
        COUNTS.add("float64")
    if name in _PRODUCTS:
        COUNTS.multiply()
    indices = [x for x in given[1] if x is not None] if name in _INDEXING else []
    if name in _WAITING or any(x.is_cpu or x.dtype == torch.bool for x in indices):
        COUNTS.add("syncs")


def count_copy(source: Tensor, to: torch.device, is_blocking: bool) -> None:
    if source.is_cpu != (to.type == "cpu") and to.type != "meta" and not source.is_meta:
        COUNTS.add("bytes_to_device" if source.is_cpu else "bytes_to_host", source.nbytes)
        COUNTS.add("syncs", is_blocking)
