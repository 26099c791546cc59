"""`run`: failures stay in their job, only what changed is done, and gates and baselines judge."""

import json
import os
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tiny
from runs import errors, recipe

import qconvert
from qconvert import Finding, Report
from qconvert.batch import worker
from qconvert.reports import github
from qconvert.reports.summary import JobResult, Summary

pytest_plugins = ["runs"]

QUICK = "samples: 2\nseq_len: 32\n"


def test_a_matrix_goes_on_past_failing_jobs(command, model_of, tmp_path):
    shutil.copytree(model_of(), tmp_path / "recipes/tiny")
    text = "model: [./absent, tiny]\nscheme: FP8_DYNAMIC\ntarget: [gfx90a, 12.0]\n"
    path = recipe(tmp_path / "recipes", text + QUICK + "verify: {samples: 3, seq_len: 20}")
    result = command("run", path, "-o", "runs", "--json")
    summary = json.loads(result.out)
    assert (result.status, summary["verdict"]) == (1, "fail")
    assert summary == json.loads((tmp_path / "runs/summary.json").read_text())
    assert {job["name"]: job["report"]["verdict"] for job in summary["jobs"]} == {
        "absent-fp8-dynamic-gfx90a": "fail",
        "absent-fp8-dynamic-sm120": "fail",
        "tiny-fp8-dynamic-gfx90a": "fail",
        "tiny-fp8-dynamic-sm120": "pass",
    }
    last = summary["jobs"][-1]
    assert last["report"]["metrics"]["tokens"] == 60
    assert json.loads(Path(last["output"], "qconvert.json").read_text())["verdict"] == "pass"
    junit = ElementTree.parse(tmp_path / "runs/junit.xml")
    assert (len(junit.findall(".//testcase")), len(junit.findall(".//failure"))) == (4, 3)

    again = json.loads(command("run", path, "-o", "runs", "--json").out)["jobs"][-1]
    assert (again["steps"], again["report"]) == ([], last["report"])
    shutil.rmtree(tmp_path / "runs/.state")  # as an earlier release left the folder
    unknown = command("run", path, "-o", "runs")
    assert (unknown.status, "--overwrite" in unknown.err) == (2, True)


def test_a_job_whose_process_dies_does_not_stop_the_next(model_of, tmp_path, monkeypatch):
    started, real = [], worker.subprocess.Popen

    def popen(*args, **kwargs):
        started.append(real(*args, **kwargs))
        if len(started) == 1:
            threading.Thread(target=kill_in_mid_job).start()
        return started[-1]

    def kill_in_mid_job():
        while not list(tmp_path.glob("runs/*.partial/*/work.json")):
            time.sleep(0.01)
        os.kill(started[0].pid, signal.SIGKILL)

    monkeypatch.setattr(worker.subprocess, "Popen", popen)
    jobs = "[{target: sm90}, {target: sm89, kv_cache: none}]"
    text = f"model: {model_of()}\nno_verify: true\njobs: {jobs}"
    first, second = qconvert.run(recipe(tmp_path, text), output=tmp_path / "runs").jobs
    assert (errors(first), second.report.verdict) == (["job-error"], "pass")
    assert "signal 9" in first.report.findings[0].message
    assert [process.poll() for process in started] == [-9, 0]


def test_only_what_has_changed_is_done_again(run, tmp_path, monkeypatch):
    both, first = ["quantize", "verify"], run()
    assert (first.steps, first.report.verdict) == (both, "pass")
    shutil.copytree(tmp_path / "tiny", tmp_path / "copy")  # a fresh checkout
    shutil.rmtree(tmp_path / "tiny")
    (tmp_path / "copy").rename(tmp_path / "tiny")
    (tmp_path / "text.txt").touch()
    before = tiny.snapshot(Path(first.output))
    assert run().steps == [] and tiny.snapshot(Path(first.output)) == before
    assert run(verify={"samples": 3}).steps == ["verify"]
    assert run(seq_len=32).steps == both
    (tmp_path / "text.txt").write_text("other words " * 50)
    assert run(seq_len=32).steps == both
    (tmp_path / "tiny/LICENSE").write_text("terms")
    assert run(seq_len=32).steps == both
    (tmp_path / "tiny/train.log").write_text("no output holds this")
    assert run(seq_len=32).steps == []
    monkeypatch.setattr("qconvert.version.__version__", "9.9")
    assert run(seq_len=32).steps == both
    assert run(seq_len=32, options={"overwrite": True}).steps == both


