"""What an fp8 KV cache alone loses, without and with the folds that `refine` makes for it.

.venv/bin/python -m scripts.bench_cache WORK --evaluation TEXT.jsonl

The folds come from `refine`'s own backward pass on the bundled rows, which WORK keeps for another
run. No weight is rounded, so the KL is all the cache's. The cache's scales cover the evaluation
text itself, so that neither side is clipped.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import calibration_rows, evaluation_rows, read_rows
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.sample import Sample
from qconvert.calibration.tokens import load_tokenizer, tokenize
from qconvert.checkpoint.output.work import Work
from qconvert.checks.forward.metrics import score
from qconvert.commands.plan import decide
from qconvert.commands.quantize import model_name
from qconvert.formats.number_types import E4M3
from qconvert.methods.calibrate import Calibration, MethodContext
from qconvert.methods.refine.backward_pass import run_backward_pass
from qconvert.methods.refine.folds import Folds
from qconvert.options import PlanOptions
from qconvert.planning.plan import Plan
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states, scored_positions
from qconvert.runtime.weights import CacheRounding, Weights

from .bench_accuracy.texts import other_texts

CPU = Machine((torch.device("cpu"),))
PROBES, PROBE_TOKENS = 6, 192


def find_folds(plan: Plan, samples: list[Sample], folder: Path) -> Folds:
    work = Work(folder)
    for part in (work.notes, work.scratch):
        part.mkdir(parents=True, exist_ok=True)
    context = MethodContext(plan, samples, CPU, work, Calibration())
    return run_backward_pass(context, "study", lambda *_: {}).folds


def with_cache(plan: Plan, folds: Folds, ranges: Ranges) -> Model:
    """A fold at most doubles a value, and that much the scales' headroom holds."""

    def cache(attention: str) -> CacheRounding:
        points = [(attention, kind) for kind in plan.turned_kinds]
        return CacheRounding(E4M3, {x[1]: ranges.kv_scale(*x, folds.grid(*x)) for x in points})

    return Model(Weights(plan.source, cache=cache, fold=folds.apply), torch.float32, CPU)


def losses(plan: Plan, folds: Folds, samples: list[Sample]) -> Iterator[torch.Tensor]:
    """For each sample, each token's KL without the folds, and below it with them."""
    reference = Model(Weights(plan.source), torch.float32, CPU, ranges := Ranges())
    states = [list(final_states(reference, samples, "The reference"))]
    for label, own in (("Without folds", Folds()), ("With folds", folds)):
        states.append(list(final_states(with_cache(plan, own, ranges), samples, label)))
    for sample, *finals in zip(samples, *states, strict=True):
        pieces = []
        for positions, following in scored_positions(sample):
            expected, *found = (reference.logits(x[positions]) for x in finals)
            pieces.append(torch.stack([score(x, expected, following)["kl"] for x in found]))
        yield torch.cat(pieces, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--evaluation", required=True, type=Path)
    parser.add_argument("--samples", type=int, default=12, help="for calibration")
    parser.add_argument("--seq-len", type=int, default=512, help="for calibration")
    parser.add_argument("--rows", type=int, default=2, help="of each kind of evaluation text")
    parser.add_argument("--length", type=int, default=512, help="of those rows")
    args = parser.parse_args()
    settings: dict[str, Any] = {"scheme": "fp8-dynamic", "method": "refine", "kv_cache": "fp8"}
    plan = decide(PlanOptions(args.model, target=args.target, **settings))
    tokenizer = load_tokenizer(plan.source, False)

    def tokens(rows: list[Row], count: int, length: int) -> list[Sample]:
        return tokenize(rows, tokenizer, plan.source, count, length)

    name = f"{model_name(args.model)}-{args.target}-{args.samples}x{args.seq_len}"
    calibration = tokens(calibration_rows(None, None), args.samples, args.seq_len)
    folds = find_folds(plan, calibration, args.work / name)
    texts = {
        "probes": tokens(evaluation_rows(None, None), PROBES, PROBE_TOKENS),
        "evaluation": tokens(read_rows(args.evaluation, args.rows), args.rows, args.length),
        "other": tokens([Row(text=x) for x in other_texts()], args.rows, args.length),
    }
    kinds = [kind for kind, samples in texts.items() for _ in samples]
    found = losses(plan, folds, [x for samples in texts.values() for x in samples])
    groups = defaultdict(list)
    for kind, own in zip(kinds, found, strict=True):
        groups[kind].append(own)
        groups["all"].append(own)
        groups["past the calibration's length"].append(own[:, args.seq_len :])
    print(f"{name}, rounding {', '.join(plan.turned_kinds)}")
    for label, parts in groups.items():
        if count := sum(x.shape[1] for x in parts):
            plain, folded = torch.cat(parts, 1).mean(1).tolist()
            figures = f"KL {plain:.5f} without, {folded:.5f} with ({folded / plain:.2f})"
            print(f"  {label}, {count:,} tokens: {figures}")


if __name__ == "__main__":
    main()
