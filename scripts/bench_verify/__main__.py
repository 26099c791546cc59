"""The benchmark of `verify`, on faults and sound checkpoints that a seed draws.

python -m scripts.bench_verify draw WORK RESULTS.jsonl --seed N [--accuracy-work FOLDER]
python -m scripts.bench_verify table RESULTS.jsonl
"""

import argparse
from importlib import import_module
from pathlib import Path


def absolute(text: str) -> Path:
    return Path(text).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    draw = commands.add_parser("draw", help="make the checkpoints, damage them, and verify all")
    table = commands.add_parser("table", help="print the results as Markdown")
    draw.add_argument("work", type=absolute, help="a folder for the sound checkpoints")
    for command in (draw, table):
        command.add_argument("results", type=absolute, help="JSON Lines")
    draw.add_argument("--seed", type=int, required=True)
    draw.add_argument(
        "--accuracy-work",
        type=absolute,
        help="the folder of scripts.bench_accuracy, whose fully calibrated checkpoints are reused",
    )
    options = vars(parser.parse_args())
    name = options.pop("command")
    getattr(import_module(f".{name}", __package__), name)(**options)


if __name__ == "__main__":
    main()
