"""A quantization config that outlived its codes, or was saved before there were any."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.formats.schemes import FLOAT_DTYPES

# What a quantizer keeps beside a weight that it has not turned into codes.
_SETTING = re.compile(
    r"\.(weight|input|output|[qkv]|kv|prob)_(global_)?(scale|scale_2|zero_point|g_idx|shape)$"
)
_WEIGHT_SCALES = (".weight_scale", "_scale_inv")


def declared_method(config: Mapping[str, Any]) -> str | None:
    """Early bitsandbytes configs name none."""
    declared = quantization_config.find(config)
    if not isinstance(declared, dict):
        return None
    is_bnb = declared.get("load_in_4bit") or declared.get("load_in_8bit")
    method = declared.get("quant_method") or ("bitsandbytes" if is_bnb else None)
    return str(method).lower().replace("_", "-") if method else None


def holds_codes(checkpoint: Checkpoint) -> bool:
    """bitsandbytes can disguise its codes as floats, but not the state that it stores with them."""
    return any(
        spec.dtype not in FLOAT_DTYPES and not (_SETTING.search(name) or name.endswith("_ids"))
        for name, spec in checkpoint.specs.items()
    )


def is_uncompressed(config: Mapping[str, Any]) -> bool:
    """As llmcompressor saves with save_compressed=False: 16-bit weights, beside their scales."""
    declared = quantization_config.find(config)
    if declared_method(config) != "compressed-tensors":
        return False
    return declared.get("format") in ("dense", "fakequant")


def without_stale_config(source: Checkpoint) -> Checkpoint:
    """The 16-bit model that a checkpoint without codes is, whatever its config says."""
    declared = quantization_config.find(source.config)
    if isinstance(declared, dict) and declared.get("transform_config"):
        message = f"the weights of {source.name} need the run-time transforms of its config"
        raise QconvertError(message, "use the model that it was made from")
    scale = next((name for name in source.specs if name.endswith(_WEIGHT_SCALES)), None)
    if scale and not is_uncompressed(source.config):
        raise QconvertError(
            f"{source.name} holds {scale} beside 16-bit weights, which may be codes that were cast",
            "use the model that it was made from; or, if the weights were decoded, remove the "
            "scales and quantization_config",
        )
    settings = filter(_SETTING.search, source.specs)
    config = quantization_config.without(source.config)
    return replace(source.with_tensors({}, settings), config=config)
