"""A job's folder may be being served: only a pass replaces it, and the user's files stay."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
import tiny
from runs import errors, recipe

import qconvert
from qconvert.batch import steps
from qconvert.commands import verify_forward

pytest_plugins = ["runs"]

RELEASED = Path(__file__).parent / "released"
FEW = {"samples": 2, "seq_len": 16}
STATIC = {"no_verify": True, "kv_cache": "none"}
ADDED = {"notes.txt": "mine", "evals/scores.json": "{}", "older/model.safetensors": "weights"}

pytestmark = pytest.mark.usefixtures("here")


def add(folder, files):
    for file, text in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(text)


def record(folder):
    return json.loads(Path(folder, "qconvert.json").read_text())


def test_only_a_pass_replaces_a_checkpoint_and_the_users_files_stay(run, tmp_path):
    served = Path(run(FEW).output)
    add(served, ADDED)
    before = tiny.snapshot(served)
    (tmp_path / "tiny/README.md").write_text("New words.")
    failed = run(FEW | {"max_kl": 0}, kv_cache="none")
    assert errors(failed) == ["kl-above-limit"] and tiny.snapshot(served) == before
    assert Path(failed.candidate).parent == served.parent
    assert record(failed.candidate)["verdict"] == "fail"
    assert json.loads((tmp_path / "runs/summary.json").read_text())["jobs"][0]["candidate"]
    assert f"{served.name}.candidate" in (tmp_path / "runs/summary.md").read_text()

    passed = run(FEW, kv_cache="none")  # the gate alone has changed
    assert (passed.report.verdict, passed.steps, passed.candidate) == ("pass", [], None)
    assert record(served)["options"]["kv_cache"] == "none" and not Path(failed.candidate).exists()
    assert passed.report.serve_command == f"vllm serve {served}"
    assert ".candidate" not in (served / "README.md").read_text() + json.dumps(record(served))
    assert {file: (served / file).read_text() for file in ADDED} == ADDED
    assert run(FEW, kv_cache="none").steps == []
    assert qconvert.verify(served, **FEW).reference == str(tmp_path / "tiny")
    assert run(options={"overwrite": True}, **STATIC).steps == ["quantize", "verify"]
    assert {file: (served / file).read_text() for file in ADDED} == ADDED


@pytest.mark.parametrize("cause", ["verifier", "worker", "baseline"])
def test_what_was_not_judged_replaces_nothing(run, tmp_path, monkeypatch, cause):
    served, options = Path(run(**STATIC).output), {"overwrite": True}
    before = tiny.snapshot(served)

    def crash(*args, **kwargs):
        assert tiny.snapshot(served) == before
        raise MemoryError

    if cause == "verifier":
        monkeypatch.setattr(verify_forward, "run_checks", crash)
    elif cause == "worker":
        monkeypatch.setitem(steps._STEPS, "verify written", crash)
    else:  # it has no KL
        options["baseline"] = shutil.copy(tmp_path / "runs/summary.json", tmp_path / "main.json")
    job = run(FEW, options)
    assert job.report.verdict == ("fail" if cause == "worker" else "incomplete")
    assert tiny.snapshot(served) == before and record(job.candidate)["verdict"] != "pass"


def test_a_candidate_is_judged_beside_the_users_files(run, tmp_path):
    served, new = Path(run(**STATIC).output), STATIC | {"ignore": "*down_proj"}
    add(served, {"special_tokens_map.json": "{", "additional_chat_templates/rag.jinja": "mine"})
    shutil.copy(served / "model.safetensors", served / "model-00001-of-00001.safetensors")
    before = tiny.snapshot(served)
    job = run(**new)
    assert errors(job) == ["file-damaged"] and tiny.snapshot(served) == before
    assert [x for x in Path(job.candidate).iterdir() if x.is_symlink() or x.is_dir()] == []
    (served / "special_tokens_map.json").unlink()
    job = run(**new)
    assert (job.report.verdict, job.steps, job.candidate) == ("pass", ["verify"], None)
    assert (served / "additional_chat_templates/rag.jinja").read_text() == "mine"
    assert run(**new).steps == []


def test_an_edited_card_stays_until_there_is_news(run):
    card = Path(run(FEW, kv_cache="none").output, "README.md")
    edited = card.read_text() + "Our own results."
    card.write_text(edited)
    assert run(FEW, kv_cache="none").steps == [] and card.read_text() == edited
    run(FEW | {"max_kl": 0}, kv_cache="none")
    assert "**fail**" in card.read_text() and Path(f"{card}.kept").read_text() == edited


def test_what_tells_of_private_data_is_as_private(checkpoint_of, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps({"text": "some words " * 4, "domain": "oncology"}))
    data.chmod(0o600)
    path = recipe(tmp_path, f"checkpoint: {checkpoint_of()}\nverify: {{data: rows.jsonl}}")
    qconvert.run(path, output=tmp_path / "runs")
    telling = [x for x, text in tiny.snapshot(tmp_path / "runs").items() if b"oncology" in text]
    assert [x.stat().st_mode & 0o777 for x in telling] == [0o600] * 3


def test_with_nothing_to_protect_a_failing_checkpoint_is_in_the_jobs_folder(run):
    job = run({"max_size": "1kB"}, **STATIC)
    assert (record(job.output)["verdict"], job.candidate) == ("fail", None)


def test_the_releases_checkpoint_is_protected_and_its_work_goes_on(tmp_path, capsys):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    served = tmp_path / "runs/source-fp8-dynamic-sm120"
    (tmp_path / "unfinished-nearest").rename(f"{served}.partial")
    add(served, ADDED)
    shard = served / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")  # so that it is made again in any release
    before = tiny.snapshot(served)
    text = "model: source\ntarget: sm120\nmethod: nearest\nsamples: 4\nseq_len: 64\nno_verify: true"
    failing = recipe(tmp_path, f"{text}\nverify: {{max_size: 1kB}}")
    assert qconvert.run(failing, output=tmp_path / "runs").verdict == "fail"
    assert tiny.snapshot(served) == before and "Resuming from" in capsys.readouterr().err
    assert qconvert.run(recipe(tmp_path, text), output=tmp_path / "runs").verdict == "pass"
    assert shard.read_bytes() != before[shard] and not list(served.parent.glob("*.partial"))
    assert {file: (served / file).read_text() for file in ADDED} == ADDED


class Killed(BaseException):
    pass


def test_a_stop_at_any_rename_loses_neither_checkpoint_nor_work(run, tmp_path, monkeypatch):
    served, runs = Path(run(**STATIC).output), tmp_path / "runs"
    add(served, ADDED)
    new = STATIC | {"ignore": "*down_proj"}
    candidate = run({"max_size": "1kB"}, **new).candidate
    shards = [Path(x, "model.safetensors").read_bytes() for x in (served, candidate)]
    shutil.copytree(runs, tmp_path / "start")
    seen = set()
    for last in count(1):
        renames = count(1)

        def dying(rename, last=last, renames=renames):
            def until_killed(*paths):  # what would tidy up after it fails too
                if next(renames) >= last:
                    raise Killed
                rename(*paths)

            return until_killed

        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                run(**new)
                break
            except Killed:
                pass
        if served.exists():
            seen.add(shards.index((served / "model.safetensors").read_bytes()))
        again = run(**new)
        assert again.report.verdict == "pass" and "quantize" not in again.steps
        assert (served / "model.safetensors").read_bytes() == shards[1]
        assert {file: (served / file).read_text() for file in ADDED} == ADDED
        assert [x.name for x in runs.glob("tiny*")] == [served.name]
        shutil.rmtree(runs)
        shutil.copytree(tmp_path / "start", runs)
    assert seen == {0, 1}


def test_a_stray_weight_file_fails_the_job_and_is_not_removed(run):
    served = Path(run(**STATIC).output)
    stray = Path(shutil.copy(served / "model.safetensors", served / "extra.safetensors"))
    job = run(**STATIC)
    assert (job.steps, errors(job), stray.exists()) == (["verify"], ["file-stray"], True)


@pytest.mark.parametrize("change", ["stray", "record", "linked"])
def test_what_verify_would_fail_is_never_unchanged(checkpoint_of, tmp_path, change):
    folder = shutil.copytree(checkpoint_of(), tmp_path / "checkpoint")
    path = recipe(tmp_path, "checkpoint: checkpoint\nverify: {static: true}")
    (folder / "latest").symlink_to("gone")
    (tmp_path / "shared").mkdir()
    (folder / "original").symlink_to(tmp_path / "shared")
    for expected in (["verify"], []):
        (job,) = qconvert.run(path, output=tmp_path / "runs").jobs
        assert (job.report.verdict, job.steps) == ("pass", expected)
    if change == "stray":
        shutil.copy(folder / "model.safetensors", folder / "extra.safetensors")
    elif change == "linked":
        (tmp_path / "shared/consolidated.safetensors").touch()
    else:
        content = record(folder)
        content["options"]["tp"] = 3
        (folder / "qconvert.json").write_text(json.dumps(content))
    assert qconvert.verify(folder, static=True).verdict == "fail"
    assert qconvert.run(path, output=tmp_path / "runs").verdict == "fail"


def test_a_job_that_cannot_run_leaves_no_earlier_report(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of(), tmp_path / "checkpoint")
    path = recipe(tmp_path, "checkpoint: checkpoint\nverify: {static: true}")
    for verdict in ("pass", "fail"):
        (job,) = qconvert.run(path, output=tmp_path / "runs").jobs
        assert job.report.verdict == verdict
        assert Path(job.output, "report.json").exists() == (verdict == "pass")
        (folder / "model.safetensors").write_bytes(b"cut")


def test_an_edited_record_of_an_output_is_verified_again(run):
    served = Path(run(**STATIC).output)
    content = record(served)
    content["options"]["tp"] = 3
    (served / "qconvert.json").write_text(json.dumps(content))
    assert run(**STATIC).report.verdict == "fail"


@pytest.mark.parametrize("models", ["[b/final, a/final]", "[b/final]"])
def test_a_job_does_not_take_the_folder_of_its_namesake(model_of, tmp_path, models):
    for name in "ab":
        shutil.copytree(model_of(), tmp_path / name / "final")
    text = "target: sm120\nno_verify: true\nkv_cache: none\nmodel: "
    qconvert.run(recipe(tmp_path, f"{text}[a/final, b/final]"), output=tmp_path / "runs")
    with pytest.raises(qconvert.QconvertError, match="another job called final"):
        qconvert.run(recipe(tmp_path, text + models), output=tmp_path / "runs")
