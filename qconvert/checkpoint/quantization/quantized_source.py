"""A source that has a quantization config, seen as the 16-bit model that it stands for.

It may be published as codes, in any dialect. Or its config outlived its codes, or was saved before
there were any.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qconvert.checkpoint.json_files import Malformed, loosely
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.checkpoint.quantization.decoded_codes import Undecodable, decoded_view
from qconvert.checkpoint.quantization.dialects import read_declared
from qconvert.checkpoint.quantization.transforms import online, parse_transforms
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checkpoint.record import read_record
from qconvert.errors import QconvertError
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.schemes import FLOAT_DTYPES, TensorSpec

USE_16_BITS = "use the original: the model's bf16, fp16, fp32 or fp8 release"

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
# Each multiplies the codes, whatever its name says.
_WEIGHT_SCALES = ("_scale_inv", "_scale")
_OTHER_SCALES = (
    *(".input_scale", ".input_scale_ub", ".activation_scale", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
)

# What a quantizer keeps beside a weight that it has not turned into codes.
_SETTING = re.compile(
    r"\.(weight|input|output|[qkv]|kv|prob)_(global_)?(scale|scale_2|zero_point|g_idx|shape)$"
)
_SCALES_OF_CODES = (".weight_scale", "_scale_inv")
_PACKED = ("_packed", "_scale_2", ".qweight", "_blocks")


def decode_source(source: Checkpoint) -> Checkpoint:
    """`source` itself if it is not quantized, less any config that says so."""
    coded = [name for name, spec in source.specs.items() if spec.dtype == "F8_E4M3"]
    is_packed = any(name.endswith(_PACKED) for name in source.specs)
    if not quantization_config.find(source.config) and not coded and not is_packed:
        return source
    declared = quantization_config.find_object(source.config)
    if _needs_transforms(declared):
        message = f"the weights of {source.name} need the run-time transforms of its config"
        raise QconvertError(message, "use the model that it was made from")
    if not holds_codes(source):
        return _without_stale_config(source)
    is_plain = declared.get("quant_method", "fp8") in _METHODS and not _has_own_scales(source)
    if coded and is_plain and not is_packed:
        decoded = _decode_fp8(source, coded, declared)
    else:
        decoded = _decode_dialect(source)
    return replace(decoded, config=quantization_config.without(source.config))


def _needs_transforms(declared: Mapping[str, Any]) -> bool:
    """Rotations that lie wholly in the weights leave an ordinary model."""
    try:
        return bool(online(parse_transforms(declared)))
    except Malformed:
        return True


def _has_own_scales(source: Checkpoint) -> bool:
    """Bytes, or ModelOpt's blocks on four axes. Only a dialect can tell what they mean."""
    scales = (spec for name, spec in source.specs.items() if name.endswith("_scale"))
    return any(x.dtype == "U8" or len(x.shape) == 4 for x in scales)


def _decode_dialect(source: Checkpoint) -> Checkpoint:
    """Decoding only loses, so it is for models whose original may not be had."""
    already = f"{source.name} is already quantized, and not to fp8"
    if (record := read_record(source.location)) and record.has_original:
        raise QconvertError(already, f"use the original, {record.source.model}")
    is_half = "float16" in (source.config.get("dtype"), source.config.get("torch_dtype"))
    try:
        declared = read_declared(source)
        declared.dialect.check_names(source)
        view = decoded_view(source, declared, "F16" if is_half else "BF16")
    except (InvalidConfig, UnknownFormat, Undecodable) as error:
        raise QconvertError(f"{already}; it cannot be decoded: {error}", USE_16_BITS) from error
    return view.with_tensors({}, (name for name in view.specs if name.endswith(_OTHER_SCALES)))


def _decode_fp8(source: Checkpoint, coded: list[str], declared: Mapping[str, Any]) -> Checkpoint:
    """By its tensors alone, so also in blocks and stacks that no dialect reads."""
    block = _block_size(declared)
    added, removed = {}, [name for name in source.specs if name.endswith(_OTHER_SCALES)]
    for name in coded:
        scale = next((name + end for end in _WEIGHT_SCALES if name + end in source.specs), None)
        spread = scale and _spread(source.specs[name], source.specs[scale], block)
        if not scale or not spread:
            raise QconvertError(
                f"{name} in {source.name} is fp8, but has no scales that fit it",
                f"download the model again, or {USE_16_BITS}",
            )
        decode = partial(_decode, source, name, scale, spread)
        added[name] = Derived(TensorSpec("BF16", source.specs[name].shape), decode, decode)
        removed.append(scale)
    return source.with_tensors(added, removed)


