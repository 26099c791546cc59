"""Stops `quantize` at random moments, runs it again, and compares with an unbroken run.

.venv/bin/python -m scripts.check_kills WORK --kills 120

The models are tiny and random, with a shard for each block. Each run is forked from a process that
has imported everything, so that the moments fall in the work.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import qconvert
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.output import write
from qconvert.checkpoint.output.destination import partial_of

_PRELOADED = [
    "qconvert.methods.calibrated",
    "qconvert.commands.verify_forward",
    "qconvert.commands.quantize",
]
_PRELOADED += [
    "transformers.models.llama.modeling_llama",
    "transformers.tokenization_utils_tokenizers",
]
_QUICK: dict[str, Any] = {"target": "sm120", "samples": 4, "seq_len": 64, "no_verify": True}
# A family, and options.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8, no data": ("llama", {"kv_cache": "none"}),
    "nvfp4, nearest": ("llama", {"scheme": "nvfp4", "method": "nearest"}),
    "fp8, verified": ("llama", {"no_verify": False}),
    "nvfp4, refine": ("llama", {"scheme": "nvfp4", "method": "refine"}),
    "mixed": ("llama", {"max_size": "800kB"}),
    "experts, refine": ("qwen3_moe", {"scheme": "nvfp4", "method": "refine"}),
    "vision, refine": (
        "qwen2_5_vl",
        {"scheme": "int8", "target": "sm90", "quantize_vision": True, "method": "refine"},
    ),
}


@dataclass(frozen=True)
class Command:
    model: Path
    output: Path
    options: dict[str, Any] = field(default_factory=dict)

    def start(self, before: Callable[[], None] | None = None) -> BaseProcess:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        process = context.Process(target=_quantize, args=(self, before))
        process.start()
        return process

    def run(self, before: Callable[[], None] | None = None) -> int | None:
        process = self.start(before)
        process.join()
        return process.exitcode

    @property
    def log(self) -> Path:
        return self.output.with_name(f"{self.output.name}.log")

    @property
    def is_done(self) -> bool:
        """A signal may come when nothing is left but to exit."""
        return self.output.exists() and not any(partial_of(self.output).glob("*/work.json"))


def _quantize(command: Command, before: Callable[[], None] | None) -> None:
    sys.stderr = command.log.open("w", buffering=1)
    write.SHARD_BYTES = 1
    if before:
        before()
    report = qconvert.quantize(command.model, output=command.output, **_QUICK | command.options)
    sys.exit(report.verdict != "pass")


def contents(folder: Path) -> dict[str, str]:
    """Without the record and the card, which hold the folder's name and gain the verdict."""
    files = (x for x in folder.iterdir() if x.name not in ("qconvert.json", "README.md"))
    return {file.name: checksum(file) for file in files}


def survive(command: Command, expected: dict[str, str], seconds: float, dice: random.Random) -> int:
    """Stops the command until it gets through. Returns how often; raises if anything differs."""
    stops = 0
    while not command.is_done:
        finished = _finished_shards(command)
        process = command.start()
        process.join(dice.uniform(0, seconds * (0.8 + 0.1 * stops)))
        if process.exitcode is None:
            assert process.pid
            os.kill(process.pid, dice.choice([signal.SIGKILL] * 3 + [signal.SIGINT]))
            process.join(60)
            assert process.exitcode is not None, "it hangs after Ctrl-C"
            stops += process.exitcode != 0
        else:
            assert process.exitcode == 0, command.log.read_text()
        assert finished.items() <= _finished_shards(command).items(), "a finished shard was lost"
        assert not command.output.exists() or contents(command.output) == expected
        assert not (partial_of(command.output) / "config.json").exists()
    return stops


def _finished_shards(command: Command) -> dict[str, int]:
    folders = [command.output, *partial_of(command.output).glob("*/checkpoint")]
    return {
        x.name: x.stat().st_mtime_ns for folder in folders for x in folder.glob("*.safetensors")
    }


def unbroken(command: Command) -> tuple[dict[str, str], float]:
    """What it writes, twice over, and how long that takes."""
    found = []
    for _ in range(2):
        started = time.monotonic()
        assert command.run() == 0, command.log.read_text()
        seconds = time.monotonic() - started
        found.append(contents(command.output))
        shutil.rmtree(command.output)
    assert found[0] == found[1], "two unbroken runs differ"
    return found[0], seconds


def make_source(folder: Path, family: str) -> Path:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import families
    import tiny

    if family == "llama":
        return tiny.make_model(folder, num_hidden_layers=4)
    return families.make_family(folder, family)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--kills", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.work.mkdir(parents=True)
    dice = random.Random(args.seed)
    for number, (name, (family, options)) in enumerate(CASES.items()):
        model = make_source(args.work / f"model-{number}", family)
        command = Command(model, args.work / f"out-{number}", options)
        expected, seconds = unbroken(command)
        stops = runs = 0
        while stops < args.kills / len(CASES):
            stops, runs = stops + survive(command, expected, seconds, dice), runs + 1
            shutil.rmtree(command.output)
        print(f"{name}: {stops} stops in {runs} runs, all with the same bytes", flush=True)


if __name__ == "__main__":
    main()
