"""`refine` beside llm-compressor's best recipes: KL and time.

.venv/bin/python -m scripts.bench_accuracy WORK --calibration TEXT.jsonl --evaluation TEXT.jsonl

Both tools calibrate on the same rows, run as whole processes on one thread, and are judged by
`verify` with a 16-bit KV cache, on the evaluation text and on text of other kinds. What WORK
already holds is not made again: remove a checkpoint's .json file to measure it anew.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.commands.quantize import model_name

from .by_llmcompressor import RECIPES
from .plot import plot_sizes
from .texts import KINDS, ROWS, write_texts

SAMPLES, SEQ_LEN = "32", "512"
# int8 has no kernel on sm120.
TARGETS = {"int8": "sm90"}
SETTINGS = {
    "refine": ["--method", "refine"],
    "refine-distill": ["--method", "refine", "--distill"],
    "auto": [],
    "auto-distill": ["--distill"],
}


def seconds_of(line: list[str]) -> float:
    """Of CPU time, which other work on the machine disturbs least."""
    before = os.times()
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    ended = subprocess.run([sys.executable, *line], capture_output=True, text=True, env=one_thread)
    if ended.returncode:
        sys.exit(ended.stdout[-3000:] + ended.stderr[-3000:])
    after = os.times()
    return sum(getattr(after, x) - getattr(before, x) for x in ("children_user", "children_system"))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        source = open_checkpoint(args.model)
        for shard in set(source.shard_of.values()):  # so that neither tool's time holds a download
            source.location.path(shard)
        self.model, self.calibration = str(source.fetch_side_files()), args.calibration
        self.work = args.work / model_name(args.model)
        self.work.mkdir(parents=True, exist_ok=True)
        self.texts = write_texts(self.work / "texts.jsonl", args.evaluation)

    def theirs(self, scheme: str, recipe: str) -> dict[str, Any]:
        folder = self.work / f"peer-{scheme}-{recipe}"
        script = str(Path(__file__).with_name("by_llmcompressor.py"))
        line = [script, self.model, str(folder), scheme, recipe]
        return self.measured(folder, scheme, [*line, self.calibration, SAMPLES, SEQ_LEN])

    def ours(
        self, scheme: str, max_size: str | None = None, setting: str = "refine"
    ) -> dict[str, Any]:
        folder = self.work / f"{setting}-{max_size or scheme}"
        line = ["-m", "qconvert", "quantize", self.model, "-o", str(folder), "--scheme", scheme]
        line += ["--target", TARGETS.get(scheme, "sm120"), *SETTINGS[setting], "--no-verify"]
        line += ["--kv-cache", "none", "--calibration", self.calibration, "--samples", SAMPLES]
        return self.measured(folder, scheme, line + (["--max-size", max_size] if max_size else []))

    def measured(self, folder: Path, scheme: str, line: list[str]) -> dict[str, Any]:
        kept = folder.with_name(f"{folder.name}.json")
        result = json.loads(kept.read_text()) if kept.exists() else {}
        if not result:
            shutil.rmtree(folder, ignore_errors=True)
            result["seconds"] = seconds_of(line)
        result["bytes"] = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        kept.write_text(json.dumps(result))
        if "verdict" not in result:
            result |= self.judged(folder, scheme)
            kept.write_text(json.dumps(result))
        return result

    def judged(self, folder: Path, scheme: str) -> dict[str, Any]:
        report = qconvert.verify(
            folder,
            reference=self.model,
            target=TARGETS.get(scheme, "sm120"),
            dtype="float32",
            data=self.texts,
            samples=len(KINDS) * ROWS,
            seq_len=int(SEQ_LEN),
        )
        errors = [f"{x.code}: {x.message}" for x in report.findings if x.severity == "error"]
        by_kind = {figures["name"]: figures for figures in report.breakdown["kinds"]}
        return by_kind | {"verdict": report.verdict, "errors": errors}


def show(label: str, result: dict[str, Any]) -> None:
    figures = (
        f"{x} KL {result[x]['kl_mean']:.4f}, top-1 {result[x]['top1_agreement']:.1%}" for x in KINDS
    )
    line = [result["verdict"], *figures, f"{result['seconds']:.0f} s", *result["errors"]]
    print(f"  {label:<20}{'; '.join(line)}", flush=True)


def compare(bench: Bench, scheme: str, wanted: list[str] | None, settings: list[str]) -> None:
    """On each kind of text, the bar is whichever of the peer's recipes does best there."""
    print(scheme)
    results = []
    for recipe in (x for x in RECIPES[scheme] if wanted is None or x in wanted):
        results.append(bench.theirs(scheme, recipe))
        show(recipe, results[-1])
    for setting in settings:
        show(setting, ours := bench.ours(scheme, setting=setting))
        for kind in KINDS if results else ():
            best = min(results, key=lambda result: result[kind]["kl_mean"])
            share = ours[kind]["kl_mean"] / best[kind]["kl_mean"]
            speed = ours["seconds"] / best["seconds"]
            print(
                f"  On {kind} text: {share:.2f} of the peer's best KL, in {speed:.2f} of its time"
            )


def trade_off(bench: Bench, sizes: list[str], plot: Path | None) -> None:
    small, large = bench.ours("nvfp4"), bench.ours("fp8-dynamic")
    mixes = [bench.ours("nvfp4", size) for size in sizes]
    for size, mixed in zip(sizes, mixes, strict=True):
        along = (mixed["bytes"] - small["bytes"]) / (large["bytes"] - small["bytes"])
        line = {x: (1 - along) * small[x]["kl_mean"] + along * large[x]["kl_mean"] for x in KINDS}
        shares = " and ".join(f"{mixed[x]['kl_mean'] / line[x]:.2f} on {x}" for x in line)
        print(f"--max-size {size}: of the KL on the straight line, {shares} text")
        show(f"{mixed['bytes'] / 1e6:.1f} MB", mixed)
    if plot:
        plot.write_text(plot_sizes([small, *mixes, large], KINDS), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", required=True, help="JSON Lines with a `text` column")
    parser.add_argument("--evaluation", required=True, type=Path)
    parser.add_argument("--schemes", nargs="*", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--recipes", nargs="*", help="the peer's, by name; by default, all")
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=["refine"])
    parser.add_argument("--sizes", nargs="*", default=[], help="between all-NVFP4 and all-fp8")
    parser.add_argument("--plot", type=Path, help="an SVG file of size against KL")
    args = parser.parse_args()
    bench = Bench(args)
    for scheme in args.schemes:
        compare(bench, scheme, args.recipes, args.settings)
    if args.sizes:
        trade_off(bench, args.sizes, args.plot)


if __name__ == "__main__":
    main()
