"""Counts the work of each kind of pass over a model, from its shapes alone.

A number before a count of values is how often they are read or written, taken from the code of
`methods`, `runtime` and `checks`. None is exact: the aim is that the sum grows as the time does.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from qconvert.planning.method import BACKWARD_LENGTH, RARE_EXPERT_TOKENS, sensitivity_rank
from qconvert.planning.plan import Plan
from qconvert.planning.timing.counts import Counts, Device

# These follow what scripts/bench_operations.py counts on the simulated device.
_OPERATIONS_OF_A_SAMPLE = 25  # for each fused matrix, with the norms and attention around it
_OPERATIONS_OF_A_STEP, _OPERATIONS_OF_A_MATRIX = 32, 176  # of the solver, and around it
_OPERATIONS_OF_AN_EXPERT = 12  # to load one of its fused matrices
_OPERATIONS_OF_A_SEARCH = 3000  # for one site's smoothing factors
_SEARCHED_ROWS = 30 * 384
_BANDS, _STEP, _TRIES, _KEPT_TOKENS = 16, 16, 8, 512
_ENOUGH_ROUTED_TOKENS = 256
_BLAMED_TOKENS, _TRACED_TOKENS = 512, 384
_PROMPTS, _PROMPT_TOKENS, _REPLY_TOKENS = 6, 40, 40


class Text(NamedTuple):
    samples: int
    tokens: int


class Matrix(NamedTuple):
    """A fused one. It has `copies` if it is an expert's, and a token meets `active` of those.

    `group` is the scheme's `searched_group`, or None if it stays in 16 bits.
    """

    rows: int
    columns: int
    copies: int
    active: int
    group: int | None

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def routed(self, tokens: float) -> float:
        return tokens * self.active / self.copies


@dataclass(frozen=True)
class Shapes:
    """`matrices` says how many blocks have each. The sizes in bytes are of all the files."""

    matrices: Counter[Matrix]
    layers: int
    hidden: int
    head: int
    source_bytes: int
    output_bytes: int

    @property
    def weights(self) -> int:
        return sum(x.size * x.copies * count for x, count in self.matrices.items())

    @property
    def output_share(self) -> float:
        return self.output_bytes / self.source_bytes

    def total(self, of_each: Callable[[Matrix], Counts], only_quantized: bool = False) -> Counts:
        taken = (x for x in self.matrices if x.group is not None or not only_quantized)
        return sum((of_each(x) * self.matrices[x] for x in taken), Counts())


def shapes_of(plan: Plan, layer: int | None = None) -> Shapes:
    """With the matrices of one `layer`, or of all. A tower's are left out: few samples pass it."""
    layout, matrices = plan.layout, Counter[Matrix]()
    active = layout.decoder.settings.get("num_experts_per_tok")
    routing = layout.experts, active if isinstance(active, int) and active > 0 else 1
    for group in (x for x in layout.served_groups.values() if not x[0].stack.is_tower):
        first, scheme = group[0], plan.schemes.get(group[0].name)
        shape = sum(x.rows for x in group), first.columns
        copies = (1, 1) if first.expert is None else routing
        if layer in (None, first.layer):
            matrices[Matrix(*shape, *copies, scheme.searched_group if scheme else None)] += 1
    table = plan.source.specs.get(layout.embedding_tensor)
    sizes = max(1, plan.source.nbytes), plan.output_bytes
    head = table.size if table and layout.generates else 0
    return Shapes(matrices, layout.decoder.layers, layout.decoder.hidden, head, *sizes)


def loading(shapes: Shapes, share: float = 1) -> Counts:
    """Of each block once, from files that are `share` of the source's size."""
    nbytes = shapes.source_bytes * share * shapes.weights / (shapes.weights + 2 * shapes.head or 1)
    operations = shapes.total(lambda x: Counts(operations=_OPERATIONS_OF_AN_EXPERT * x.copies))
    return operations + Counts(touched=4 * shapes.weights, moved=nbytes, disk=nbytes)


def forward(shapes: Shapes, text: Text, in_fp32: bool = False) -> Counts:
    """With the weights loaded. Each sample runs alone, except that they meet at the experts."""
    itemsize = 4 if in_fp32 else 2

    def product(x: Matrix) -> Counts:
        tokens, uses = text.tokens * x.active, text.samples if x.copies == 1 else x.copies
        touched = itemsize * (10 * tokens * (x.rows + x.columns) + uses * x.size)
        operations = _OPERATIONS_OF_A_SAMPLE * text.samples
        return _flops(2 * x.size * tokens, in_fp32) + Counts(operations=operations, touched=touched)

    attention = 2 * shapes.layers * shapes.hidden * text.tokens**2 / max(1, text.samples)
    return shapes.total(product) + _flops(attention, in_fp32)


