"""Models that take audio: reading recordings, what needs them, and what verify sees."""

import base64
import json
import shutil
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.calibration.data.rows import Row, rows_digest
from qconvert.calibration.data.sources import read_rows
from qconvert.checkpoint.digests import digest
from qconvert.checks.forward.audio import edit_distance
from scripts.sweep.build import build
from scripts.sweep.sounds import sound, write_sounds

SHORT = {"samples": 2, "seq_len": 16}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda name: build(name, tmp_path_factory.mktemp(name)).folder)


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    folder = write_sounds(tmp_path_factory.mktemp("sounds"), 2)
    (folder / "0.txt").write_text("A private remark.")
    return folder


@pytest.fixture(scope="module")
def whisper(tiny, tmp_path_factory):
    """Quantized without audio."""
    output = tmp_path_factory.mktemp("whisper") / "out"
    qconvert.quantize(tiny("whisper"), output=output, target="h100", no_verify=True)
    return output


def codes(report, severity=None):
    return {x.code for x in report.findings if severity in (None, x.severity)}


def said(row):
    return [turn["content"] for turn in row.messages if turn["role"] == "assistant"]


def copy_of(checkpoint, folder):
    shutil.copytree(checkpoint, folder / "copy")
    (folder / "copy" / "qconvert.json").unlink()  # its checksums would catch any change
    return folder / "copy"


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
def test_any_rate_and_channels_give_the_same_sound_in_pieces(suffix, tmp_path):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(44_100 * 5) / 44_100)
    soundfile.write(tmp_path / f"a.{suffix}", np.stack([tone, tone], 1), 44_100)
    pieces = list(read_rows(tmp_path, 9)[0].sounds[0].pieces(16_000, 3))
    assert [(round(len(x) / 16_000), more) for x, more in pieces] == [(3, True), (2, False)]
    assert np.abs(np.fft.rfft(pieces[0][0])).argmax() == 3 * 440


def test_transcripts_come_from_beside_a_file_or_from_a_table(sounds, tmp_path):
    assert list(map(said, read_rows(sounds, 9))) == [["A private remark."], []]
    write_sounds(tmp_path, 2)
    (tmp_path / "metadata.csv").write_text("file_name,transcription,lang\n1.wav,Guten Tag,de-DE\n")
    listed, other = read_rows(tmp_path, 9)
    assert (said(listed), listed.sounds[0].language, said(other)) == (["Guten Tag"], "de", [])


def test_audio_in_messages_and_in_tables(sounds, tmp_path):
    import datasets
    import pyarrow as pa
    from pyarrow import parquet

    from qconvert.calibration.data.tables import _streamed

    data = (sounds / "0.wav").read_bytes()
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode()}}
    chat = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Who?"}, part]}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(chat))
    (asked,) = read_rows(tmp_path / "a.jsonl", 9)
    assert (asked.sounds[0].source, asked.sounds[0].offset) == (data, 4)
    assert not asked.is_transcription

    features = datasets.Features(audio=datasets.Audio(), sentence=datasets.Value("string"))
    record = {"audio": {"bytes": data, "path": "0.wav"}, "sentence": "Hello"}
    parquet.write_table(
        pa.Table.from_pylist([record], features.arrow_schema), tmp_path / "a.parquet"
    )
    for columns in (None, "audio,sentence"):
        (row,) = read_rows(tmp_path / "a.parquet", 9, columns)
        assert (row.sounds[0].source, said(row), row.is_transcription) == (data, ["Hello"], True)
    streamed = datasets.IterableDataset.from_parquet(str(tmp_path / "a.parquet"))
    assert list(_streamed(streamed)) == [record]


def test_the_digest_follows_the_audio_and_is_as_before_without_any(sounds, tmp_path):
    shutil.copytree(sounds, moved := tmp_path / "moved")
    assert rows_digest(read_rows(moved, 9)) == (before := rows_digest(read_rows(sounds, 9)))
    soundfile.write(moved / "1.wav", sound(5), 16_000)
    assert rows_digest(read_rows(moved, 9)) != before
    stored = {"text": "a", "messages": (), "tools": None, "continuous": False, "images": []}
    assert rows_digest([Row(text="a")]) == digest([stored | {"kind": "", "seq_len": None}])


