"""Is each weight's error that of rounding, or does it hide a fine-tune that only one side has?

A LoRA update can be far smaller than rounding, in every weight and every block. But it is of low
rank, and rounding errors are independent. The signs of independent errors in an m by n matrix have
no singular value much above sqrt(m) + sqrt(n), however their sizes vary; an update stands out.

GPTQ, AutoRound and the like also make errors that depend on each other. So a part that stands out
is held against a checkpoint only if plain rounding explains all the rest, or if the checkpoint
loses far more than plain rounding does. docs/verify.md gives the limits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from qconvert import rules, thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.weights.against_reference import our_rows, pairing, plain_rows
from qconvert.checks.weights.fit import column_factors
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import round_trip
from qconvert.models import roles
from qconvert.models.layout import Layout, Linear
from qconvert.runtime.weights import Weights

_LAYERS = 8
_TOKENS = 128
_ELEMENTS = 1 << 22  # of a matrix: its first rows
_DIRECTIONS, _RANK, _SPARE_DIRECTIONS, _ITERATIONS = 2, 16, 6, 6


@dataclass(frozen=True)
class Spike:
    """A part of a weight's error that is of low rank. Each number is near 1 for plain rounding.

    `size` is the largest singular value of the error's signs, over that of independent ones.
    `effect` is what the part does to the outputs, over what independent errors as large would do.
    `rest` is the squared error without its strongest directions, over that of nearest rounding.
    `rest_effect` is the effect of that rest, which a solver makes small.
    `is_matched` says that the weight gives queries or keys.
    """

    size: float
    effect: float
    rest: float
    rest_effect: float
    is_matched: bool = False

    @property
    def is_beside_rounding(self) -> bool:
        is_rounding = thresholds.LEAST_PLAIN_REST < self.rest < thresholds.MOST_PLAIN_REST
        is_plain = self.rest_effect > thresholds.UNSOLVED_REST_EFFECT and is_rounding
        return is_plain and self.effect < thresholds.SPIKE_FITTED


class Inputs:
    """An observer of the reference. It keeps the first tokens that some layers' linears read."""

    def __init__(self, layout: Layout) -> None:
        layers = set(torch.linspace(0, layout.decoder.layers - 1, _LAYERS).round().int().tolist())
        self.linears = {
            layout.naming.neutral(x.name)
            for x in layout.linears.values()
            if x.layer in layers and not x.stack.is_tower
            if x.role.group not in (roles.EXPERTS, roles.GATES)
        }
        self.naming = layout.naming
        self.seen: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(self, module: str, point: str, values: Tensor) -> None:
        if point == "input" and (name := self.naming.neutral(module)) in self.linears:
            self._keep(name, values)

    def add(self, seen: Mapping[str, Sequence[Tensor]]) -> None:
        """What another has seen of later samples."""
        for name, pieces in seen.items():
            for values in pieces:
                self._keep(name, values)

    def _keep(self, name: str, values: Tensor) -> None:
        if (room := _TOKENS - sum(map(len, self.seen[name]))) > 0:
            self.seen[name].append(values.flatten(0, -2)[:room].to("cpu", copy=True))


