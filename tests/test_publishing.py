"""The model card, and `--push-to` against a stand-in for the Hub on this machine."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from fake_hub import COMMIT, TOKEN, taking_uploads
from huggingface_hub import ModelCard
from test_overwrite import INDEX, RELEASED, held, put

import qconvert
from qconvert.batch.jobs import load_jobs
from qconvert.checkpoint.hub.repository import COMMIT_TITLE
from qconvert.commands.publish import publish
from qconvert.reports.report import Report

OPTIONS = {"target": "sm120", **tiny.QUICK}


@pytest.fixture(autouse=True)
def hub():
    with taking_uploads() as server:
        yield server


@pytest.fixture
def source(model_of, tmp_path):
    """As the Hub's cache holds it, with what a training run leaves in its files."""
    folder = tmp_path / f"my files/models--org--tiny/snapshots/{COMMIT}"
    tiny.altered(model_of(), folder, config=lambda x: x.update(_name_or_path=f"{tmp_path}/base"))
    card = "---\nlicense: other\nlicense_name: own-terms\nbase_model: org/older\n---\n"
    (folder / "README.md").write_text(f"{card}Tuned from {tmp_path}/base with {TOKEN}.\n")
    (folder / "USE_POLICY.md").write_text("POST /v1/chat/completions, as in /home/me/work/ask.py")
    return folder


def test_what_is_pushed_is_whole_and_tells_nothing_of_this_machine(hub, source, tmp_path):
    data, output = tmp_path / "my files/secret plans/text.txt", tmp_path / "my files/out"
    data.parent.mkdir()
    data.write_text("words " * 99)
    hub.repos["me/tiny-fp8"] = {".gitattributes": b""}
    options = {"calibration": data, "push_to": "me/tiny-fp8", "ignore": "*.down_proj", **OPTIONS}
    report = qconvert.quantize(source, output=output, **options)
    assert (report.published, hub.commits) == (f"{hub.url}/me/tiny-fp8", 1)
    files = hub.repos["me/tiny-fp8"]
    assert files.keys() == {x.name for x in output.iterdir()} | {".gitattributes"}
    for private in (str(tmp_path), "my files", "secret plans", TOKEN):
        assert [name for name, content in files.items() if private.encode() in content] == []
    assert files["USE_POLICY.md"] == b"POST /v1/chat/completions, as in ask.py"
    assert (output / "ORIGINAL_README.md").read_bytes() == files["ORIGINAL_README.md"]
    assert files["ORIGINAL_README.md"].endswith(b"---\nTuned from base with ....\n")

    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data["base_model_relation"]) == ("org/tiny", "quantized")
    assert (card.data.license, card.data.license_name) == ("other", "own-terms")
    for told in (
        "**emulated**",
        f"| {report.metrics['kl_mean']:.4f} |",
        "vllm serve me/tiny-fp8\n",
    ):
        assert told in card.text
    (data.parent / "recipe.yaml").write_text(re.search("```yaml\n(.*?)```", card.text, re.S)[1])
    (job,) = load_jobs([data.parent / "recipe.yaml"])
    assert job.source == f"org/tiny@{COMMIT}"
    qconvert.quantize(source, output=tmp_path / "again", no_verify=True, **job.quantize)
    assert (tmp_path / "again/model.safetensors").read_bytes() == files["model.safetensors"]

    (tmp_path / "download").mkdir()
    for name, content in files.items():
        (tmp_path / "download" / name).write_bytes(content)
    assert qconvert.verify(tmp_path / "download", reference=source, **tiny.QUICK).verdict == "pass"


def test_nothing_is_pushed_without_a_pass(hub, model_of, tmp_path):
    options = {"output": tmp_path / "out", "push_to": "me/tiny", **OPTIONS}
    for wrong, cause in [({"no_verify": True}, "--no-verify"), ({"push_to": "a b/c"}, "cannot be")]:
        with pytest.raises(qconvert.QconvertError, match=cause):
            qconvert.quantize(model_of(), **options | wrong)
    with pytest.raises(qconvert.QconvertError, match="would replace"):
        qconvert.quantize("me/tiny@main", **options)
    assert not list(tmp_path.iterdir())
    report = qconvert.quantize(model_of(), max_kl=0, **options)
    assert (report.verdict, report.published, hub.repos) == ("fail", None, {})
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.base_model is None and "vllm serve" not in card.text
    assert str(model_of().parent) not in card.content


def test_a_failed_push_loses_nothing_and_verify_can_push(hub, source, tmp_path):
    output, hub.token = tmp_path / "out", "hf_wrong"
    with pytest.raises(qconvert.QconvertError, match=r"passed, but was not pushed.*write access"):
        qconvert.quantize(source, output=output, push_to="me/tiny", **OPTIONS)
    hub.token = TOKEN
    (output / "NOTICE").write_text("words " * (3 << 20) + f"HF_TOKEN={TOKEN}")  # 18 MiB
    with pytest.raises(qconvert.QconvertError, match="NOTICE holds an access token"):
        qconvert.verify(output, push_to="me/tiny", **tiny.QUICK)
    (output / "NOTICE").write_text("saved to /home/alice/plans/step-500")
    with pytest.raises(qconvert.QconvertError, match="NOTICE holds /home/alice"):
        qconvert.verify(output, push_to="me/tiny", **tiny.QUICK)
    (output / "NOTICE").rename(output / "train.log")
    (output / "README.md").write_text("My own card.")
    before = tiny.snapshot(output)
    assert qconvert.verify(output, push_to="me/tiny", **tiny.QUICK).published
    assert (hub.repos["me/tiny"]["README.md"], tiny.snapshot(output)) == (b"My own card.", before)
    assert "train.log" not in hub.repos["me/tiny"]