def decoded_from(source: Checkpoint) -> str | None:
    """What the files of a view that `decode_source` gave are in, if they hold codes."""
    stored = source.unmerged.specs
    types = {x.dtype for name, x in stored.items() if name.endswith((".weight", *_PACKED))}
    if types & {"U8", "I8", "I32"}:
        return f"the format {declared_method(source.unmerged.config) or 'of another tool'}"
    return "fp8" if any(x.dtype == "F8_E4M3" for x in stored.values()) else None


def _block_size(declared: Mapping[str, Any]) -> tuple[int, int]:
    size = declared.get("weight_block_size")
    for name in (groups := loosely(declared, "config_groups", dict)):
        size = size or loosely(loosely(groups, name, dict), "weights", dict).get("block_structure")
    if isinstance(size, list) and len(size) == 2 and all(type(x) is int and x > 0 for x in size):
        return size[0], size[1]
    return FP8_BLOCK, FP8_BLOCK


def _spread(codes: TensorSpec, scale: TensorSpec, block: tuple[int, int]) -> tuple[int, int] | None:
    """How many rows and columns share one scale. Stacked experts have a leading axis."""
    if len(codes.shape) not in (2, 3) or scale.dtype not in (*FLOAT_DTYPES, "F8_E8M0"):
        return None
    *stack, rows, columns = codes.shape
    if list(scale.shape[: len(stack)]) != stack:
        return None
    shape = scale.shape[len(stack) :]
    if shape == (-(-rows // block[0]), -(-columns // block[1])):
        return block
    if shape in ((), (1,), (1, 1)):
        return rows, columns
    return (1, columns) if shape in ((rows,), (rows, 1)) else None


def _decode(
    source: Checkpoint, name: str, scale_name: str, spread: tuple[int, int], item: int | None = None
) -> np.ndarray:
    """The whole tensor, or one expert of a stacked one."""
    import torch

    from qconvert.checkpoint.tensors import as_bytes, read_tensor
    from qconvert.formats.number_types import widen_e4m3

    *stack, rows, columns = source.specs[name].shape
    raw = source.read(name) if item is None else source.read_item(name, item)
    codes = torch.from_numpy(raw).view(-1, rows, columns)
    scales = read_tensor(source, scale_name).float()
    scales = scales.view(stack[0] if stack else 1, -(-rows // spread[0]), -1)
    decoded = torch.empty(codes.shape, dtype=torch.bfloat16)
    for index, scale in enumerate(scales if item is None else scales[item : item + 1]):
        for start in range(0, rows, FP8_BLOCK):
            taken = torch.arange(start, min(start + FP8_BLOCK, rows))
            factors = scale[taken // spread[0]].repeat_interleave(spread[1], 1)[:, :columns]
            piece = slice(start, start + FP8_BLOCK)
            decoded[index, piece] = widen_e4m3(codes[index, piece]) * factors
    return as_bytes(decoded)


def declared_method(config: Mapping[str, Any]) -> str | None:
    """Early bitsandbytes configs name none."""
    declared = quantization_config.find_object(config)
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
    stored = quantization_config.find_object(config).get("format")
    return declared_method(config) == "compressed-tensors" and stored in ("dense", "fakequant")


def _without_stale_config(source: Checkpoint) -> Checkpoint:
    """The 16-bit model that a checkpoint without codes is, whatever its config says."""
    scale = next((name for name in source.specs if name.endswith(_SCALES_OF_CODES)), None)
    if scale and not is_uncompressed(source.config):
        raise QconvertError(
            f"{source.name} holds {scale} beside 16-bit weights, which may be codes that were cast",
            "use the model that it was made from; or, if the weights were decoded, remove the "
            "scales and quantization_config",
        )
    settings = filter(_SETTING.search, source.specs)
    config = quantization_config.without(source.config)
    return replace(source.with_tensors({}, settings), config=config)
