"""What a number format tells the rest of qconvert. It knows numbers only, and no tensor's name."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import SMALLEST_SCALE, Minifloat, weight_scale
from qconvert.formats.weight import QuantizedWeight, largest_magnitudes

# The arithmetic of a matrix product. One stored weight can meet several: the GPU decides. It is the
# format's name, with `-fnuz` on AMD's fp8, or with `-weight-only` where inputs stay in 16 bits.
Gemm = str

# Multiplies an input, which has been rounded once, with some rows of a weight.
Product = Callable[[QuantizedWeight], Tensor]


def is_weight_only(gemm: Gemm) -> bool:
    return gemm.endswith("-weight-only")


@dataclass(frozen=True)
class Arguments:
    """How weights or inputs are quantized, in compressed-tensors' words. A `group` of 0 is none."""

    type: str
    bits: int
    strategy: str
    group: int = 0
    block: tuple[int, ...] = ()
    symmetric: bool = True
    dynamic: bool = False
    reordered: bool = False

    @property
    def number(self) -> str:
        return f"{self.type}{self.bits}"

    def __str__(self) -> str:
        timing = "dynamic" if self.dynamic else "static"
        symmetry = "" if self.symmetric else " asymmetric"
        size = f" ({self.group or list(self.block)})" if self.group or self.block else ""
        return f"{timing}{symmetry} per-{self.strategy}{size} {self.number}"


@dataclass(frozen=True)
class Grid:
    """For the solver of `refine`, the values that a weight may take: a code times a scale.

    A tile is as wide as a group whose scale is searched, or else 16. `scales` is given tiles
    `[tiles, width, rows]`, their rows `[tiles, rows]` and their columns `[tiles, width]`. It
    returns the scales to try, as `[tiles, 1 or width, tries, rows]`. `store` is given the fp32
    codes `[N, K]`, and the scales `[N, K / width]` that were chosen. The rows of a batch of
    matrices are numbered through, and what is stored has a global scale for each matrix.

    `limits` is for codes whose range `snap` cannot know, as it moves with a zero point. Given the
    tiles, their rows and those scales, it returns the least and the greatest code for each try.

    If `snap` rounds to the values of an `element`, a GPU runs the solver's inner loop fused.
    """

    snap: Callable[[Tensor], Tensor]
    scales: Callable[[Tensor, Tensor, Tensor], Tensor]
    store: Callable[[Tensor, Tensor], QuantizedWeight]
    limits: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    element: Minifloat | None = None


