"""Run vllm_probe.py under a Python that has vLLM, and say what it should find."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.sample import Sample
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.contents import Contents, is_plain, read_contents
from qconvert.models.layout import Linear
from qconvert.models.names import split_block_name
from qconvert.planning.source_model import read_original
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import AS_INTENDED, Weights, stored_weights
from qconvert.servers.vllm.modules import served_module

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # even in eager mode, each job would compile its sampler
}


@dataclass(frozen=True)
class Job:
    """A request has a `prompt`, or a `question` and perhaps the path of an `image`.

    It may set `max_tokens`, and `prompt_logprobs`: 0 for the prompt's own tokens, -1 for all.
    With a `pooling_task` it gets states, and with a `sound` and `tokens` the next one's logprobs.
    """

    checkpoint: Path
    requests: list[dict[str, Any]]
    settings: dict[str, Any] = field(default_factory=dict)


def result_file(job: Job, work: Path) -> Path:
    return work / f"{job.checkpoint.name}.vllm.json"


def ask_vllm(
    python: str, jobs: Sequence[Job], work: Path, as_installed: bool = False
) -> list[dict[str, Any]]:
    """One result for each job. It has an `error` if vLLM failed; its log is then in `work`.

    `as_installed` leaves out the stand-ins for what a CPU build lacks.
    """
    listed = [
        {
            "checkpoint": str(job.checkpoint),
            "requests": job.requests,
            "settings": job.settings,
            "result": str(result_file(job, work)),
            "log": str(work / f"{job.checkpoint.name}.vllm.log"),
        }
        for job in jobs
    ]
    results = [Path(str(job["result"])) for job in listed]
    for result in results:
        result.unlink(missing_ok=True)
    (work / "jobs.json").write_text(json.dumps(listed), encoding="utf-8")
    line = [python, str(Path(__file__).with_name("vllm_probe.py")), str(work / "jobs.json")]
    line += ["--as-installed"] * as_installed
    ended = subprocess.run(line, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    if ended.returncode:
        sys.exit(f"vLLM does not start:\n{ended.stderr[-3000:]}")
    return [json.loads(result.read_text(encoding="utf-8")) for result in results]


def count_equal_kv_scales(folder: Path, served: dict[str, Any]) -> tuple[int, int]:
    """How many of the stored scales vLLM holds exactly, and how many are stored."""
    checkpoint = open_checkpoint(folder)
    equal = [
        served["kv_scales"].get(f"{place.layer}.{name[-7]}") == read_tensor(checkpoint, name).item()
        for name in checkpoint.specs
        if name.endswith((".q_scale", ".k_scale", ".v_scale")) and (place := split_block_name(name))
    ]
    return sum(equal), len(equal)


def run_here(folder: Path, samples: list[Sample]) -> tuple[Model, list[Tensor]]:
    """With qconvert's runtime: the model, and each sample's final hidden states."""
    checkpoint = open_checkpoint(folder)
    if "quantization_config" in checkpoint.config:
        read = read_contents(checkpoint)
        weights = stored_weights(read.checkpoint, read.layout, read.schemes, AS_INTENDED)
    else:
        weights = Weights(read_original(checkpoint)[0])
    model = Model(weights, torch.float32, Machine((torch.device("cpu"),)))
    return model, list(final_states(model, samples, "qconvert"))


def _is_unused(read: Contents, linear: Linear) -> bool:
    """vLLM does not build a tower's blocks after the one whose output LLaVA takes."""
    last = read.checkpoint.config.get("vision_feature_layer", -1)
    return linear.stack.is_tower and linear.layer > linear.stack.layers + last


def _place(name: str) -> str:
    """The block's number and the last name, which do not change between releases of vLLM."""
    words = name.split(".")
    return f"{next(filter(str.isdigit, words), '')}.{words[-1]}"


def compare_modules(folder: Path, served: dict[str, Any]) -> tuple[str, list[str]]:
    """What vLLM built quantized, and how that differs from the types of the tensors written."""
    read = read_contents(open_checkpoint(folder))
    firsts = {x.unit: x for x, *_ in read.layout.served_groups.values()}
    written = Counter[str]()
    for unit, linear in firsts.items():
        if not is_plain(read.checkpoint, linear.name) and not _is_unused(read, linear):
            name = (
                unit if linear.expert is not None else served_module(read.layout, linear.name).name
            )
            leaf = name.rpartition(".")[2]
            written[f"{linear.layer}.{leaf} as {read.schemes[linear.name].storage}"] += 1
    built = Counter(f"{_place(name)} as {x}" for name, x in served["quantized"].items())
    faults = [f"it did not build {x}" for x in written - built]
    faults += [f"it built {x}" for x in built - written]
    kinds = Counter(served["quantized"].values())
    return " and ".join(f"{count} {kind}" for kind, count in sorted(kinds.items())), faults
