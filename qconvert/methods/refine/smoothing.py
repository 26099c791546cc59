"""Chooses a site's factors and order, so that rounding's noise falls where it matters least.

int8 and NVFP4 round a value more coarsely when it shares a scale with a large one. The noise in
each channel of the inputs and of the weights is modelled, weighted by its gradient, and the sum is
minimized over the factors. Where only integer weights are rounded, a formula does better.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import largest_magnitudes, rows_at_once
from qconvert.methods.refine.fold_sites import FoldSite
from qconvert.methods.refine.folds import LARGEST_FACTOR, LEAST_FACTOR, Fold, by_column
from qconvert.methods.refine.gradient_stats import GradientStats, squares

LEFT_BY_SOLVER = 0.7  # of the weights' noise

_LEAST_TOKENS = 64
_MOST_READERS = 8  # of a layer's experts, the busiest stand for all
_STEPS, _RATE = 30, 0.15
_TOKENS_PER_STEP, _ROWS_PER_STEP = 256, 128
# Other text has large values in channels that calibration left small, above all an MLP's. This
# much weight goes to a token whose channels are as large as the weights that make them suggest.
_PRIOR_WEIGHT = {"norm": 0.3, "values": 0.3, "width": 2.0}
# int8 rounds most channels of a sink to zero. That is no noise but a loss all in one direction,
# and where an MLP undoes the sink it costs far more than the gradient foresees.
_SINK_CREST, _SINK_WEIGHT = 4, 16
# Under nearest rounding both powers would be a quarter. The solver already spares the columns with
# large inputs, so a search that models nearest rounding does worse than no smoothing at all.
_ENERGY_POWER, _SIZE_POWER, _ENERGY_FLOOR = 0.12, 0.3, 0.8
# Under one scale for a whole tensor, these powers of the inputs' and the weights' peaks are tried.
# None makes the inputs' peaks all alike, since other text would then be clipped in every channel.
_PEAK_POWERS = ((0, 0), (0.25, 0), (0.25, 0.25), (0.5, 0), (0.5, 0.5), (0.65, 0.35), (0.8, 0.2))


@dataclass(frozen=True)
class _Side:
    """The inputs or the weights: the rows drawn for each step, and the weight of each.

    `importance` is the cost of noise in each column. A reader's weights grow by the factors, and
    all else shrinks by them.
    """

    values: Tensor
    weights: Tensor
    importance: Tensor
    grows: bool = False


@dataclass(frozen=True)
class Search:
    """A site whose factors are still to be found, from `start`. `prior` is an energy and a cost."""

    site: FoldSite
    scheme: Scheme
    start: Tensor
    sides: list[_Side]
    prior: Tensor

    @property
    def kind(self) -> object:
        """Alike for those that can be searched together, as the experts of a layer can."""
        shapes = [x.values.shape for x in self.sides]
        return self.site.family, self.scheme, self.start.shape, shapes


def searched(found: Iterable[Fold | Search], room: int) -> Iterator[Fold]:
    """Searches that follow each other go in batches of about `room` bytes."""
    batch: list[Search] = []
    for item in found:
        if isinstance(item, Fold):
            yield item
            continue
        size = 2 * sum(x.values.nbytes for x in item.sides)  # they are stacked
        if batch and (item.kind != batch[0].kind or size * (len(batch) + 1) > room):
            yield from _descend(batch)
            batch = []
        batch.append(item)
    yield from _descend(batch) if batch else ()


def balance(
    site: FoldSite,
    scheme: Scheme,
    readers: Sequence[GradientStats],
    weight_of: Callable[[GradientStats], Tensor],
    prior_energy: Callable[[], Tensor],
    writer: GradientStats | None = None,
) -> Fold | Search | None:
    """`prior_energy` gives each channel's mean square as the weights suggest it, up to a constant.

    `writer` is given if the rows that the factors divide will share one integer scale.
    """
    totals = torch.stack([x.columns for x in readers]).sum(1).tolist() if readers[1:] else [0]
    readers = [readers[at] for at in sorted(range(len(readers)), key=lambda at: -totals[at])]
    importance = sum((stats.columns for stats in readers[1:]), readers[0].columns)
    readers = readers[:_MOST_READERS]
    if sum(len(stats.inputs) for stats in readers) < _LEAST_TOKENS:
        return None
    shares = torch.stack([stats.columns.sum() for stats in readers])
    held = shares.sum()
    shares /= held
    energy = shares @ torch.stack([stats.energy for stats in readers])
    if scheme.is_integer_weight_only:
        sizes = torch.stack([_column_sizes(weight_of(x), x.rows) for x in readers]).sum(0)
        return Fold(site, _for_weights(site, energy, sizes).cpu()) if site.writer else None
    inputs = torch.cat([stats.inputs for stats in readers])
    start = _first_guess(site, inputs, importance) if site.writer else torch.ones_like(energy)
    group = scheme.weights.group
    order = _interleaved(energy / start.square(), group) if group and site.moved else None
    # In NVFP4 only a norm's outputs have peaks steady enough for a search to beat the guess.
    if not site.writer or (group and site.kind != "norm"):
        return Fold(site, start.cpu(), None if order is None else order.cpu())

    generator = torch.Generator().manual_seed(0)
    sides = []
    if scheme.static_inputs:
        sides.append(
            _Side(largest_magnitudes(inputs, 0)[None, None], start.new_ones(1, 1), importance)
        )
    elif scheme.inputs:
        tokens = torch.cat([x.tokens * share for x, share in zip(readers, shares, strict=True)])
        if not group and site.kind == "norm" and site.readers[0].role.width == "mlp":
            tokens = torch.where(_is_sink(inputs), tokens * _SINK_WEIGHT, tokens)
        sizes = squares(inputs) @ by_column(site, start) ** -2
        sides.append(_Side(*_draw(inputs, tokens, sizes, _TOKENS_PER_STEP, generator), importance))
    weight = torch.cat([weight_of(stats) for stats in readers])
    rows = torch.cat([stats.rows for stats in readers]) * (LEFT_BY_SOLVER * importance.sum() / held)
    if scheme.per_tensor:
        heights = [height for stats in readers for height in stats.heights]
        peaks = torch.stack([largest_magnitudes(part, 0) for part in weight.split(heights)])
        costs = torch.stack([part.sum() for part in rows.split(heights)])
        sides.append(_Side(peaks[None], costs[None], energy, grows=True))
    else:
        sizes = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
        drawn = _draw(weight, rows, sizes, _ROWS_PER_STEP, generator)
        sides.append(_Side(*drawn, energy, grows=True))
    if writer:
        sides.append(_written_rows(site, writer, weight_of(writer)))
    if writer or scheme.per_tensor or scheme.static_inputs:
        return Fold(site, _by_peaks(site, sides, inputs, weight, scheme).cpu())
    prior = torch.stack([by_column(site, _floored(prior_energy())), importance])
    return Search(site, scheme, start, sides, prior)


def _written_rows(site: FoldSite, writer: GradientStats, weight: Tensor) -> _Side:
    stop = sum(writer.heights[: [x.name for x in writer.linears].index(str(site.writer)) + 1])
    own = slice(stop - site.channels, stop)
    peaks, costs = (
        by_column(site, x) for x in (largest_magnitudes(weight[own], 1), writer.rows[own])
    )
    size = writer.energy.sum() * (LEFT_BY_SOLVER / site.repeats)
    return _Side(peaks[None, None], size.view(1, 1), costs)


def _by_peaks(
    site: FoldSite, sides: list[_Side], inputs: Tensor, weight: Tensor, scheme: Scheme
) -> Tensor:
    """One value sets a whole tensor's scale, so a gradient would move one channel at a time."""
    peaks = (
        largest_magnitudes(x, 0).view(-1, site.repeats, site.head_size) for x in (inputs, weight)
    )
    of_inputs, of_weights = (_floored(x.amax(1).flatten()).log() for x in peaks)
    tried = torch.stack([_bounded(a * of_inputs - b * of_weights) for a, b in _PEAK_POWERS])
    noise = [_noise(by_column(site, x.square()), sides, 0, scheme) for x in tried]
    return tried[torch.stack(noise).argmin()]