def rare_experts(shapes: Shapes, text: Text, shown: int) -> Counts:
    """Where the average expert gets too few tokens, each is also shown that many others."""

    def product(x: Matrix) -> Counts:
        is_rare = x.copies > 1 and x.routed(text.tokens) < _ENOUGH_ROUTED_TOKENS
        own = Counts(2 * x.size * min(shown, text.tokens), operations=_OPERATIONS_OF_A_SAMPLE)
        return own * (x.copies * is_rare)

    return shapes.total(product, only_quantized=True)


def head(shapes: Shapes, tokens: int) -> Counts:
    """The logits, and what is worked out from them."""
    logits = tokens * shapes.head / max(1, shapes.hidden)
    products = Counts(flops_32=2 * shapes.head * tokens, touched=48 * logits, operations=tokens / 4)
    return products + Counts(moved=2 * shapes.head, disk=2 * shapes.head)


def pieces(tokens: int) -> Text:
    return Text(math.ceil(tokens / BACKWARD_LENGTH), tokens)


def going_back(shapes: Shapes, tokens: int, device: Device) -> Counts:
    """Each block is run again and then backwards. A batch reads the experts for each of the two."""
    experts = shapes.total(lambda x: Counts(moved=2 * x.size * x.copies * (x.copies > 1)))
    again = experts * (2 * math.ceil(tokens / device.expert_tokens) - 1)
    return loading(shapes) + again + forward(shapes, pieces(tokens), in_fp32=True) * 2.2


def sensitivities(shapes: Shapes, tokens: int) -> Counts:
    def directions(x: Matrix) -> Counts:
        own = x.routed(tokens)
        rank = sensitivity_rank(shapes.hidden, int(own), x.rows)
        # QR runs at a fraction of a product's speed.
        flops = 6 * own * x.rows * rank + 16 * (own + x.rows) * rank**2
        touched = 48 * own * (x.rows + x.columns)
        kept = 2 * x.rows * rank
        return Counts(0, flops, _OPERATIONS_OF_A_MATRIX / 2, touched, kept, kept) * x.copies

    return shapes.total(directions)


def smoothing(shapes: Shapes) -> Counts:
    """Two norms in each block are searched, and the block is run twice to check the result."""
    touched = 160 * _SEARCHED_ROWS * shapes.hidden
    searches = Counts(operations=_OPERATIONS_OF_A_SEARCH, touched=touched) * (2 * shapes.layers)
    check = forward(shapes, pieces(BACKWARD_LENGTH), True) + replace(loading(shapes), disk=0)
    return searches + check * 2


def rounding(shapes: Shapes) -> Counts:
    """To nearest, or back from codes, in torch."""
    return shapes.total(lambda x: Counts(operations=20, touched=40 * x.size) * x.copies, True)


def hessians(shapes: Shapes, text: Text) -> Counts:
    def product(x: Matrix) -> Counts:
        own = x.routed(text.tokens)
        own += RARE_EXPERT_TOKENS * (x.copies > 1 and own < _ENOUGH_ROUTED_TOKENS)
        touched = 20 * own * x.columns + 8 * x.columns**2 * math.ceil(own / 4096)
        operations = 15 * (text.samples if x.copies == 1 else 1)
        return Counts(1.2 * own * x.columns**2, operations=operations, touched=touched) * x.copies

    return shapes.total(product, only_quantized=True)


def distilling(shapes: Shapes, text: Text) -> Counts:
    """The student's pass, and each matrix's fit. Experts have none."""

    def fit(x: Matrix) -> Counts:
        flops = 4 * text.tokens * x.size + x.columns**3 + 4 * x.size * x.columns
        touched = text.tokens * (100 * x.columns + 20 * x.rows) + 8 * x.size * text.samples
        operations = 3 * _OPERATIONS_OF_A_SAMPLE * text.samples
        return Counts(0, flops, operations, touched, 10 * text.tokens * x.columns) * (x.copies == 1)

    return loading(shapes) * 2 + forward(shapes, text) + shapes.total(fit, only_quantized=True)


