"""The one function that every backend offers, and the products for which they have kernels."""

from dataclasses import replace
from typing import Protocol

from torch import Tensor

from qconvert.formats import fp8, int8, mx
from qconvert.formats.base import Arguments, Gemm, is_weight_only
from qconvert.formats.inputs import Mode
from qconvert.formats.schemes import (
    FP8_BLOCKWISE,
    FP8_DYNAMIC,
    INT8,
    MXFP4,
    MXFP8,
    NVFP4,
    ONLINE_BY_TENSOR,
    Scheme,
    scheme_for,
)
from qconvert.formats.weight import QuantizedWeight

_INT4 = Arguments("int", 4, "group", 128)
_STATIC_INT8 = Arguments("int", 8, "tensor")

# Each with a scheme whose weights it multiplies. `plain.linear` computes any other product.
BUNDLED_GEMMS: dict[Gemm, Scheme] = {
    "int8": INT8,
    **dict.fromkeys(["fp8", "fp8-fnuz", "fp8-weight-only"], FP8_DYNAMIC),
    **dict.fromkeys(["fp8-block", "fp8-block-fnuz", "fp8-block-weight-only"], FP8_BLOCKWISE),
    **dict.fromkeys(["nvfp4", "nvfp4-weight-only"], NVFP4),
    "int-weight-only": scheme_for(_INT4, None),
    **dict.fromkeys(["mxfp4", mx.AMD_FP4, mx.FP4_BY_FP8, "mxfp4-weight-only"], MXFP4),
    **dict.fromkeys(["mxfp8", "mxfp8-weight-only"], MXFP8),
}

# Other schemes for which a product takes other branches of its kernels: one for each branch.
VARIANTS: dict[Gemm, tuple[Scheme, ...]] = {
    "int8": (
        scheme_for(int8.PER_CHANNEL, _STATIC_INT8),
        scheme_for(int8.PER_CHANNEL, replace(_STATIC_INT8, symmetric=False)),
        scheme_for(int8.PER_CHANNEL, replace(int8.PER_TOKEN, symmetric=False)),
    ),
    **dict.fromkeys(
        ["fp8", "fp8-fnuz"], (scheme_for(fp8.PER_CHANNEL, fp8.PER_TENSOR), ONLINE_BY_TENSOR)
    ),
    "int-weight-only": (
        scheme_for(replace(_INT4, group=32, symmetric=False), None),
        scheme_for(replace(_INT4, symmetric=False, reordered=True), None),
        scheme_for(Arguments("int", 8, "channel"), None),
    ),
}

# By format, the ways of rounding inputs besides the product's own.
_MODES: dict[str, tuple[Mode, ...]] = {
    "int8": ("static", "asymmetric"),
    "fp8": ("static", "tensor"),
}


def all_kinds() -> list[tuple[Gemm, Scheme | None]]:
    return [(gemm, x) for gemm in BUNDLED_GEMMS for x in (None, *VARIANTS.get(gemm, ()))]


def kind_name(gemm: Gemm, variant: str) -> str:
    return f"{gemm} ({variant})" if variant else gemm


def is_bundled(gemm: Gemm, storage: str, mode: Mode | None = None) -> bool:
    has_kernel = gemm in BUNDLED_GEMMS and BUNDLED_GEMMS[gemm].storage == storage
    return has_kernel and (
        not mode or (mode in _MODES.get(storage, ()) and not is_weight_only(gemm))
    )


def can_multiply(gemm: Gemm, weight: QuantizedWeight) -> bool:
    how = weight.inputs
    is_own = how is None or how.format is weight.format
    return is_own and is_bundled(gemm, weight.storage, how.mode if how else None)


def has_fitting_scales(weight: QuantizedWeight) -> bool:
    """A compiled kernel would not notice otherwise: it would read someone else's memory."""
    format, (n, k), shape = weight.format, weight.shape, weight.scale.shape
    if not format.is_packed_in_words:
        return shape == format.scale_shape(n, k) and k % format.column_multiple == 0
    zero_point, index = weight.zero_point, weight.group_index
    return (
        len(shape) == 2
        and shape[0] == n
        and shape[1] > 0
        and (zero_point is None or zero_point.shape == shape)
        and (k % shape[1] == 0 if index is None else index.shape == (k,))
    )


class LinearKernel(Protocol):
    def __call__(
        self, gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias` in the arithmetic of `gemm`, which `plain.linear` defines.

        `x` is `[..., K]` in bf16, fp16 or fp32, with any strides, on the weight's device. The
        result is `[..., N]` in the type of `x`, rounded once. A row of `x` that holds a NaN or
        an infinity gives a row that is not finite, so that a fault stays visible. For the fnuz
        kinds the weight is still the stored e4m3fn one.
        """
        ...
