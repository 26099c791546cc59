import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import tiny
from filelock import FileLock

from qconvert import QconvertError
from qconvert.checkpoint.output import staging

QUICK = ("--samples", 4, "--seq-len", 64)
FAST = ("--target", "sm120", "--kv-cache", "none", "--no-verify")
ROOT = Path(__file__).parent.parent


def assert_refused(result, cause):
    assert result.status == 2
    error = result.err[result.err.index("error: ") :]
    assert cause in error
    assert len(error.splitlines()) == 2 and "hint: " in error
    assert "unexpected" not in error


def test_quantize_shows_sizes_the_verdict_and_the_serve_command(command, model_of, tmp_path):
    result = command("quantize", model_of(), "--target", "RTX PRO 6000", *QUICK)
    assert result.status == 0
    assert "Plan for" in result.err
    assert re.search(r"size +0\.7 MB -> 0\.4 MB \(6\d%\)", result.out)
    assert "PASS for sm120, tp 1 (emulated on cpu" in result.out
    assert f"vllm serve {tmp_path / 'model-fp8-dynamic-sm120'}\n" in result.out
    assert "fp8 KV cache on" in result.out and "--kv-cache-dtype bfloat16" in result.out


def test_int8_on_blackwell_gives_the_flag_in_a_command_that_can_be_pasted(
    command, model_of, tmp_path
):
    output = tmp_path / "it's $(here) [bold]"
    result = command("quantize", model_of(), *FAST, "--scheme", "W8A8", "-o", output)
    assert (result.status, "warning[server-flag-needed]" in result.out) == (0, True)
    (line,) = (line for line in result.out.splitlines() if "vllm serve" in line)
    assert shlex.split(line) == ["vllm", "serve", str(output), "--linear-backend", "triton"]
    assert "fp8 KV cache" not in result.out


def test_a_plan_that_cannot_be_served_is_status_1_and_writes_nothing(command, model_of, tmp_path):
    result = command("quantize", model_of(), "--target", "gfx90a", "--scheme", "fp8-dynamic")
    assert (result.status, "--scheme int8" in result.out) == (1, True)
    assert list(tmp_path.iterdir()) == []


def test_json_is_one_document_as_the_contract_gives_it(command, checkpoint_of):
    result = command("verify", checkpoint_of("int8"), "--json", *QUICK)
    report = json.loads(result.out)
    assert (result.status, report["format"], report["verdict"]) == (0, 1, "pass")
    assert (report["target"], report["skipped"]) == ("sm120", [])
    assert (report["execution"]["device"], report["execution"]["native"]) == ("cpu", False)
    assert "CPU" in report["execution"]["kernels"]
    assert report["metrics"]["tokens"] == 256
    assert {"kl_mean", "top1_agreement", "perplexity"} <= report["metrics"].keys()
    assert {"code", "severity", "subject", "where", "message", "fix"} <= report["findings"][
        0
    ].keys()


def test_a_failure_is_status_1_and_its_names_stay_text(command, checkpoint_of, tmp_path):
    name = "<b>&\x1b[2J[red].weight_scale"
    nan = tiny.torch.full((1,), float("nan"))
    bad = tiny.altered(
        checkpoint_of(), tmp_path / "bad", lambda tensors: tensors.update({name: nan})
    )
    result = command("verify", bad, "--junit", "new/junit.xml")
    shown = name.replace("\x1b", r"\x1b")
    assert (result.status, shown in result.out, "vllm serve" in result.out) == (1, True, False)
    assert shown in ElementTree.parse(tmp_path / "new/junit.xml").find(".//failure").text


def test_no_reference_to_be_found_is_status_3(command, checkpoint_of, tmp_path):
    record = shutil.copytree(checkpoint_of(), tmp_path / "moved") / "qconvert.json"
    content = json.loads(record.read_text())
    record.write_text(json.dumps(content | {"source": {"model": str(tmp_path / "gone")}}))
    result = command("verify", record.parent, *QUICK)
    assert (result.status, "INCOMPLETE" in result.out, "--reference" in result.out) == (
        3,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--target", "sm999"), "unknown target"),
        (("-o", "."), "holds the working directory"),
        (("--junit", "/dev/null/junit.xml"), "cannot write"),
        (("--tp", "0"), "--tp cannot be 0"),
        (("--method", "magic"), "--method cannot be"),
        (("--ignore", "nothing"), "matches no module"),
        (("--ignore", "re:("), "not a regular expression"),
        (("--calibration", "data/absent.jsonl"), "does not exist"),
        (("--device", "cuda:63"), "no device"),
        (("--device", "cpu", "--require-native"), "can only emulate sm120"),
        (("--no-verify", "--max-kl", "1"), "cannot be used with"),
    ],
)
def test_bad_options_stop_before_any_work(command, model_of, tmp_path, options, cause):
    assert_refused(command("quantize", model_of(), "--target", "sm120", *options), cause)
    assert list(tmp_path.iterdir()) == []


def truncate(folder):
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])


def index(shard):
    def write(folder):
        (folder / "model.safetensors").rename(folder / "model-1.safetensors")
        content = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": shard}})
        (folder / "model.safetensors.index.json").write_text(content)

    return write


