"""What these dialects share. A matrix of N rows and K columns, in G groups, is stored transposed.

`scales` is `[G, N]`, and `qzeros` packs `[G, N]` zero points along N. Codes and zero points have
no sign, and a weight is their difference times the scale.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert.checkpoint.quantization.base import BitsOf, Dialect, Suffixes
from qconvert.checkpoint.quantization.config import method_of
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization
from qconvert.checkpoint.quantization.packing import words_for
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats.base import Arguments
from qconvert.formats.lazy_torch import torch
from qconvert.formats.packed_int import ragged_index
from qconvert.formats.schemes import Scheme, TensorSpec, scheme_for
from qconvert.formats.weight import QuantizedWeight

_LARGEST_GROUP = 1 << 20  # no matrix is as wide


class Qweight(Dialect):
    all_suffixes = ("qweight", "qzeros", "scales", "g_idx")
    has_common_kv_loader = False
    packing: str  # `awq` or `gptq`: the loader that reads its tensors
    zero_point_offset = 0  # what its tool takes off each zero point before it stores it

    @abstractmethod
    def codes_shape(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        """That of `qweight`."""

    @abstractmethod
    def shape_of(self, stored: Checkpoint, module: str, bits: int) -> tuple[int, int]:
        """The rows and columns that its 2-D `qweight` stands for."""

    @abstractmethod
    def unpack_codes(self, words: np.ndarray, bits: int) -> np.ndarray:
        """`qweight` as uint8 `[N, K]`."""

    @abstractmethod
    def unpack_zero_points(self, words: np.ndarray, bits: int) -> np.ndarray:
        """`qzeros` as uint8 `[N, G]`, as they are stored."""

    def claims(self, raw: Mapping[str, Any]) -> bool:
        return method_of(raw) in (self.packing, f"{self.packing}-marlin", f"auto-{self.packing}")

    def completed(self, declared: Quantization, stored: Checkpoint) -> Quantization:
        """If no layer at all is quantized, the config has outlived its codes."""
        has_codes = any(name.endswith(".qweight") for name in stored.specs)
        return declared if has_codes else replace(declared, skips_plain=False)

    def scheme(self, bits: int, group: int, symmetric: bool, reordered: bool = False) -> Scheme:
        """A `group` of -1 is the whole channel. Unlike compressed-tensors, it has 2 and 3 bits."""
        if group != -1 and not 0 < group <= _LARGEST_GROUP:
            raise InvalidConfig(f"group_size is {group}, neither -1 nor the width of a group")
        how = Arguments("int", 4, "group", group, symmetric=symmetric, reordered=reordered)
        if group == -1:
            how = replace(how, strategy="channel", group=0, reordered=False)
        usual = scheme_for(how, None)
        name = usual.name.replace("w4", f"w{bits}")
        return self.own(replace(usual, name=name, weights=replace(how, bits=bits)))

    def suffixes(self, scheme: Scheme) -> Suffixes:
        return Suffixes("qweight", "scales")

    def tensors(self, scheme: Scheme, rows: int, columns: int) -> dict[str, TensorSpec]:
        bits, group = scheme.weights.bits, scheme.weights.group
        groups = -(-columns // group) if group else 1
        return {
            "qweight": TensorSpec("I32", self.codes_shape(rows, columns, bits)),
            "scales": TensorSpec("F16", (groups, rows)),
            "qzeros": TensorSpec("I32", (groups, words_for(rows, bits))),
        }

    def has_zero_points(self, stored: Checkpoint, module: str, scheme: Scheme) -> bool:
        """Whether `zero_points` can be read."""
        found, scales = (stored.specs.get(f"{module}.{x}") for x in ("qzeros", "scales"))
        if not (scales and scales.size and len(scales.shape) == 2):
            return False
        groups, rows = scales.shape
        return found == TensorSpec("I32", (groups, words_for(rows, scheme.weights.bits)))

    def matrix_shape(
        self, stored: Checkpoint, module: str, scheme: Scheme
    ) -> tuple[int, int] | None:
        if (spec := stored.specs.get(f"{module}.qweight")) and len(spec.shape) == 2:
            return self.shape_of(stored, module, scheme.weights.bits)
        return super().matrix_shape(stored, module, scheme)  # another tool's codes

    def in_view(self, stored: Checkpoint, name: str, bits_of: BitsOf) -> tuple[str, Derived] | None:
        module, _, suffix = name.rpartition(".")
        if suffix != "qweight":
            return None
        rows, columns = self.shape_of(stored, module, bits := bits_of(module))

        def read() -> np.ndarray:
            codes = self.unpack_codes(words_of(stored, name), bits)[:rows, :columns]
            return (codes - np.uint8(1 << bits - 1)).ravel()

        return f"{module}.weight", Derived(TensorSpec("I8", (rows, columns)), read)

    def zero_points(self, stored: Checkpoint, module: str, scheme: Scheme) -> np.ndarray:
        """int16 `[N, G]`, as a kernel that reads them and knows their convention finds them."""
        rows = stored.specs[f"{module}.scales"].shape[1]
        found = self.unpack_zero_points(words_of(stored, f"{module}.qzeros"), scheme.weights.bits)
        return found[:rows].astype(np.int16) + self.zero_point_offset

    def load(self, view: Checkpoint, module: str, scheme: Scheme) -> QuantizedWeight:
        from qconvert.checkpoint.tensors import read_tensor

        codes, how = read_tensor(view, f"{module}.weight"), scheme.weights
        scale = read_tensor(view, f"{module}.scales").float().T.contiguous()
        index = ragged_index(codes.shape[1], how.group or codes.shape[1])
        if how.reordered:
            index = read_tensor(view, f"{module}.g_idx").long()
        weight = QuantizedWeight(scheme.format, codes, scale, group_index=index)
        if how.symmetric and self.packing == "gptq":  # Marlin never looks at them
            return weight
        return with_zero_points(weight, self.zero_points(view, module, scheme), how.bits)


def with_zero_points(
    weight: QuantizedWeight, zero_points: np.ndarray, bits: int
) -> QuantizedWeight:
    centred = zero_points.astype(np.float32, order="C") - (1 << bits - 1)
    return replace(weight, zero_point=torch.from_numpy(centred))


def words_of(stored: Checkpoint, name: str) -> np.ndarray:
    return stored.read(name).view(np.uint32).reshape(stored.specs[name].shape)


def unpack_rows(words: np.ndarray, bits: int) -> np.ndarray:
    """Each row as one run of bits, the lowest first. Values of 3 bits may lie across two words."""
    size, count = bits // math.gcd(bits, 8), 8 // math.gcd(bits, 8)  # so many bytes hold so many
    raw = np.ascontiguousarray(words).view(np.uint8)
    runs = raw
    if size > 1:
        parts = np.pad(raw, ((0, 0), (0, -raw.shape[1] % size))).reshape(len(raw), -1, size)
        runs = np.zeros(parts.shape[:2], np.uint32)
        for at in range(size):
            runs |= parts[..., at].astype(np.uint32) << 8 * at
    values = np.empty((*runs.shape, count), np.uint8)
    for at in range(count):
        values[..., at] = (runs >> bits * at) & ((1 << bits) - 1)
    return values.reshape(len(words), -1)


def setting(raw: Mapping[str, Any], keys: Iterable[str], kind: type, default: Any = None) -> Any:
    """Under the first of its spellings. Servers take 0 and 1 for false and true."""
    if (key := next((x for x in keys if x in raw), None)) is None:
        if default is None:
            raise InvalidConfig(f"it lacks the key {' or '.join(keys)}")
        return default
    if kind is bool and raw[key] in (None, False, True):
        return bool(raw[key])
    if type(raw[key]) is not kind:
        raise InvalidConfig(f"{key} is {raw[key]!r:.60}, not of type {kind.__name__}")
    return raw[key]