@pytest.mark.sweep
def test_a_run_pushes_each_job_that_passes_its_gates_once(hub, model_of, tmp_path):
    shutil.copytree(model_of(), tmp_path / "tiny")
    text = "model: tiny\nkv_cache: none\nverify: {samples: 2, seq_len: 32}\n"
    path = Path(tmp_path, "recipe.yaml")
    path.write_text(text + "jobs: [{target: sm120}, {target: sm90, max_kl: 0}]")
    with pytest.raises(qconvert.QconvertError, match="for 2 checkpoints"):
        qconvert.run(path, output=tmp_path / "runs", push_to="me/one")
    for _ in range(2):
        jobs = qconvert.run(path, output=tmp_path / "runs", push_to="me").jobs
        assert (list(hub.repos), hub.commits) == (["me/tiny-fp8-dynamic-sm120"], 1)
        assert [bool(job.report.published) for job in jobs] == [True, False]
    Path(jobs[0].output, "README.md").write_text("My own card.")
    qconvert.run(path, output=tmp_path / "runs", push_to="me")
    assert hub.repos["me/tiny-fp8-dynamic-sm120"]["README.md"] == b"My own card."


OTHERS = {
    "README.md": b"Written by a person.",
    "model-q4.gguf": b"gguf",
    "model.onnx": b"onnx",
    "adapter_config.json": b"{}",
    "adapter_model.safetensors": b"lora",
    "evals/results.json": b"{}",
}


def push(folder):
    return publish(folder, "me/tiny", Report(verdict="pass", target="sm120"))


@pytest.mark.parametrize("maker", ["qconvert", "another tool"])
def test_a_push_replaces_only_an_earlier_push(hub, checkpoint_of, tmp_path, maker):
    there = hub.repos["me/tiny"] = OTHERS | {"LICENSE": b"theirs"}
    first, second = (shutil.copytree(checkpoint_of(x), tmp_path / x) for x in ("fp8", "fp8-block"))
    if maker == "another tool":
        tiny.foreign(first), tiny.foreign(second)
    put(first, {"additional_chat_templates/old.jinja": b"old", "LICENSE": b"ours"})
    push(first)
    assert there["ORIGINAL_LICENSE"] == b"ours" and "additional_chat_templates/old.jinja" in there
    push(second)
    assert OTHERS.items() <= there.items() and there["LICENSE"] == b"theirs"
    added = {"LICENSE", INDEX, "qconvert.json" if maker == "qconvert" else "qconvert-pushed.json"}
    assert there.keys() == {*OTHERS, *held(second), *added}
    assert there["model.safetensors"] == held(second)["model.safetensors"]
    # Or vLLM would load the adapter's file as part of the model.
    assert set(json.loads(there[INDEX])["weight_map"].values()) == {"model.safetensors"}


def test_a_card_that_was_edited_on_the_hub_stays(hub, checkpoint_of):
    push(checkpoint_of())
    there = hub.repos["me/tiny"]
    push(checkpoint_of("fp8-block"))
    assert b"fp8-block" in there["README.md"]
    edited = there["README.md"] = there["README.md"].replace(b"## Ver", b"Our evals.\n## Ver")
    push(checkpoint_of())
    assert there["README.md"] == edited
    there["generation_config.json"] = b'{"temperature": 0.6}'
    with pytest.raises(qconvert.QconvertError, match=r"edited since.*generation_config\.json"):
        push(checkpoint_of())


@pytest.mark.parametrize("title", [COMMIT_TITLE, "Upload folder"])
def test_a_push_of_the_first_release_is_known(hub, checkpoint_of, title):
    old = held(RELEASED / "checkpoint") | {"additional_chat_templates/old.jinja": b"old"}
    hub.titles |= {("me/tiny", *x): title for x in old.items()}
    mine = {"model-q4.gguf": b"gguf", "additional_chat_templates/mine.jinja": b"mine"}
    there = hub.repos["me/tiny"] = old | mine
    push(checkpoint_of())
    assert there.keys() - {"LICENSE"} == {*held(checkpoint_of()), *mine}
    assert there["README.md"] != old["README.md"]
    edited = there["README.md"] = old["README.md"] + b"Our evals."
    push(checkpoint_of())
    assert there["README.md"] == edited


@pytest.mark.parametrize(
    "file",
    [
        *("config.json", "model.safetensors", INDEX, "original/consolidated.safetensors"),
        *("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "params.json"),
    ],
)
def test_files_that_would_be_loaded_instead_are_refused_before_the_work(
    hub, model_of, checkpoint_of, tmp_path, file
):
    hub.repos["me/tiny"] = {file: b"{}"}
    with pytest.raises(qconvert.QconvertError, match=f"did not push.*{file}"):
        qconvert.quantize(model_of(), output=tmp_path / "out", push_to="me/tiny", **OPTIONS)
    with pytest.raises(qconvert.QconvertError, match=f"did not push.*{file}"):
        push(checkpoint_of())
    assert (hub.commits, list(tmp_path.iterdir())) == (0, [])


def test_no_value_of_private_data_is_pushed(hub, checkpoint_of, tmp_path):
    row = {"text": "a patient's record " * 3, "domain": "oncology-acme"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    report = qconvert.verify(checkpoint_of(), data=tmp_path / "rows.jsonl", push_to="me/tiny")
    assert report.breakdown["kinds"][0]["name"] == "oncology-acme"
    pushed = b"".join(hub.repos["me/tiny"].values())
    assert b"oncology" not in pushed and b"patient" not in pushed
