"""Counts what `refine` asks of a GPU for Qwen3-30B-A3B's shapes, on the simulated device.

.venv/bin/python -m scripts.bench_operations WORK

The model has random weights and one block. Every count is multiplied by the real model's 48, though
the head, and the first trial of each kind of fold, come only once. So the totals are upper bounds.
The vocabulary is small, which changes no count. Nothing here runs on a GPU, and nothing is timed.
"""

import argparse
import json
import shutil
from pathlib import Path

import qconvert
from qconvert.checkpoint.output.destination import partial_of
from scripts.bench_scale.models import SHAPES, write_model
from scripts.simulated import backend
from scripts.simulated.counts import COUNTS

BLOCKS, VOCABULARY = 48, 1024
_WIDTHS = "hidden_size", "moe_intermediate_size"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--scheme", default="nvfp4")
    parser.add_argument("--target", default="sm100")
    parser.add_argument("--gib", type=int, default=80, help="the device's memory; the CPU holds it")
    parser.add_argument(
        "--narrow", type=int, default=1, help="divides the widths, for a quick look"
    )
    parser.add_argument("--lines", type=int, default=10, help="how many of the costliest to show")
    args = parser.parse_args()
    model, output = args.work / f"a3b-1-{args.narrow}", args.work / "refined"
    if not (model / "config.json").exists():
        sizes = {key: SHAPES["a3b"][key] // args.narrow for key in _WIDTHS}
        heads = max(4, SHAPES["a3b"]["num_attention_heads"] // args.narrow)
        write_model(model, "a3b-1", **sizes, num_attention_heads=heads, vocab_size=VOCABULARY)
    backend.MEMORY = args.gib << 30
    backend.install()
    for earlier in (output, partial_of(output)):  # a run that resumed would count too few
        shutil.rmtree(earlier, ignore_errors=True)
    options = {"scheme": args.scheme, "target": args.target, "method": "refine"}
    qconvert.quantize(model, output=output, device="sim:0", no_verify=True, **options)
    counts = COUNTS.as_dict()
    (args.work / "counts.json").write_text(json.dumps(counts, indent=1))
    print(f"On {backend.NAME}:")
    for kind, lines in COUNTS.by_line.items():
        print(f"{kind}: {lines.total():,} for a block, {BLOCKS * lines.total():,} for {BLOCKS}")
    print(f"peak: {counts['peak_bytes'] / 2**30:.1f} GiB, {counts['peak_workspaces']} workspaces")
    for line, count in COUNTS.by_line["operations"].most_common(args.lines):
        print(f"{count:>9,} {line}")


if __name__ == "__main__":
    main()
