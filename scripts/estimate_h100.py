"""Estimates time and GPU memory on 1 and 8 H100s from counts. It runs no model, and needs no GPU.

.venv/bin/python -m scripts.estimate_h100 [--counts]

The counts and the H100's speeds are those of qconvert/planning/timing. This adds what workers share
and what they must do in turn, as qconvert/runtime/spread/workers.py has it.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig

from qconvert.checkpoint.header import build_header
from qconvert.commands.plan import decide
from qconvert.options import QuantizeOptions
from qconvert.planning.method import BACKWARD_LENGTH, backward_tokens
from qconvert.planning.plan import Plan
from qconvert.planning.timing.counts import H100, Counts
from qconvert.planning.timing.passes import Matrix, Shapes, Text, batch_of, shapes_of, solving_bytes
from qconvert.planning.timing.stages import Stage, planned_text, stages_of
from scripts.bench_plan import DEEPSEEK_V3
from scripts.bench_scale.models import SHAPES, specs_of

_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
_LLAMA = SHAPES["dense"] | {"architectures": ["LlamaForCausalLM"], "hidden_size": 4096}
_QWEN = SHAPES["moe"] | {"architectures": ["Qwen3MoeForCausalLM"], "hidden_size": 4096}
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": _LLAMA | {"num_hidden_layers": 32},
    "Llama-3-70B": _LLAMA | _70B | {"num_hidden_layers": 80},
    "Qwen3-235B-A22B": _QWEN | {"num_hidden_layers": 94, "head_dim": 128},
    "DeepSeek-V3": DEEPSEEK_V3 | {"num_nextn_predict_layers": 0, "num_key_value_heads": 128},
}
GPUS = (1, 8)

_GIB = 1 << 30
_CONTEXT_BYTES = _GIB  # CUDA's own, and the libraries' workspaces, in each process
_EXPERT_GROUP_BYTES = H100.batch_bytes // 4
_SECONDS_TO_START = 30  # for the imports, and as much again for Ray
_THROUGH_RAY = 1e9  # bytes a second, from one process's GPU to another's
_IN_SHARES = ("keys", "calibrate", "study forward")  # the samples are split, but not for experts
_PIPELINED = ("study", "refine")


class Case(NamedTuple):
    """With `hides_disk`, reading ahead keeps the device from waiting for the disk."""

    launch_seconds: float
    hides_disk: bool

    def seconds(self, counts: Counts) -> float:
        device = replace(H100, speeds=replace(H100.speeds, operations=1 / self.launch_seconds))
        disk, rest = counts.disk / H100.speeds.disk, device.seconds(replace(counts, disk=0))
        return max(disk, rest) if self.hides_disk else disk + rest


CASES = Case(5e-6, hides_disk=True), Case(10e-6, hides_disk=False)


def write_headers(folder: Path, settings: dict[str, Any]) -> Path:
    """In bf16. The file is sparse, and holds no data."""
    config = AutoConfig.for_model(**settings, dtype="bfloat16", max_position_embeddings=8192)
    config.save_pretrained(folder)
    header, entries = build_header(specs_of(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(x.spec.nbytes for x in entries.values()))
    return folder


def stage_seconds(stage: Stage, plan: Plan, text: Text, gpus: int, case: Case) -> float:
    counts, shapes = stage.counts + stage.spread, shapes_of(plan)
    if gpus == 1 or stage.name not in (*_IN_SHARES, *_PIPELINED):
        return case.seconds(counts)
    tokens = backward_tokens(text.tokens) if "study" in stage.name else text.tokens
    tokens = 4 * tokens // text.samples if stage.name == "keys" else tokens
    # Each block's inputs go to a worker, and its outputs come back. Gradients are in fp32.
    each = {"study forward": 8, "study": 10}.get(stage.name, 4)
    sent = each * tokens * shapes.hidden * shapes.layers / _THROUGH_RAY
    if stage.name in _IN_SHARES:
        shares = 1 if plan.layout.experts else min(gpus, 4 if stage.name == "keys" else gpus)
        # Every worker loads the whole block.
        own = replace(counts * (1 / shares), moved=counts.moved, disk=counts.disk)
        return sent + case.seconds(own)
    serial, spread = sent + case.seconds(stage.counts), case.seconds(stage.spread)
    # The user's process takes in all the results, between the steps that it starts.
    results = stage.spread.disk / _THROUGH_RAY
    return max(serial + results, (serial + spread) / gpus) + spread / shapes.layers


def verifying_seconds(stages: Sequence[Stage], plan: Plan, case: Case) -> float:
    """On workers. The comparison, each of the passes beside it, and generation run at once."""
    check, compare, judge = stages
    # Without experts, the samples on which blocks are compared wait for the others.
    turns = 1 if plan.layout.experts else 2
    compared = replace(compare.counts, moved=turns * compare.counts.moved)
    at_once = compared, compare.spread * (1 / 4), judge.counts
    return case.seconds(check.counts) + max(map(case.seconds, at_once))


def time_range(stages: Sequence[Stage], plan: Plan, text: Text, gpus: int) -> str:
    def seconds(case: Case) -> float:
        if gpus > 1 and stages[-1].name == "judge":
            return verifying_seconds(stages, plan, case)
        return sum(stage_seconds(x, plan, text, gpus, case) for x in stages)

    low, high = (_SECONDS_TO_START * (1 + (gpus > 1)) + seconds(case) for case in CASES)
    return " to ".join(dict.fromkeys(f"{x / 60:.0f}" for x in (low, high))) + " min"


def _loaded(block: Shapes) -> float:
    """In 16 bits, and the largest matrix once more. Experts come in groups."""
    own = [2 * x.size for x in block.matrices.elements() if x.copies == 1]
    return sum(own) + max(own) + _EXPERT_GROUP_BYTES * any(x.copies > 1 for x in block.matrices)


def _paused(block: Shapes, tokens: int) -> float:
    return 6 * tokens * block.hidden * (1 + any(x.copies > 1 for x in block.matrices))


def calibrating_bytes(block: Shapes, text: Text) -> float:
    return _loaded(block) + _paused(block, text.tokens)


def refining_bytes(block: Shapes, text: Text) -> float:
    """The largest of the head's pass, the way back through a block, and its rounding."""
    matrices, back = [*block.matrices.elements()], backward_tokens(text.tokens)

    def graph(x: Matrix) -> float:
        at_once = BACKWARD_LENGTH if x.copies == 1 else min(back, H100.expert_tokens)
        return (x.rows + x.columns) * x.active * (2 * back + 8 * at_once)

    def hessian(x: Matrix) -> float:
        """The tokens themselves, until there are enough to add up."""
        tokens, enough = x.routed(text.tokens), max(2 * x.columns, 4096)
        return x.copies * x.columns * (2 * min(tokens, enough) + 4 * x.columns * (tokens > enough))

    summarizing = max(12 * x.routed(back) * (x.rows + x.columns) for x in matrices)
    going_back = _loaded(block) + sum(map(graph, matrices)) + summarizing + 8 * back * block.hidden
    solving = max(_loaded(block), *(batch_of(x, H100) * solving_bytes(x) for x in matrices))
    rounding = _paused(block, text.tokens) + sum(map(hessian, matrices)) + solving
    return max(4 * block.head + 2 * _paused(block, back), going_back, rounding)