def measure(
    inputs: Inputs, contents: Contents, weights: Weights, reference: Checkpoint
) -> dict[str, list[Spike | None]]:
    """By the linear's path in a block, for each layer."""
    originals = contents.layout.naming.by_neutral(
        x for x in reference.specs if ".experts." not in x
    )
    linears = contents.layout.linears
    quantized = {
        contents.layout.naming.neutral(x): linears[x] for x in contents.schemes if x in linears
    }
    found, cpu = defaultdict(list), torch.device("cpu")
    pair_of = pairing(contents, weights, reference, cpu)
    for name, seen in inputs.seen.items():
        linear, original = quantized.get(name), originals.get(f"{name}.weight")
        if linear is None or original is None:
            continue
        rows, columns = reference.specs[original].shape
        if rows > linear.rows or columns > linear.columns:
            continue
        rows = min(rows, _ELEMENTS // columns)
        if linear.role.group == roles.ATTENTION and (pair := pair_of(linear.name)):
            ours, theirs = pair.read(0, rows)  # its pairs of channels may be turned
        else:
            ours = our_rows(weights, linear.name, cpu)(0, rows)[:, :columns]
            theirs = plain_rows(reference, original, cpu)(0, rows)
        scheme = contents.schemes[linear.name]
        spike = _find_spike(ours, theirs, torch.cat(seen).float(), scheme)
        is_matched = _is_matched(contents.layout, linear)
        found[linear.path].append(spike and replace(spike, is_matched=is_matched))
    return found


def _is_matched(layout: Layout, linear: Linear) -> bool:
    """Any input of attention but the values, which follow the keys if they have a matrix."""
    beside = (x for x in layout.by_block[linear.block] if x.sublayer == linear.sublayer)
    values = [x for x in beside if x.role.width == "keys"][1:]
    is_input = linear.role.group == roles.ATTENTION and linear.role.split != "columns"
    return is_input and linear not in values


def _find_spike(ours: Tensor, theirs: Tensor, inputs: Tensor, scheme: Scheme) -> Spike | None:
    squares = theirs.square()
    by_column, power = column_factors(ours * theirs, squares), squares.mean()
    smoothed = theirs * by_column
    smoothing = ((ours * smoothed).sum(1) / smoothed.square().sum(1))[:, None] * by_column
    smoothing = torch.where(smoothing > 0, smoothing, 1)
    ours = ours / smoothing
    rows, columns = _comparable(ours, theirs), _comparable(ours.T, theirs.T)
    if min(len(rows), len(columns)) < thresholds.SPIKE_LEAST_SIDE:
        return None

    def part(matrix: Tensor) -> Tensor:
        matrix = matrix if len(rows) == len(matrix) else matrix[rows]
        return matrix if len(columns) == matrix.shape[1] else matrix[:, columns]

    error = part(ours - theirs)
    if error.square().mean() < thresholds.BF16_STEP**2 * power:
        return None  # it was not rounded, but cast
    # Where a weight was rounded to zero, the error is the weight, which has structure of its own.
    signs = error.sign() * part(ours != 0)
    directions, values = _strongest(signs, _DIRECTIONS)
    size = values[0].item() / sum(map(math.sqrt, signs.shape))
    if size <= thresholds.SPIKE_SIZE:
        return None
    inputs = normalize(inputs[:, columns], dim=1)  # or a few huge tokens would decide
    # Where nothing is smoothed, the factors have only been fitted to the error, and blur its rank.
    moved = (smoothing - 1).square().mean() * power
    if moved < thresholds.LEAST_SMOOTHING * error.square().mean():
        error = part(ours * smoothing - theirs)
        smoothing = torch.ones(())
    nearest = part(round_trip(scheme, theirs * smoothing) / smoothing - theirs)
    rest = _without_strongest(error)
    noise = thresholds.MERGE_ERROR * part(theirs).norm()
    share = rest.norm() ** 2 / (_without_strongest(nearest).norm() ** 2 + noise**2)
    return Spike(size, _effect(directions.T @ error, inputs), share.item(), _effect(rest, inputs))


def _comparable(ours: Tensor, theirs: Tensor) -> Tensor:
    """The rows that are in place. Of equal ones only one counts, since they round alike."""
    lengths = ours.square().sum(1).sqrt() * theirs.square().sum(1).sqrt()
    alike = ((ours * theirs).sum(1) > thresholds.ALIKE_COSINE * lengths).nonzero().flatten()
    sums = (theirs * torch.linspace(1, 2, theirs.shape[1])).sum(1, dtype=torch.float64)
    distinct = dict(zip(sums[alike].tolist(), alike.tolist(), strict=True))
    return torch.tensor(sorted(distinct.values()), dtype=torch.long)


def _strongest(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Its first left singular vectors, and their values.

    These are the steps of `torch.svd_lowrank`, but with the few vectors as rows on the left of each
    product, which a CPU multiplies five times as fast.
    """
    is_wide = len(matrix) < matrix.shape[1]
    tall = matrix.T if is_wide else matrix
    start = torch.randn(
        (tall.shape[1], count + _SPARE_DIRECTIONS), generator=torch.Generator().manual_seed(0)
    )
    basis = start.T
    for side in (*(tall.T, tall) * _ITERATIONS, tall.T):
        basis = torch.linalg.qr((basis.contiguous() @ side).T).Q.T
    left, values, right = torch.linalg.svd(basis.contiguous() @ tall, full_matrices=False)
    return (right.T if is_wide else basis.T @ left)[:, :count], values[:count]


def _without_strongest(error: Tensor) -> Tensor:
    directions, _ = _strongest(error, _RANK)
    return error - directions @ (directions.T @ error)


def _effect(error: Tensor, inputs: Tensor) -> float:
    independent = error.square().sum(0) @ inputs.square().sum(0)
    return ((error @ inputs.T).square().sum() / independent).nan_to_num(0).item()


def check_fine_tuning(
    spikes: dict[str, list[Spike | None]], prefix: str, loss: Callable[[], float]
) -> Iterator[Finding]:
    """`loss` gives the checkpoint's KL over that of nearest rounding, at the cost of a pass."""

    def paths_where(holds: Callable[[Spike], bool]) -> list[str]:
        return [
            path
            for path, layers in spikes.items()
            if sum(holds(x) for x in layers if x) >= max(2, thresholds.TUNED_LAYERS * len(layers))
        ]

    paths = paths_where(lambda x: x.is_beside_rounding)
    found = [x.is_beside_rounding for layers in spikes.values() for x in layers if x]
    # A solver that saw little data may leave a few such. `refine` also makes rows cancel, which
    # shows in queries and keys, and which no input tells.
    are_matched = all(x.is_matched for path in paths for x in spikes[path] if x)
    if 2 * sum(found) <= len(found) or are_matched:
        paths = []
    sign = "and rounding explains the rest"
    if not paths:
        paths = paths_where(lambda x: x.effect > thresholds.SPIKE_CANCELS)
        if not paths or (ratio := loss()) <= thresholds.TUNED_KL_RATIO:
            return
        sign = f"and the checkpoint loses {ratio:.1f} times what nearest rounding does"
    message = (
        f"across the layers, {', '.join(x.rpartition('.')[2] for x in paths)} differ from the "
        f"reference's by a matrix of low rank, as an adapter does, {sign}"
    )
    fix = (
        "if an adapter was never merged, merge it and quantize again; otherwise pass the model "
        "that the checkpoint was made from as --reference"
    )
    yield rules.finding("weight-damaged", f"{prefix}.*.{paths[0]}", message, fix)