@pytest.mark.parametrize("verb", ["quantize", "verify"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "does not exist"),
        (truncate, "model.safetensors is truncated"),
        (index("model-2.safetensors"), "lacks model-2.safetensors"),
        (index("../source/model-1.safetensors"), "lacks ../source"),
        (lambda x: (x / "model.safetensors").rename(x / "model.bin"), "never unpickles"),
        (lambda x: (x / "config.json").unlink(), "has no config.json"),
        (lambda x: (x / "config.json").write_text("{"), "not valid JSON"),
    ],
)
def test_unreadable_models_are_status_2(command, model_of, tmp_path, verb, damage, cause):
    damage(shutil.copytree(model_of(), tmp_path / "source"))
    before = tiny.snapshot(tmp_path)
    result = command(verb, tmp_path / "source", "--target", "sm120", "--json")
    assert_refused(result, cause)
    assert cause in json.loads(result.out)["error"]["message"] + result.err
    assert tiny.snapshot(tmp_path) == before


def test_code_that_comes_with_a_model_runs_only_when_asked(command, model_of, tmp_path):
    def custom(config):
        config.update(model_type="custom", auto_map={"AutoConfig": "custom.Config"})

    source = tiny.altered(model_of(), tmp_path / "source", config=custom)
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = command("quantize", source, "--target", "sm120")
    assert (result.status, "--trust-remote-code" in result.out) == (3, True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        ("done", (), "--overwrite"),
        ("models/source/inside", ("--overwrite",), "inside the source"),
        ("link/inside", (), "inside the source"),
        ("models/source", ("--overwrite",), "inside the source"),
        ("models", ("--overwrite",), "would replace"),
        ("notes", ("--overwrite",), "not a checkpoint that qconvert wrote"),
        ("notes/keep.txt", ("--overwrite",), "not a checkpoint that qconvert wrote"),
        ("notes/keep.txt/below", (), "could not write"),
        ("mine", (), "qconvert did not make it"),
    ],
)
def test_no_output_destroys_anything(
    command, model_of, checkpoint_of, tmp_path, output, flags, cause
):
    source = shutil.copytree(model_of(), tmp_path / "models/source")
    (tmp_path / "link").symlink_to(source)
    shutil.copytree(checkpoint_of(), tmp_path / "done")
    for folder in ("notes", "mine.partial"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "keep.txt").write_text("keep")
    before = tiny.snapshot(tmp_path)
    assert_refused(command("quantize", source, *FAST, "-o", output, *flags), cause)
    assert tiny.snapshot(tmp_path) == before


def test_overwrite_keeps_the_old_output_until_the_new_is_whole(
    command, model_of, checkpoint_of, tmp_path, monkeypatch
):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    shutil.copytree(checkpoint_of("nvfp4"), tmp_path / "out")
    before = tiny.snapshot(tmp_path)
    arguments = ("quantize", model_of(), *FAST, "-o", "out", "--overwrite")
    with monkeypatch.context() as patch:
        patch.setattr("qconvert.commands.build.copy_side_files", disk_full)
        assert_refused(command(*arguments), "No space left")
    assert tiny.snapshot(tmp_path) == before
    assert command(*arguments).status == 0
    assert tiny.read_config(tmp_path / "out")["quantization_config"]["format"] == "float-quantized"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_files_that_appear_in_the_output_meanwhile_are_kept_and_so_is_the_work(tmp_path):
    output = tmp_path / "out"
    with pytest.raises(QconvertError, match="is whole"), staging.staged(output, True, {}) as stage:
        (stage.work.checkpoint / "work").touch()
        stage.work.note("result", {})
        output.mkdir()
        (output / "notes").touch()
        stage.place()
    assert (output / "notes").exists() and (stage.work.checkpoint / "work").exists()


def test_a_usage_error_is_a_json_document_too(command):
    result = command("quantize", "--json")
    assert (result.status, "error" in json.loads(result.out)) == (2, True)


def test_too_little_disk_is_refused_before_the_work(command, model_of, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert_refused(command("quantize", model_of(), *FAST, "-o", "out"), "GB free")
    assert list(tmp_path.iterdir()) == []


def test_a_running_writer_excludes_another_and_a_killed_one_does_not(command, model_of, tmp_path):
    (tmp_path / "out.partial/new").mkdir(parents=True)
    (tmp_path / "out.partial/new/stale").touch()
    with FileLock(tmp_path / "out.partial/qconvert.lock"):
        assert_refused(command("quantize", model_of(), *FAST, "-o", "out"), "another qconvert")
    (tmp_path / "out.partial/qconvert.lock").touch()  # as kill -9 leaves it
    assert command("quantize", model_of(), *FAST, "-o", "out").status == 0
    assert not list(tmp_path.rglob("stale"))


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], "torch"),
        (["verify", "{checkpoint}", "--static"], "torch"),
        (["quantize", "{model}", *FAST, "-o", "{output}"], "torch"),
    ],
)
def test_heavy_imports_are_lazy(model_of, checkpoint_of, tmp_path, arguments, unwanted):
    paths = {"checkpoint": checkpoint_of("nvfp4"), "model": model_of(), "output": tmp_path / "out"}
    line = [sys.executable, "-X", "importtime", "-m", "qconvert"]
    line += [argument.format(**paths) for argument in arguments]
    result = subprocess.run(line, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {entry.rpartition("|")[2].strip() for entry in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {unwanted, "llmcompressor"}
