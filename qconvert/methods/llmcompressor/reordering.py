"""`actorder: group`, which llmcompressor has dropped: each group is of columns of like importance.

Its GPTQ is given each matrix with the columns in that order, and the result is put back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.offload import update_offload_parameter
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization.calibration import observe
from torch import Tensor


class ReorderingGPTQ(GPTQModifier):
    reordered: set[str]

    def compress_module_list(self, module_list: list[Any]) -> None:
        own = [x for x in module_list if self._module_names[x] in self.reordered]
        for linear in own:
            hessian = self._hessians[linear]
            order = hessian.diagonal().argsort(descending=True, stable=True)
            self._hessians[linear] = hessian[order][:, order]
            linear.column_order = order.cpu()
            _permute(linear, order)
            linear.weight_observer.delete_statistics(check_fused=False)
        observe(own, "weight")
        super().compress_module_list(module_list)
        for linear in own:  # the next block's inputs are computed with it
            _permute(linear, linear.column_order.argsort())


@contextmanager
def in_its_order(linear: Any) -> Iterator[None]:
    """Around the packing of a layer. A reordered one then has its `weight_g_idx`."""
    if (order := getattr(linear, "column_order", None)) is None:
        yield
        return
    shape, how, places = linear.weight.shape, linear.quantization_scheme.weights, order.argsort()
    _permute(linear, order)
    yield
    codes = unpack_from_int32(linear.weight_packed, how.num_bits, shape)[:, places]
    update_offload_parameter(linear, "weight_packed", pack_to_int32(codes, how.num_bits))
    linear.weight_g_idx = (places // how.group_size).to(torch.int32)


def _permute(linear: Any, order: Tensor) -> None:
    update_offload_parameter(linear, "weight", linear.weight[:, order.to(linear.weight.device)])
