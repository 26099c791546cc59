import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from qconvert import QconvertError
from qconvert.batch.jobs import load_jobs

QUICK = "samples: 2\nseq_len: 32\n"


def recipe(folder, text, name="recipe.yaml"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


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

    again = command("run", path, "-o", "runs")
    assert (again.status, "--overwrite" in again.err) == (2, True)


def test_gates_and_jobs_that_only_verify(command, checkpoint_of, tmp_path):
    for name, limit in (("a.yaml", 1), ("b.yml", 0)):
        text = f"checkpoint: {checkpoint_of()}\n{QUICK}verify: {{max_kl: {limit}}}"
        recipe(tmp_path / "recipes", text, name)
    assert command("run", "recipes/a.yaml").status == 0
    result = command("run", "recipes", "--junit", "out.xml")
    assert (result.status, "kl-above-limit" in result.out) == (1, True)
    assert "1 of 2 jobs passed" in result.out
    names = [case.get("name") for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")]
    assert names == ["checkpoint-verify", "checkpoint-verify-2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: a/b\ntarget: sm90\nshceme: int8", "did you mean scheme"),
        ("model: a/b\ntarget: sm90\nverify: {maxkl: 1}", "did you mean max_kl"),
        ("model: a/b\ntarget: [sm90, sm91]", "unknown target"),
        ("model: a/b\ntarget: sm90\nkv_cache: fp4", "--kv-cache cannot be"),
        ("model: a/b\ntarget: sm90\ntp: 0", "tp"),
        ("model: a/b\ntarget: sm90\nverify:\n  max_kl:", "drop the gate"),
        ("model: a/b\ntarget: sm90\nno_verify: true\nmax_kl: 1", "cannot be used with no_verify"),
        ("model: a/b\ntarget: sm90\nverify: {data: absent.jsonl}", "does not exist"),
        ("model: a/b", "no `target`"),
        ("target: sm90", "either `model` or `checkpoint`"),
        ("checkpoint: a/b\nscheme: int8", "no meaning"),
        ("format: 2\nmodel: a/b\ntarget: sm90", "upgrade"),
        ("model: a/b\nignore: *.down_proj", "line 2 is not valid YAML"),
        ("model: a/b\ntarget: sm90\ntarget: sm80", "line 3 repeats the key target"),
        ("", "not a recipe"),
        ("a: " + "[" * 5000, "nesting"),
        ("a: &a [1]\nb: [" + "*a, " * 99 + "]", "aliases"),
        (f"model: a/b\ntarget: sm90\ntp: {list(range(1, 1002))}", "1001 jobs"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_faulty_recipe_is_refused_before_any_work(tmp_path, text, cause):
    with pytest.raises(QconvertError, match=cause):
        load_jobs([recipe(tmp_path, text)])


def test_the_projects_recipes_load():
    names = [job.name for job in load_jobs([Path(__file__).parent.parent / "recipes"])]
    assert "SmolLM2-135M-Instruct-nvfp4-sm120" in names


def test_a_recipe_takes_the_server_the_card_and_the_tower(command, family_of, tmp_path):
    options = "quantize_vision: true\nserver: vllm==0.24\ngpu_memory: 24\nkv_cache: none\n"
    text = f"model: {family_of('llava')}\ntarget: sm89\nno_verify: true\n{options}"
    (job,) = json.loads(command("run", recipe(tmp_path, text), "--json").out)["jobs"]
    report = job["report"]
    assert (report["server"], report["plan"]["gpu_memory"]) == ("vllm==0.24.0", 24 << 30)
    assert {x["name"]: x["scheme"] for x in report["plan"]["groups"]}["tower MLP"] == "fp8-dynamic"
