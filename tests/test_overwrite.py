"""Replacing a checkpoint deletes only what qconvert wrote."""

import json
import os
import shutil
import time
from itertools import count
from pathlib import Path

import pytest
import tiny

import qconvert
from qconvert.checkpoint.output import staging, write

PLAIN = {"target": "sm120", "kv_cache": "none", "no_verify": True}
RELEASED = Path(__file__).parent / "released"
INDEX = "model.safetensors.index.json"
ADDED = {
    "notes.txt": b"mine",
    ".git/HEAD": b"ref",
    "evals/gsm8k/results.json": b"{}",
    "nested/config.json": b"{ }",
    "nested/model.safetensors": b"weights",
    "additional_chat_templates/mine.jinja": b"{{ mine }}",
}


def put(folder, files):
    for file, content in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)


def held(folder):
    return {x.relative_to(folder).as_posix(): y for x, y in tiny.snapshot(folder).items()}


@pytest.fixture
def old(model_of, tmp_path):
    """It has two files that the next one will not have."""
    source = shutil.copytree(model_of(), tmp_path / "source")
    put(source, {"LICENSE": b"terms", "additional_chat_templates/rag.jinja": b"{{ rag }}"})
    qconvert.quantize(source, output=tmp_path / "out", scheme="fp8-block", **PLAIN)
    return tmp_path / "out"


@pytest.mark.parametrize("verb", ["quantize", "repair"])
def test_what_the_user_added_stays_and_our_own_goes(old, model_of, checkpoint_of, tmp_path, verb):
    put(old, ADDED)
    put(tmp_path / "out.partial", {"qconvert.lock": b"", "plots/a.png": b"a"})
    (old / "latest").symlink_to("evals")
    (old / "empty").mkdir()
    model = model_of() if verb == "quantize" else checkpoint_of()
    assert getattr(qconvert, verb)(model, output=old, overwrite=True, **PLAIN).verdict == "pass"
    assert ADDED.items() <= held(old).items()
    assert held(old).keys() - ADDED.keys() == held(checkpoint_of()).keys()
    assert (old / "latest").readlink() == Path("evals") and (old / "empty").is_dir()
    assert (tmp_path / "out.partial/plots/a.png").exists()


def test_an_edited_file_or_one_in_the_way_is_kept_under_another_name(old, tmp_path, capsys):
    edited = ("generation_config.json", "README.md", "model.safetensors")
    mine = {file: (old / file).read_bytes() + b" " for file in edited} | {"NOTICE": b"mine"}
    put(old, mine | {"NOTICE.kept": b"from last time"})
    put(tmp_path / "source", {"NOTICE": b"theirs"})
    report = qconvert.quantize(tmp_path / "source", output=old, overwrite=True, **PLAIN)
    assert (report.verdict, report.findings) == ("pass", [])
    kept = {file: x for file, x in held(old).items() if ".kept" in file}
    assert kept == {f"{x}.kept": mine[x] for x in edited} | {
        "NOTICE.kept": b"from last time",
        "NOTICE.kept-2": b"mine",
    }
    assert "generation_config.json.kept" in capsys.readouterr().err


def test_the_users_own_card_stays_the_card(old, model_of):
    put(old, {"README.md": b"My own card."})
    qconvert.quantize(model_of(), output=old, overwrite=True, **PLAIN)
    assert (old / "README.md").read_bytes() == b"My own card."


def test_kept_weights_are_not_loaded_with_the_new_ones(old, model_of):
    put(old, {"adapter_model.safetensors": b"lora", "consolidated.safetensors": b"mistral"})
    put(old, {"original/consolidated.00.safetensors": b"nested", "original/params.json": b"{}"})
    report = qconvert.quantize(model_of(), output=old, overwrite=True, **PLAIN)
    assert held(old)["original/consolidated.00.safetensors.kept"] == b"nested"
    assert {x.severity for x in report.findings} <= {"note"}
    assert set(json.loads(held(old)[INDEX])["weight_map"].values()) == {"model.safetensors"}
    assert held(old)["adapter_model.safetensors"] == b"lora"
    assert held(old)["consolidated.safetensors.kept"] == b"mistral"
    (old / "adapter_model.safetensors").unlink()
    qconvert.quantize(model_of(), output=old, overwrite=True, **PLAIN)
    assert not list(old.glob(f"{INDEX}*"))


