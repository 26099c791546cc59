"""The quantization schemes as plain data. Imports no torch."""

import re
from dataclasses import dataclass
from typing import Literal

from qconvert.errors import QconvertError

NVFP4_GROUP = 16
FP8_BLOCK = 128

Storage = Literal["int8", "fp8", "fp8-block", "nvfp4"]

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
]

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

# None stands for a plain product with the decoded weight: no bundled kernel does that for int8.
WEIGHT_ONLY: dict[Storage, Gemm | None] = {
    "int8": None,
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
        count = 1
        for length in self.shape:
            count *= length
        return count

    @property
    def nbytes(self) -> int:
        return self.size * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True)
class Scheme:
    name: str
    storage: Storage
    gemm: Gemm  # what it computes on a GPU that runs it as intended
    has_input_scale: bool = False

    @property
    def suffixes(self) -> list[str]:
        return list(self.tensors(0, 0))

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        """What stands on disk for a `[rows, columns]` weight, by suffix. The codes come first."""
        if self.storage == "nvfp4":
            scalar = TensorSpec("F32", (1,))
            return {
                "weight_packed": TensorSpec("U8", (rows, columns // 2)),
                "weight_scale": TensorSpec("F8_E4M3", (rows, -(-columns // NVFP4_GROUP))),
                "weight_global_scale": scalar,
                **({"input_global_scale": scalar} if self.has_input_scale else {}),
            }
        blocks = (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
        return {
            "weight": TensorSpec("I8" if self.storage == "int8" else "F8_E4M3", (rows, columns)),
            "weight_scale": TensorSpec("F32", blocks if self.storage == "fp8-block" else (rows, 1)),
        }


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
