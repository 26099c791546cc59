"""One job on several workers gives the bytes of one process."""

import io
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from marks import swept
from test_ray import wait_for
from test_resume import interrupt

import qconvert
from qconvert.commands import build, device
from qconvert.methods.refine import block_rounding
from qconvert.runtime.model import Machine
from scripts.check_kills import contents

cloudpickle = pytest.importorskip("ray.cloudpickle")

FAST = {"target": "sm120", "no_verify": True, **tiny.QUICK}
REFINE = {"scheme": "nvfp4", "method": "refine"}


def copied(value):
    torch.save(value, buffer := io.BytesIO(), cloudpickle)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


class Copies:
    """Workers in this process. As with Ray, each has its own model and shares no object."""

    hardware = ("copies",)

    def __init__(self, count):
        self.count, self.tasks = count, 0

    @contextmanager
    def sharing(self, make, here):
        states = [copied(make)(replace(here, workers=None)) for _ in range(self.count)]

        def start(task, *arguments):
            self.tasks += 1
            task, arguments = copied((task, arguments))
            with torch.no_grad():
                return iter(list(map(copied, task(states[self.tasks % self.count], *arguments))))

        yield start


@contextmanager
def on_copies(count):
    workers = Copies(count)

    @contextmanager
    def machine_for(options):
        yield Machine((torch.device("cpu"),), workers=workers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "machine_for", machine_for)
        yield
    assert workers.tasks


@pytest.mark.parametrize(
    ("name", "options"),
    swept(
        [
            ("qwen3_moe", REFINE),
            ("llama", {"scheme": "fp8-static"}),
            ("llama", {"scheme": "int8", "target": "sm90"}),
            ("mixtral", {"scheme": "nvfp4", "method": "nearest"}),
            ("qwen2_5_vl", {"scheme": "w4a16-g32", "method": "refine", "quantize_vision": True}),
            ("gemma4_text", {"scheme": "int8", "method": "refine", "target": "sm90"}),
            ("zamba2", {"scheme": "nvfp4a16"}),
            ("phi3", {"scheme": "nvfp4", "distill": True}),
        ],
        *("mixtral", "qwen2_5_vl", "gemma4_text", "zamba2", "phi3"),
    ),
)
def test_the_bytes_do_not_depend_on_the_workers(name, options, folder_of, tmp_path):
    alone = qconvert.quantize(folder_of(name), output=tmp_path / "alone", **FAST | options)
    with on_copies(3):
        spread = qconvert.quantize(folder_of(name), output=tmp_path / "spread", **FAST | options)
    assert tiny.read_tensors(tmp_path / "alone") and spread.findings == alone.findings
    for file in (tmp_path / "alone").glob("*.safetensors"):
        assert file.read_bytes() == (tmp_path / "spread" / file.name).read_bytes()


@pytest.mark.sweep
def test_work_goes_on_with_another_number_of_workers(model_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.checkpoint.output.write.SHARD_BYTES", 1)
    deep = model_of(num_hidden_layers=4)
    qconvert.quantize(deep, output=tmp_path / "whole", **FAST, **REFINE)
    with on_copies(2):
        interrupt(deep, tmp_path / "out", block_rounding, "round_parts", 14, **REFINE)
    qconvert.quantize(deep, output=tmp_path / "out", **FAST, **REFINE)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_ray_listens_on_loopback_and_a_killed_worker_changes_no_byte(model_of, tmp_path):
    model, log = model_of(num_hidden_layers=6), tmp_path / "log"
    line = [sys.executable, "-m", "qconvert", "quantize", model, "-o", tmp_path / "ray"]
    line += [f"--{key.replace('_', '-')}={x}" for key, x in (REFINE | tiny.QUICK).items()]
    line += ["--target=sm120", "--no-verify", "--ray=local"]
    own = {"PYTHONPATH": str(Path(qconvert.__file__).parent.parent)}
    own["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    with log.open("w") as file:
        run = psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=file, env=os.environ | own)

    def at_work():
        assert run.poll() is None, log.read_text()
        if any(tmp_path.glob("ray.partial/*/notes/*/bookmark*s")):
            family = (x for x in run.children(recursive=True) if x.is_running())
            return [x for x in family if re.match(r"ray::.*_work", x.name())]

    try:
        busy = wait_for(at_work, "worker")[0]
        processes = [run, *run.children(recursive=True)]
        busy.kill()
        ours = {x.pid for x in processes}
        listening = [x for x in psutil.net_connections() if x.status == "LISTEN" and x.pid in ours]
        assert run.wait(timeout=600) == 0, log.read_text()
    finally:
        if run.poll() is None:
            run.kill()
    assert listening and {x.laddr.ip for x in listening} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "Ray: 2 workers" in log.read_text()
    qconvert.quantize(model, output=tmp_path / "alone", **FAST, **REFINE)
    assert contents(tmp_path / "ray") == contents(tmp_path / "alone")


def test_all_of_no_gpus_is_the_cpu_and_needs_no_ray(model_of, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delattr(device, "joined")
    report = qconvert.quantize(model_of(), output=tmp_path / "out", device="all", **FAST)
    assert report.verdict == "pass"


def test_a_bad_address_is_refused_before_any_work(model_of, tmp_path):
    with pytest.raises(qconvert.QconvertError, match="names no host and port"):
        qconvert.quantize(model_of(), output=tmp_path / "out", ray="cluster", **FAST)
    assert not list(tmp_path.iterdir())
