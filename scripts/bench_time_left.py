"""Checks `plan`'s time: rates learnt on a small random model must predict one four times its size.

.venv/bin/python -m scripts.bench_time_left WORK [CASE ...] [--cpu-time]

Each run is a process of its own, and each case starts without any rate. On a busy machine,
--cpu-time has qconvert and this script both count the process's CPU time in place of the clock's.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import qconvert
from qconvert import progress

# Of 6.2 and 24.6 million weights in their blocks.
SIZES = {
    "small": {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4},
    "large": {"hidden_size": 640, "intermediate_size": 1792, "num_hidden_layers": 6},
}
CASES: dict[str, dict[str, Any]] = {
    "refine": {"scheme": "nvfp4", "method": "refine"},
    "calibrate": {"scheme": "fp8-dynamic"},
}
COMMON: dict[str, Any] = {"target": "sm120", "device": "cpu", "samples": 8, "seq_len": 256}


def write_model(folder: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    size = SIZES[folder.name]
    heads = {"num_attention_heads": size["hidden_size"] // 64, "head_dim": 64}
    tiny.make_model(folder, "mistral", sliding_window=None, vocab_size=2048, **size, **heads)
    qconvert.plan(folder, **COMMON)  # so that no run pays for the layout


def run(model: Path, case: str, by_cpu_time: bool) -> None:
    """Prints the seconds that were planned, and those that it took."""
    if by_cpu_time:
        progress.clock = time.process_time
    options = COMMON | CASES[case]
    plan = qconvert.plan(model, **options).plan
    assert plan
    started = progress.clock()
    report = qconvert.quantize(model, output=f"{model}-{case}", **options)
    assert report.verdict == "pass"
    print(json.dumps([plan["time"]["seconds"], progress.clock() - started]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--model", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.model:
        return run(args.work / args.model, args.cases[0], args.cpu_time)
    args.work.mkdir(parents=True)
    for case in args.cases:
        os.environ["QCONVERT_CACHE"] = f"{args.work}/cache-{case}"
        for name in SIZES:
            write_model(args.work / name)
            line = [sys.executable, "-m", "scripts.bench_time_left", args.work, case]
            line += ["--model", name, *["--cpu-time"] * args.cpu_time]
            planned, taken = json.loads(subprocess.check_output(line))
            told = f"planned {planned:.0f} s ({planned / taken:.2f})" if planned else "no plan"
            print(f"{case}, {name} model: took {taken:.0f} s, {told}", flush=True)


if __name__ == "__main__":
    main()
