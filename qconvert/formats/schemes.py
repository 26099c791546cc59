"""The quantization schemes as plain data. Imports no torch."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from qconvert.errors import QconvertError

NVFP4_GROUP = 16
FP8_BLOCK = 128
WORD_BITS = 32  # integers are packed in int32

Storage = Literal["int8", "fp8", "fp8-block", "nvfp4", "packed-int"]
# The `quant_method` that names the tensors and loads them. qconvert writes only the first.
Dialect = Literal["compressed-tensors", "fp8", "modelopt"]

# The arithmetic of a matrix product. One stored weight can meet several: the GPU decides.
Gemm = Literal[
    "int8",
    "fp8",
    "fp8-fnuz",
    "fp8-weight-only",
    "fp8-block",
    "fp8-block-fnuz",
    "fp8-block-weight-only",
    "nvfp4",
    "nvfp4-weight-only",
    "int-weight-only",
]

# Those that have bundled kernels. Plain torch computes int-weight-only.
GEMM_STORAGE: dict[Gemm, Storage] = {
    "int8": "int8",
    "fp8": "fp8",
    "fp8-fnuz": "fp8",
    "fp8-weight-only": "fp8",
    "fp8-block": "fp8-block",
    "fp8-block-fnuz": "fp8-block",
    "fp8-block-weight-only": "fp8-block",
    "nvfp4": "nvfp4",
    "nvfp4-weight-only": "nvfp4",
}

WEIGHT_ONLY: dict[Storage, Gemm] = {
    "int8": "int-weight-only",
    "packed-int": "int-weight-only",
    "fp8": "fp8-weight-only",
    "fp8-block": "fp8-block-weight-only",
    "nvfp4": "nvfp4-weight-only",
}

DTYPE_BYTES = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 1),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 2),
    **dict.fromkeys(["U32", "I32", "F32"], 4),
    **dict.fromkeys(["U64", "I64", "F64"], 8),
}
FLOAT_DTYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's type, as safetensors spells it, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


@dataclass(frozen=True)
class Scheme:
    """The fields after `has_input_scale` describe what other tools write: see foreign.py."""

    name: str
    storage: Storage
    gemm: Gemm  # what it computes on a GPU that runs it as intended
    has_input_scale: bool = False  # NVFP4's global one
    dialect: Dialect = "compressed-tensors"
    per_tensor: bool = False  # of an int8 or fp8 weight's scale
    static_inputs: bool = False
    asymmetric_inputs: bool = False
    bits: int = 0  # this and the rest: of packed integers
    group: int = 0
    zero_points: bool = False
    reordered: bool = False

    @property
    def is_read_only(self) -> bool:
        return self.name not in SCHEMES

    @cached_property
    def family(self) -> str:
        """The scheme of ours whose kernels and faults it shares in vLLM, or else its own name."""
        return next((x.name for x in SCHEMES.values() if x.gemm == self.gemm), self.name)

    @property
    def scale_suffix(self) -> str:
        """`weight_scale_inv` multiplies the codes too, whatever its name says."""
        is_inv = self.dialect == "fp8" and self.storage == "fp8-block"
        return "weight_scale_inv" if is_inv else "weight_scale"

    @property
    def global_suffixes(self) -> tuple[str, str]:
        """NVFP4's scales of the weight and the input. ModelOpt's multiply; the others divide."""
        if self.dialect == "modelopt":
            return "weight_scale_2", "input_scale"
        return "weight_global_scale", "input_global_scale"

    @property
    def suffixes(self) -> list[str]:
        return list(self.tensors(0, 0))

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        """What stands on disk for a `[rows, columns]` weight, by suffix. The codes come first."""
        if self.storage == "nvfp4":
            codes = "weight" if self.dialect == "modelopt" else "weight_packed"
            return {
                codes: TensorSpec("U8", (rows, columns // 2)),
                "weight_scale": TensorSpec("F8_E4M3", (rows, -(-columns // NVFP4_GROUP))),
                **dict.fromkeys(self.global_suffixes[: 1 + self.has_input_scale], SCALAR),
            }
        if self.storage == "packed-int":
            return self._packed_tensors(rows, columns)
        found = {
            "weight": TensorSpec("I8" if self.storage == "int8" else "F8_E4M3", (rows, columns)),
            self.scale_suffix: TensorSpec("F32", self._scale_shape(rows, columns)),
        }
        if self.static_inputs:
            found["input_scale"] = SCALAR
        if self.static_inputs and self.asymmetric_inputs:
            found["input_zero_point"] = TensorSpec("I8", (1,))
        return found

    def _scale_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        if self.storage == "fp8-block":
            return -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)
        if self.per_tensor:
            return (1,)
        return (rows,) if self.dialect == "modelopt" else (rows, 1)

    def _packed_tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        groups = -(-columns // self.group) if self.group else 1
        found = {
            "weight_packed": TensorSpec("I32", (rows, words_for(columns, self.bits))),
            "weight_scale": TensorSpec("F32", (rows, groups)),
            "weight_shape": TensorSpec("I64", (2,)),
        }
        if self.zero_points:
            found["weight_zero_point"] = TensorSpec("I32", (words_for(rows, self.bits), groups))
        if self.reordered:
            found["weight_g_idx"] = TensorSpec("I32", (columns,))
        return found


SCALAR = TensorSpec("F32", (1,))

INT8 = Scheme("int8", "int8", "int8")
FP8_DYNAMIC = Scheme("fp8-dynamic", "fp8", "fp8")
FP8_BLOCKWISE = Scheme("fp8-block", "fp8-block", "fp8-block")
NVFP4 = Scheme("nvfp4", "nvfp4", "nvfp4", has_input_scale=True)
NVFP4A16 = Scheme("nvfp4a16", "nvfp4", "nvfp4-weight-only")

SCHEMES = {scheme.name: scheme for scheme in (INT8, FP8_DYNAMIC, NVFP4, NVFP4A16, FP8_BLOCKWISE)}

_SPELLINGS = {
    **{name.replace("-", ""): scheme for name, scheme in SCHEMES.items()},
    **dict.fromkeys(["w8a8", "int8w8a8", "w8a8int8"], INT8),
    **dict.fromkeys(["fp8", "fp8w8a8", "w8a8fp8"], FP8_DYNAMIC),
    "nvfp4w4a4": NVFP4,
    "nvfp4w4a16": NVFP4A16,
}


def parse_scheme(text: str) -> Scheme | None:
    """The scheme that `text` names, in our spelling or the ecosystem's; None for `auto`."""
    key = re.sub(r"[\s_-]", "", text.lower())
    if key != "auto" and key not in _SPELLINGS:
        raise QconvertError(f"unknown scheme {text!r}", f"choose auto, {', '.join(SCHEMES)}")
    return _SPELLINGS.get(key)
