"""Nearest rounding beside llm-compressor's: KL and time, measured in one run.

.venv/bin/python scripts/bench_nearest.py --calibration TEXT.jsonl --evaluation TEXT.jsonl

Both tools calibrate on the same rows, run as whole processes, and are judged by `verify`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import qconvert
from qconvert.checkpoint.read import open_checkpoint

# Our scheme, the peer's, and whether the KV cache is fp8.
CASES = (
    ("fp8-dynamic", "FP8_DYNAMIC", False),
    ("fp8-dynamic", "FP8_DYNAMIC", True),
    ("int8", "W8A8", False),
    ("nvfp4", "NVFP4", False),
    ("nvfp4a16", "NVFP4A16", False),
)


def seconds_of(line: list[str]) -> float:
    started = time.monotonic()
    ended = subprocess.run([sys.executable, *line], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr[-3000:])
    return time.monotonic() - started


def judge(checkpoint: Path, model: str, data: str) -> tuple[float, str]:
    report = qconvert.verify(
        checkpoint,
        reference=model,
        target="sm120",
        dtype="float32",
        data=data,
        samples=8,
        seq_len=512,
    )
    kl, top1 = report.metrics["kl_mean"], report.metrics["top1_agreement"]
    worst = max(x["error"] / x["yardstick"] for x in report.layers if x["yardstick"])
    return kl, f"{report.verdict}, KL {kl:.4f}, top-1 {top1:.1%}, worst block {worst:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", required=True, help="JSON Lines with a `text` column")
    parser.add_argument("--evaluation", required=True)
    args = parser.parse_args()
    source = open_checkpoint(args.model)
    for shard in set(source.shard_of.values()):  # so that neither tool's time holds a download
        source.location.path(shard)
    model = str(source.fetch_side_files())
    their_script = str(Path(__file__).with_name("llmcompressor_quantize.py"))

    for scheme, preset, fp8_cache in CASES:
        with tempfile.TemporaryDirectory() as work:
            ours, theirs = Path(work, "ours"), Path(work, "theirs")
            data = ["--calibration", args.calibration, "--samples", "32"]
            our_line = ["-m", "qconvert", "quantize", model, "-o", str(ours), "--scheme", scheme]
            our_line += [
                "--target",
                "sm120",
                "--no-verify",
                "--method=nearest",
                "--kv-cache",
                "fp8" if fp8_cache else "none",
            ]
            their_line = [their_script, model, str(theirs), "--scheme", preset]
            their_line += ["--kv-cache"] if fp8_cache else []
            our_time, their_time = seconds_of(our_line + data), seconds_of(their_line + data)
            (our_kl, our_text), (their_kl, their_text) = (
                judge(folder, model, args.evaluation) for folder in (ours, theirs)
            )
        print(
            f"{scheme}{' with an fp8 cache' * fp8_cache}: {our_kl / their_kl:.2f}x the peer's KL, "
            f"{our_time / their_time:.2f}x its time\n"
            f"  qconvert        {our_text}, {our_time:.0f} s\n"
            f"  llm-compressor  {their_text}, {their_time:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
