"""Times `refine` alone and with `--ray local`, one thread to a process, and compares the bytes.

.venv/bin/python -m scripts.bench_workers WORK --calibration TEXT.jsonl

The times are those of whole commands, so they hold Ray's start. Run nothing else beside it.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from scripts.check_kills import contents


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", help="by default the bundled rows")
    args = parser.parse_args()
    options = ["--kv-cache", "none", "--samples", "32"]  # as in the benchmark of accuracy
    options += ["--calibration", args.calibration] if args.calibration else []
    line = [sys.executable, "-m", "qconvert", "quantize", args.model, "--target", "sm120"]
    line += ["--scheme", "nvfp4", "--method", "refine", "--no-verify", "--overwrite", *options]
    seconds = {}
    for name, more in (("workers", ["--ray", "local"]), ("alone", [])):
        started, whole = time.monotonic(), [*line, "-o", str(args.work / name), *more]
        subprocess.run(whole, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        seconds[name] = time.monotonic() - started
    share = seconds["workers"] / seconds["alone"]
    print(
        f"One process: {seconds['alone']:.0f} s. Workers: {seconds['workers']:.0f} s ({share:.2f})"
    )
    if contents(args.work / "alone") != contents(args.work / "workers"):
        sys.exit("The bytes differ")
    print("The bytes are the same")


if __name__ == "__main__":
    main()
