"""What vLLM's CPU build lacks, so that vllm_probe.py can run every scheme on it.

vLLM still picks each module's scheme, makes its parameters and fills them from the checkpoint.
Only the product with the loaded weights is replaced.
"""

from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm import BlockScaledMMLinearKernel as blocks
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoEMethodBase,
    UnquantizedFusedMoEMethod,
)
from vllm.platforms import PlatformEnum

_EXPERTS = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
_EXPERT_METHODS = {"w8a8_int8": "W8A8Int8", "w8a8_fp8": "W8A8Fp8", "w4a4_nvfp4": "W4A4Nvfp4"}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def install() -> dict[str, Any]:
    """Returns the settings that this CPU needs."""
    # vLLM has an emulation of NVFP4, but does not offer it on a CPU.
    linear.register_linear_kernel(FlatNvfp4, PlatformEnum.CPU, "nvfp4")
    # Its own kernels for fp8-block and for quantized experts need AMX.
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU].append(DecodedBlocks)
    for file, name in _EXPERT_METHODS.items():
        module: Any = import_module(f"{_EXPERTS}.compressed_tensors_moe_{file}")
        setattr(module, f"select_{file.partition('_')[2]}_moe_backend", lambda **_: (None, None))
        method = getattr(module, f"CompressedTensors{name}MoEMethod")
        method.process_weights_after_loading = _decode_experts
    torch._scaled_mm = _widened_product  # type: ignore[assignment]
    # It refuses experts without a gate, after it has checked all else.
    FusedMoEConfig.__post_init__ = _but_for_refusals(FusedMoEConfig.__post_init__)
    has_fp8_cache = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return {} if has_fp8_cache else {"kv_cache_dtype": "bfloat16"}


def _widened_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """torch's own fp8 product takes minutes on a CPU for one prompt of a 1B model."""
    product = a.float() @ b.float() * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype)


def _but_for_refusals(check: Any) -> Any:
    def lenient(*args: Any) -> None:
        with suppress(NotImplementedError):
            check(*args)

    return lenient


class GatelessExperts(UnquantizedFusedMoEMethod):
    """With a squared ReLU, which is all that such experts have so far."""

    is_monolithic = False

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)

    def process_weights_after_loading(self, layer: Any) -> None:
        assert "relu2" in str(layer.activation).lower()

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        inner = torch.einsum("th,tkih->tki", x, layer.w13_weight[topk_ids.long()]).relu().square()
        outer = torch.einsum("tki,tkhi->tkh", inner, layer.w2_weight[topk_ids.long()])
        return (outer * topk_weights[..., None]).sum(1).to(x.dtype)


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    """Each scale covers an equal share of the rows and columns."""
    for axis in (-2, -1):
        scales = scales.float().repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values.float() * scales


class FlatNvfp4(linear.EmulationNvFp4LinearKernel):
    """The emulation takes only two dimensions, and towers give it three."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().apply_weights(layer, x.flatten(0, -2), bias).unflatten(0, x.shape[:-1])


class DecodedBlocks(blocks.Fp8BlockScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        rows = Bs.repeat_interleave(128, 0)[: len(B)]  # the last block may be short
        return _scaled(A, As) @ _scaled(B, rows).T


def _decode_experts(method: Any, layer: Any) -> None:
    """Hand the experts to the 16-bit kernel. Their inputs are then not rounded."""
    for matrix in ("w13", "w2"):
        weight = _decoded(partial(getattr, layer), matrix).to(method.moe.in_dtype)
        setattr(layer, f"{matrix}_weight", torch.nn.Parameter(weight, requires_grad=False))
    layer.loaded_method = method
    plain = (UnquantizedFusedMoEMethod if method.moe.is_act_and_mul else GatelessExperts)(
        method.moe
    )
    layer._replace_quant_method(plain)
    plain.process_weights_after_loading(layer)


def _decoded(tensor: Any, matrix: str) -> Tensor:
    scales = tensor(f"{matrix}_weight_scale")
    if (packed := tensor(f"{matrix}_weight_packed", None)) is None:
        return _scaled(tensor(f"{matrix}_weight"), scales)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    values = torch.tensor([*_E2M1, *(-x for x in _E2M1)])[codes]
    # Of an expert's gate and up, vLLM keeps the gate's global scale.
    global_scales = tensor(f"{matrix}_weight_global_scale").reshape(len(packed), -1)[:, :1, None]
    return _scaled(values, scales) / global_scales