def verifying_bytes(block: Shapes, _: Text) -> float:
    """Three forms of a block beside two heads, or else the blocks that generation keeps loaded."""
    fits = block.source_bytes < H100.resident_bytes
    resident = block.source_bytes if fits else min(block.output_bytes, H100.resident_bytes)
    return 4 * block.head + max(3 * _loaded(block), resident + _loaded(block))


def rows(name: str, model: Path, shows_counts: bool) -> Iterator[list[str]]:
    def planned(method: str) -> tuple[Plan, Text, list[Stage]]:
        given: dict[str, Any] = {"target": "sm90", "scheme": "nvfp4", "method": method, "tp": 1}
        options = QuantizeOptions(model=model, **given)
        plan, text = decide(options), planned_text(options)
        return plan, text, stages_of(plan, options, text, H100)

    (refined, text, stages), (nearest, _, plain) = planned("refine"), planned("nearest")
    steps = {
        "`refine`": (refined, stages[:-2], refining_bytes),
        "Calibration": (nearest, plain[:-2], calibrating_bytes),
        "`verify`": (refined, stages[-3:], verifying_bytes),
    }
    for step, (plan, own, held) in steps.items():
        if shows_counts:
            total = sum((x.counts + x.spread for x in own), Counts())
            yield [name, step, *(f"{x:.1e}" for x in vars(total).values())]
            continue
        blocks = [shapes_of(plan, x) for x in (0, plan.layout.decoder.layers - 1)]
        peak = _CONTEXT_BYTES + max(held(x, text) for x in blocks)
        # The first GPU has a worker beside the user's process, with copies of inputs and outputs.
        more = _CONTEXT_BYTES + 4 * text.tokens * blocks[0].hidden * (step != "`verify`")
        times = [time_range(own, plan, text, x) for x in GPUS]
        yield [name, step, *times, *(f"{x / _GIB:.0f}" for x in (peak, peak + more))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", action="store_true", help="print the counts instead")
    shows_counts = parser.parse_args().counts
    titles = ["1 H100", "8 H100s", "GiB on 1", "GiB on the fullest of 8"]
    titles = ["Shapes of", "Step", *(vars(Counts()) if shows_counts else titles)]
    print("An estimate from counts. No GPU has confirmed it.\n")
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, settings in MODELS.items():
        with tempfile.TemporaryDirectory() as work:
            for row in rows(name, write_headers(Path(work), settings), shows_counts):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
