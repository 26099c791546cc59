"""`--score` on tiny models, whose replies are held against transformers' own."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from fake_server import Engine, Fake, serving
from scoring import PROMPTS, chat_reply, greedy, write_rows

import qconvert
from qconvert import QconvertError
from qconvert.checks.accuracy import on_runtime
from qconvert.checks.accuracy.replies import before

LENGTH = 40  # more than one round
QUICK = {"samples": 1, "seq_len": 16, "score": "exact", "max_new_tokens": LENGTH}


@pytest.fixture(scope="module")
def engine(model_of):
    return Engine(model_of(dtype=torch.float32))


@pytest.fixture(scope="module")
def data(engine, tmp_path_factory):
    """The original gets all but the last right."""
    rows = [{"prompt": x, "answer": chat_reply(engine, x, LENGTH)} for x in PROMPTS]
    rows.append({"prompt": "PRIVATE question", "answer": "PRIVATE answer"})
    return write_rows(tmp_path_factory.mktemp("data") / "questions.jsonl", rows)


@pytest.fixture
def exact(model_of):
    """In float32, where no rounding tips a choice of token."""
    return {"reference": model_of(dtype=torch.float32), "dtype": "float32", "target": "sm120"}


@pytest.fixture(scope="module")
def coarse(model_of, tmp_path_factory):
    output = tmp_path_factory.mktemp("coarse") / "checkpoint"
    settings = {"scheme": "nvfp4a16", "method": "nearest", "kv_cache": "none", "no_verify": True}
    qconvert.quantize(model_of(dtype=torch.float32), target="sm120", output=output, **settings)
    return output


def test_both_models_reply_and_the_gate_holds(coarse, data, exact, monkeypatch):
    batches, generate = [], on_runtime.generate

    def counted(model, prompts, *rest):
        batches.append((model.checkpoint.name, len(prompts)))
        return generate(model, prompts, *rest)

    monkeypatch.setattr(on_runtime, "generate", counted)
    monkeypatch.setattr("qconvert.runtime.generation._MOST_PROMPTS", 4)
    report = qconvert.verify(coarse, data=data, max_drop="5%", **exact, **QUICK)
    task = report.task
    assert task["reference_right"] == "1111110" and task["rows"] == 7
    assert task["lost"] == task["right"][:6].count("0") > 0 == task["gained"]
    assert task["interval"][0] < task["accuracy"] - 6 / 7 < task["interval"][1]
    assert [x["place"] for x in task["changed"]] == [
        f"line {at}" for at, x in enumerate(task["right"][:6], 1) if x == "0"
    ]
    assert all(x["reference_reply"] == x["answer"].strip() != x["reply"] for x in task["changed"])
    assert report.verdict == "fail" and "accuracy-below-limit" in tiny.by_code(report)
    assert max(size for _, size in batches) == 4 and len({name for name, _ in batches}) == 2


def test_a_row_is_refused_before_any_model_runs(coarse, tmp_path, monkeypatch, command):
    monkeypatch.setattr("qconvert.runtime.model.Model.__init__", None)
    rows = [{"prompt": "Why?", "answer": "So"}] * 20
    for last, said in (
        ({"prompt": "Hm"}, "no answer"),
        ({"prompt": "a" * 500, "answer": 1}, "a prompt"),
    ):
        file = write_rows(tmp_path / "a.jsonl", [*rows, last])
        result = command("verify", coarse, "--data", file, "--score", "contains")
        assert result.status == 2 and f"a.jsonl, line 21 has {said}" in result.err


@pytest.mark.parametrize("style", ["vllm", pytest.param("sglang", marks=pytest.mark.sweep)])
def test_a_server_answers_for_the_checkpoint(style, model_of, engine, data):
    about = "/get_server_info"  # an SGLang that gives no ids
    with serving(Fake(engine, style, about=about)) as url:
        model = model_of(dtype=torch.float32)
        report = qconvert.verify(model, static=True, endpoint=url, data=data, **QUICK)
    assert (report.task["right"], report.task["answered_by"]) == ("1111110", "server")
    assert report.task["reference_accuracy"] is None


@pytest.mark.sweep
def test_a_server_is_paired_with_the_original_and_its_failure_is_no_pass(
    coarse, engine, data, exact
):
    def refuse(handler, body):
        return (body or {}).get("max_tokens") == LENGTH and handler.send(400, {"error": "no"})

    with serving(Fake(engine)) as url:
        task = qconvert.verify(coarse, endpoint=url, data=data, **exact, **QUICK).task
    assert task["right"] == task["reference_right"] == "1111110"
    with serving(Fake(engine, intercept=refuse)) as url:
        report = qconvert.verify(coarse, endpoint=url, data=data, max_drop=0.1, **exact, **QUICK)
    assert report.task is None and report.verdict != "pass"
    assert any(x.startswith("the accuracy: the server failed") for x in report.skipped)


@pytest.mark.sweep
def test_the_references_replies_are_made_once(coarse, data, exact, monkeypatch):
    first = qconvert.verify(coarse, data=data, **exact, **QUICK)
    asked, generate = set(), on_runtime.generate
    monkeypatch.setattr(
        on_runtime, "generate", lambda x, *rest: asked.add(x.checkpoint.name) or generate(x, *rest)
    )
    assert qconvert.verify(coarse, data=data, **exact, **QUICK).task == first.task
    assert asked == {first.checkpoint}


@pytest.mark.sweep
def test_without_an_original_the_gate_is_not_passed(coarse, data, tmp_path):
    alone = tiny.foreign(tiny.altered(coarse, tmp_path / "alone"))
    (alone / "README.md").unlink()
    report = qconvert.verify(alone, data=data, max_drop=0.5, **QUICK)
    assert report.verdict == "incomplete" and report.task["lost"] is None


@pytest.mark.sweep
def test_a_base_model_continues_the_prompt_up_to_its_context(model_of, tmp_path):
    base = shutil.copytree(model_of(dtype=torch.float32), tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    engine, prompts = Engine(base), ["Once", "so " * 160]
    said = [greedy(engine, engine.tokenizer.encode(x), min(LENGTH, 512 - len(x))) for x in prompts]
    answers = [before(text.lstrip(), ["\n\n"]) for text, _ in said]
    rows = [{"prompt": x, "answer": y} for x, y in zip(prompts, answers, strict=True)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    task = qconvert.verify(base, no_reference=True, dtype="float32", data=data, **QUICK).task
    assert task["right"] == "11"
    assert task["parts"][0]["replies_cut"] == sum(is_cut for _, is_cut in said) > 0


@pytest.mark.sweep
def test_rows_with_images_are_scored(family_of, tmp_path):
    from PIL import Image

    model, rows = family_of("qwen2_5_vl"), [{"prompt": "Why?", "answer": "So"}]
    for colour, side in (("red", 56), ("blue", 56), ("green", 112)):
        Image.new("RGB", (side, side), colour).save(tmp_path / f"{colour}.png")
        rows.append({"image": f"{colour}.png", "question": "Which?", "answer": colour})
    given = QUICK | {"data": write_rows(tmp_path / "a.jsonl", rows), "max_new_tokens": 3}
    task = qconvert.verify(model, reference=model, **given).task
    assert (task["rows"], task["lost"], task["gained"]) == (4, 0, 0)
    assert [x["prompt"] for x in task["missed"]][1:3] == ["[red.png] Which?", "[blue.png] Which?"]
    assert all(x["reply"] == x["reference_reply"] for x in task["missed"])


@pytest.mark.sweep
def test_a_recipe_gates_each_member_and_stores_no_row(model_of, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = shutil.copy(data, tmp_path)

    def run(max_drop):
        keys = {"model": str(model_of(dtype=torch.float32)), "target": "sm80,sm120"}
        keys |= {
            "scheme": "nvfp4a16",
            "method": "nearest",
            "kv_cache": "none",
            "max_drop": max_drop,
        }
        keys["verify"] = QUICK | {"data": "questions.jsonl", "dtype": "float32"}
        Path("r.yaml").write_text(json.dumps(keys))
        return qconvert.run("r.yaml").jobs[0]

    job = run("99%")
    assert job.report.task["changed"] and "accuracy-below-limit" not in tiny.by_code(job.report)
    stored = b"".join(tiny.snapshot(Path(job.output)).values())
    assert b'"reference_right"' in stored
    assert [x for x in (b"PRIVATE", *map(str.encode, PROMPTS[:3])) if x in stored] == []
    job = run(0)
    assert job.steps == [] and [x["verdict"] for x in job.report.fleet] == ["fail", "fail"]
    with Path(rows).open("a") as file:
        file.write('{"prompt": "One more", "answer": 1}\n')
    assert run(0).report.task["rows"] == 8
    with pytest.raises(QconvertError, match="line 1: --max-drop cannot be 1"):
        run(1)
