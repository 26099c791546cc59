"""The model card, and `--push-to` against a stand-in for the Hub on this machine."""

import re
import shutil
from pathlib import Path

import pytest
import tiny
from fake_hub import COMMIT, TOKEN, taking_uploads
from huggingface_hub import ModelCard

import qconvert
from qconvert.batch.jobs import load_jobs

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
    (folder / "USAGE.md").write_text("POST /v1/chat/completions, as in /home/me/work/ask.py")
    return folder


def test_what_is_pushed_is_whole_and_tells_nothing_of_this_machine(hub, source, tmp_path):
    data, output = tmp_path / "my files/secret plans/text.txt", tmp_path / "my files/out"
    data.parent.mkdir()
    data.write_text("words " * 99)
    hub.repos["me/tiny-fp8"] = {"model-00001-of-00002.safetensors": b"old", ".gitattributes": b""}
    hub.repos["me/tiny-fp8"]["additional_chat_templates/old.jinja"] = b"never verified"
    options = {"calibration": data, "push_to": "me/tiny-fp8", "ignore": "*.down_proj", **OPTIONS}
    report = qconvert.quantize(source, output=output, **options)
    assert (report.published, hub.commits) == (f"{hub.url}/me/tiny-fp8", 1)
    files = hub.repos["me/tiny-fp8"]
    assert files.keys() == {x.name for x in output.iterdir()} | {".gitattributes"}
    for private in (str(tmp_path), "my files", "secret plans", TOKEN):
        assert [name for name, content in files.items() if private.encode() in content] == []
    assert files["USAGE.md"] == b"POST /v1/chat/completions, as in ask.py"
    assert (output / "ORIGINAL_README.md").read_bytes() == (source / "README.md").read_bytes()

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
    (output / "train.log").write_text(f"export HF_TOKEN={TOKEN}")
    with pytest.raises(qconvert.QconvertError, match=r"train\.log holds an access token"):
        qconvert.verify(output, push_to="me/tiny", **tiny.QUICK)
    (output / "train.log").write_text("saved to /home/alice/plans/step-500")
    with pytest.raises(qconvert.QconvertError, match=r"train\.log holds /home/alice"):
        qconvert.verify(output, push_to="me/tiny", **tiny.QUICK)
    (output / "train.log").unlink()
    (output / "README.md").write_text("My own card.")
    before = tiny.snapshot(output)
    assert qconvert.verify(output, push_to="me/tiny", **tiny.QUICK).published
    assert (hub.repos["me/tiny"]["README.md"], tiny.snapshot(output)) == (b"My own card.", before)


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