def test_one_file_gives_way_to_shards_and_back(old, model_of, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(write, "SHARD_BYTES", 1)
        qconvert.quantize(model_of(), output=old, overwrite=True, **PLAIN)
    assert (old / INDEX).exists() and not list(old.glob("model.safetensors"))
    qconvert.quantize(model_of(), output=old, overwrite=True, **PLAIN)
    assert [x.name for x in old.glob("model*")] == ["model.safetensors"]


def test_the_first_releases_files_are_told_from_the_users(model_of, checkpoint_of, tmp_path):
    source, output = tmp_path / "source", tmp_path / "out"
    shutil.copytree(RELEASED / "source", source)
    shutil.copytree(RELEASED / "checkpoint", output)
    for folder in (source, output):  # that release copied it
        put(folder, {"train.jsonl": b"{}"})
    record = (output / "qconvert.json").read_text().replace("/models/", f"{tmp_path}/")
    put(output, ADDED | {"qconvert.json": record.encode(), "config.json": b'{"edited": 1}'})
    os.utime(output / "config.json", (time.time() + 60,) * 2)
    qconvert.quantize(model_of(), output=output, overwrite=True, **PLAIN)
    left = {file: x for file, x in held(output).items() if file not in held(checkpoint_of())}
    assert set(left.values()) == {*ADDED.values(), b'{"edited": 1}'}
    assert "notes.txt" in left and "nested/model.safetensors" in left


def test_an_output_that_took_its_sources_place_is_no_copy_of_itself(model_of, tmp_path):
    output = shutil.copytree(RELEASED / "checkpoint", tmp_path / "source")
    record = (output / "qconvert.json").read_text().replace("/models/", f"{tmp_path}/")
    put(output, {"qconvert.json": record.encode(), "evals/scores.json": b"{}"})
    qconvert.quantize(model_of(), output=output, overwrite=True, **PLAIN)
    assert held(output)["evals/scores.json"] == b"{}"


def test_a_folder_that_could_not_move_is_refused_before_the_work(old, model_of, monkeypatch):
    put(old, ADDED)
    before, access = held(old), os.access
    # As if a container had written it. The tests may run as root, who can write anywhere.
    monkeypatch.setattr(os, "access", lambda *x: x[0] != old / "evals" and access(*x))
    with pytest.raises(qconvert.QconvertError, match="evals is read-only"):
        qconvert.quantize(model_of(), output=old, overwrite=True, **PLAIN)
    assert held(old) == before and not old.with_name("out.partial").exists()


def test_the_group_that_could_read_the_old_one_can_read_the_new(old, model_of, tmp_path):
    groups = {*os.getgroups(), *[12345] * (os.getuid() == 0)} - {old.stat().st_gid}
    if not groups:
        pytest.skip("this user is in one group only")
    source = shutil.copytree(model_of(), tmp_path / "open")
    for path in (source, *source.iterdir()):
        path.chmod(0o755)
    os.chown(old, -1, min(groups))
    old.chmod(0o750)
    umask = os.umask(0o022)
    try:
        qconvert.quantize(source, output=old, overwrite=True, **PLAIN)
    finally:
        os.umask(umask)
    assert (old.stat().st_gid, old.stat().st_mode & 0o777) == (min(groups), 0o750)


def test_a_stop_at_any_step_loses_none_of_the_users_files(old, checkpoint_of, tmp_path):
    put(old, ADDED | {"generation_config.json": b"{}"})
    before, fresh = held(old), held(checkpoint_of())
    after = fresh | ADDED | {"generation_config.json.kept": b"{}"}
    rename, seen = os.rename, set()
    for stop in count(1):
        output, steps = tmp_path / f"out{stop}", count(1)
        shutil.copytree(old, output)
        new = shutil.copytree(checkpoint_of(), tmp_path / f"new{stop}")
        if not (child := os.fork()):
            os.rename = lambda *x: os._exit(9) if next(steps) == stop else rename(*x)  # noqa: B023
            try:
                staging.promote(new, output)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        output.mkdir(exist_ok=True)  # as a script or a container's mount would
        staging.recover(output)
        assert held(output) in (before, after)
        seen.add(held(output) == after)
        if not status:
            break
    assert seen == {False, True} and stop > 6
