"""The original model's run, which is made once however many checkpoints it judges."""

import json
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from qconvert import cache
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.sample import Sample
from qconvert.checkpoint.digests import content, digest
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.forward.cases import Case
from qconvert.checks.forward.layer_error import Inner, looking_inside
from qconvert.checks.forward.reference_cache import ReferenceCache, sample_digest
from qconvert.checks.weights.unmerged_adapter import Inputs
from qconvert.errors import QconvertError
from qconvert.kernels.devices import device_name
from qconvert.models.layout import Layout
from qconvert.progress import say
from qconvert.runtime.block import hidden_of
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.scheduler import Call, schedule
from qconvert.runtime.weights import Weights
from qconvert.servers.vllm.dtypes import serving_dtype, stated_dtype
from qconvert.version import versions


@dataclass(frozen=True)
class Trace:
    """One block's inputs, insides and outputs, for the samples on which blocks are compared."""

    calls: list[Call]
    inner: Inner


@dataclass(frozen=True)
class WaveRun:
    """`traces` runs each block that the first `live` samples meet, when it is asked for the next.

    `finals` has the final hidden states of all the samples once `traces` has ended.
    """

    live: int
    traces: Generator[Trace, None, None]
    finals: list[Tensor]


class ReferenceRun:
    """It runs a block at a time, in step with the first checkpoint that is judged on the tokens.

    If it `is_shared`, what comes of that goes to a temporary folder, and is read back a block at a
    time for the next. So memory grows neither with the depth nor with the number of checkpoints.
    """

    def __init__(self, checkpoint: Checkpoint, is_shared: bool = False) -> None:
        self.checkpoint = checkpoint
        self._cache = ReferenceCache(is_shared)
        self._traced: dict[str, tuple[list[Callable[[], Trace]], Callable[[], Inputs]]] = {}

    def for_a_worker(self) -> "ReferenceRun":
        """It shares only the lasting cache, and need not hash the files again."""
        other = ReferenceRun(self.checkpoint)
        other._content = self._content
        return other

    @contextmanager
    def loaded(self, layout: Layout, served_dtype: str, machine: Machine) -> Iterator[None]:
        """For one checkpoint. Sets `model`, and `ranges` and `inputs`, which observe it."""
        # The reference keeps its own type, so that an overflow in float16 is not shared.
        config = self.checkpoint.config
        dtype = serving_dtype(config)
        if served_dtype == "float32" or (dtype == "float16" and stated_dtype(config) != dtype):
            dtype = "float32"
        self.ranges, self.inputs, self._machine = Ranges(), Inputs(layout), machine
        self.model = Model(Weights(self.checkpoint), getattr(torch, dtype), machine, self._observe)
        self._assumed: list[str] = []
        try:
            yield
        finally:
            self.model.unload_head()
            del self.model, self.ranges, self.inputs

    def assume(self, ranges: bytes) -> None:
        """Those of samples that ran elsewhere. They enter what is cached, and so its key."""
        self.ranges.add_bytes(ranges)
        self._assumed = [digest(sorted(json.loads(ranges)))]

    def start(self, wave: Sequence[Case]) -> WaveRun:
        """The cases on which blocks are compared come first."""
        blamed = [x.is_blamed for x in wave]
        key = partial(self._key, [x.sample for x in wave], blamed, *self._assumed)
        ranges = self._cache.read(key("ranges"))
        finals = self._cache.get(key("finals"), self.model.device)
        if ranges is None or finals is None:
            finals = []
            return WaveRun(len(wave), self._run(wave, key, finals), finals)
        say(f"  the reference's results for {len(wave)} samples are in the cache")
        self.ranges.add_bytes(ranges)
        live = wave[: looked_into(wave)]
        if not self._cache.is_shared or key("traces") not in self._traced:
            return WaveRun(len(live), self._run(live, key, finals), finals)
        traces, inputs = self._traced[key("traces")]
        self.inputs = inputs()
        return WaveRun(len(live), (read() for read in traces), finals)

    def logits(self, final: Tensor) -> Tensor:
        """The reference's, for final hidden states of its own."""
        return self._cache.logits(final.to(self.model.dtype), self.model.head_output).float()

    def close(self) -> None:
        """Removes what was kept for later checkpoints."""
        self._cache.close()

    def recall(self, samples: Sequence[Sample], *what: object) -> list[Tensor] | None:
        """Any other result of the reference's on these samples. `what` tells it from the rest."""
        return self._cache.get(self._key(samples, *what), self.model.device)

    def keep(self, result: Sequence[Tensor], samples: Sequence[Sample], *what: object) -> None:
        self._cache.put(self._key(samples, *what), result)

    def _run(
        self, live: Sequence[Case], key: Callable[[str], str], finals: list[Tensor]
    ) -> Generator[Trace, None, None]:
        traced, kept = looked_into(live), []
        with schedule([self.model.job(case.sample) for case in live]) as passes:
            for calls in passes:
                block = self.model.blocks[calls[0].block]
                with looking_inside(block, sum(live[x.job].is_blamed for x in calls)) as inner:
                    self.model.run_block(calls)
                block.unload()
                if not all(hidden_of(call.output).isfinite().all() for call in calls):
                    raise QconvertError(
                        f"the reference itself gives NaN or infinity in {block.name}",
                        "use a sound reference; if it overflows in float16, pass --dtype float32",
                    )
                trace = Trace([call for call in calls if call.job < traced], inner)
                if self._cache.is_shared and trace.calls:
                    kept.append(self._cache.spill(trace))
                yield trace
        if not finals:
            finals += passes.finish()
            self._cache.put(key("finals"), finals)
            self._cache.write(key("ranges"), self.ranges.to_bytes())
        if self._cache.is_shared:
            self._traced[key("traces")] = kept, self._cache.spill(self.inputs)

    def _observe(self, module: str, point: str, values: Tensor) -> None:
        self.ranges(module, point, values)
        self.inputs(module, point, values)

    @cached_property
    def _content(self) -> object:
        return content(self.checkpoint) if cache.most_bytes() else None

    def _key(self, samples: Sequence[Sample], *what: object) -> str:
        """A result belongs to the reference's content, the arithmetic, and the very tokens."""
        hardware = [device_name(device) for device in self._machine.devices]
        source = digest(self._content, hardware, (versions(), self._machine.trust_remote_code))
        return digest(source, self.model.dtype, list(map(sample_digest, samples)), what)


def looked_into(wave: Sequence[Case]) -> int:
    """How many of the first cases have their traces compared: the blamed, and one of text."""
    blamed = sum(case.is_blamed for case in wave)
    first_text = next((at for at, case in enumerate(wave) if not case.has_media), 0)
    return max(blamed, first_text + 1) if blamed else 0
