"""`--tasks` on tiny models and local tasks, held against the harness's own run of transformers."""

import json
import tomllib
from itertools import product
from pathlib import Path

import pytest
import tiny
import torch
from fake_server import Engine, Fake, serving
from scoring import PROMPTS, choice_task, greedy, metrics, write_task

import qconvert
from qconvert import QconvertError
from qconvert.checks.accuracy import harness
from qconvert.errors import UntrustedCode
from qconvert.options import VerifyOptions

pytest.importorskip("lm_eval")

QUICK = {"samples": 1, "seq_len": 16, "dtype": "float32"}
MARKING = "from pathlib import Path\nPath('ran').touch()\ndef text(doc): return doc['question']\n"


@pytest.fixture(autouse=True)
def _offline_in_an_empty_folder(tmp_path, monkeypatch, local_data_sets):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(model_of):
    return model_of(dtype=torch.float32)


@pytest.fixture(scope="module")
def tasks(model, tmp_path_factory):
    """One of each kind. Some answers are what the model says."""
    folder, engine = tmp_path_factory.mktemp("tasks"), Engine(model)
    choice_task(folder, num_fewshot=1, fewshot_split="test")

    def reply(question, length):
        return greedy(engine, engine.tokenizer.encode(f"Q: {question}\nA:"), length)[0]

    stop = next(x for question in PROMPTS for x in reply(question, 12)[1:] if x.isascii())
    rows = [{"question": x, "answer": reply(x, 12).partition(stop)[0]} for x in PROMPTS]
    rows[-1]["answer"] = "something else"
    generation = {"generation_kwargs": {"until": [stop], "max_gen_toks": 12}}
    write_task(
        folder,
        "writes",
        rows,
        doc_to_target="answer",
        metric_list=metrics("exact_match"),
        **generation,
    )
    rows = [{"question": x, "answer": reply(x, 1) if at else "no"} for at, x in enumerate(PROMPTS)]
    rows.append({"question": "long " * 120, "answer": "!"})
    write_task(folder, "next", rows, doc_to_target="answer", output_type="loglikelihood")
    rows = [{"question": "", "text": x} for x in ("A short text.", "A long text. " * 50)]
    write_task(folder, "reads", rows, doc_to_target="text", output_type="loglikelihood_rolling")
    return folder


def harness_own(model, tasks, names, monkeypatch, **settings):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tasks)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it runs pip
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    lm = HFLM(str(model), dtype="float32", device="cpu")
    return simple_evaluate(lm, tasks=names, task_manager=manager, bootstrap_iters=0, **settings)


def assert_same(task, own, side="reference_"):
    assert [x["name"] for x in task["parts"]] == sorted(own["results"])
    for part in task["parts"]:
        figures = own["results"][part["name"]].items()
        expected = {k.removesuffix(",none"): x for k, x in figures if "," in k and x != "N/A"}
        assert part[f"{side}metrics"] == pytest.approx(expected, rel=1e-3)
        rows = own["samples"][part["name"]] if part["metric"] else []
        assert part[f"{side}right"] == "".join(str(int(x[part["metric"]])) for x in rows)


def load(tasks, **given):
    return harness.harness_tasks(VerifyOptions("a/b", tasks=str(tasks), **given))


def test_the_references_scores_are_the_harnesss_own(model, tasks, monkeypatch, command):
    flags = "--samples", 1, "--seq-len", 16, "--dtype", "float32", "--max-drop", 0.5, "--json"
    result = command("verify", model, "--reference", model, "--tasks", tasks, *flags)
    report = json.loads(result.out)
    parts = {x["name"]: x for x in report["task"]["parts"]}
    assert_same(report["task"], harness_own(model, tasks, list(parts), monkeypatch))
    assert parts["writes"]["right"] == "111110" and report["task"]["rows"] == 6 + 7 + 6
    assert (parts["reads"]["accuracy"], parts["next"]["prompts_cut"]) == (None, 1)
    assert "accuracy-prompts-cut" in [x["code"] for x in report["findings"]]
    assert result.status == 3 and "the gate max_drop for reads" in report["skipped"][-1]


@pytest.mark.sweep
def test_the_harnesss_options_mean_the_same(model, tasks, monkeypatch):
    settings = {"num_fewshot": 2, "limit": 4, "apply_chat_template": True}
    named = [tasks / "choices.yaml", tasks / "next.yaml"]
    report = qconvert.verify(model, reference=model, tasks=named, **settings, **QUICK)
    assert_same(
        report.task, harness_own(model, tasks, ["choices", "next"], monkeypatch, **settings)
    )


@pytest.mark.sweep
@pytest.mark.parametrize("style", ["vllm", "sglang"])
def test_a_server_gets_the_same_scores(style, model, tasks, monkeypatch):
    with serving(Fake(Engine(model), style, max_length=520)) as url:
        report = qconvert.verify(model, static=True, endpoint=url, tasks=tasks)
    names = [x["name"] for x in report.task["parts"]]
    assert_same(report.task, harness_own(model, tasks, names, monkeypatch), side="")


