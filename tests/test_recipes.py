"""Recipes as people write them, and those that come with the project."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

import qconvert
from qconvert import QconvertError
from qconvert.batch.jobs import load_jobs
from qconvert.batch.recipe import json_schema
from qconvert.checks.gates import Limits

ROOT = Path(__file__).parent.parent
BASE = "model: a/b\ntarget: sm90\n"
BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(40)
)


def recipe(folder, text, name="recipe.yaml"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def names(*paths):
    return [job.name for job in load_jobs(paths)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BASE + "shceme: int8", "recipe.yaml, line 3: unknown key shceme.*did you mean scheme"),
        (BASE + "verify:\n  samples: 2\n  maxkl: 1", "line 5: .*did you mean max_kl"),
        (BASE + "jobs:\n- tp: 1\n- tp: 2\n  metod: x", "line 6: .*did you mean method"),
        (BASE + "exclude:\n  targte: sm90", "line 4: .*did you mean target"),
        (BASE + "defaults:\n  tp: 2\n  sampels: 2", "line 5: .*did you mean samples"),
        (BASE + "dtype: float16", "belongs under `verify`"),
        ("model: a/b\ntarget:\n- sm90\n- sm91", "line 4: unknown target"),
        (BASE + "kv_cache: fp4", "line 3: --kv-cache cannot be"),
        (BASE + "method: best", "line 3: --method cannot be"),
        (BASE + "columns: a,b", "needs `calibration`"),
        (BASE + "verify: {columns: [a]}", "needs `data`"),
        (BASE + "columns: a,,b", "line 3: --columns cannot be"),
        (BASE + "tp: 0", "line 3: tp"),
        (BASE + "min_top1: 90", "line 3: min_top1"),
        (BASE + "name: ../up", "line 3: name"),
        (BASE + "verify:\n  max_kl:", "drop the gate"),
        (BASE + "verify:\n  max_size:", "drop the gate"),
        (BASE + "no_verify: true\nmax_kl: 1", "cannot be used with no_verify"),
        (BASE + "verify: {static: true, min_top1: 0.5}", "cannot be used with static"),
        (BASE + "verify: {data: absent.jsonl}", "does not exist"),
        (BASE + "calibration: data/absent.jsonl", "does not exist"),
        (BASE + "defaults: absent.yaml", "do not exist"),
        (BASE + "defaults: recipe.yaml", "in a circle"),
        (BASE + "exclude: {target: h100}", "leaves no job"),
        (BASE + "exclude: [{}]", "is empty"),
        ("model: a/b", "no `target`"),
        ("target: sm90", "either `model` or `checkpoint`"),
        ("checkpoint: a/b\nscheme: int8", "no meaning"),
        ("format: 2\n" + BASE, "upgrade"),
        ("model: a/b\nignore: *.down_proj", "line 2 is not valid YAML"),
        (BASE + "Target: sm80", "line 3 repeats the key Target"),
        (BASE + "jobs:\n- verify:\n    max_kl: 1\n    max-kl: 2", "line 6 repeats"),
        ("", "not a recipe"),
        ("a: " + "[" * 5000, "nesting"),
        ("a: &a [*a]", "aliases"),
        (BOMB, "aliases"),
        (BASE + f"tp: {list(range(1, 1002))}", "1001 jobs"),
        (BASE + f"tp: {list(range(1, 502))}\njobs: [{{}}, {{}}]", "1002 jobs"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_faulty_recipe_is_refused_before_any_work(tmp_path, text, cause):
    with pytest.raises(QconvertError, match=cause):
        load_jobs([recipe(tmp_path, text)])


def test_defaults_jobs_and_exclusions(tmp_path):
    shared = "calibration: text.txt\nsamples: 3\nverify: {max_kl: 0.1, samples: 2}\n"
    recipe(tmp_path, "words", "shared/text.txt")
    recipe(tmp_path, shared + "exclude: {scheme: W8A8, target: RTX 5090}", "shared/team.yaml")
    text = """
defaults: [shared/team.yaml, {samples: 5}]
model: org/m
scheme: [int8, FP8_DYNAMIC]
target: [h100, 12.0]
jobs:
  - exclude: [{scheme: fp8-dynamic, target: [sm80, sm90], tp: 1}]
  - {name: loose, target: sm89, scheme: auto, max_kl: 0.5, min_top1: 85%, verify: {max_size: 1GB}}
