"""Gathers the suspects of each block, and picks the one that explains the most."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from statistics import median

import torch

from qconvert import rules, thresholds
from qconvert.checks.forward.comparison import Comparison
from qconvert.checks.forward.culprits.hearing import Doubt, hear
from qconvert.checks.forward.culprits.ranges import doubtful_points, try_ranges
from qconvert.checks.forward.culprits.weight_scales import with_cause
from qconvert.checks.forward.layer_error import StageError
from qconvert.checks.forward.rig import Rig
from qconvert.checks.weights import copied
from qconvert.checks.weights.against_reference import (
    WeightComparison,
    damage_in,
    pairing,
    vectors_of,
)
from qconvert.checks.weights.balance import Suspect
from qconvert.checks.weights.unquantized import distance
from qconvert.findings import Finding
from qconvert.models.layout import grouped
from qconvert.models.names import block_of, is_within

_EXPLAINED = 4  # matrices whose scales are examined: a report gives only the first one's message
_HEARD = 64  # matrices whose inputs are kept
_SPREAD = 1.3  # one matrix may lose this many times as much as its like in other blocks


class Culprits:
    """`alike` is empty for a rotated checkpoint, in which only the ranges can be judged."""

    def __init__(
        self,
        rig: Rig,
        comparison: Comparison,
        alike: Mapping[str, WeightComparison],
        damaged: Sequence[StageError],
    ) -> None:
        assert rig.run
        self._rig, self._alike, self._contents = rig, alike, rig.contents
        self._layout, self._reference = rig.contents.layout, rig.run.checkpoint
        self._vectors = vectors_of(rig.contents, self._reference)
        self._explained: dict[Suspect, Suspect] = {}
        self._named, self._of_ranges = set[str](), set[str]()
        found = [x for module, own in alike.items() if (x := damage_in(module, own))]
        found += [*self._unbalanced(), *self._unlike()]
        samples = [x.sample for x in comparison.cases if x.is_blamed]
        if not comparison.non_finite and (doubts := self._doubts(found)):
            found += rig.compute(hear, samples, doubts)
        points = doubtful_points(rig, {block_of(x.name) for x in damaged})
        # Behind a damaged weight, a sound range meets values that it was not made for.
        is_clean = not any(x.is_certain for x in found) and not damaged
        if points and (damaged or is_clean):
            ranges = rig.compute(try_ranges, samples, points)
            self._of_ranges = {x.where for x in ranges}
            found += [x if is_clean else _as_a_last_resort(x) for x in ranges]
        self._by_block = defaultdict[str, list[Suspect]](list)
        for suspect in found:
            self._by_block[self._block_of(suspect.where)].append(suspect)

    def of_stage(self, stage: StageError) -> Suspect | None:
        if culprit := self._behind(stage):
            self._named.add(culprit.where)
        return culprit

    def _behind(self, stage: StageError) -> Suspect | None:
        if stage.kind in ("embeddings", "head"):
            return self._outside_blocks(stage)
        block = block_of(stage.name)
        inside = [x for x in self._layout.by_block.get(block, []) if x.name in self._alike]
        if len(inside) > 2 and all(self._is_unlike(x.name) for x in inside):
            return Suspect(block, f"no weight of {block} is like the reference's", 1.0)
        suspects = self._by_block[block]
        if stage.kind == "expert":
            suspects = [x for x in suspects if is_within(x.where, stage.name)]
        return self._best(suspects) or self._lone_change(stage)

    def findings(self) -> Iterator[Finding]:
        """The damaged tensors that no stage has led to: at most one for each block."""
        for suspects in self._by_block.values():
            certain = [x for x in suspects if x.is_certain]
            # One of no size says only that two tensors disagree.
            best = self._best(suspects if certain and not any(x.size for x in certain) else certain)
            if best and best.where not in self._named:
                code = "layer-damaged" if best.where in self._of_ranges else "weight-damaged"
                yield rules.finding(code, best.where, best.message)

    def _doubts(self, suspects: Sequence[Suspect]) -> dict[str, Doubt]:
        """About quantized matrices, which a solver may have moved on purpose. The worst first."""
        open_cases = (x for x in suspects if not x.is_certain and x.factor is None)
        untraced = self._in_another_basis()
        by_size = sorted(open_cases, key=lambda x: x.size)
        whole = {x.where: x for x in by_size if x.where not in untraced}
        doubts = {
            module: Doubt(x.moved_rows, whole.get(module))
            for module, x in self._alike.items()
            if module in self._contents.schemes and (x.moved_rows or module in whole)
        }
        sizes = {k: x.whole.size if x.whole else math.inf for k, x in doubts.items()}
        return {k: doubts[k] for k in sorted(doubts, key=lambda k: -sizes[k])[:_HEARD]}

    def _in_another_basis(self) -> set[str]:
        """Matrices that are unlike the reference's on both sides of a sublayer.

        Their channels may be rotated, or in an order that we did not find. Only a stage can tell.
        """
        linears = self._layout.linears.values()
        unlike = (x for x in linears if x.name in self._alike and self._is_unlike(x.name))
        sublayers = grouped(unlike, lambda x: str(x.sublayer)).values()
        return {x.name for own in sublayers if len({x.role.split for x in own}) > 1 for x in own}

    def _best(self, suspects: Sequence[Suspect]) -> Suspect | None:
        if not suspects:
            return None
        best = max(suspects, key=lambda x: x.size)
        # Of what is known about that tensor, a fault that is certain says the most.
        same = [x for x in suspects if x.where == best.where and x.size > best.size / 2]
        best = max(same or [best], key=lambda x: (x.is_certain, x.size))
        scheme = self._contents.schemes.get(best.where)
        if scheme and not scheme.is_online and best not in self._explained:
            if len(self._explained) >= _EXPLAINED:
                return best
            given = self._contents, self._rig.weights, self._reference, torch.device("cpu")
            pair = pairing(*given)(best.where)
            self._explained[best] = with_cause(best, self._contents, pair) if pair else best
        return self._explained.get(best, best)

    @cached_property
    def _tensors_in(self) -> dict[str, list[str]]:
        """By block: a model with experts may have 100,000 tensors, and a suspect for each."""
        return grouped(self._contents.checkpoint.specs, block_of)

    def _block_of(self, name: str) -> str:
        return block_of(name) if self._layout.stack_of(name) else name

    def _is_unlike(self, module: str) -> bool:
        return self._alike[module].cosine < thresholds.UNLIKE_COSINE

    def _unbalanced(self) -> Iterator[Suspect]:
        found = [x for own in self._alike.values() for x in own.suspects]
        # A method that tunes norms or biases does so in most blocks.
        paths = Counter(x.removeprefix(block_of(x)) for x in {x.where for x in found})
        changed_beside_chains = cache(self._changed_beside_chains)
        for suspect in dict.fromkeys(found):
            block = block_of(suspect.where)
            stack = self._layout.stack_of(suspect.where)
            is_usual = 2 * paths[suspect.where.removeprefix(block)] > (stack.layers if stack else 0)
            if suspect.where not in self._alike and is_usual:
                yield replace(suspect, is_certain=False, size=suspect.size / 2)
            elif suspect.is_certain and changed_beside_chains(block):
                yield replace(suspect, is_certain=False)
            else:
                yield suspect

    def _changed_beside_chains(self, block: str) -> list[Suspect]:
        """The vectors whose part in a fold is not known, such as a norm of the queries."""
        linears = self._layout.by_block.get(block, [])
        known = {x.name for x in linears} | {self._layout.norm_before(x) for x in linears}
        names = self._tensors_in.get(block, [])
        return self._changed([x for x in names if x.rpartition(".")[0] not in known])

    def _changed(self, names: Sequence[str]) -> list[Suspect]:
        found = []
        for name in names:
            if pair := self._vectors(name):
                error = distance(*pair) / (pair[1].norm().item() + thresholds.TINY_NORM)
                if error > thresholds.CAST_ERROR:
                    message = f"{name} is {error:.0%} off the reference's"
                    found.append(Suspect(name, message, min(error, 1)))
        return found

    def _unlike(self) -> Iterator[Suspect]:
        """The matrices that are further off than their like in other blocks."""
        peers = defaultdict[object, list[str]](list)
        for module in self._alike:
            linear = self._layout.linears.get(module)
            peers[linear.path if linear else module, self._contents.schemes.get(module)].append(
                module
            )
        for modules in peers.values():
            scheme = self._contents.schemes.get(modules[0])
            is_coarse = scheme and scheme.is_sub_byte
            most = thresholds.QUANTIZED_ERROR if is_coarse else thresholds.WEIGHT_SCALE_ERROR
            residuals = [self._alike[x].residual for x in modules]
            usual = median(sorted(residuals)[:-1] or [most])
            allowed = min(_SPREAD * usual + thresholds.BF16_STEP, most)
            for module, residual in zip(modules, residuals, strict=True):
                if residual > allowed:
                    how = "nothing like" if self._is_unlike(module) else f"{residual:.0%} off"
                    size = math.sqrt(residual**2 - allowed**2)
                    message = f"{module} is {how} the reference's"
                    yield Suspect(module, message, size, module in self._alone_unlike)

    @cached_property
    def _alone_unlike(self) -> set[str]:
        """Matrices that are something else, among others that are the reference's.

        No change of basis takes only one, and no rounding errs by more than a weight's size.
        """
        found = set()
        for own in grouped(self._layout.linears.values(), lambda x: str(x.sublayer)).values():
            if len(own) < 2 or any(x.name not in self._alike for x in own):
                continue
            odd, *rest = sorted(own, key=lambda x: self._alike[x.name].cosine)
            is_alone = self._alike[rest[0].name].cosine > thresholds.ALIKE_COSINE
            # A stacked matrix may hold both sides of a change, and a router has no other side.
            has_one_side = odd.role.parts == 1 and odd.role.split != "none"
            is_other = self._is_unlike(odd.name) and self._alike[odd.name].error > 1
            if is_alone and has_one_side and is_other:
                found.add(odd.name)
        return found

    def _lone_change(self, stage: StageError) -> Suspect | None:
        """Where no balance could be drawn: the only tensor that has changed, if there is one."""
        inside = stage.name if stage.kind == "expert" else block_of(stage.name)
        if self._rig.rotation is not None:
            return None
        names = [x for x in self._tensors_in.get(block_of(inside), []) if is_within(x, inside)]
        modules = dict.fromkeys(x.rpartition(".")[0] for x in names)
        found = self._changed(names)
        found += [_changed(k, x) for k in modules if (x := self._alike.get(k)) and x.is_changed]
        return self._best(found) if len(found) == 1 else None

    def _outside_blocks(self, stage: StageError) -> Suspect | None:
        layout, is_head = self._layout, stage.kind == "head"
        if self._rig.rotation is not None:
            return None
        own = self._alike.get(stage.name) if is_head else None
        if own and (own.is_changed or own.wrong_rows):
            return self._best(self._by_block[stage.name] or [_changed(stage.name, own)])
        specs = self._contents.checkpoint.specs
        outside = [x for x in specs if not (layout.stack_of(x) or layout.is_multimodal(x))]
        found = self._changed([x for x in outside if not layout.is_speculative(x)])
        if not is_head:  # the table of positions, for example
            fixed = copied.check_fixed(self._contents, self._reference)
            found = [Suspect(x.where, x.message, 1) for x in fixed if x.where in outside]
        return found[0] if len({x.where.rpartition(".")[0] for x in found}) == 1 else None


def _changed(module: str, x: WeightComparison) -> Suspect:
    if x.is_scaled and x.cosine > thresholds.ALIKE_COSINE:
        message = f"{module} is {x.scale:.3g} times the reference's"
        return Suspect(module, message, 1, factor=x.scale)
    return Suspect(module, f"{module} is {x.error:.0%} off the reference's", 1)


def _as_a_last_resort(suspect: Suspect) -> Suspect:
    """A damaged weight before it would make a range look as wrong, and that is the likelier."""
    return replace(suspect, is_certain=False, size=suspect.size * thresholds.WEIGHT_SCALE_ERROR)
