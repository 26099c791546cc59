"""What release 0.2.0 stored still opens, and the names in its docs still hold.

scripts/pin_release.py made tests/released/. Its figures are another CPU's, so none must be equal.
"""

import json
import re
import shutil
from inspect import signature
from pathlib import Path

import pytest
import safetensors.torch
import tiny
from typer.main import get_command

import qconvert
from qconvert import cache
from qconvert.batch.recipe import json_schema
from qconvert.cli import app
from qconvert.methods.refine import backward_pass

pytest_plugins = ["runs"]

ROOT = Path(__file__).parent.parent
RELEASED = ROOT / "tests/released"
JOB = "source-fp8-dynamic-sm120"
NEAREST = {"target": "sm120", "scheme": "fp8-dynamic", "method": "nearest"}
QUICK = {"samples": 4, "seq_len": 64}


def load(path):
    return json.loads(Path(path).read_text())


INTERFACE = load(RELEASED / "interface.json")


@pytest.fixture(autouse=True)
def _in_the_releases_folder(here, tmp_path, monkeypatch):
    """A copy, whose files name it where they named /models."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.rglob("*.json"):
        file.write_bytes(file.read_bytes().replace(b"/models/", bytes(tmp_path) + b"/"))
    monkeypatch.chdir(tmp_path)


def documented_keys(value, above=()):
    """The path to each key that the release's docs/report.md names."""
    if isinstance(value, list):
        return {path for x in value for path in documented_keys(x, above)}
    keys = value.keys() & set(INTERFACE["report_words"]) if isinstance(value, dict) else ()
    return {path for x in keys for path in ((*above, x), *documented_keys(value[x], (*above, x)))}


def lost_keys(file, now):
    """But for findings, which come and go."""
    lost = documented_keys(load(RELEASED / file)) - documented_keys(now)
    return sorted(path for path in lost if "findings" not in path[:-1])


def test_flags_keywords_and_recipe_keys_are_kept():
    commands, schema = get_command(app).commands, json_schema()
    sections = {"Recipe": schema, **schema["$defs"]}
    for name, flags in INTERFACE["flags"].items():
        assert set(flags) <= {flag for x in commands[name].params for flag in x.opts}
    for verb, keywords in INTERFACE["keywords"].items():
        now = list(signature(getattr(qconvert, verb)).parameters)
        assert now[0] == keywords[0] and set(keywords) <= set(now)
    for name, keys in INTERFACE["recipe_keys"].items():
        assert set(keys) <= sections[name]["properties"].keys()
    assert all(hasattr(qconvert, name) for name in INTERFACE["names"])


def test_finding_codes_and_keys_are_kept():
    source = "".join(x.read_text(encoding="utf-8") for x in ROOT.glob("qconvert/**/*.py"))
    docs = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    kept = set(re.findall(r'"([\w-]+)"', source)) & set(re.findall(r"`([\w-]+)`", docs))
    assert set(INTERFACE["codes"]) - kept == set()
    report = qconvert.plan("source", target="sm90", scheme="nvfp4").to_dict()
    keys = {"code", "severity", "subject", "where", "message", "fix", "count", "also"}
    assert keys <= report["findings"][0].keys()


def test_the_checkpoint_verifies_by_its_record_alone():
    report, then = qconvert.verify("checkpoint"), load("report.json")
    assert (report.verdict, report.target, report.reference) == ("pass", "sm120", then["reference"])
    assert report.metrics["kl_mean"] == pytest.approx(then["metrics"]["kl_mean"], rel=0.25)
    shard = Path("checkpoint/model.safetensors")
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)
    assert "checksum-mismatch" in tiny.by_code(qconvert.verify("checkpoint", samples=1, seq_len=8))


def test_overwrite_knows_the_checkpoint_and_the_reports_and_no_json_key_is_lost(command):
    what = [word for key, x in NEAREST.items() for word in (f"--{key}", x)]
    assert lost_keys("plan.json", json.loads(command("plan", "source", *what, "--json").out)) == []
    how = "-o", "checkpoint", "--overwrite", "--samples", 4, "--seq-len", 32
    reports = "--json", "--html", "report.html", "--junit", "report.xml"
    result = command("quantize", "source", *what, *how, *reports)
    assert result.status == 0, result.err
    record = load("checkpoint/qconvert.json")
    assert record["options"]["seq_len"] == 32
    assert lost_keys("report.json", json.loads(result.out)) == []
    assert lost_keys("checkpoint/qconvert.json", record) == []
    for file in ("report.html", "report.xml"):
        assert Path(file).read_bytes() != (RELEASED / file).read_bytes()


def test_calibrated_scales_are_taken_over(capsys):
    (note,) = Path("unfinished-nearest").rename("out.partial").glob("*/notes/scales.json")
    content = load(note)
    content["scales"] = dict.fromkeys(content["scales"], 0.125)  # no calibration would find these
    note.write_text(json.dumps(content))
    report = qconvert.quantize("source", output="out", no_verify=True, **NEAREST, **QUICK)
    assert report.verdict == "pass" and "Resuming from" in capsys.readouterr().err
    tensors = tiny.read_tensors(Path("out"))
    assert {tensors[name].item() for name in content["scales"]} == {0.125}
    assert not Path("out.partial").exists()


def test_refine_goes_on_from_its_bookmark(capsys, monkeypatch):
    Path("unfinished-refine").rename("out.partial")
    studied, folds = [], backward_pass._folds
    monkeypatch.setattr(
        backward_pass, "_folds", lambda *x, **y: studied.append(x) or folds(*x, **y)
    )
    options = {"scheme": "int8", "method": "refine", "calibration": "chats.jsonl", **QUICK}
    qconvert.quantize("source", target="sm90", output="out", no_verify=True, **options)
    assert "Resuming from" in capsys.readouterr().err and len(studied) == 1  # of two blocks
    assert qconvert.verify("out", samples=2, seq_len=32).verdict == "pass"


def test_the_recipe_runs_on_its_state_and_the_summary_is_a_baseline():
    shutil.copy("runs/summary.json", "main.json")
    Path("other.yaml").write_text("model: source\ntarget: sm120\nkv_cache: none")
    (refused,) = qconvert.run("other.yaml", output="runs").jobs  # only the state names the owner
    assert "another recipe" in refused.report.findings[0].message
    summary = qconvert.run("recipe.yaml", output="runs")
    assert (summary.verdict, list(summary.reports)) == ("pass", [JOB, "checkpoint-verify"])
    assert lost_keys("runs/summary.json", load("runs/summary.json")) == []

    compared = qconvert.run("recipe.yaml", output="runs", baseline="main.json").jobs
    for job, then in zip(compared, load("main.json")["jobs"], strict=True):
        samples = job.report.breakdown["samples"], then["report"]["breakdown"]["samples"]
        assert len({tuple((x["digest"], x["tokens"]) for x in each) for each in samples}) == 1
        assert job.baseline["compared"]
        assert job.baseline["kl_mean"] == pytest.approx(then["report"]["metrics"]["kl_mean"])
        assert abs(job.baseline["kl_change"]) < 0.25 * job.baseline["kl_mean"]


def test_the_cache_entry_is_read(monkeypatch):
    monkeypatch.setenv("QCONVERT_CACHE", "cache")
    (entry,) = Path("cache/v1").iterdir()
    tensors = safetensors.torch.load(cache.read(entry.name))
    assert tensors and all(x.isfinite().all() for x in tensors.values())
