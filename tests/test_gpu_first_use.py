"""What must happen before a GPU is first used, and what is said if it cannot be. All stand-ins."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny
import torch
from runs import recipe

import qconvert
from qconvert.batch import worker
from qconvert.checks.self_test import kernel_choice
from qconvert.errors import explain
from qconvert.kernels import devices, readiness

pytest_plugins = ["runs"]

SMALL = {"samples": 2, "seq_len": 16}


@pytest.fixture
def events(monkeypatch, checkpoint_of):
    """In order: each matrix that the self-test is given, and "work" for each attention."""
    checkpoint_of(kv_cache="none")
    seen = []
    cases, attend = kernel_choice._rank_cases, torch.nn.functional.scaled_dot_product_attention

    def tested(*args):
        seen.extend(found := cases(*args))
        return found

    def working(*args, **options):
        seen.append("work")
        return attend(*args, **options)

    monkeypatch.setattr(kernel_choice, "is_target_hardware", lambda *_: True)
    monkeypatch.setattr(kernel_choice, "_rank_cases", tested)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", working)
    return seen


@pytest.mark.parametrize("case", ["padded", "mixed", "repair", "verify"])
def test_every_shape_is_tested_before_the_work(case, events, model_of, checkpoint_of, tmp_path):
    """Later, a GPU in exclusive mode would admit no child process."""
    options, made = {"target": "sm120", "output": tmp_path / "out"}, checkpoint_of(kv_cache="none")
    if case == "padded":
        options |= {"scheme": "fp8-block", "target": "h100", "tp": 2}
        report = qconvert.quantize(model_of(intermediate_size=384), **options, **SMALL)
        assert report.plan["padding"]
    elif case == "mixed":
        assert len(qconvert.quantize(model_of(), max_size="400kB", **options, **SMALL).schemes) > 1
    elif case == "repair":
        qconvert.repair(made, kv_cache="fp8", tp=2, no_reference=True, **options, **SMALL)
    else:
        qconvert.verify(made, no_reference=True, **SMALL)
    first = events.index("work")
    assert set(events[first:]) - {"work"} <= set(events[:first]) != set()


def test_run_refuses_a_failed_self_test_before_the_work(events, here, model_of, tmp_path):
    """The CPU's kernels stand in for those that did not pass."""
    path = recipe(tmp_path, f"{{model: {model_of()}, target: sm120, require_native: true}}")
    (job,) = qconvert.run(path, output=tmp_path / "runs").jobs
    assert "the run would be emulation" in tiny.by_code(job.report)["job-error"].message
    assert events and "work" not in events


@pytest.mark.parametrize(("holds_gpu", "processes"), [(False, 1), (True, 2)])
def test_run_ends_a_process_that_has_used_the_gpu(holds_gpu, processes, monkeypatch):
    script = f"""
import json, os, sys
for _ in sys.stdin:
    report = {{"findings": [], "checkpoint": str(os.getpid())}}
    print(json.dumps({{"report": report, "holds_gpu": {holds_gpu}}}), flush=True)
"""

    def start(command, **options):
        return subprocess.Popen([sys.executable, "-c", script], **options)

    monkeypatch.setattr(worker, "subprocess", SimpleNamespace(Popen=start, PIPE=subprocess.PIPE))
    step = worker.Step("job", "verify", "folder", None, {})
    with worker.local_worker() as perform:
        assert len({perform(step).checkpoint for _ in range(2)}) == processes


@pytest.mark.parametrize(("script", "is_there"), [("echo RTX 4090", True), ("exit 9", False)])
def test_a_gpu_that_only_nvidia_smi_shows(script, is_there, tmp_path, monkeypatch):
    """WSL has no /dev/nvidia0."""
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in readiness._HIDING:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(readiness, "_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(qconvert.QconvertError) as refusal:
        devices.parse_devices("cuda")
    assert ("has an NVIDIA GPU" in refusal.value.message) == is_there


@pytest.mark.parametrize("compiler", [None, "/bin/false"])
def test_tritons_own_error_for_missing_build_tools(compiler, tmp_path, monkeypatch):
    """Other libraries launch Triton kernels too, outside the self-test."""
    build = pytest.importorskip("triton.runtime.build")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    with pytest.raises((RuntimeError, subprocess.CalledProcessError)) as failure:
        build.compile_module_from_src("", "cuda_utils")
    assert "gcc python3-dev" in explain(failure.value).hint