def _column_sizes(weight: Tensor, importance: Tensor) -> Tensor:
    """Each column's fourth powers against its rows' mean squares: peaks set the scales."""
    total, step = importance.new_zeros(weight.shape[1]), rows_at_once(weight)
    for rows, cost in zip(weight.split(step), importance.split(step), strict=True):
        squared = squares(rows)
        typical = squared.mean(1)
        total += (cost * typical) @ squared.div_(typical.clamp(min=1e-30)[:, None]).square_()
    return total


def _for_weights(site: FoldSite, energy: Tensor, sizes: Tensor) -> Tensor:
    """Evens out the columns of the weights, and enlarges those whose inputs are large."""
    energy, sizes = (_by_channel(site, x) for x in (energy, sizes.sqrt()))
    energy = energy + _ENERGY_FLOOR * energy.median()
    return _bounded(_ENERGY_POWER * energy.log() - _SIZE_POWER * sizes.log())


def _by_channel(site: FoldSite, columns: Tensor) -> Tensor:
    return _floored(columns.view(-1, site.repeats, site.head_size).mean(1).flatten())


def _is_sink(inputs: Tensor) -> Tensor:
    """The tokens, such as the first, in which a few channels dwarf the rest."""
    sizes = inputs.abs()
    crests = sizes.amax(1).float() / sizes.median(1).values.float().clamp(min=1e-20)
    return crests > _SINK_CREST * crests.median()