@pytest.mark.sweep
def test_a_group_is_one_part_and_shows_its_changed_rows(model, tmp_path):
    for name in ("a", "b"):
        choice_task(tmp_path / "own/members", name)
    (tmp_path / "own/both.yaml").write_text("group: both\ntask: [a, b]\n")
    damaged = tiny.altered(model, tmp_path / "x", lambda x: x["lm_head.weight"].neg_())
    for given in ("own", "own/both.yaml"):
        task = qconvert.verify(damaged, reference=model, tasks=given, **QUICK).task
        assert [(x["name"], x["rows"]) for x in task["parts"]] == [("both", 12)]
    assert len(task["changed"]) == task["lost"] + task["gained"] > 0
    for row in task["changed"]:
        right = row["reply"] if row["change"] == "gained" else row["reference_reply"]
        assert row["answer"] == right and row["reply"] != row["reference_reply"]
        assert row["place"][:6] in ("a, row", "b, row") and row["prompt"].startswith("Q: ")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("process_docs: !function marking.text", "it imports marking.text"),
        ("include: ../base.yaml", "it imports marking.text"),
        ("unsafe_code: true", "`unsafe_code`"),
        ("class: marking.text", "`class`"),
        ("use_prompt: a.yaml:b", "`use_prompt`"),
        ("description: '{{ question.__class__ }}'", "a template"),
    ],
)
def test_a_task_that_runs_code_needs_consent(text, said, tmp_path):
    (tmp_path / "base.yaml").write_text("process_docs: !function marking.text")
    task = choice_task(tmp_path / "own", text=text)
    if "description" in text:
        task = choice_task(tmp_path / "own", doc_to_text="{{ question.__class__ }}")
    for folder in (tmp_path, task.parent):
        (folder / "marking.py").write_text(MARKING)
    (task.parent / "group.yaml").write_text("group: all\ntask: [choices]")
    for given in (task, task.parent, task.parent / "group.yaml"):
        with pytest.raises(UntrustedCode, match=f"{said}.*--trust-remote-code"):
            load(given)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset_path": "script.py"},
        {"dataset_path": "pandas"},
        {"metric_list": metrics("someone/metric")},
        {"metric_list": metrics("acc", hf_evaluate=True)},
    ],
)
def test_so_do_data_and_metrics_that_are_code(keys, tmp_path):
    with pytest.raises(UntrustedCode):
        load(choice_task(tmp_path, **keys))


def test_with_consent_the_code_runs(tmp_path):
    (tmp_path / "marking.py").write_text(MARKING)
    task = choice_task(tmp_path)
    task.write_text(task.read_text() + "doc_to_decontamination_query: !function marking.text")
    assert list(load(task, trust_remote_code=True).loaded) == ["choices"] and Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("task: [", "line 1 is not valid YAML"),
        ("doc_to_text: a", "has no `task`"),
        ("task: a\ninclude: t.yaml", "includes itself"),
        ("task: a\ninclude: gone.yaml", "gone.yaml, which does not exist"),
        ("group: a\ntask: [a]", "holds itself"),
        ("task: a\ndataset_path: json\ndataset_kwargs: {data_files: x.json}", "a does not load"),
    ],
)
def test_a_faulty_task_is_refused(text, said):
    Path("t.yaml").write_text(text)
    with pytest.raises(QconvertError, match=said):
        load("t.yaml")


@pytest.mark.sweep
def test_the_harnesss_own_tasks_are_found_by_name(monkeypatch):
    """With rows in the form of GSM8K's, since there is no network."""
    import datasets

    rows = datasets.Dataset.from_list([{"question": x, "answer": "#### 4"} for x in PROMPTS])
    splits = datasets.DatasetDict(train=rows, test=rows)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    assert load("gsm8k").loaded["gsm8k"]["tasks"]["gsm8k"].get_config("num_fewshot") == 5
    with pytest.raises(QconvertError, match=r"no task gsm8kk.*did you mean gsm8k\?"):
        load("gsm8kk")
    with pytest.raises(UntrustedCode, match="humaneval runs code"):
        load("humaneval")
    with pytest.raises(QconvertError, match="the task gsm8k is in both"):
        Path("g.yaml").write_text("group: mine\ntask: [gsm8k]")
        load("g.yaml,gsm8k")


def test_without_the_harness_it_says_what_to_install(monkeypatch):
    def absent(name):
        raise harness.PackageNotFoundError(name)

    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    (wanted,) = project["project"]["optional-dependencies"]["tasks"]
    assert wanted.removeprefix("lm-eval") == harness.RELEASES
    for version in (absent, lambda _: "0.4.9"):
        monkeypatch.setattr(harness, "version", version)
        with pytest.raises(QconvertError, match=r"pip install 'qconvert\[tasks\]'"):
            load("gsm8k")


@pytest.mark.sweep
@pytest.mark.real_model
def test_a_pretrained_reference_gets_the_harnesss_score(tmp_path, monkeypatch):
    """Sums, of which it knows some."""
    name, sums = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        list(product((2, 7, 13, 40), (1, 3, 5, 8, 11, 20))),
    )
    rows = [{"question": f"What is {a} + {b}?", "answer": f" {a + b}"} for a, b in sums]
    keys = {"doc_to_target": "answer", "target_delimiter": "", "fewshot_split": "test"}
    keys |= {"num_fewshot": 2, "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}}
    write_task(tmp_path, "sums", rows, metric_list=metrics("exact_match"), **keys)
    keys = {"doc_to_target": "answer", "doc_to_text": "{{question[8:-1]}} ="}
    write_task(tmp_path, "terms", rows, output_type="loglikelihood", **keys)
    report = qconvert.verify(name, quantization="fp8", target="h100", tasks=tmp_path, **QUICK)
    assert_same(report.task, harness_own(name, tmp_path, ["sums", "terms"], monkeypatch))
    assert 0 < report.task["reference_accuracy"] < 1