class Format(ABC):
    """The defaults suit codes of one byte, with an fp32 scale for each row or block.

    Types are spelled as in safetensors. Weights and inputs that are given as tensors are fp32.
    """

    name: str
    code_dtype: str
    largest_code: float
    element: Minifloat | None = None  # the codes' values, if they are those of such a type
    scale_dtype = "F32"
    codes_per_byte = 1
    block: tuple[int, int] | None = None  # the rows and columns that share a scale; else each row
    column_multiple = 1  # no other width can be stored
    has_global_scale = False  # a divisor of all the scales, which a fused matrix shares
    is_packed_in_words = False  # in a file; in memory the codes are unpacked
    gains_from_smoothing = False  # a value is rounded more coarsely beside a large one
    searches_scales = False  # the solver chooses one for each group as it reaches it

    @abstractmethod
    def scheme_name(self, weights: Arguments, inputs: Arguments | None) -> str | None:
        """None unless this format holds such weights, and a kernel takes such inputs for them."""

    @abstractmethod
    def snap(self, x: Tensor) -> Tensor:
        """The values of the nearest codes. It may overwrite `x`."""

    @abstractmethod
    def to_codes(self, x: Tensor) -> Tensor:
        """The nearest codes, as they are stored. It may overwrite `x`."""

    @property
    def weight_only(self) -> Gemm:
        return f"{self.name}-weight-only"

    @property
    def has_row_scales(self) -> bool:
        return self.block is None

    @property
    def has_e8m0_scales(self) -> bool:
        """Powers of two, each stored as the byte of its exponent."""
        return self.scale_dtype == "U8"

    @property
    def block_rows(self) -> int:
        return self.block[0] if self.block else 1

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block_rows), -(-columns // self.block[1]) if self.block else 1

    def divisor(self, amax: float) -> float:
        """The global scale under which `amax` is the largest value that can be stored."""
        return 1.0

    def global_scale(self, amax: float) -> Tensor:
        return torch.tensor([self.divisor(amax)], dtype=torch.float32)

    def tensor_scale(self, amax: float) -> float:
        """The one scale under which `amax` is the largest code."""
        return max(amax / self.largest_code, SMALLEST_SCALE) if amax else 1.0

    def scales(self, weight: Tensor) -> Tensor:
        """Those that make the largest value of each row or block the largest code."""
        if self.block is None:
            return weight_scale(weight.abs().amax(1, keepdim=True), self.largest_code)
        (rows, columns), (height, width) = weight.shape, self.block
        whole = torch.nn.functional.pad(weight.abs(), (0, -columns % width, 0, -rows % height))
        amax = whole.view(len(whole) // height, height, -1, width).amax((1, 3))
        return weight_scale(amax, self.largest_code)

    def encode(self, weight: Tensor, how: Arguments, divisor: Tensor | None) -> QuantizedWeight:
        """Rounds to nearest. `divisor` is the global scale, if the format has one."""
        scale = self.scales(weight)
        codes = self.to_codes(weight / self._spread(scale, *weight.shape))
        return QuantizedWeight(self, codes, scale)

    def widen(self, codes: Tensor) -> Tensor:
        return codes.float()

    def decode(self, weight: QuantizedWeight) -> Tensor:
        return self.widen(weight.codes) * self._spread(weight.scale, *weight.shape)

    def dequantize(self, weight: QuantizedWeight, dtype: "torch.dtype") -> Tensor:
        """The fp32 values by which a weight-only kernel multiplies inputs of `dtype`."""
        return self.decode(weight)

    def _spread(self, scale: Tensor, rows: int, columns: int) -> Tensor:
        if self.block is None:
            return scale
        height, width = self.block
        return scale.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]

    def columns(self, weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
        codes = weight.codes[:, start // self.codes_per_byte : stop // self.codes_per_byte]
        scale = weight.scale
        if self.block:
            scale = scale[:, start // self.block[1] : -(-stop // self.block[1])]
        return replace(weight, codes=codes.contiguous(), scale=scale.contiguous())

    def round_input(self, x: Tensor, divisor: Tensor | None) -> Tensor:
        """The values that a kernel takes `x` for. `divisor` is the input's global scale."""
        scale = weight_scale(x.abs().amax(1, keepdim=True), self.largest_code)
        return self.snap(x / scale).mul_(scale)

    def static_codes(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """The values of an input's codes under a given scale. Only integers have a zero point."""
        return self.snap(x * scale.reciprocal())

    def product(self, gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
        """The serving kernel's arithmetic, for a `gemm` that rounds its input."""
        rounded = self.round_input(x, weight.input_global_scale)
        rounded = torch.where(x.isfinite(), rounded, x)  # saturating would hide an infinity
        return lambda piece: rounded @ self.decode(piece).T

    def solver_scales(self, weight: Tensor, column_cost: Tensor) -> Tensor:
        return self.scales(weight.flatten(0, 1))

    def grid(self, weight: Tensor, column_cost: Tensor, how: Arguments) -> Grid:
        """For `weight` `[B, N, K]`. `column_cost` `[B, K]` is that of a squared error in each."""
        if how.strategy == "tensor":
            scale = self.scales(
                largest_magnitudes(weight, 1, 2)[:, None].expand(weight.shape[:2]).reshape(-1, 1)
            )
        else:
            scale = self.solver_scales(weight, column_cost)

        def scales(_: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
            if self.block is None:
                return scale[rows, 0][:, None, None]
            height, width = self.block
            return scale[rows[:, None, None] // height, columns[..., None, None] // width]

        def store(codes: Tensor, _: Tensor) -> QuantizedWeight:
            return QuantizedWeight(self, self.to_codes(codes), scale)

        return Grid(self.snap, scales, store, element=self.element)

    def noise(self, squared: Tensor, cost: Tensor) -> Tensor:
        """For smoothing, the cost of rounding each row of `squared` `[rows, groups, channels]`.

        Both may start with an axis for a batch. With even steps, every value's noise is in
        proportion to its group's peak.
        """
        return ((squared.amax(-1) + 1e-20) * cost.sum(-1).unsqueeze(-2)).sum(-1)


def is_per_row(number: str, weights: Arguments, inputs: Arguments | None) -> bool:
    """Symmetric weights by channel or tensor, and any inputs by token or by one stored scale."""
    is_plain = weights.symmetric and weights.strategy in ("tensor", "channel")
    if inputs and (inputs.strategy != ("token" if inputs.dynamic else "tensor")):
        return False
    return is_plain and weights.number == number == (inputs or weights).number


def named(start: str, **words: bool) -> str:
    return "-".join([start, *(word for word, applies in words.items() if applies)])
