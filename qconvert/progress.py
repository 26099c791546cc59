"""Progress on stderr: a bar on a terminal, a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

SECONDS_BETWEEN_LINES = 15

Advance = Callable[[int], None]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    """Yields a function to call with each amount of work done."""
    console = Console(stderr=True)
    started = time.monotonic()
    if console.is_interactive:
        from rich import progress as bars  # `plan` shows none

        shown = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
        columns = bars.TextColumn(label), *shown
        with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        yield _line_printer(label, total, started)
    say(f"{label}: done in {time.monotonic() - started:.0f} s")


def _line_printer(label: str, total: int, started: float) -> Advance:
    done, printed = 0, started

    def advance(amount: int) -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        if now - printed >= SECONDS_BETWEEN_LINES and 0 < done < total:
            printed = now
            left = (now - started) * (total - done) / done
            say(f"{label}: {done / total:.0%}, about {left:.0f} s left")

    return advance
