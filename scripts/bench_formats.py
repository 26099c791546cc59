"""The CPU time of a whole `verify` in each scheme, beside the first one's in the same run.

.venv/bin/python scripts/bench_formats.py WORK [--schemes nvfp4a16 w4a16-g64 ...] [VERIFY'S FLAGS]

A first run is not timed. It puts the reference's results in the cache, which all the others use.
"""

import argparse
import resource
import subprocess
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ["nvfp4a16", "w4a16-g64", "w4a16-g32-asym", "w8a16-g64", "mxfp4a16"]
SCHEMES += ["nvfp4", "mxfp4", "mxfp8"]
# On this GPU each scheme rounds its inputs as it is meant to.
TARGET = ("--target", "sm100")
NEAREST = ("--method", "nearest", "--kv-cache", "none", "--no-verify")


def cpu_seconds(*line: str) -> float:
    """In user and system mode, on all threads."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    ended = subprocess.run(
        [sys.executable, "-m", "qconvert", *line], capture_output=True, text=True
    )
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr[-3000:])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("work", type=Path, help="keeps the checkpoints for the next run")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    args, flags = parser.parse_known_args()

    def verify(scheme: str) -> float:
        if not (folder := args.work / scheme).exists():
            cpu_seconds(
                "quantize", args.model, "-o", str(folder), "--scheme", scheme, *TARGET, *NEAREST
            )
        return cpu_seconds("verify", str(folder), "--device", "cpu", *TARGET, *flags)

    verify(args.schemes[0])
    seconds = []
    for scheme in args.schemes:
        seconds.append(verify(scheme))
        print(f"{scheme:20} {seconds[-1]:6.1f} s {seconds[-1] / seconds[0]:5.2f}", flush=True)


if __name__ == "__main__":
    main()
