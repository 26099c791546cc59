"""Times `compare` on three candidates against three `verify` processes, each with an empty cache.

It also checks that both give the same reports. The candidates are made once, and cheaply: their
quality does not change the time.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

SCHEMES = ("fp8-dynamic", "nvfp4", "w4a16-g64")
CHEAPLY = ("--method", "nearest", "--samples", "8", "--seq-len", "192", "--no-verify")


class Run(NamedTuple):
    result: dict[str, Any]
    cpu: float
    wall: float


def cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def cold(*words: str) -> Run:
    with tempfile.TemporaryDirectory() as cache:
        cpu, wall = cpu_seconds(), time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "qconvert", *words, "--json"],
            env=os.environ | {"QCONVERT_CACHE": cache},
            capture_output=True,
            check=False,
        )
        cpu, wall = cpu_seconds() - cpu, time.perf_counter() - wall
    if done.returncode not in (0, 1):
        sys.exit(done.stderr.decode())
    print(f"{' '.join(words)}: {cpu:.1f} s of CPU, {wall:.1f} s of wall time", flush=True)
    return Run(json.loads(done.stdout), cpu, wall)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder that holds the candidates, or gets them")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="sm120")
    parser.add_argument("--max-kl", default="0.1")
    given = parser.parse_args()
    paths = [str(given.work / scheme) for scheme in SCHEMES]
    for scheme, path in zip(SCHEMES, paths, strict=True):
        if not Path(path).exists():
            where = "--target", given.target, "--scheme", scheme, "-o", path
            cold("quantize", given.model, *where, *CHEAPLY)
    flags = "--reference", given.model, "--target", given.target, "--max-kl", given.max_kl
    # In the middle, so that a drift in the machine's speed falls on both sides.
    alone = [cold("verify", path, *flags) for path in paths[:2]]
    together = cold("compare", *paths, *flags)
    alone += [cold("verify", path, *flags) for path in paths[2:]]
    timeless = {"created": None}
    for path, own, report in zip(paths, alone, together.result["candidates"], strict=True):
        is_same = own.result | timeless == report | timeless
        kl = report["metrics"]["kl_mean"]
        print(f"{path}: {report['verdict']}, KL {kl:.4f}; the same report as alone: {is_same}")
    print(f"recommended: {together.result['recommended']}")
    cpu, wall = sum(x.cpu for x in alone), sum(x.wall for x in alone)
    print(
        f"compare over verify: {together.cpu / cpu:.3f} in CPU, {together.wall / wall:.3f} in wall"
    )


if __name__ == "__main__":
    main()
