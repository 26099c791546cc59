"""The walk of docs/nightly.md and the example workflows, on folders that a Trainer saved."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from qconvert import options
from qconvert.calibration.data.sources import default_evaluation_rows

pytest_plugins = ["runs"]

DOCS = Path(__file__).parent.parent / "docs"
PAGE = (DOCS / "nightly.md").read_text(encoding="utf-8")
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOBS = "support-fp8-dynamic-sm90", "support-fp8-dynamic-sm89"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


class ThreeNights(TrainerCallback):
    """It learns, is tuned gently, and then diverges."""

    def on_step_begin(self, args, state, control, optimizer, **others):
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 if state.global_step < 30 else 1e-4 if state.global_step < 40 else 1


@pytest.fixture(scope="module")
def training(model_of, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("training"), tiny.make_tokenizer()
    texts = (
        x.text or " ".join(y["content"] for y in x.messages) for x in default_evaluation_rows()
    )
    ids = torch.tensor(tokenizer.encode(" ".join(texts)))
    rows = [{"input_ids": x, "labels": x} for x in ids.split(48)[:-1]]
    settings = {"max_steps": 50, "save_steps": 10, "per_device_train_batch_size": 8}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    model = AutoModelForCausalLM.from_pretrained(model_of(), dtype=torch.float32)
    Trainer(model, arguments, train_dataset=rows, callbacks=[ThreeNights()]).train()
    return folder


def load(path):
    return json.loads(Path(path).read_text())


@pytest.mark.sweep
def test_two_sound_nights_are_served_and_a_diverged_one_is_not(
    training, model_of, here, command, monkeypatch
):
    monkeypatch.setattr(options, "CALIBRATION_SAMPLES", tiny.QUICK["samples"])
    monkeypatch.setattr(options, "DEFAULT_SEQ_LEN", tiny.QUICK["seq_len"])
    Path(BASE).parent.mkdir()
    Path(BASE).symlink_to(model_of())
    Path("training").symlink_to(training)
    Path("nightly.yaml").write_text(*blocks("yaml"))
    assert not list(training.glob("*/tokenizer*"))

    def night(block):
        (run, *arguments), (cp, *files) = map(shlex.split, block.splitlines())
        assert (run, cp) == ("qconvert", "cp")
        result = command(*arguments)
        shutil.copy(*files)  # even after a failure
        served = [tiny.snapshot(Path("served", job)) for job in JOBS]
        return result, load("served/summary.json")["jobs"], served

    one, two, three = blocks("bash")
    result, first, before = night(one)
    assert result.status == 0, result.out
    assert [x["steps"] for x in first] == [["quantize", "verify"], ["copy", "verify"]]
    result, second, served = night(two)
    assert result.status == 0 and served != before, result.out
    assert [(x["name"], x["baseline"]["compared"]) for x in second] == [(x, True) for x in JOBS]
    for _ in ("night three", "the same again, against night three"):
        result, third, after = night(three)
        assert result.status == 1 and after == served
        for job, sound in zip(third, second, strict=True):
            codes = {x["code"] for x in job["report"]["findings"]}
            assert {"perplexity-regressed", "reference-degenerate"} <= codes
            assert job["baseline"]["perplexity"] == pytest.approx(
                sound["report"]["metrics"]["perplexity"], rel=0.01
            )
            in_place = load(Path(job["output"], "qconvert.json"))["fingerprint"]
            assert sound["report"]["source"]["digest"] == in_place
            assert job["report"]["source"]["digest"] != in_place


def test_the_scheduled_workflow_promotes_only_a_pass(training, tmp_path):
    """Its scripts, with a stand-in for qconvert."""
    (job,) = yaml.safe_load((DOCS / "examples/nightly.yml").read_text())["jobs"].values()
    gate, promote = (x for x in job["steps"] if "name" in x)
    assert "if" not in promote  # so it runs only if all before it has succeeded
    runs, releases = tmp_path / "the runs", tmp_path / "releases"
    for name in ("job", "job.candidate"):
        (runs / name).mkdir(parents=True)
    (runs / "summary.json").write_text(json.dumps({"jobs": [{"output": str(runs / "job")}]}))
    places = {"TRAINING": training, "RUNS": runs, "RELEASES": releases, "GITHUB_RUN_ATTEMPT": 1}

    def night(number, status):
        (runs / "job/night").write_text(str(number))
        script = f'qconvert() {{ echo "$@"; return {status}; }}\n{gate["run"]}{promote["run"]}'
        env = os.environ | {k: str(x) for k, x in (places | {"GITHUB_RUN_ID": number}).items()}
        done = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert f"model={training}/checkpoint-50 " in done.stdout
        return "--baseline" in done.stdout, (releases / "current/job/night").read_text()

    assert [night(1, 0), night(2, 0), night(3, 1)] == [(False, "1"), (True, "2"), (True, "2")]
    assert {x.name for x in (releases / "current").iterdir()} == {"job", "summary.json"}


def test_a_pull_request_leaves_mains_folder_baseline_and_queue_alone():
    workflow = yaml.safe_load((DOCS / "examples/quantize.yml").read_text())
    (job,) = workflow["jobs"].values()
    (keep,) = (x for x in job["steps"] if "mv " in x.get("run", ""))
    assert "${{ github.ref }}" in workflow["concurrency"]["group"]
    assert "== 'pull_request'" in workflow["concurrency"]["cancel-in-progress"]
    assert "== 'push' && 'runs' || format('pulls/{0}', github.event.number)" in job["env"]["RUNS"]
    assert keep["if"] == "github.event_name == 'push'"
    assert workflow[True]["push"] == {"branches": ["main"]}  # YAML reads `on` as true
