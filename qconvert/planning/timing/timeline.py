"""Follows a run of `quantize` through its stages: learns their rates, and tells the time left."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from qconvert import progress
from qconvert.options import QuantizeOptions
from qconvert.planning.plan import Plan
from qconvert.planning.timing.hardware import hardware_for
from qconvert.planning.timing.passes import Text
from qconvert.planning.timing.rates import Rate, Rates
from qconvert.planning.timing.stages import Stage, planned_text, stages_of
from qconvert.progress import COMMAND, MOST_WARMING_SECONDS, Tracker, duration

_SECONDS_BETWEEN_SAVES = 10  # a killed run has no chance to save at its end


class Timeline:
    """A `progress.Command`. A stage lasts from the end of the one before it to its own end."""

    def __init__(self, plan: Plan, options: QuantizeOptions) -> None:
        hardware = hardware_for(options.device, options.ray)
        self._plan, self._options, self._device = plan, options, hardware.nominal
        self._rates = Rates(hardware)
        self.revise(planned_text(options))
        self._at, self._since = 0, progress.clock()
        self._saved = self._since
        self._own: Tracker | None = None
        self._lead = 0.0  # before `_own` began
        self._grown = 0.0  # in the other trackers of this stage
        # The first stage to read the weights would wait for them, which is no rate of the machine.
        self._is_downloading = bool(plan.source.bytes_to_download)

    def revise(self, text: Text) -> None:
        self.stages = stages_of(self._plan, self._options, text, self._device)
        self._work = {x.name: self._device.seconds(x.counts + x.spread) for x in self.stages}

    def forecast(self) -> dict[str, Any]:
        """For a report's plan. `seconds` leaves out the stages that are `untimed`."""
        untimed = [x.name for x in self.stages if self._growing(x) is None]
        is_known = any(x.told_by == "own" and x.name not in untimed for x in self.stages)
        seconds = round(self._expected(self.stages), 1)
        return {"seconds": seconds if is_known else None, "untimed": untimed}

    @contextmanager
    def running(self, started: float) -> Iterator[None]:
        """`started` is the clock's time when the command began."""
        self._since, token = started, COMMAND.set(self)
        try:
            yield
        finally:
            COMMAND.reset(token)
            self._rates.save()

    def finish(self) -> None:
        """If the last stage was not cut short."""
        if self._at < len(self.stages):
            self._end_stage()

    @contextmanager
    def following(self, tracker: Tracker, stage: str) -> Iterator[None]:
        names = [x.name for x in self.stages]
        if self._own or stage not in names[self._at :]:
            yield
            self._grown += min(tracker.seconds, (tracker.pace or 0) * tracker.worked_share)
            return
        if names[self._at] != stage and self.stages[self._at].told_by != "own":
            self._end_stage()
        # A resumed run passes over the stages that are done.
        self._at, self._own = names.index(stage), tracker
        self._lead = progress.clock() - self._since
        try:
            yield
            self._end_stage()
        finally:
            self._learn_own()
            self._own = None

    def learn(self) -> None:
        self._learn_own()
        if progress.clock() - self._saved >= _SECONDS_BETWEEN_SAVES:
            self._saved = progress.clock()
            self._rates.save()

    def time_left(self, tracker: Tracker) -> str:
        now, later = progress.clock(), self.stages[self._at :]
        if tracker is self._own:
            own = left = tracker.left(self._growing(later.pop(0)))
        else:
            own = left = tracker.left()
            if later and later[0].told_by != "own":
                left = self._expected([later.pop(0)]) - (now - self._since)
                if own and left > 0 and tracker.pace is None:  # it may only be warming up
                    own = min(own, left)
                left = max(own or 0, left)
        if own is None or left is None:
            return ""
        how = "at least" if any(self._growing(x) is None for x in later) else "about"
        whole = duration(left + self._expected(later))
        return f"about {duration(own)} left, and {how} {whole} in all"

    def _growing(self, stage: Stage) -> float | None:
        work = self._work[stage.name]
        if stage.told_by == "none":
            return work
        pace = self._rates.pace(stage.kind, work, stage.family)
        return None if pace is None else pace * work

    def _expected(self, stages: Sequence[Stage]) -> float:
        rates = filter(None, (self._rates.nearest(x.kind, self._work[x.name]) for x in stages))
        return sum(x.fixed for x in rates) + sum(self._growing(x) or 0 for x in stages)

    def _learn_own(self) -> None:
        if self._own and not self._is_downloading and (seconds := self._own.pace) is not None:
            warming = self._own.seconds - seconds * self._own.worked_share
            self._keep(seconds, self._lead + warming)

    def _keep(self, growing: float, fixed: float) -> None:
        stage = self.stages[self._at]
        work, family = self._work[stage.name], stage.family if stage.told_by == "own" else ""
        rate = Rate(family, work, growing / work if work else 0, max(0, fixed))
        self._rates.learn(stage.kind, rate)

    def _end_stage(self) -> None:
        stage, now = self.stages[self._at], progress.clock()
        if stage.told_by == "own":
            self._learn_own()
            self._is_downloading = False
        elif not self._is_downloading:
            growing = self._work[stage.name]
            if stage.told_by == "any":  # what workers do shows in no tracker here
                growing = max(self._grown, now - self._since - MOST_WARMING_SECONDS)
            self._keep(growing, now - self._since - growing)
        self._rates.save()
        self._at, self._since, self._own, self._grown = self._at + 1, now, None, 0.0


def calibrating_on(samples: int, tokens: int) -> None:
    """Rows may be fewer and shorter than the options allow, which shows once they are read."""
    if isinstance(timeline := COMMAND.get(), Timeline):
        timeline.revise(Text(samples, tokens))
