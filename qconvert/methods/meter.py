"""Runs one block of a model, in this process or on a worker, and tells what passed through it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from qconvert.calibration.key_noise import KeyNoise
from qconvert.calibration.ranges import Ranges
from qconvert.planning.method import RARE_EXPERT_TOKENS
from qconvert.runtime.block import Block
from qconvert.runtime.experts import Expert
from qconvert.runtime.linear import linears_in
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.scheduler import Call
from qconvert.runtime.weights import Weights
from qconvert.servers.vllm.dtypes import serving_dtype

ENOUGH_ROUTED_TOKENS = 256
_TOKENS_FOR_A_RANGE = 4096  # evenly spaced; every token would cost a pass of each idle expert

Point = tuple[str, str]  # a module, and `input`, `q`, `k` or `v`


class Rounder(Protocol):
    """A method's work on each block. Every worker gets a copy."""

    def observe(self, module: str, values: Tensor) -> None:
        """A linear's input."""

    def round(
        self, block: Block, ranges: Ranges, known: Any, room: float, calls: Sequence[Call] = ()
    ) -> Iterator[Any]:
        """Once every use of the block's weights has been observed.

        `calls` are those of a block that is used only once. They hold only until this returns.
        """


@dataclass
class Seen:
    """`routed` counts the tokens of each expert."""

    ranges: Ranges = field(default_factory=Ranges)
    key_noise: KeyNoise = field(default_factory=KeyNoise)
    routed: dict[str, int] = field(default_factory=dict)

    def add(self, later: "Seen") -> None:
        self.ranges.add(later.ranges)
        self.key_noise.add(later.key_noise)
        self.routed |= later.routed


@dataclass(frozen=True)
class Step:
    """`routed` is what the block's experts have had so far.

    The rounder sees the inputs of the `watched` blocks. `repeated` is from `repeated_tokens`.
    """

    routed: Mapping[str, int] = field(default_factory=dict)
    watched: Collection[str] = ()
    repeated: Mapping[int, int] = field(default_factory=dict)


class Meter:
    """`seen` is for what lies outside the blocks. `experts` are those that get input scales."""

    def __init__(
        self, weights: Weights, experts: Collection[str], rounder: Rounder | None, machine: Machine
    ) -> None:
        self.seen, self.rounder, self._experts, self._step = Seen(), rounder, experts, Step()
        self.dtype = getattr(torch, serving_dtype(weights.checkpoint.config))
        self.model = Model(weights, self.dtype, machine, self._observe)
        self.model.visit_experts(self._show_more_tokens)

    def run(self, calls: Sequence[Call], step: Step) -> Iterator[Seen]:
        outside, self.seen, self._step = self.seen, Seen(routed=dict(step.routed)), step
        self.model.run_block(calls).unload()
        seen, self.seen, self._step = self.seen, outside, Step()
        seen.ranges.to_host()
        yield seen

    def run_and_round(self, calls: Sequence[Call], step: Step, known: Any) -> Iterator[Any]:
        """For a block that is used only this once."""
        seen, block = next(self.run(calls, step)), self.model.blocks[calls[0].block]
        assert self.rounder
        results = self.rounder.round(block, seen.ranges, known, self.model.room, calls)
        yield seen
        yield from results

    def routed_in(self, block: Block) -> dict[str, int]:
        names = {x.name.rpartition(".")[0] for part in block.experts for x in linears_in(part)}
        return {name: count for name, count in self.seen.routed.items() if name in names}

    def _observe(self, module: str, point: str, values: Tensor) -> None:
        self.seen.ranges(module, point, values)
        self.seen.key_noise(module, point, values)
        linear = self.model.layout.linears.get(module)
        if self.rounder and point == "input" and linear and linear.block in self._step.watched:
            # An opening that rows share counts once, or it would outweigh what differs.
            skipped = self._step.repeated.get(values.shape[1], 0) if values.ndim == 3 else 0
            self.rounder.observe(module, values[:, skipped:] if skipped else values)

    def _show_more_tokens(self, expert: Expert, tokens: Tensor, count: int) -> None:
        if (name := expert.name) in self._experts:
            self.seen.routed[name] = routed = self.seen.routed.get(name, 0) + count
            if routed < ENOUGH_ROUTED_TOKENS:
                # A rounder holds them for all the experts of a layer, so it takes fewer.
                wanted = RARE_EXPERT_TOKENS if self.rounder else _TOKENS_FOR_A_RANGE
                expert(_widest_choice(tokens, wanted))


def _widest_choice(tokens: Tensor, count: int) -> Tensor:
    """Some of the tokens, among them the one with the largest value."""
    largest = tokens.abs().amax(1).argmax(0, keepdim=True)
    return torch.cat([tokens[:: -(-len(tokens) // count)], tokens[largest]])
