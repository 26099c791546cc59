"""ModelOpt's values of `quant_algo`, and the scheme that each stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.formats import fp8
from qconvert.formats.mx import MX_GROUP
from qconvert.formats.nvfp4 import NVFP4_GROUP
from qconvert.formats.schemes import (
    FP8_BLOCKWISE,
    FP8_DYNAMIC,
    MXFP8,
    NVFP4,
    NVFP4A16,
    Scheme,
    packed,
    scheme_for,
)

METHOD, TITLE = "modelopt", "ModelOpt"
MIXED = "MIXED_PRECISION"
WEIGHT_ONLY_NVFP4 = "W4A16_NVFP4"
INT4_ALGORITHMS = ("W4A16_AWQ", "W4A8_AWQ")

# With the one `group_size` that each can have. Servers round FP8_PB_WO's inputs, whatever its name.
_FIXED: dict[str, tuple[Scheme, int | None]] = {
    "FP8": (scheme_for(fp8.PER_TENSOR, fp8.PER_TENSOR), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (FP8_DYNAMIC, None),
    "W8A16_FP8": (scheme_for(fp8.PER_TENSOR, None), None),
    **dict.fromkeys(["FP8_PB_WO", "FP8_BLOCK_SCALES"], (FP8_BLOCKWISE, fp8.FP8_BLOCK)),
    "MXFP8": (MXFP8, MX_GROUP),
    **dict.fromkeys(["NVFP4", "NVFP4_AWQ"], (NVFP4, NVFP4_GROUP)),
    WEIGHT_ONLY_NVFP4: (NVFP4A16, NVFP4_GROUP),
}
_LARGEST_GROUP = 1 << 20  # no matrix is as wide


@dataclass(frozen=True)
class ModelOptScheme(Scheme):
    """One that `is_mixed` comes from `quantized_layers`, which servers load with another class.

    That class may call the scales of blocks `weight_scale_inv`, as `quant_method: fp8` does.
    """

    algorithm: str = ""
    is_mixed: bool = False
    has_native_scales: bool = False

    @property
    def is_awq(self) -> bool:
        return self.algorithm.endswith("_AWQ")


def as_modelopt(scheme: Scheme, algorithm: str, is_mixed: bool = False) -> ModelOptScheme:
    name = f"{scheme.name} ({TITLE}{' AWQ' * algorithm.endswith('_AWQ')})"
    numbers = scheme.storage, scheme.weights, scheme.inputs
    return ModelOptScheme(name, *numbers, METHOD, algorithm=algorithm, is_mixed=is_mixed)


def scheme_of(
    algorithm: str, settings: Mapping[str, Any], is_mixed: bool = False
) -> ModelOptScheme:
    """`settings` are those of the whole model, or of one layer in a mix."""
    if settings.get("weight_scale_encoding"):
        raise UnknownFormat("its block scales are compressed (weight_scale_encoding)")
    if algorithm in _FIXED:
        scheme, size = _FIXED[algorithm]
        if size and settings.get("group_size") not in (None, size, str(size)):
            given = f"group_size is {settings['group_size']!r:.60}"
            if scheme.weights.block:
                raise UnknownFormat(f"for {algorithm}, its {given}")
            raise InvalidConfig(f"{given}, but {algorithm.removesuffix('_AWQ')}'s is {size}")
        return as_modelopt(scheme, algorithm, is_mixed)
    if algorithm not in (*INT4_ALGORITHMS, "INT8_PB_WO"):
        raise UnknownFormat(f"its ModelOpt quant_algo is {algorithm!r:.60}")
    if settings.get("has_zero_point"):
        raise UnknownFormat(f"its {algorithm} has zero points")
    scheme = packed(4 if algorithm in INT4_ALGORITHMS else 8, _group_size(algorithm, settings))
    if algorithm == "W4A8_AWQ":
        scheme = scheme_for(scheme.weights, fp8.PER_TENSOR)
    return as_modelopt(scheme, algorithm, is_mixed)


def _group_size(algorithm: str, settings: Mapping[str, Any]) -> int:
    """Older exports give it only in hf_quant_config.json. ModelOpt's AWQ has 128 by default."""
    size = settings.get("group_size")
    if size is None and algorithm in INT4_ALGORITHMS:
        return 128
    if type(size) is not int or not 0 < size <= _LARGEST_GROUP:
        raise InvalidConfig(f"{algorithm} cannot have group_size {size!r:.60}")
    return size