def test_an_output_that_was_touched_is_not_trusted(run):
    folder = Path(run().output)
    (folder / "tokenizer.json").write_text("{")
    broken = run()
    assert (broken.steps, broken.report.verdict) == (["verify"], "fail")
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    rebuilt = run()
    assert (rebuilt.steps, rebuilt.report.verdict) == (["quantize", "verify"], "pass")


def test_a_changed_gate_judges_again_and_does_no_work(run):
    folder = Path(run().output)
    for gate, codes in [
        ({"max_kl": 0}, ["kl-above-limit"]),
        ({"min_top1": 1, "max_size": "100kB"}, ["top1-below-limit", "size-above-limit"]),
        ({"max_kl": 1, "min_top1": "10%", "max_size": "1MB"}, []),
    ]:
        job = run(verify=gate)
        assert (job.steps, errors(job), job.report.serve_command is None) == (
            [],
            codes,
            bool(codes),
        )
        verdict = "fail" if codes else "pass"
        assert json.loads((folder / "qconvert.json").read_text())["verdict"] == verdict
        assert f"**{verdict}**" in (folder / "README.md").read_text()


def test_columns_choose_the_text_of_both_kinds_of_data(run, tmp_path):
    rows = [{"x": f"{n} a", "y": f"b {n}", "z": f"{n} c" * 9} for n in range(3)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {"calibration": "rows.jsonl", "columns": "x, y"}
    first = run({"data": "rows.jsonl", "columns": ["x"]}, **keys)
    shard = Path(first.output, "model.safetensors")
    calibrated = shard.read_bytes()
    longer = run({"data": "rows.jsonl", "columns": "z"}, **keys | {"columns": ["x", "y"]})
    assert longer.steps == ["verify"]
    assert longer.report.metrics["tokens"] > first.report.metrics["tokens"]
    assert "quantize" in run({"static": True}, **keys | {"columns": "z"}).steps
    assert shard.read_bytes() != calibrated


def test_strict_is_a_gate_too(run):
    assert run(scheme="nvfp4", target="sm90").report.verdict == "pass"
    strict = run(scheme="nvfp4", target="sm90", strict=True)
    assert (strict.steps, strict.report.verdict) == ([], "fail")


def test_a_dry_run_says_what_is_left_and_writes_nothing(run, command, tmp_path):
    dry = {"dry_run": True}
    planned = run(options=dry)
    assert (planned.steps, planned.report.plan["scheme"]) == (["quantize", "verify"], "fp8-dynamic")
    shown = command("run", "recipe.yaml", "--dry-run")
    assert (shown.status, "Plan for" in shown.out, "DRY RUN" in shown.out) == (0, True, True)
    assert not list(tmp_path.glob("*runs"))
    run()
    assert (run(options=dry).steps, run({"samples": 2}, dry).steps) == ([], ["verify"])
    assert run(options=dry, tp=3).report.verdict == "fail"


def test_a_baseline_fails_a_real_loss_and_compares_only_like_with_like(run, tmp_path):
    run = partial(run, target="gfx942")  # no NVIDIA backend has e5m2 for such small heads
    first = run(kv_cache="none")
    against = {"baseline": shutil.copy(tmp_path / "runs/summary.json", tmp_path / "main.json")}
    same = run(options=against, kv_cache="none")
    assert (same.report.verdict, same.baseline["kl_change"]) == ("pass", 0)
    worse = run({"kv_cache_dtype": "fp8_e5m2"}, against, kv_cache="none")
    assert errors(worse) == ["kl-regressed"]
    change = worse.report.metrics["kl_mean"] - first.report.metrics["kl_mean"]
    assert worse.baseline["kl_change"] == pytest.approx(change)
    other = run({"kv_cache_dtype": "fp8_e5m2", "seq_len": 40}, against, kv_cache="none")
    assert other.report.verdict == "incomplete" and "different tokens" in other.baseline["reason"]
    with pytest.raises(qconvert.QconvertError, match="not a run's summary"):
        run(options={"baseline": tmp_path / "tiny/config.json"})


def test_gates_and_jobs_that_only_verify(here, command, checkpoint_of, tmp_path, monkeypatch):
    for name, limit in (("a.yaml", 1), ("b.yml", 0)):
        text = f"# why\ncheckpoint: {checkpoint_of()}\n{QUICK}verify: {{max_kl: {limit}}}"
        recipe(tmp_path / "recipes", text, name)
    assert command("run", "recipes/a.yaml").status == 0
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "step.md"))
    result = command("run", "recipes", "--junit", "out.xml")
    assert (result.status, "1 of 2 jobs passed" in result.out) == (1, True)
    assert "checkpoint-verify: pass, unchanged" in result.err
    assert (
        "\n::error file=recipes/b.yml,line=2,title=checkpoint-verify-2::kl-above-limit"
        in result.out
    )
    assert "| checkpoint-verify-2 | fail | emulated |" in (tmp_path / "step.md").read_text()
    names = [case.get("name") for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")]
    assert names == ["checkpoint-verify", "checkpoint-verify-2"]
    assert json.loads(command("run", "recipes", "--json").out)["verdict"] == "fail"


def test_messages_stay_text_in_markdown_and_annotations():
    nasty = Finding("x", "error", "y", "a|b <img> [c](d) `e` 50%\n::add-mask::f", "_g_")
    summary = Summary(
        [JobResult("a,b:c", "", Report("fail", findings=[nasty]), 1, recipe="r", line=1)]
    )
    assert (
        r"a\|b \<img\> \[c\](d) \`e\` 50% \:\:add-mask\:\:f. Fix: \_g\_"
        in github.summary_markdown(summary)
    )
    (line,) = github.annotations(summary)
    assert "title=a%2Cb%3Ac::" in line and "50%25%0A::add-mask" in line


def test_a_recipe_takes_the_server_the_card_and_the_tower(here, command, family_of, tmp_path):
    options = "quantize_vision: true\nserver: vllm==0.24\ngpu_memory: 24\nkv_cache: none\n"
    text = f"model: {family_of('llava')}\ntarget: sm89\nno_verify: true\n{options}"
    (job,) = json.loads(command("run", recipe(tmp_path, text), "--json").out)["jobs"]
    report = job["report"]
    assert (report["server"], report["plan"]["gpu_memory"]) == ("vllm==0.24.0", 24 << 30)
    assert {x["name"]: x["scheme"] for x in report["plan"]["groups"]}["tower MLP"] == "fp8-dynamic"


def test_another_spelling_is_no_change(run):
    run(target="h100")
    spelled = {"tp": 1, "method": "Auto", "server": "vllm", "kv_cache": "AUTO", "ignore": []}
    assert run(target="NVIDIA H100", **spelled).steps == []


def test_no_job_takes_anothers_checkpoint_repository_or_baseline(run, tmp_path):
    first, runs = run(), tmp_path / "runs"
    with pytest.raises(qconvert.QconvertError, match="own summary"):
        run(options={"baseline": runs / "summary.json"})
    other = recipe(tmp_path, "model: tiny\ntarget: sm120\nkv_cache: none", "other.yaml")
    before = tiny.snapshot(Path(first.output))
    (job,) = qconvert.run(other, output=runs).jobs
    assert "another recipe" in job.report.findings[0].message
    assert tiny.snapshot(Path(first.output)) == before
    for option in ({"push_to": "me"}, {"baseline": tmp_path / "main.json"}):
        with pytest.raises(qconvert.QconvertError, match="give one a `name`"):
            qconvert.run([other, tmp_path / "recipe.yaml"], output=runs, **option)
