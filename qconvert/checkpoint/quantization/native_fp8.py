"""`quant_method: fp8`, in which DeepSeek and Qwen publish their models, read as vLLM reads it."""

from collections.abc import Mapping
from typing import Any

from qconvert.checkpoint.json_files import strings, typed
from qconvert.checkpoint.quantization.base import Dialect, Suffixes
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization, UnknownFormat
from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.fp8 import FP8_BLOCK, PER_TENSOR, PER_TOKEN
from qconvert.formats.schemes import FP8_BLOCKWISE, Scheme, scheme_for


class NativeFp8(Dialect):
    name, title = "fp8", "quant_method fp8"
    stacks_experts, has_kv_scheme, kv_output_scales = True, False, True

    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        timing, block = raw.get("activation_scheme"), raw.get("weight_block_size")
        if timing not in ("static", "dynamic"):
            raise InvalidConfig(f"activation_scheme is {timing!r:.60}, not static or dynamic")
        for key in ("fmt", "store_dtype", "expert_dtype"):
            if raw.get(key) not in (None, "e4m3", "fp8", "float8_e4m3fn"):
                raise UnknownFormat(f"its {key} is {raw[key]!r:.60}")
        scheme = scheme_for(PER_TENSOR, PER_TENSOR if timing == "static" else PER_TOKEN)
        if block is not None:
            if len(typed(raw, "weight_block_size", list)) != 2 or timing == "static":
                message = "weight_block_size needs two sizes, and activation_scheme dynamic"
                raise InvalidConfig(message)
            if block != [FP8_BLOCK, FP8_BLOCK]:
                raise UnknownFormat(f"its weight_block_size is {block!r:.60}")
            scheme = FP8_BLOCKWISE
        ignore = strings(raw, "ignored_layers", []) or strings(raw, "modules_to_not_convert", [])
        return Quantization(self, (("Linear", self.own(scheme)),), tuple(ignore))

    def check_names(self, stored: Checkpoint) -> None:
        if any(name.endswith(".activation_scale") for name in stored.specs):
            raise UnknownFormat("its scales have Mistral's names, such as activation_scale")

    def suffixes(self, scheme: Scheme) -> Suffixes:
        """`weight_scale_inv` multiplies the codes too, whatever its name says."""
        return Suffixes(scale="weight_scale_inv") if scheme.weights.block else Suffixes()