def solving_bytes(x: Matrix) -> int:
    return 4 * (3 * x.columns**2 + 5 * x.size + 3 * _TRIES * (x.group or _STEP) * x.rows)


def batch_of(x: Matrix, device: Device) -> int:
    """How many of the copies are solved together."""
    return min(x.copies, max(1, device.batch_bytes // solving_bytes(x)))


def solving(shapes: Shapes, backward_tokens: int, device: Device) -> Counts:
    """From the Hessians to the files."""

    def solve(x: Matrix) -> Counts:
        size, tries = x.group or _STEP, _TRIES if x.group else 1
        rank = sensitivity_rank(shapes.hidden, int(x.routed(backward_tokens)), x.rows)
        flops = x.columns**3 + x.size * (x.columns + 4 * rank + 4 * _KEPT_TOKENS)
        flops += 4 * x.rows * rank**2
        # Each step reads all the errors to its left.
        touched = 40 * x.columns**2 + x.size * (2 * x.columns / size + 60 * tries + 100)
        own = Counts(0, flops, _OPERATIONS_OF_A_MATRIX / 2, touched, moved=3 * x.size)
        steps = (x.columns / size + _BANDS) * math.ceil(x.copies / batch_of(x, device))
        return own * x.copies + Counts(operations=steps * _OPERATIONS_OF_A_STEP * size / _STEP)

    return shapes.total(solve, only_quantized=True) + Counts(disk=shapes.output_bytes)


def comparing(shapes: Shapes, text: Text) -> Counts:
    """The checkpoint beside the original, and each block of it beside nearest rounding."""
    loads = loading(shapes) + loading(shapes, shapes.output_share) + rounding(shapes) * 2
    both = forward(shapes, text) + head(shapes, text.tokens)
    return loads + both * 2 + forward(shapes, Text(4, _BLAMED_TOKENS)) * 2


def beside_comparing(shapes: Shapes) -> Counts:
    """The passes that trace the loss, and the comparison of weights. The files are read already."""
    loads = loading(shapes) * 2 + loading(shapes, shapes.output_share) * 3 + rounding(shapes) * 2
    return replace(loads, disk=0) + forward(shapes, Text(4, _TRACED_TOKENS)) * 3


def judging(shapes: Shapes, device: Device) -> Counts:
    """Nearly all of it is generation."""
    ours = loading(shapes, shapes.output_share) + rounding(shapes) * 0.5
    counts = _generating(shapes, ours, device)
    if shapes.source_bytes < device.resident_bytes:  # only then is the original asked too
        counts += _generating(shapes, loading(shapes), device, is_original=True)
    return counts


def _generating(shapes: Shapes, load: Counts, device: Device, is_original: bool = False) -> Counts:
    """Blocks that do not stay loaded are read for each token, with the experts that it needs."""

    def needed(x: Matrix) -> Counts:
        return Counts(touched=2 * x.size * min(x.copies, _PROMPTS * x.active))

    used, nbytes = shapes.total(needed), shapes.source_bytes if is_original else shapes.output_bytes
    again = max(0, 1 - device.resident_bytes / max(1, nbytes)) * used.touched
    token = replace(forward(shapes, Text(1, _PROMPTS)), touched=used.touched + 2 * shapes.head)
    token += replace(load, disk=0) * (again / max(1, 2 * shapes.weights))
    token += Counts(flops_32=2 * shapes.head * _PROMPTS)
    return load + forward(shapes, Text(1, _PROMPTS * _PROMPT_TOKENS)) + token * _REPLY_TOKENS


def by_llmcompressor(shapes: Shapes, text: Text, modifiers: str) -> Counts:
    """It runs each block twice, and besides that as its modifiers need."""
    names = modifiers.lower()
    runs = 2 + 20 * ("awq" in names) + 4800 / max(1, text.samples) * ("autoround" in names)

    def gptq(x: Matrix) -> Counts:
        flops = x.columns**2 * (2 * x.routed(text.tokens) + 2 * x.columns + x.rows)
        return Counts(0, flops, operations=30 * x.columns, touched=500 * x.size) * x.copies

    solved = shapes.total(gptq, only_quantized=True) * ("gptq" in names or "smoothq" in names)
    return loading(shapes) + forward(shapes, text) * runs + rounding(shapes) + solved


def _flops(count: float, in_fp32: bool) -> Counts:
    return Counts(flops_32=count) if in_fp32 else Counts(flops_16=count)
