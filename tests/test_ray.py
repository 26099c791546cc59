"""`run --ray` on a real cluster of two nodes, all on loopback."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qconvert
from qconvert.batch.steps import Step

ray = pytest.importorskip("ray")

RECIPE = """
model: {model}
method: refine
samples: 4
seq_len: 64
verify: {{samples: 2, seq_len: 32}}
jobs: [{{scheme: nvfp4, target: sm120}}, {{scheme: int8, target: sm90}}]
"""
# In a process of its own, since Ray reads its settings when it is imported.
CLUSTER = """
import sys
from ray.cluster_utils import Cluster

small = {"num_cpus": 1, "object_store_memory": 100 << 20}
cluster = Cluster(True, head_node_args={"include_dashboard": False, **small})
second = cluster.add_node(**small)
cluster.wait_for_nodes()
print("ready", cluster.address, second.node_id[:8], flush=True)
for line in sys.stdin:
    cluster.remove_node(second, allow_graceful=False)
cluster.shutdown()
"""


@pytest.fixture
def loopback(tmp_path):
    # Without this file, Ray's head asks the clouds' metadata addresses where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return os.environ | {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(Path(qconvert.__file__).parent.parent),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so it listens on 127.0.0.1
        "RAY_DEDUP_LOGS": "0",
    }


def wait_for(find, what):
    deadline = time.monotonic() + 300
    while not (found := find()):
        assert time.monotonic() < deadline, f"no {what}"
        time.sleep(0.02)
    return found


def test_a_node_dies_in_mid_job_and_the_results_are_the_local_ones(model_of, tmp_path, loopback):
    path, log = tmp_path / "recipe.yaml", tmp_path / "log"
    path.write_text(RECIPE.format(model=model_of(num_hidden_layers=12)))
    pipes = {"stdout": subprocess.PIPE, "text": True, "env": loopback}
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, **pipes
    ) as cluster:
        _, address, second = next(x for x in cluster.stdout if x.startswith("ready")).split()
        line = [sys.executable, "-m", "qconvert", "run", path, "-o", tmp_path / "ray", "--json"]
        with log.open("w") as file:
            run = subprocess.Popen([*line, "--ray", address], stderr=file, **pipes)
        try:
            on_second = rf"(\S+): quantize on node {second}"
            job = wait_for(lambda: re.search(on_second, log.read_text()), "job on the node")[1]
            wait_for(
                lambda: list(tmp_path.glob(f"ray/{job}*.partial/*/notes/*/bookmark*s")), "work"
            )
            print("kill", file=cluster.stdin, flush=True)
            spread = json.loads(run.communicate(timeout=600)[0])
        finally:
            run.kill()
    assert f"{job}: its worker was lost" in log.read_text() and "Resuming from" in log.read_text()
    assert (run.returncode, spread["verdict"]) == (0, "pass")

    local = subprocess.run(
        [*line[:-2], tmp_path / "local", "--json"],
        **pipes | {"env": loopback | {"OMP_NUM_THREADS": "1"}},
    )
    for ours, theirs in zip(spread["jobs"], json.loads(local.stdout)["jobs"], strict=True):
        assert ours["report"]["metrics"] == theirs["report"]["metrics"]
        shards = (Path(x["output"], "model.safetensors").read_bytes() for x in (ours, theirs))
        assert len(set(shards)) == 1


@pytest.mark.parametrize(
    ("kind", "target", "device", "expected"),
    [
        ("verify written", "sm120", "auto", (["blackwell"], 1)),
        ("verify", "sm90", "cuda:0,cuda:1", (["hopper"], 2)),
        ("verify", "gfx942", "auto", (["hopper", "blackwell"], 1)),
        ("quantize", None, "auto", (["hopper", "blackwell"], 1)),
        ("verify", "sm120", "cpu", (["plain", "hopper", "blackwell"], 0)),
    ],
)
def test_a_verification_goes_to_the_targets_gpu_if_there_is_one(kind, target, device, expected):
    from qconvert.batch.cluster import Node, _named_target, choose_nodes

    hopper = _named_target({"CPU": 8, "accelerator_type:H100": 1})
    nodes = [
        Node("plain", 8, 0, None),
        Node("hopper", 8, 2, hopper),
        Node("blackwell", 8, 1, "sm120"),
    ]
    chosen, gpus = choose_nodes(nodes, Step("job", kind, "", target, {"device": device}))
    assert ([node.id for node in chosen], gpus) == expected
    assert _named_target({"accelerator_type:AMD-Instinct-MI300X-OAM": 1}) == "gfx942"
    assert _named_target({"accelerator_type:RTX": 1}) is None


def test_an_address_without_a_port_is_refused_at_once(model_of, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE.format(model=model_of()))
    with pytest.raises(qconvert.QconvertError, match="names no host and port"):
        qconvert.run(tmp_path / "recipe.yaml", output=tmp_path / "runs", ray="cluster")


@pytest.mark.parametrize(
    ("arguments", "gpus", "expected"),
    [({}, 1, "cuda:0"), ({"device": "cuda:2,cuda:5"}, 2, "cuda:0,cuda:1"), ({}, 0, None)],
)
def test_a_step_names_the_gpus_that_it_has_booked(arguments, gpus, expected):
    from qconvert.batch.cluster import on_booked

    step = on_booked(Step("job", "verify", "", None, arguments), gpus)
    assert step.arguments.get("device") == expected
