"""The benchmark of `verify`. From the repository's root:

python -m scripts.bench_verify make CORPUS [--modelopt-python PYTHON]
python -m scripts.bench_verify inject CORPUS [--keep FOLDER]
python -m scripts.bench_verify run CORPUS RESULTS.jsonl
python -m scripts.bench_verify plain CORPUS PLAIN.jsonl
python -m scripts.bench_verify table RESULTS.jsonl [--plain PLAIN.jsonl]
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path


def absolute(text: str) -> Path:
    return Path(text).resolve()


def shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return index, count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    make = commands.add_parser("make", help="build the sound checkpoints that are missing")
    inject = commands.add_parser("inject", help="check that each fault changes its checkpoint")
    run = commands.add_parser("run", help="verify the sound checkpoints and the faults")
    plain = commands.add_parser("plain", help="load each fault with transformers, and generate")
    table = commands.add_parser("table", help="print the results as Markdown")
    for command in (make, inject, run, plain):
        command.add_argument("corpus", type=absolute)
        command.add_argument("--only", action="append", metavar="PATTERN", help="such as 'kv-*'")
    for command in (run, plain, table):
        command.add_argument("results", type=absolute, help="JSON Lines")
    for command in (run, plain):
        command.add_argument("--shard", type=shard, default=(1, 1), metavar="I/N", help="from 1")
    make.add_argument("--modelopt-python", help="an interpreter that has nvidia-modelopt")
    inject.add_argument("--keep", type=absolute, help="leave the damaged copies in this folder")
    run.add_argument("--samples", type=int)
    run.add_argument("--seq-len", type=int)
    run.add_argument("--sound", action="store_true", help="only the sound checkpoints")
    run.add_argument("--faults", action="store_true", help="only the faults")
    table.add_argument("--plain", type=absolute, help="the results of `plain`")

    options = vars(parser.parse_args())
    name = options.pop("command")
    if "only" in options:
        options["only"] = options["only"] or ["*"]
    problems = getattr(import_module(f".{name}", __package__), name)(**options)
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
