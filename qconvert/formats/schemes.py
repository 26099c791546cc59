"""The tables of number formats and of the schemes that qconvert writes. Imports no torch."""

import math
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from qconvert.errors import QconvertError
from qconvert.formats import fp8, int8, mx, nvfp4, packed_int, w4a8
from qconvert.formats.base import Arguments, Format, Gemm

FORMATS: dict[str, Format] = {
    x.name: x
    for x in (
        *(int8.Int8(), fp8.Fp8(), fp8.Fp8Block(), nvfp4.Nvfp4(), packed_int.PackedInt()),
        *(mx.Mxfp4(), mx.Mxfp8(), *w4a8.FORMATS),
    )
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

    @property
    def is_bound(self) -> bool:
        """A lone number may be a limit that values are clipped to, and infinite for no limit."""
        return not self.shape

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


SCALAR = TensorSpec("F32", (1,))


@dataclass(frozen=True)
class Scheme:
    """Weights in the format `storage`, and how inputs are rounded for them: None is not at all.

    `dialect` is the `quant_method` that names the tensors and loads them. The name tells all this.
    One that `is_online` is stored in 16 bits, and the server rounds it while loading.
    """

    name: str
    storage: str = field(compare=False)
    weights: Arguments = field(compare=False)
    inputs: Arguments | None = field(compare=False)
    dialect: str = field(default="compressed-tensors", compare=False)
    is_online: bool = field(default=False, compare=False)

    @property
    def format(self) -> Format:
        return FORMATS[self.storage]

    @property
    def gemm(self) -> Gemm:
        """What it computes on a GPU that runs it as intended."""
        return self.storage if self.inputs else self.format.weight_only

    @property
    def is_read_only(self) -> bool:
        return self.name not in WRITTEN

    @cached_property
    def family(self) -> str:
        """The scheme of ours whose kernels and faults it shares in vLLM, or else its own name."""
        return next((x.name for x in SCHEMES.values() if x.gemm == self.gemm), self.name)

    @property
    def is_sub_byte(self) -> bool:
        return self.weights.bits < 8

    @property
    def is_integer_weight_only(self) -> bool:
        return self.inputs is None and self.weights.type == "int"

    @property
    def searched_group(self) -> int:
        """The columns for which the solver chooses one scale. 0 if all are fixed beforehand."""
        return self.weights.group if self.format.searches_scales else 0

    @property
    def per_tensor(self) -> bool:
        return self.weights.strategy == "tensor"

    @property
    def has_input_scale(self) -> bool:
        """A global one, which needs calibration."""
        return self.inputs is not None and self.format.has_global_scale

    @property
    def static_inputs(self) -> bool:
        return self.inputs is not None and not self.inputs.dynamic

    @property
    def asymmetric_inputs(self) -> bool:
        return self.inputs is not None and not self.inputs.symmetric

    @property
    def integer_inputs(self) -> bool:
        return self.inputs is not None and self.inputs.type == "int"

    @property
    def calibrates_inputs(self) -> bool:
        return self.has_input_scale or self.static_inputs

    def without_input_scale(self) -> "Scheme":
        """The one in which its weights can run before their inputs have been calibrated."""
        if not self.calibrates_inputs:
            return self
        return scheme_for(self.weights, int8.PER_TOKEN if self.integer_inputs else None)


INT8 = Scheme("int8", "int8", int8.PER_CHANNEL, int8.PER_TOKEN)
FP8_DYNAMIC = Scheme("fp8-dynamic", "fp8", fp8.PER_CHANNEL, fp8.PER_TOKEN)
FP8_BLOCKWISE = Scheme("fp8-block", "fp8-block", fp8.PER_BLOCK, fp8.PER_GROUP)
NVFP4 = Scheme("nvfp4", "nvfp4", nvfp4.WEIGHTS, nvfp4.INPUTS)
NVFP4A16 = Scheme("nvfp4a16", "nvfp4", nvfp4.WEIGHTS, None)
MXFP4 = Scheme("mxfp4", "mxfp4", mx.FP4_WEIGHTS, mx.FP4_INPUTS)
MXFP4A16 = Scheme("mxfp4a16", "mxfp4", mx.FP4_WEIGHTS, None)
MXFP8 = Scheme("mxfp8", "mxfp8", mx.FP8_WEIGHTS, mx.FP8_INPUTS)
MXFP8A16 = Scheme("mxfp8a16", "mxfp8", mx.FP8_WEIGHTS, None)

W4A16, W8A16 = (
    Scheme(f"w{x}a16-g128", "packed-int", Arguments("int", x, "group", 128), None) for x in (4, 8)
)
FP8_STATIC = Scheme("fp8-static", "fp8", fp8.PER_CHANNEL, fp8.PER_TENSOR)

# Remedies name these, which suit a model of any shape. A plan tries others before it names them.
SUGGESTED = (INT8, FP8_DYNAMIC, NVFP4, NVFP4A16, FP8_BLOCKWISE)
# The usual ones, which `targets` lists. `WRITTEN` adds their variants.
SCHEMES = {
    x.name: x for x in (*SUGGESTED, W4A16, W8A16, FP8_STATIC, MXFP4, MXFP4A16, MXFP8, MXFP8A16)
}

# Stands for `--scheme none`. It has no format, and no module ever takes it.
UNQUANTIZED = Scheme("none", "", Arguments("float", 16, "tensor"), None)

# What a server makes of 16-bit weights under `--quantization fp8`.
ONLINE_BY_CHANNEL, ONLINE_BY_TOKEN, ONLINE_BY_TENSOR = (
    Scheme(name, "fp8", weights, inputs, dialect="fp8", is_online=True)
    for name, weights, inputs in (
        ("online-fp8-channel", fp8.PER_CHANNEL, fp8.PER_TOKEN),
        ("online-fp8", fp8.PER_TENSOR, fp8.PER_TOKEN),
        ("online-fp8-tensor", fp8.PER_TENSOR, replace(fp8.PER_TENSOR, dynamic=True)),
    )
)


def scheme_for(weights: Arguments, inputs: Arguments | None, in_words: bool = True) -> Scheme:
    """It may be one that qconvert only reads. Raises LookupError if no format takes these.

    Of two formats for the same numbers, it takes that which packs them `in_words`, or the other.
    """
    for format in sorted(FORMATS.values(), key=lambda x: x.is_packed_in_words and not in_words):
        if not weights.dynamic and (name := format.scheme_name(weights, inputs)):
            return SCHEMES.get(name) or Scheme(name, format.name, weights, inputs)
    raise LookupError(f"{weights} weights and {inputs or '16-bit'} inputs")


def packed(bits: int, group: int = packed_int.USUAL_GROUP, symmetric: bool = True) -> Scheme:
    """Integer weights with 16-bit inputs. A `group` of 0 is the whole channel."""
    strategy = "group" if group else "channel"
    return scheme_for(Arguments("int", bits, strategy, group, symmetric=symmetric), None)


def _variants() -> Iterator[Scheme]:
    for bits, group, symmetric in product((4, 8), (*packed_int.GROUPS, 0), (True, False)):
        yield packed(bits, group, symmetric)
    for weights, inputs, symmetric in product(
        (int8.PER_CHANNEL, int8.PER_TENSOR), (int8.PER_TOKEN, int8.PER_TENSOR), (True, False)
    ):
        yield scheme_for(weights, replace(inputs, symmetric=symmetric))
    for weights in (fp8.PER_CHANNEL, fp8.PER_TENSOR):
        yield from (scheme_for(weights, x) for x in (fp8.PER_TOKEN, fp8.PER_TENSOR, None))
    yield scheme_for(fp8.PER_BLOCK, None)
    yield from (scheme_for(packed(4, x).weights, int8.PER_TOKEN) for x in (*packed_int.GROUPS, 0))
    yield scheme_for(packed(4).weights, fp8.PER_TOKEN)


WRITTEN = ChainMap(SCHEMES, {scheme.name: scheme for scheme in _variants()})

# Without case or separators. The first that matches gives the start of the name.
_OTHER_SPELLINGS = {
    r"(fp8w8a8|w8a8fp8|fp8)$": "fp8dynamic",
    r"(int8)?w8a8(int8)?": "int8",
    r"nvfp4w4a4$": "nvfp4",
    r"nvfp4w4a16$": "nvfp4a16",
    r"(int4)?w4a16(int4)?|int4": "w4a16",
    r"int8w8a16|w8a16int8": "w8a16",
}


def parse_scheme(text: str) -> Scheme | None:
    """The scheme that `text` names, in our spelling or the ecosystem's; None for `auto`."""
    key = re.sub(r"[\s_-]", "", text.lower())
    if key == "auto":
        return None
    spellings = {x.name.replace("-", ""): x for x in (*WRITTEN.values(), UNQUANTIZED)}
    starts = ((re.match(pattern, key), ours) for pattern, ours in _OTHER_SPELLINGS.items())
    key = next((ours + key[found.end() :] for found, ours in starts if found), key)
    key = re.sub(r"^(w\da(?:16|8|fp8))(?=(asym)?$)", rf"\1g{packed_int.USUAL_GROUP}", key)
    key = re.sub(r"^(w\da16)asym(g\d+|channel)$", r"\1\2asym", key)
    if key not in spellings:
        raise QconvertError(f"unknown scheme {text!r}", _choices(key))
    return spellings[key]


def _choices(key: str) -> str:
    if key.endswith("actorder"):
        return "leave out -actorder: --method refine orders the columns, and needs no index for it"
    family = re.match(r"w[48]a16|w4a8|w4afp8|int8|fp8", key)
    if alike := [x for x in WRITTEN if family and x.startswith(family[0])]:
        return f"choose {', '.join(alike)}"
    usual = ", ".join(dict.fromkeys(["auto", *SCHEMES, "w4a16", "w8a16", UNQUANTIZED.name]))
    return f"choose {usual}, or a variant that docs/formats.md lists"
