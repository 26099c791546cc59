"""Progress on stderr: a bar on a terminal, a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol

from rich.console import Console

SECONDS_BETWEEN_LINES = 15
_SECONDS_BETWEEN_BARS = 0.2
MOST_WARMING_SECONDS = 60  # any more is work that grows with the model

Advance = Callable[[int], None]

clock: Callable[[], float] = time.monotonic


class Tracker:
    """Call it with each amount of work done.

    The first amount also pays for warming up, so the pace is that of the later ones.
    """

    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0
        self.seconds = 0.0  # without those of skipped work
        self.on_change: Callable[[], None] = lambda: None
        self._worked, self._first, self._first_seconds = 0, 0, 0.0
        self._since, self._is_over = clock(), False

    def __call__(self, amount: int, is_skipped: bool = False) -> None:
        """What `is_skipped` was done by an earlier run, so its time says nothing of the rest."""
        if not amount:
            return
        self.done += amount
        seconds = self._lap()
        if not is_skipped:
            self._worked += amount
            self.seconds += seconds
            if not self._first:
                self._first, self._first_seconds = amount, seconds
        self.on_change()

    def finish(self) -> None:
        self.seconds += self._lap()
        self._is_over = True

    @property
    def share(self) -> float:
        return min(1.0, self.done / self.total) if self.total else 1.0

    @property
    def worked_share(self) -> float:
        return self._worked / self.total if self.total else 0.0

    @property
    def rough_pace(self) -> float | None:
        """The seconds that the whole would take, warming up and all."""
        return self.seconds / self.worked_share if self.worked_share else None

    @property
    def pace(self) -> float | None:
        """The seconds that the whole would take, once that can be told.

        Workers hand in their first blocks almost together, so the later amounts count only when
        they have taken as long as the first.
        """
        amount, seconds = self._worked - self._first, self.seconds - self._first_seconds
        if not self._is_over:
            is_told = amount and seconds >= self._first_seconds
            return seconds * self.total / amount if is_told else None
        if not (amount and self.total):
            return self.rough_pace
        least = (self.seconds - MOST_WARMING_SECONDS) / self.worked_share
        return max(least, seconds * self.total / amount)

    def left(self, expected: float | None = None) -> float | None:
        """`expected` stands in for the pace until that is known."""
        pace = next((x for x in (self.pace, expected, self.rough_pace) if x is not None), None)
        return None if pace is None else pace * (1 - self.share)

    def _lap(self) -> float:
        before, self._since = self._since, clock()
        return self._since - before


class Command(Protocol):
    """A command of several stages, which knows what comes after the present one."""

    def following(self, tracker: Tracker, stage: str) -> AbstractContextManager[None]: ...

    def learn(self) -> None:
        """Called now and then, as work is done."""

    def time_left(self, tracker: Tracker) -> str:
        """In words, or empty."""


COMMAND: ContextVar[Command | None] = ContextVar("command", default=None)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    if seconds < 99.5 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.{1 if seconds < 9.95 * 3600 else 0}f} h"


@contextmanager
def progress(label: str, total: int, stage: str = "", has_bar: bool = True) -> Iterator[Tracker]:
    """`stage` is this work's name among those of `planning.timing.stages`, if it has one."""
    console, command = Console(stderr=True), COMMAND.get()
    started, tracker = clock(), Tracker(total)

    def time_left() -> str:
        if command:
            return command.time_left(tracker)
        return "" if (left := tracker.left()) is None else f"about {duration(left)} left"

    def every(seconds: float, show: Callable[[], None]) -> None:
        shown = started

        def on_change() -> None:
            nonlocal shown
            if clock() - shown >= seconds:
                shown = clock()
                if command:
                    command.learn()
                show()

        tracker.on_change = on_change

    def print_line() -> None:
        if tracker.done < total:
            say(", ".join(filter(None, [f"{label}: {tracker.share:.0%}", time_left()])))

    with command.following(tracker, stage) if command else nullcontext():
        if has_bar and console.is_interactive:
            from rich import progress as bars  # `plan` shows none

            shown = bars.BarColumn(), bars.TaskProgressColumn()
            columns = bars.TextColumn(label), *shown, bars.TextColumn("{task.description}")
            bar = bars.Progress(*columns, console=console, transient=True, redirect_stdout=False)
            with bar:
                task = bar.add_task(time_left(), total=total)
                every(
                    _SECONDS_BETWEEN_BARS,
                    lambda: bar.update(task, completed=tracker.done, description=time_left()),
                )
                yield tracker
        else:
            every(SECONDS_BETWEEN_LINES, print_line)
            yield tracker
        tracker.finish()
    say(f"{label}: done in {duration(clock() - started)}")