"""
    jobs = load_jobs([recipe(tmp_path, text)])
    assert [(x.name, x.line) for x in jobs] == [
        ("m-int8-sm90", 7),
        ("m-fp8-dynamic-sm120", 7),
        ("loose-fp8-dynamic-sm89", 8),
    ]
    assert (jobs[0].limits, jobs[2].limits) == (Limits(0.1), Limits(0.5, 0.85, 10**9))
    for job in jobs:
        assert (job.quantize["samples"], job.verify) == (5, {"samples": 2})
        assert job.quantize["calibration"] == str(tmp_path / "shared/text.txt")


def test_in_a_folder_shared_files_are_no_recipes(tmp_path):
    recipe(tmp_path, "target: sm90", "a.yaml")
    recipe(
        tmp_path,
        "s_stage:\n  s_modifiers:\n    GPTQModifier: {scheme: W8A8, targets: Linear}",
        "b.yaml",
    )
    recipe(tmp_path, "defaults: a.yaml\nmodel: org/m\nmethod: b.yaml", "c.YML")
    assert names(tmp_path, tmp_path / "c.YML") == ["m-fp8-dynamic-sm90"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_means_the_same(tmp_path, encoding):
    recipe(tmp_path, "words", "data/text.txt")
    clean = BASE + "kv_cache: none\ncalibration: data/text.txt\n# größe\n"
    (expected,) = load_jobs([recipe(tmp_path, clean)])
    typed = (
        clean.replace("data/", ".\\data\\").replace("kv_cache", "KV-Cache").replace("\n", "\r\n")
    )
    (tmp_path / "recipe.yaml").write_bytes(typed.encode(encoding))
    assert load_jobs([tmp_path / "recipe.yaml"]) == [expected]


def test_the_schema_is_current_and_agrees_with_the_loader(command):
    schema = json.loads((ROOT / "docs/recipe.schema.json").read_text())
    assert schema == json.loads(command("run", "--schema").out) == json_schema()
    for path in (ROOT / "recipes").iterdir():
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    sound = (
        "target: [12.0, h100]\ngpu_memory: 24\nmin_top1: 90%\ndefaults: a.yaml\nexclude: {tp: 2}"
    )
    jsonschema.validate(yaml.safe_load(sound), schema)
    for faulty in ("shceme: int8", "tp: 0", "verify: {maxkl: 1}", "jobs: [{samples: many}]"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(faulty), schema)


READY = {
    "Qwen2.5-VL-72B-Instruct-fp8-dynamic-sm120-tp2": "qwen2_5_vl",
    "Qwen2.5-VL-7B-Instruct-fp8-dynamic-sm89": "qwen2_5_vl",
    "Qwen2.5-VL-7B-Instruct-fp8-dynamic-gfx942-tp2": "qwen2_5_vl",
    "Qwen3-VL-32B-Instruct-nvfp4-sm120": "qwen3_vl",
    "gemma-3-12b-it-fp8-dynamic-sm100": "gemma3",
    "Qwen3-30B-A3B-fp8-dynamic-sm90": "qwen3_moe",
    "Qwen3-30B-A3B-nvfp4-sm120": "qwen3_moe",
}


@pytest.mark.parametrize("name", READY)
def test_each_ready_recipe_works_on_a_tiny_model_of_its_family(family_of, tmp_path, name):
    jobs = {job.name: job for job in load_jobs([ROOT / "recipes"]) if "Smol" not in job.name}
    assert jobs.keys() == READY.keys()
    options = jobs[name].quantize | {"samples": 2, "seq_len": 32, "no_verify": True}
    report = qconvert.quantize(family_of(READY[name]), output=tmp_path / "out", **options)
    assert report.verdict == "pass"
    assert [x.code for x in report.findings if x.severity == "warning"] == []


def test_shared_keys_can_be_reset_and_do_not_hinder_a_checkpoint(tmp_path):
    shared = "defaults: {method: nearest, max_size: 1GB, server: 0.20, verify: {samples: 2}}\n"
    jobs = "jobs:\n- {}\n- {max_size: null, verify: {samples: null}}\n- checkpoint: c/d\n"
    mixed, plain, theirs = load_jobs([recipe(tmp_path, BASE + shared + jobs)])
    assert (mixed.name, mixed.quantize["server"]) == ("b-mixed-sm90", "0.20")
    assert ("max_size" in plain.quantize, plain.verify) == (False, {})
    assert (theirs.source, theirs.quantize) == ("c/d", None)


def test_excluding_a_card_leaves_the_others_of_its_architecture(tmp_path):
    text = "model: a/b\ntarget: [H100, h200, a100, a30]\nexclude: {target: [h100, sm80]}"
    assert [x.quantize["target"] for x in load_jobs([recipe(tmp_path, text)])] == ["h200"]


def test_a_choice_may_be_in_any_case_as_on_the_command_line(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\nWhy?,So\n")
    text = "checkpoint: org/model\nverify: {data: q.csv, score: Contains, dtype: Float16}"
    (job,) = load_jobs([recipe(tmp_path, text)])
    assert (job.verify["score"], job.verify["dtype"]) == ("contains", "float16")


def test_a_path_is_never_looked_for_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a/b").mkdir(parents=True)
    (job,) = load_jobs([recipe(tmp_path, BASE, "recipes/one.yaml")])
    assert job.source == str(tmp_path / "recipes/a/b")


def test_a_recipe_in_a_subfolder_is_not_passed_over_in_silence(tmp_path, capsys):
    recipe(tmp_path, BASE + "defaults: shared/team.yaml")
    recipe(tmp_path, "tp: 2", "shared/team.yaml")
    recipe(tmp_path, BASE, "more/other.yml")
    assert len(names(tmp_path)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "other.yml is not run" in line