def test_a_damaged_recording_is_named_before_anything_is_written(tiny, tmp_path):
    (bad := tmp_path / "bad.wav").write_bytes(b"RIFF and no more")
    with pytest.raises(qconvert.QconvertError, match=r"bad\.wav cannot be read as audio"):
        qconvert.quantize(tiny("whisper"), output=tmp_path / "o", target="h100", calibration=bad)
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    "asked", [{"kv_cache": "fp8"}, {"scheme": "nvfp4"}, {"method": "refine"}, {"distill": True}]
)
def test_what_depends_on_audio_is_refused_without_it(asked, tiny, sounds):
    with pytest.raises(qconvert.QconvertError, match="no audio was given"):
        qconvert.plan(tiny("whisper"), target="sm120", **asked)
    assert qconvert.plan(tiny("whisper"), target="sm120", calibration=sounds, **asked).plan


def test_without_audio_it_passes_and_says_what_went_unchecked(whisper, tiny):
    assert not any(x.endswith("k_scale") for x in load_file(whisper / "model.safetensors"))
    assert "audio-not-calibrated" in codes(qconvert.plan(tiny("whisper"), target="h100"))
    report = qconvert.verify(whisper, **SHORT)
    assert report.verdict == "pass" and "audio-unchecked" in codes(report)
    assert any("no audio was given" in x for x in report.skipped)


@pytest.mark.parametrize(
    "name",
    [
        "decoder.layers.1.encoder_attn.k_proj.weight_scale",
        pytest.param("encoder.layers.1.fc1.weight", marks=pytest.mark.sweep),
    ],
)
def test_a_doubled_tensor_is_caught_without_audio(name, whisper, tiny, tmp_path):
    tensors = load_file(path := copy_of(whisper, tmp_path) / "model.safetensors")
    save_file(tensors | {f"model.{name}": 2 * tensors[f"model.{name}"]}, path)
    report = qconvert.verify(path.parent, reference=tiny("whisper"), **SHORT)
    (blamed,) = [x.where for x in report.findings if x.code == "layer-damaged"]
    assert report.verdict == "fail" and f"model.{name}".startswith(blamed)


def test_a_changed_or_lost_feature_extractor_fails(whisper, tiny, tmp_path):
    path = copy_of(whisper, tmp_path) / "processor_config.json"
    path.write_text(path.read_text().replace('"hop_length": 160', '"hop_length": 80'))
    settings = {"reference": tiny("whisper"), "static": True}
    assert codes(qconvert.verify(path.parent, **settings), "error") == {"processor-changed"}
    path.unlink()
    assert codes(qconvert.verify(path.parent, **settings), "error") == {"file-missing"}


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("whisper", "fp8-dynamic"),
        pytest.param("qwen2_audio", "fp8-dynamic", marks=pytest.mark.sweep),
        pytest.param("whisper", "nvfp4", marks=pytest.mark.sweep),
        pytest.param("qwen2_audio", "nvfp4", marks=pytest.mark.sweep),
    ],
)
def test_with_audio_it_has_scales_and_keeps_the_words_private(name, scheme, tiny, sounds, tmp_path):
    settings = {"target": "sm120", "scheme": scheme, "calibration": sounds, "kv_cache": "fp8"}
    report = qconvert.quantize(tiny(name), output=(out := tmp_path / "o"), **settings, **SHORT)
    assert report.verdict == "pass" and "transcript_wer" in report.metrics
    assert not codes(report) & {"audio-unchecked", "audio-not-calibrated"}
    cached = [x for x in load_file(out / "model.safetensors") if x.endswith(".k_scale")]
    assert len(cached) == (4 if name == "whisper" else 2)
    published = (out / "qconvert.json").read_text() + (out / "README.md").read_text()
    assert "private remark" not in published and str(sounds) not in published


@pytest.mark.sweep
def test_a_server_of_text_alone_gets_scales_and_the_flag_that_keeps_audio_out(tiny, tmp_path):
    settings = {"target": "h100", "kv_cache": "fp8", "without_audio": True, "no_verify": True}
    report = qconvert.quantize(tiny("qwen2_audio"), output=tmp_path / "o", **settings, **SHORT)
    assert report.serve_command.endswith("--limit-mm-per-prompt.audio 0")
    with pytest.raises(qconvert.QconvertError, match="nothing but audio"):
        qconvert.plan(tiny("whisper"), target="h100", without_audio=True)


@pytest.mark.parametrize(("name", "why"), [("t5", "encoder-decoder"), ("vit", "no tokens")])
def test_other_kinds_are_refused(name, why, tmp_path):
    transformers.AutoConfig.for_model(name, num_hidden_layers=1).save_pretrained(tmp_path)
    save_file({"a.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(qconvert.QconvertError, match=why):
        qconvert.plan(tmp_path, target="h100")


def test_edit_distance():
    assert (edit_distance("kitten", "sitting"), edit_distance("", "ab")) == (3, 2)
