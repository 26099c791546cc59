"""A dialect: how one tool declares its schemes, and names and stores their tensors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from qconvert.checkpoint.json_files import read_json
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.quantization.config import method_of
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization
from qconvert.checkpoint.quantization.packing import packed_columns
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.lazy_torch import Tensor
from qconvert.formats.schemes import FLOAT_DTYPES, SCALAR, Scheme, TensorSpec
from qconvert.formats.weight import QuantizedWeight, decode

_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")

# A loader casts these as it copies them, so the type that their writer chose is not the only one.
_OTHER_TYPES = {
    "weight_shape": ("I32",),
    "weight_g_idx": ("I64",),
    "input_zero_point": ("I32",),
    "weight_scale_inv": ("F8_E8M0",),
}

# The width of a module's values, if they are packed in words.
BitsOf = Callable[[str], int]


class Suffixes(NamedTuple):
    """Of the tensors that hold these fields of a `QuantizedWeight`."""

    codes: str = "weight"
    scale: str = "weight_scale"
    global_scale: str = "weight_global_scale"
    input_global_scale: str = "input_global_scale"


class Dialect(ABC):
    """The defaults are those that most of vLLM's loaders share."""

    name: str  # its `quant_method`
    title: str  # in messages, after the name of a scheme
    config_file: str | None = None  # a config of its own, beside config.json
    stacks_experts = False  # their fp8 codes may lie in 3-D tensors
    deals_whole_groups = False  # its loader gives each rank whole groups, though some get fewer
    global_scales_multiply = False  # or else divide
    always_shares_scales = False  # a fused matrix takes one per-tensor scale, even if weight-only

    # Of every tensor but `weight` and `bias` that it may store for a matrix, in any scheme.
    all_suffixes: tuple[str, ...] = (
        *("weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2"),
        *("weight_global_scale", "weight_zero_point", "weight_shape", "weight_g_idx"),
        *("input_scale", "input_global_scale", "input_zero_point"),
    )

    # vLLM's common loader of KV scales refuses an e5m2 cache, and gives values the keys' scale.
    has_common_kv_loader = True
    has_kv_scheme = True  # or else storing scales is how it declares them
    kv_scheme_needs_scales = True
    kv_output_scales = False  # they may be called as in `k_proj.output_scale`

    @abstractmethod
    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        """Raises InvalidConfig, UnknownFormat or Malformed."""

    def claims(self, raw: Mapping[str, Any]) -> bool:
        return method_of(raw) == self.name

    def read_config_file(self, location: Location) -> dict[str, Any] | None:
        if (file := self.config_file) is None or file not in location.files:
            return None
        try:
            return read_json(location.path(file))
        except QconvertError as error:
            if not location.is_local(file):  # the download failed, which is no fault of it
                raise
            raise InvalidConfig(f"{file} is not a JSON object") from error

    def completed(self, declared: Quantization, stored: Checkpoint) -> Quantization:
        """With what its loader learns from the tensors, where the config does not say."""
        return declared

    def own(self, scheme: Scheme) -> Scheme:
        """The same numbers, under its names and its loader."""
        return replace(scheme, name=f"{scheme.name} ({self.title})", dialect=self.name)

    def names_tried(self, name: str, fused_name: str) -> Iterable[str]:
        """Those under which its loader looks a module up in the targets, in order."""
        return fused_name, name

    def ignores(self, declared: Quantization, name: str, fused_name: str) -> bool:
        built = built_name(fused_name)
        if "experts" in built and name == fused_name:
            return any(built in entry for entry in declared.ignore)
        return name in declared.ignore or fused_name in declared.ignore

    def check_names(self, stored: Checkpoint) -> None:
        """Raises UnknownFormat for a variant that only its tensors give away."""
        return None

    def suffixes(self, scheme: Scheme) -> Suffixes:
        return Suffixes()

    def spare_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        """Of tensors that the scheme may have and not need, which vLLM loads and drops."""
        return ()

    def scale_shape(self, scheme: Scheme, rows: int, columns: int) -> tuple[int, ...]:
        return (1,) if scheme.per_tensor else scheme.format.scale_shape(rows, columns)

    def tensors(self, scheme: Scheme, rows: int, columns: int) -> dict[str, TensorSpec]:
        """What is stored for a `[rows, columns]` weight, by suffix: codes, scales, the rest."""
        format, suffixes = scheme.format, self.suffixes(scheme)
        found = {
            suffixes.codes: TensorSpec(format.code_dtype, (rows, columns // format.codes_per_byte)),
            suffixes.scale: TensorSpec(format.scale_dtype, self.scale_shape(scheme, rows, columns)),
        }
        if format.has_global_scale:
            found[suffixes.global_scale] = SCALAR
        if scheme.has_input_scale:
            found[suffixes.input_global_scale] = SCALAR
        if scheme.static_inputs:
            found["input_scale"] = SCALAR
        if scheme.static_inputs and scheme.asymmetric_inputs:
            found["input_zero_point"] = TensorSpec("I8", (1,))
        return found

    def takes_type(self, suffix: str, found: str, wanted: str) -> bool:
        """Whether a tensor for which `tensors` gives the type `wanted` may be of type `found`."""
        is_float = wanted in FLOAT_DTYPES and found in FLOAT_DTYPES
        return is_float or found in (wanted, *_OTHER_TYPES.get(suffix, ()))

    def check_values(self, stored: Checkpoint, module: str, scheme: Scheme) -> Iterable[Finding]:
        """Of a module that has all its `tensors` in good form. Scales are checked elsewhere."""
        return ()

    def matrix_shape(
        self, stored: Checkpoint, module: str, scheme: Scheme
    ) -> tuple[int, int] | None:
        """What its codes stand for, even if they are not those that the scheme wants."""
        packed, plain = (stored.specs.get(f"{module}.{x}") for x in ("weight_packed", "weight"))
        if packed and len(packed.shape) > 1:
            if packed.dtype != "I32":
                return packed.shape[-2], 2 * packed.shape[-1]
            bits = scheme.weights.bits if scheme.format.is_packed_in_words else 4
            return packed.shape[-2], packed_columns(stored, module, bits)
        per_byte = scheme.format.codes_per_byte if self.suffixes(scheme).codes == "weight" else 1
        return (plain.shape[-2], per_byte * plain.shape[-1]) if plain else None

    def in_view(self, stored: Checkpoint, name: str, bits_of: BitsOf) -> tuple[str, Derived] | None:
        """The name and content of a stored matrix in `common_view`, if they are not its own."""
        return None

    def load(self, view: Checkpoint, module: str, scheme: Scheme) -> QuantizedWeight:
        """From `common_view`. Without global scales: a server shares those between modules."""
        from qconvert.checkpoint.tensors import read_tensor

        format = scheme.format
        codes = read_tensor(view, f"{module}.weight{'_packed' * (format.codes_per_byte > 1)}")
        scale = read_tensor(view, f"{module}.{self.suffixes(scheme).scale}")
        if format.scale_dtype == "F32":  # vLLM widens 16-bit scales
            scale = scale.float()
        if format.has_row_scales:
            scale = scale.reshape(-1, 1).expand(len(codes), 1).contiguous()
        return QuantizedWeight(format, codes, scale)

    def decode(self, view: Checkpoint, module: str, scheme: Scheme) -> Tensor:
        """For a source: the fp32 matrix that its own tool means, whatever a server makes of it."""
        from qconvert.checkpoint.tensors import read_tensor

        weight = self.load(view, module, scheme)
        if scheme.format.has_global_scale:
            own = read_tensor(view, f"{module}.{self.suffixes(scheme).global_scale}")
            own = own.float().reshape(1)
            weight = replace(weight, global_scale=1 / own if self.global_scales_multiply else own)
        return decode(weight)

    def with_stacks_split(self, stored: Checkpoint) -> Checkpoint:
        """A view in which experts that it stacks under names of its own have their own tensors."""
        return stored

    def with_stacks_decoded(self, stored: Checkpoint, dtype: str) -> Checkpoint:
        """For a source: a view with floats in place of any codes that are not a module's own."""
        return stored


def built_name(fused_name: str) -> str:
    """vLLM builds a layer's experts as one module."""
    return _EXPERT.sub("", fused_name)
