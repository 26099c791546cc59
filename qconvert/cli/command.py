"""Reads a command line. One that is refused leaves no earlier report that looks like its own."""

from pathlib import Path
from typing import Any

from typer import Abort, Exit
from typer.core import TyperCommand

from qconvert.progress import say
from qconvert.reports.text import printable


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = list(args)  # the parser uses them up
        try:
            left = super().parse_args(ctx, args)
        except (Exit, Abort):
            raise
        except Exception:
            ctx.resilient_parsing = ctx.ignore_unknown_options = True
            given, *_ = self.make_parser(ctx).parse_args(list(words))
            if not {"--help", "--schema", "--dry-run"} & {x.partition("=")[0] for x in words}:
                self._clear(given)
            raise
        self._warn_of_repeats(ctx, words)
        return left

    def _warn_of_repeats(self, ctx: Any, words: list[str]) -> None:
        given, _, in_order = self.make_parser(ctx).parse_args(list(words))
        if sum(x.name == "target" for x in in_order) > 1:
            last = f"--target is repeated, so only the last counts: {given['target']}"
            say(printable(f"warning: {last}. For all of them, give one list, such as h100,a100."))

    def _clear(self, given: dict[str, Any]) -> None:
        junit, html, baseline, output = (
            Path(given[key]).expanduser() if isinstance(given.get(key), str) else None
            for key in ("junit", "html", "baseline", "output")
        )
        if self.name != "run":
            from qconvert.reports.files import void_pages

            return void_pages(junit, html)
        from qconvert.batch.outputs import clear_results

        default: Any = next(x.default for x in self.params if x.name == "output")
        clear_results(output or Path(default), junit, html, baseline)
