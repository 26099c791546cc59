"""Speed and memory on large random models, beside `cp`, llm-compressor and plain transformers.

.venv/bin/python -m scripts.bench_scale WORK disk|passes|memory MODEL...

A MODEL is `dense-LAYERS`, `half-LAYERS` or `moe-LAYERS`. It is written to WORK, and stays there.
Every figure is of a whole process. Linux only.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

GIB = 1 << 30
QCONVERT = [sys.executable, "-m", "qconvert"]
NO_DATA = ["--method", "nearest", "--kv-cache", "none"]
PRESETS = {
    "fp8-dynamic": "FP8_DYNAMIC",
    "int8": "W8A8",
    "nvfp4a16": "NVFP4A16",
    "w4a16": "W4A16",
    "w4a16-asym": "W4A16_ASYM",
    "mxfp4a16": "MXFP4A16",
}
STEPS = {
    "no-data": ["--scheme", "fp8-dynamic", *NO_DATA],
    "refine": ["--scheme", "nvfp4", "--method", "refine"],
    "calibrated": ["--scheme", "nvfp4", "--method", "nearest"],
}
CALIBRATION_PASSES = {"calibration": 1}
# Each model reads and replies. Blame runs the checkpoint and its RTN copy, and the loss is traced
# in three ways.
VERIFY_PASSES = {"evaluation": 2, "generation": 2, "blame": 2, "tracing": 3}


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak: int
    out: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.0f} of CPU), {self.peak / GIB:.2f} GiB"


def measure(*line: str | Path, cap: float | None = None, cache: Path | None = None) -> Run:
    """`cap` is in GiB, for all that the process allocates."""

    def limit() -> None:
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (int(cap * GIB), int(cap * GIB)))

    env = os.environ | ({"QCONVERT_CACHE": str(cache)} if cache else {"QCONVERT_CACHE_GB": "0"})
    os.sync()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.monotonic()
        process = subprocess.Popen(line, stdout=out, stderr=err, env=env, preexec_fn=limit)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        out.seek(0), err.seek(0)
        if status:
            sys.exit(f"{line} failed:\n{out.read()[:3000]}\n{err.read()[-3000:]}")
        return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10, out.read())


def quantize(
    model: Path, output: Path, *options: str, cap: float | None = None, cache: Path | None = None
) -> Run:
    shutil.rmtree(output, ignore_errors=True)
    target = "sm90" if "int8" in options else "sm120"
    flags = "--target", target, "--no-verify", "--json", *options
    return measure(*QCONVERT, "quantize", model, "-o", output, *flags, cap=cap, cache=cache)


def disk(model: Path, output: Path, args: argparse.Namespace) -> None:
    def copy(command: str) -> Run:
        shutil.rmtree(output, ignore_errors=True)
        return measure("sh", "-c", command, model, output)

    copying = 'cp -r --reflink=never "$0" "$1"'
    copies = [copy(copying) for _ in range(3)] + [copy(f"{copying} && sync")]
    copied = min(copies, key=lambda run: run.seconds)
    print(f"  cp -r, the last with sync: {'; '.join(map(str, copies))}", flush=True)
    for scheme, preset in ((x, PRESETS[x]) for x in args.schemes):
        cache = output.with_name(f"cache-{scheme}")  # the first run puts the model's layout there
        runs = [
            quantize(model, output, "--scheme", scheme, *NO_DATA, cache=cache) for _ in range(3)
        ]
        ours = min(runs, key=lambda run: run.seconds)
        print(f"  {scheme}: {ours}; {ours.seconds / copied.seconds:.2f} of cp's time", flush=True)
        print(f"    with an empty cache: {runs[0]}", flush=True)
        if not args.no_peer:
            shutil.rmtree(output)
            script = Path(__file__).parents[1] / "llmcompressor_quantize.py"
            theirs = measure(sys.executable, script, model, output, "--scheme", preset)
            print(f"    peer: {theirs}; {theirs.seconds / ours.seconds:.1f} times ours", flush=True)


def passes(model: Path, output: Path, args: argparse.Namespace) -> None:
    needs = {"calibrated": CALIBRATION_PASSES, "verify": VERIFY_PASSES}
    names = [name for step in needs if step in args.steps for name in needs[step]]
    run = measure(sys.executable, "-m", "scripts.bench_scale.plain", model, args.samples, *names)
    plain = json.loads(run.out)
    parts = (
        f"{name} {wall:.1f} s ({cpu:.1f} of CPU)" for name, (wall, cpu) in plain["parts"].items()
    )
    print(f"  transformers in {plain['dtype']}: {', '.join(parts)}", flush=True)

    def show(label: str, ours: Run, counts: dict[str, int]) -> None:
        wall, cpu = (sum(n * plain["parts"][x][at] for x, n in counts.items()) for at in (0, 1))
        ratios = f"{ours.seconds / wall:.2f} times its passes' {wall:.1f} s"
        print(f"  {label}: {ours}; {ratios}, {ours.cpu_seconds / cpu:.2f} in CPU time", flush=True)

    nearest = "--method", "nearest", "--samples", args.samples
    if "calibrated" in args.steps:
        for scheme in ("nvfp4", "fp8-dynamic"):
            show(scheme, quantize(model, output, "--scheme", scheme, *nearest), CALIBRATION_PASSES)
    else:
        quantize(model, output, "--scheme", "fp8-dynamic", *nearest)
    with tempfile.TemporaryDirectory() as cache:
        for label in ("verify", "verify again") if "verify" in args.steps else ():
            show(label, measure(*QCONVERT, "verify", output, cache=Path(cache)), VERIFY_PASSES)


def memory(model: Path, output: Path, args: argparse.Namespace) -> None:
    data = "--samples", args.samples, "--seq-len", args.seq_len
    for step in args.steps:
        if step == "verify":  # of the last output
            print(f"  verify: {measure(*QCONVERT, step, output, *data, cap=args.cap)}", flush=True)
            continue
        ours = quantize(model, output, *STEPS[step], *data, cap=args.cap)
        plan = json.loads(ours.out)["plan"]["needs"]
        written = sum(file.stat().st_size for file in output.iterdir())
        print(
            f"  {step}: {ours}, {written / 1e9:.2f} GB written; planned "
            f"{plan['memory'] / GIB:.2f} GiB and {plan['disk'] / 1e9:.2f} GB",
            flush=True,
        )


def main() -> None:
    parts = {"disk": disk, "passes": passes, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--schemes", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--samples", default="48")
    parser.add_argument("--seq-len", default="512")
    parser.add_argument(
        "--steps", nargs="+", choices=[*STEPS, "verify"], default=[*STEPS, "verify"]
    )
    parser.add_argument("--cap", type=float, help="GiB of memory that a process may allocate")
    args = parser.parse_args()
    for name in args.models:
        model = args.work / name
        if not (model / "config.json").exists():
            measure(sys.executable, "-m", "scripts.bench_scale.models", model, name)
        print(f"{name}: {sum(x.stat().st_size for x in model.iterdir()) / 1e9:.2f} GB", flush=True)
        with tempfile.TemporaryDirectory(dir=args.work) as scratch:
            parts[args.part](model, Path(scratch, "output"), args)


if __name__ == "__main__":
    main()
