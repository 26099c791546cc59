"""Quantizes and verifies a tiny random model of each type that vLLM and transformers share.

python -m scripts.sweep [--only gemma4,audio] [--json RESULTS.json]
python -m scripts.sweep --shard 1/2 --json 1.json  # and 2/2 in a second process
python -m scripts.sweep --results 1.json 2.json --docs

A type passes if `verify` passes it, no router is quantized, and at least 80% of the weights in its
text blocks' matrices are. A copy with one scale doubled must then fail, in that scale's block.
The status is 1 if such a scale is missed, or if a smaller share of the types passes than 137 of 144
for text and vision, or 29 of 36 for the rest. No server is run.
"""

import argparse
import io
import os
import shutil
import sys
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from platformdirs import user_cache_path

from . import page, results
from .entries import Entry, entries
from .results import Result


def parse() -> tuple[argparse.Namespace, list[Entry]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", metavar="A,B", help="these types, or the kinds text, vision, audio and pooling")
    add("--shard", default="1/1", metavar="I/N", help="every Nth type, from the Ith")
    add("--scheme", default="fp8-dynamic")
    add("--method", default="auto")
    add("--target", default="h100")
    add("--tp", type=int, default=1)
    add("--no-damage", action="store_true", help="do not try a doubled scale")
    add("--json", type=Path, metavar="FILE", help="write each type's result there as it comes")
    add("--keep", type=Path, metavar="DIR", help="keep the outputs, replacing DIR/TYPE")
    models = os.environ.get("QCONVERT_SWEEP_MODELS") or user_cache_path("qconvert-sweep")
    add("--models", type=Path, default=models, metavar="DIR", help="by default %(default)s")
    add("--build-only", action="store_true", help="build the models, and quantize none")
    add("--results", type=Path, nargs="+", metavar="FILE", help="read these, and run nothing")
    add("--docs", action="store_true", help="store --results, and write docs/models.md from them")
    arguments = parser.parse_args()
    if arguments.docs and not arguments.results:
        parser.error("--docs needs --results")

    known = {x: {x.name, x.model_type, x.kind} for x in entries().values()}
    wanted = set(arguments.only.split(",")) if arguments.only else set()
    if unknown := wanted.difference(*known.values()):
        parser.error(f"scripts/sweep/types.toml has no {', '.join(sorted(unknown))}")
    index, _, count = arguments.shard.partition("/")
    if not (index.isdigit() and count.isdigit() and 1 <= int(index) <= int(count)):
        parser.error("--shard takes two numbers such as 1/2")
    chosen = [entry for entry, names in known.items() if not wanted or names & wanted]
    return arguments, chosen[int(index) - 1 :: int(count)]


def sweep(chosen: list[Entry], arguments: argparse.Namespace) -> list[Result]:
    os.environ["HF_HUB_OFFLINE"] = "1"  # a few default configs name a repository
    warnings.simplefilter("ignore")
    import transformers

    from . import trial

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    settings = trial.Settings(
        arguments.scheme, arguments.method, arguments.target, arguments.tp, not arguments.no_damage
    )
    found = []
    for number, entry in enumerate(chosen, 1):
        with (
            tempfile.TemporaryDirectory(prefix="qconvert-sweep-") as scratch,
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            work = (arguments.keep or Path(scratch)) / entry.name
            if arguments.build_only:
                result = Result(entry.name, entry.kind)
                trial.build_type(entry, arguments.models, result)
            else:
                for made in ("quantized", "quantized-with-audio", "damaged"):
                    shutil.rmtree(work / made, ignore_errors=True)
                result = trial.try_type(entry, arguments.models, work, settings)
        found.append(result)
        fault = result.failure or result.damage_missed
        outcome = f"{fault.stage}: {fault.message}" if fault else result.not_built or "ok"
        print(f"{number}/{len(chosen)} {entry.name}: {outcome[:160]}", file=sys.stderr)
        if arguments.json:
            results.write(found, arguments.json)
    return found


def main() -> int:
    arguments, chosen = parse()
    found = results.read(arguments.results) if arguments.results else sweep(chosen, arguments)
    if arguments.build_only:
        return int(any(result.failure for result in found))
    print(*results.summary(found), sep="\n")
    if arguments.docs:
        if absent := entries().keys() - {result.name for result in found}:
            sys.exit(f"the page needs every type's result, and {min(absent)} has none")
        page.store_and_write(found)
    return int(not results.meets_marks(found))


if __name__ == "__main__":
    sys.exit(main())
