"""Folders as transformers' Trainer leaves them: often in fp32, and without a tokenizer."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, Trainer, TrainingArguments

import qconvert
from qconvert import QconvertError
from qconvert.commands import build

SMALL = {"target": "sm120", "scheme": "fp8-dynamic", "samples": 2, "seq_len": 16}
DATA_FREE = SMALL | {"kv_cache": "none", "no_verify": True}
BORROWED = ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture(scope="module")
def base(model_of):
    return model_of("qwen2")  # its embeddings are tied


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """`checkpoint-1`, in fp32, beside what `save_model` wrote."""
    runs = tmp_path_factory.mktemp("my runs")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, use_cache=False)
    rows = [dict.fromkeys(["input_ids", "labels"], tiny.sample_ids(seed=x)) for x in range(8)]
    arguments = TrainingArguments(runs, max_steps=1, use_cpu=True, report_to="none")
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    return runs / "checkpoint-1"


def copy_of(folder, copy, without=()):
    return Path(shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(*without)))


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_plan_says_that_a_tokenizer_is_needed_and_quantize_stops(trained, base, tmp_path):
    needed = tiny.by_code(qconvert.plan(trained, target="sm120"))["tokenizer-needed"]
    assert "--tokenizer" in needed.message and "probably" not in needed.fix
    given = tiny.by_code(qconvert.plan(trained, target="sm120", tokenizer=base))
    assert "tokenizer-needed" not in given and "optimizer.pt" in given["files-left-out"].message
    for options in ({"no_verify": True}, {"kv_cache": "none"}):
        with pytest.raises(QconvertError, match="needs --tokenizer"):
            qconvert.quantize(trained, output=tmp_path / "out", **SMALL, **options)
    assert not list(tmp_path.iterdir())


def test_the_base_model_is_suggested(trained, tmp_path):
    source = copy_of(trained, tmp_path / "runs/checkpoint-1")

    def suggested():
        fix = tiny.by_code(qconvert.plan(source, target="sm120"))["tokenizer-needed"].fix
        return shlex.split(fix)[-1]

    (source.parent / "README.md").write_text("---\nbase_model: org/by-card\n---\n")
    assert suggested() == "org/by-card"
    edit(source / "config.json", lambda x: x.update(_name_or_path="org/by-config"))
    assert suggested() == "org/by-config"
    tiny.make_tokenizer().save_pretrained(source.parent)
    assert suggested() == str(source.parent)


def test_a_borrowed_tokenizer_is_written_verified_and_repaired(trained, base, tmp_path):
    other, out = copy_of(base, tmp_path / "secret place/base"), tmp_path / "out"
    (other / "LICENSE").write_text("not the source's")
    before = tiny.snapshot(trained), tiny.snapshot(other)
    report = qconvert.quantize(trained, output=out, tokenizer=other, **SMALL)
    assert report.verdict == "pass" and report.metrics["kl_mean"] < 0.02
    assert ", ".join(BORROWED) in tiny.by_code(report)["files-borrowed"].message
    assert before == (tiny.snapshot(trained), tiny.snapshot(other))
    own = ["README.md", "config.json", "generation_config.json", "model.safetensors"]
    assert {x.name for x in out.iterdir()} == {*own, *BORROWED, "qconvert.json"}
    assert not any(b"secret place" in content for content in tiny.snapshot(out).values())
    assert json.loads((out / "qconvert.json").read_text())["options"]["tokenizer"] == "base"
    words = shlex.split(report.refine["command"])
    assert words[words.index("--tokenizer") + 1] == str(other)

    (out / "chat_template.jinja").unlink()
    lost = tiny.by_code(qconvert.verify(out, samples=1, seq_len=8))["file-missing"]
    assert (lost.severity, lost.where) == ("error", "chat_template.jinja")
    mended = tmp_path / "mended"
    qconvert.repair(out, target="sm120", output=mended, reference=trained, no_verify=True)
    assert (mended / "chat_template.jinja").read_text() == tiny.TEMPLATE
    # What becomes of that folder later says nothing about the checkpoint.
    edit(other / "tokenizer_config.json", lambda x: x.update(eos_token="<pad>"))
    assert qconvert.verify(mended, samples=1, seq_len=8).verdict == "pass"
    unjudged = qconvert.verify(out, samples=1, seq_len=8)
    assert unjudged.verdict == "incomplete"
    assert any("chat_template.jinja has changed" in x for x in unjudged.skipped)


def test_what_the_source_has_stays_and_the_rest_is_borrowed(base, tmp_path, capsys):
    other = copy_of(base, tmp_path / "other", ["config.json", "*.jinja", "*.safetensors"])
    changes = {"chat_template": "{{ messages[0].content }}", "eos_token": "<pad>"}
    edit(other / "tokenizer_config.json", lambda x: x.update(changes))

    def made(name, *without):
        source, out = copy_of(base, tmp_path / name, without), tmp_path / f"{name}-out"
        assert qconvert.quantize(source, output=out, tokenizer=other, **DATA_FREE).verdict == "pass"
        assert (out / "tokenizer.json").exists()
        end = json.loads((out / "tokenizer_config.json").read_text())["eos_token"]
        return end, (out / "chat_template.jinja").read_text()

    assert made("whole") == ("</s>", tiny.TEMPLATE)
    assert "--tokenizer is not used" in capsys.readouterr().err
    assert made("no-template", "*.jinja") == ("</s>", changes["chat_template"])
    assert made("no-vocabulary", "tokenizer.json") == ("</s>", tiny.TEMPLATE)
    assert made("only-template", "tokenizer*") == ("<pad>", tiny.TEMPLATE)


def test_a_tokenizers_code_comes_with_it_but_not_the_models(trained, base, tmp_path):
    other = copy_of(base, tmp_path / "other")
    classes = {"AutoTokenizer": ["tokenization_x.X", None]}
    edit(other / "tokenizer_config.json", lambda x: x.update(auto_map=classes))
    edit(other / "config.json", lambda x: x.update(auto_map={"AutoModel": "modeling_x.X"}))
    for file in ("tokenization_x.py", "modeling_x.py"):
        (other / file).write_text('FILES = "pieces.txt", "model.safetensors", "config.json"')
    (other / "pieces.txt").touch()
    report = qconvert.plan(trained, target="sm120", tokenizer=other)
    taken = tiny.by_code(report)["files-borrowed"].message.rpartition(": ")[2].split(", ")
    assert set(taken) == {*BORROWED, "tokenization_x.py", "pieces.txt"}


def test_a_tokenizer_that_does_not_fit_is_refused_by_plan(trained, base, model_of, tmp_path):
    def refusal(source, other):
        with pytest.raises(QconvertError) as error:
            qconvert.plan(source, target="sm120", tokenizer=other)
        return error.value.message

    larger = tiny.make_tokenizer()
    larger.add_tokens([f"new{x}" for x in range(20)])
    larger.save_pretrained(tmp_path / "larger")
    assert "past the embedding's 272 rows" in refusal(trained, tmp_path / "larger")
    wide = copy_of(model_of(vocab_size=2048), tmp_path / "wide", ["tokenizer*"])
    assert "259 tokens, and the embedding has 2,048 rows" in refusal(wide, base)
    chat = copy_of(trained, tmp_path / "chat")
    edit(chat / "generation_config.json", lambda x: x.update(eos_token_id=[2, 259]))
    assert "token 259, which that tokenizer lacks" in refusal(chat, base)
    other = copy_of(base, tmp_path / "other")
    edit(other / "tokenizer.json", lambda x: x["model"]["vocab"].update(a=260))
    assert "'a' is token 260" in refusal(copy_of(base, tmp_path / "part", ["*.jinja"]), other)
    (other / "tokenizer.json").write_text("{")
    assert "tokenizer.json" in refusal(trained, other)
    assert "holds no tokenizer" in refusal(trained, trained.parent)
    assert "does not exist" in refusal(trained, tmp_path / "absent")
    assert "is a file" in refusal(trained, base / "tokenizer.json")
    resized = copy_of(model_of(vocab_size=261), tmp_path / "resized", ["tokenizer*"])
    report = qconvert.plan(resized, target="sm120", tokenizer=base)
    assert tiny.by_code(report)["tokenizer-differs"].severity == "warning"


def test_work_resumes_only_with_the_same_tokenizer(trained, base, tmp_path, monkeypatch, capsys):
    moved, changed = (copy_of(base, tmp_path / name) for name in ("moved", "changed"))
    (changed / "chat_template.jinja").write_text("{{ messages[0].content }}")

    def stopped_with(other):
        with pytest.raises(KeyboardInterrupt):
            qconvert.quantize(trained, output=tmp_path / "out", tokenizer=other, **DATA_FREE)
        return capsys.readouterr().err

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(build, "begin_card", stop)
    stopped_with(base)
    assert "Resuming from" in stopped_with(moved)
    assert "had another --tokenizer" in stopped_with(changed)


def test_a_vision_model_borrows_its_processor(family_of, base, tmp_path):
    whole = copy_of(family_of("idefics3"), tmp_path / "whole", ["*processor_config.json"])
    AutoProcessor.from_pretrained(family_of("idefics3")).save_pretrained(whole)
    source = copy_of(whole, tmp_path / "source", ["*processor_config.json"])
    with pytest.raises(QconvertError, match="no image processor, so quantize needs --tokenizer"):
        qconvert.quantize(source, output=tmp_path / "out", **DATA_FREE)
    with pytest.raises(QconvertError, match="holds no image processor"):
        qconvert.plan(source, target="sm120", tokenizer=base)
    # As a Trainer that was given only the image processor saves it.
    settings = json.loads((whole / "processor_config.json").read_text())["image_processor"]
    (source / "preprocessor_config.json").write_text(
        json.dumps(settings | {"image_std": [0.3] * 3})
    )
    out = tmp_path / "out"
    report = qconvert.quantize(source, output=out, tokenizer=whole, no_verify=True, **SMALL)
    assert report.verdict == "pass"
    processor = AutoProcessor.from_pretrained(out)
    assert list(processor.image_processor.image_std) == [0.3] * 3
    assert processor.image_seq_len == AutoProcessor.from_pretrained(whole).image_seq_len


def test_a_draft_is_named_by_plan_and_quantize_among_many_checkpoints(base, tmp_path):
    source = copy_of(base, tmp_path / "runs")
    copy_of(base, source / "draft")
    for step in range(30):
        (source / f"checkpoint-{step}").mkdir()
        shutil.copy(base / "config.json", source / f"checkpoint-{step}")
    planned = qconvert.plan(source, target="sm120")
    for report in (planned, qconvert.quantize(source, output=tmp_path / "out", **DATA_FREE)):
        assert "draft/, checkpoint-0/" in tiny.by_code(report)["files-left-out"].message
    assert not (tmp_path / "out/draft").exists()
