"""Run vllm_probe.py under a Python that has vLLM, and say what it should find."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.models.names import split_block_name

ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}


@dataclass(frozen=True)
class Job:
    """A request has a `prompt`, or a `question` and perhaps the path of an `image`.

    It may set `max_tokens`, and `prompt_logprobs`: 0 for the prompt's own tokens, -1 for all.
    """

    checkpoint: Path
    requests: list[dict[str, Any]]
    settings: dict[str, Any] = field(default_factory=dict)


def ask_vllm(python: str, jobs: Sequence[Job], work: Path) -> list[dict[str, Any]]:
    """One result for each job. It has an `error` if vLLM failed; its log is then in `work`."""
    listed = [
        {
            "checkpoint": str(job.checkpoint),
            "requests": job.requests,
            "settings": job.settings,
            "result": str(work / f"{job.checkpoint.name}.vllm.json"),
            "log": str(work / f"{job.checkpoint.name}.vllm.log"),
        }
        for job in jobs
    ]
    results = [Path(str(job["result"])) for job in listed]
    for result in results:  # stays if a kernel kills the process
        result.write_text(json.dumps({"error": "its process died"}), encoding="utf-8")
    (work / "jobs.json").write_text(json.dumps(listed), encoding="utf-8")
    line = [python, str(Path(__file__).with_name("vllm_probe.py")), str(work / "jobs.json")]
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
