"""The reference's stored results: the same report for less work, and never a stale one."""

import os
import shutil

import pytest
import tiny
from marks import swept

import qconvert
from qconvert import cache
from qconvert.runtime.block import Block

TEXT = {"samples": 12, "seq_len": 64}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QCONVERT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/v1"


@pytest.fixture
def counted(monkeypatch):
    """Verifies, and also gives how many samples went through a block."""
    calls, real = [], Block.run
    monkeypatch.setattr(Block, "run", lambda block, some: calls.extend(some) or real(block, some))

    def verify(*args, **options):
        calls.clear()
        return qconvert.verify(*args, **TEXT | options), len(calls)

    return verify


def test_another_checkpoint_of_a_copy_of_the_model_reuses_them(
    model_of, checkpoint_of, counted, tmp_path, monkeypatch
):
    checkpoint, copy = checkpoint_of("nvfp4"), shutil.copytree(model_of(), tmp_path / "copy")
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # if the checkpoint was made just now
    with monkeypatch.context() as patch:
        patch.setenv("QCONVERT_CACHE_GB", "0")
        afresh, all_work = counted(checkpoint, reference=copy)
    assert not (tmp_path / "cache").exists()
    counted(checkpoint_of("fp8-dynamic"))
    recalled, work = counted(checkpoint, reference=copy)
    assert recalled == afresh and work < 0.7 * all_work


@pytest.mark.parametrize("family", swept(["qwen2_5_vl", "qwen3_moe"], "qwen3_moe"))
def test_with_images_and_experts(family_of, counted, tmp_path, family):
    settings = {"target": "sm120", "no_verify": True, "quantize_vision": "vl" in family}
    qconvert.quantize(family_of(family), output=tmp_path / "out", **settings, **tiny.QUICK)
    (first, all_work), (second, work) = counted(tmp_path / "out"), counted(tmp_path / "out")
    assert (second.metrics, second.findings) == (first.metrics, first.findings)
    assert work < all_work


@pytest.mark.parametrize(
    "change", swept(["weights", "tokens", "dtype", "damage"], "tokens", "dtype")
)
def test_nothing_stale_is_used(model_of, checkpoint_of, counted, tmp_path, folder, change):
    reference = shutil.copytree(model_of(), tmp_path / "model")
    options = {"tokens": {"seq_len": 63}, "dtype": {"dtype": "float32"}}.get(change, {})
    counted(checkpoint_of(), reference=reference)
    if change == "weights":
        shutil.rmtree(reference)
        tiny.altered(model_of(), reference, lambda t: t["model.norm.weight"].mul_(1.05))
    for entry in folder.iterdir() if change == "damage" else ():
        entry.write_bytes(entry.read_bytes()[:-2] + b"\x01\x7f")
    found, _ = counted(checkpoint_of(), reference=reference, **options)
    shutil.rmtree(folder)
    assert found == counted(checkpoint_of(), reference=reference, **options)[0]


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("QCONVERT_CACHE_GB", "0.00001")
    keys = [f"{number:064x}" for number in range(5)]
    for age, key in enumerate(keys[:3]):
        cache.write(key, bytes(3000))
        os.utime(folder / key, (age, age))
    (folder / "notes.txt").write_bytes(bytes(20_000))
    assert cache.read(keys[0]) == bytes(3000)
    cache.write(keys[3], bytes(3000))
    cache.write(keys[4], bytes(10_000))  # larger than the whole
    assert {x.name for x in folder.iterdir()} == {keys[0], keys[2], keys[3], "notes.txt"}


def test_a_cache_that_cannot_be_written_costs_only_time(checkpoint_of, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert qconvert.verify(checkpoint_of(), **tiny.QUICK).verdict == "pass"
