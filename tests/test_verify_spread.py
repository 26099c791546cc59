"""`verify` reads a block's weights once for all its passes, and gives one report on any workers."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import pytest
import scoring
import tiny
import torch
from marks import swept
from test_spread import Copies

import qconvert
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.forward import generation
from qconvert.checks.self_test.kernel_choice import Kernels
from qconvert.checks.static import shards
from qconvert.checks.weights import unmerged_adapter
from qconvert.commands import verify_forward
from qconvert.findings import Finding
from qconvert.kernels import plain
from qconvert.runtime import model as runtime
from scripts.sweep.build import build
from scripts.sweep.sounds import write_sounds

TEXT = {"samples": 4, "seq_len": 300}  # blocks are compared on only two of them
SELF_TEST = Finding("kernel-self-test-failed", "warning", "cuda:0", "wrong", "", "qconvert")


@pytest.fixture(autouse=True)
def _short_and_uncached(monkeypatch):
    monkeypatch.setenv("QCONVERT_CACHE_GB", "0")
    monkeypatch.setattr(generation, "REPLY_TOKENS", 3)


def on_copies(number, folder, **options):
    """The process that the user started has a kernel that must never be called."""
    workers = Copies(number)

    @contextmanager
    def machine_for(_):
        yield runtime.Machine((torch.device("cpu"),), kernel=None, workers=workers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verify_forward, "machine_for", machine_for)
        report = qconvert.verify(folder, **options)
    assert workers.tasks
    return report


@pytest.mark.parametrize("scheme", swept(["fp8-dynamic", "nvfp4", "w4a16"], "nvfp4", "w4a16"))
def test_how_often_a_blocks_weight_is_read(checkpoint_of, monkeypatch, scheme):
    folder, reads = checkpoint_of(scheme), Counter()
    read, read_rows = Checkpoint.read, Checkpoint.read_rows

    def counted(checkpoint, name, values):
        is_matrix = name.endswith(("proj.weight", "proj.weight_packed"))
        if is_matrix and name not in checkpoint.derived:
            is_ours = checkpoint.location.root == folder
            reads[is_ours, name] += values.nbytes / checkpoint.specs[name].nbytes
        return values

    monkeypatch.setattr(Checkpoint, "read", lambda *x: counted(*x[:2], read(*x)))
    monkeypatch.setattr(Checkpoint, "read_rows", lambda *x: counted(*x[:2], read_rows(*x)))
    monkeypatch.setattr(shards, "checksum", None)
    # These read only a little of a large model.
    monkeypatch.setattr(unmerged_adapter, "measure", lambda *_: {})
    monkeypatch.setattr("qconvert.checkpoint.fingerprint._windows", lambda *_: [])
    monkeypatch.setattr("qconvert.commands.reference._has_changed", lambda *_: False)
    report = qconvert.verify(folder, **tiny.QUICK)
    assert report.verdict == "pass" and report.breakdown["causes"]
    # To compare, and to generate. The checkpoint is also scanned, and hashed in that read.
    assert {(is_ours, times) for (is_ours, _), times in reads.items()} == {(False, 2), (True, 3)}


@pytest.mark.parametrize(
    ("name", "made", "options"),
    swept(
        [
            ("llama", {"scheme": "nvfp4"}, {}),
            ("qwen2", {"scheme": "int8", "target": "sm90"}, {"no_reference": True}),
            ("qwen3_moe", {"scheme": "fp8-static"}, {}),
            ("qwen2_5_vl", {"scheme": "w4a16-g32", "quantize_vision": True}, {}),
        ],
        *("qwen2", "qwen3_moe", "qwen2_5_vl"),
    ),
)
def test_the_report_does_not_depend_on_the_workers(name, made, options, folder_of, tmp_path):
    settings = {"target": "sm120", "method": "nearest", "no_verify": True, **tiny.QUICK} | made
    qconvert.quantize(folder_of(name), output=tmp_path / "out", **settings)
    alone = qconvert.verify(tmp_path / "out", **TEXT, **options)
    assert alone.verdict == "pass"
    assert on_copies(3, tmp_path / "out", **TEXT, **options) == alone


@pytest.mark.sweep
def test_in_several_waves_and_from_the_cache(checkpoint_of, monkeypatch, tmp_path):
    folder = checkpoint_of("nvfp4")
    monkeypatch.setattr(runtime, "_CPU_WAVE_BYTES", 750_000)
    alone = qconvert.verify(folder, **TEXT)
    monkeypatch.setenv("QCONVERT_CACHE", str(tmp_path))
    monkeypatch.setenv("QCONVERT_CACHE_GB", "1")
    assert on_copies(2, folder, **TEXT) == on_copies(2, folder, **TEXT) == alone


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "factor", "code"),
    [
        ("input_layernorm.weight", 1e38, "output-not-finite"),
        ("mlp.down_proj.weight_scale", 4, "layer-damaged"),
    ],
)
def test_a_broken_checkpoint_fails_alike(checkpoint_of, tmp_path, name, factor, code):
    def damage(tensors):
        tensors[f"model.layers.1.{name}"] *= factor

    broken = tiny.altered(checkpoint_of(), tmp_path / "broken", damage)
    alone = qconvert.verify(broken, **TEXT)
    assert code in tiny.by_code(alone) and on_copies(2, broken, **TEXT) == alone


@pytest.mark.sweep
def test_an_embedder_and_a_model_of_speech(tmp_path):
    from test_pooling import encoder, quantized, with_steps

    embedder = quantized(with_steps(encoder(tmp_path / "embedder" / "model")))
    assert on_copies(2, embedder, samples=16) == qconvert.verify(embedder, samples=16)
    for folder in ("whisper", "sounds"):
        (tmp_path / folder).mkdir()
    source = build("whisper", tmp_path / "whisper").folder
    qconvert.quantize(source, output=tmp_path / "out", target="h100", no_verify=True)
    given = {"data": write_sounds(tmp_path / "sounds", 2), "seq_len": 24}
    alone = qconvert.verify(tmp_path / "out", **given)
    assert "transcript_wer" in alone.metrics and on_copies(2, tmp_path / "out", **given) == alone


@pytest.fixture
def trusting(monkeypatch):
    """Only so many workers pass their self-test."""

    def trust(number):
        asked, passed = count(), Kernels(plain.linear, True, "ours")
        failed = replace(passed, native=False, description="emulation", findings=(SELF_TEST,))
        monkeypatch.setattr(
            verify_forward, "choose_kernels", lambda *_: passed if next(asked) < number else failed
        )

    return trust


@pytest.mark.parametrize("trusted", swept([1, 2], 2))
def test_a_run_is_native_only_if_every_workers_is(checkpoint_of, trusting, trusted):
    trusting(trusted)
    report = on_copies(2, checkpoint_of(), no_reference=True, **tiny.QUICK)
    is_native = trusted == 2
    assert report.evidence == ["rules", "native-kernels" if is_native else "emulation"]
    assert report.execution["kernels"] == ("ours" if is_native else "emulation; ours")
    assert report.findings.count(SELF_TEST) == (not is_native)


def test_require_native_asks_the_workers_and_not_this_machine(checkpoint_of, trusting, monkeypatch):
    trusting(1)
    monkeypatch.setattr("qconvert.commands.device.joined", contextmanager(lambda *_: (yield)))
    with pytest.raises(qconvert.QconvertError, match="the run would be emulation"):
        on_copies(2, checkpoint_of(), ray="local", require_native=True, **tiny.QUICK)


@pytest.mark.sweep
def test_on_ray(checkpoint_of, monkeypatch, capfd):
    monkeypatch.setattr(generation, "REPLY_TOKENS", qconvert.checks.replies.REPLY_TOKENS)
    alone = qconvert.verify(checkpoint_of("nvfp4"), **TEXT)
    assert qconvert.verify(checkpoint_of("nvfp4"), ray="local", **TEXT) == alone
    assert "tokens on 2 workers" in capfd.readouterr().err


@pytest.mark.sweep
def test_workers_score_as_one_process_does(checkpoint_of, tmp_path, monkeypatch, local_data_sets):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("qconvert.runtime.generation._MOST_PROMPTS", 2)
    rows = [{"prompt": x, "answer": "No"} for x in scoring.PROMPTS]
    given = {"data": scoring.write_rows(tmp_path / "a.jsonl", rows), "score": "exact"}
    given |= {"tasks": scoring.choice_task(tmp_path), "max_new_tokens": 4, "samples": 1}
    task = on_copies(2, checkpoint_of(), **given).task
    assert task["rows"] == 12 and task == qconvert.verify(checkpoint_of(), **given).task