def _floored(x: Tensor) -> Tensor:
    """Around 1, and never near 0: a channel may be dead."""
    relative = (x / x.mean()).nan_to_num(1.0)
    return relative.maximum((1e-2 * relative.median()).clamp(min=1e-8))


def _first_guess(site: FoldSite, inputs: Tensor, importance: Tensor) -> Tensor:
    """Makes each channel as large as it is important. A fourth power lets rare peaks count."""
    squared = squares(inputs)
    peaks = squared.div_(squared.mean(1, keepdim=True).clamp(min=1e-30)).square_().mean(0).sqrt()
    return _bounded((_by_channel(site, peaks) / _by_channel(site, importance)).log() / 4)


def _bounded(logs: Tensor) -> Tensor:
    return (logs - logs.median(-1, keepdim=True).values).exp().clamp(LEAST_FACTOR, LARGEST_FACTOR)


def _interleaved(energy: Tensor, group: int) -> Tensor:
    """Deals the channels out like cards: a group's largest value is rounded best."""
    places = (torch.arange(len(energy), device=energy.device) % group).argsort(stable=True)
    return energy.argsort(descending=True, stable=True)[places.argsort()]


def _draw(
    rows: Tensor, weights: Tensor, sizes: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Rows are drawn in proportion to their part in the noise."""
    chances = torch.stack([weights, sizes]).cpu().double().prod(0).clamp(min=1e-200)
    chances /= chances.sum()
    drawn = torch.multinomial(chances, _STEPS * count, True, generator=generator).view(_STEPS, -1)
    places = drawn.to(rows.device)
    return rows[places], weights[places] / (chances[drawn] * count).float().to(weights.device)


def _grouped(x: Tensor, group: int) -> Tensor:
    if not group:
        return x.unsqueeze(-2)
    return pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))


def _noise(stretch: Tensor, sides: list[_Side], step: int, scheme: Scheme) -> Tensor:
    """`stretch` is the square of each column's factor. An axis for a batch may precede it."""
    noise, grouped = [], partial(_grouped, group=scheme.weights.group)
    for side in sides:
        gain = stretch if side.grows else stretch.reciprocal()
        values = grouped(squares(side.values[step])) * grouped(gain).unsqueeze(-3)
        cost = grouped(side.importance / gain)
        noise.append((side.weights[step] * scheme.format.noise(values, cost)).sum(-1))
    return torch.stack(noise).sum(0)


def _descend(batch: Sequence[Search]) -> list[Fold]:
    """Adam treats each number alone, so to minimize the sum is to search for each site apart."""
    site, scheme = batch[0].site, batch[0].scheme
    grouped = partial(_grouped, group=scheme.weights.group)
    start = torch.stack([x.start for x in batch])
    energy, cost = torch.stack([x.prior for x in batch], 1)
    sides = [
        _Side(
            torch.stack([x.values for x in alike], 1),
            torch.stack([x.weights for x in alike], 1),
            torch.stack([x.importance for x in alike]),
            alike[0].grows,
        )
        for alike in zip(*(x.sides for x in batch), strict=True)
    ]

    def terms(logs: Tensor, step: int) -> Tensor:
        stretch = by_column(site, (2 * logs).exp())
        of_prior = (grouped(energy / stretch).sum(-1) * grouped(cost * stretch).sum(-1)).sum(-1)
        return torch.stack([_noise(stretch, sides, step, scheme), of_prior], 1)

    with torch.enable_grad():
        logs = start.log().requires_grad_()
        optimizer = torch.optim.Adam([logs], betas=(0.8, 0.95), eps=1e-12)
        weights = start.new_tensor([1, _PRIOR_WEIGHT[site.kind]]) / terms(logs, 0).detach()
        for step in range(_STEPS):
            optimizer.zero_grad()
            (weights * terms(logs, step)).sum(1).log().sum().backward()
            optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
            optimizer.step()
    found = torch.where(logs.isfinite().all(1, keepdim=True), _bounded(logs.detach()), start).cpu()
    return [Fold(x.site, factors) for x, factors in zip(batch, found, strict=True)]
