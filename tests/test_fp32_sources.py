"""What a model in fp32 keeps unquantized is stored as the server holds it."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from tiny import read_config, read_tensors

import qconvert
from qconvert import QconvertError
from qconvert.checkpoint.output import write
from qconvert.commands import build
from qconvert.formats.narrowing import narrow
from qconvert.planning import plan as planning

SMALL = {"target": "sm120", "scheme": "fp8-dynamic", "samples": 2, "seq_len": 16}
DATA_FREE = SMALL | {"kv_cache": "none", "no_verify": True}
EMBEDDINGS = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def source(model_of):
    return model_of(dtype=torch.float32)


def in_fp32(folder, copy, **config):
    def widen(tensors):
        tensors.update({name: x.float() * 1.001 for name, x in tensors.items()})

    return tiny.altered(folder, copy, widen, lambda x: x.update(config))


def kept_in_fp32(folder):
    tensors = read_tensors(folder).items()
    return {k for k, x in tensors if x.dtype == torch.float32 and not k.endswith("_scale")}


@pytest.mark.parametrize(("name", "dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16)])
def test_rounding_is_torchs(name, dtype):
    bits = np.arange(0, 0x477FF000, 0x1000, dtype=np.uint32)  # every tie, up to float16's end
    values = np.concatenate([bits, bits + 1, bits[1:] - 1, bits | 1 << 31]).view(np.float32)
    expected = torch.from_numpy(values).to(dtype).view(torch.uint16).numpy()
    assert np.array_equal(narrow("x", values, name).view(np.uint16), expected)
    with pytest.raises(QconvertError, match="x holds a value"):
        narrow("x", np.array([np.finfo(np.float32).min]), name)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"kv_cache": "none"}, torch.bfloat16),
        ({"target": "t4", "scheme": "int8", "method": "nearest"}, torch.float16),
        ({"target": "t4", "scheme": "int8", "method": "refine"}, torch.float16),
        ({"method": "gptq"}, torch.bfloat16),
    ],
)
def test_the_files_the_config_the_plan_and_verify_agree(source, tmp_path, options, dtype):
    out = tmp_path / "out"
    report = qconvert.quantize(source, output=out, ignore="model.layers.0", **SMALL | options)
    assert report.verdict == "pass" and "config-changed" not in tiny.by_code(report)
    tensors, before = read_tensors(out), read_tensors(source)
    assert not kept_in_fp32(out)
    assert tensors[EMBEDDINGS].equal(before[EMBEDDINGS].to(dtype))
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == dtype
    assert getattr(torch, read_config(out)["dtype"]) == getattr(torch, report.dtype) == dtype
    assert report.plan["output_bytes"] == sum(x.nbytes for x in tensors.values())


def test_the_cast_is_no_damage_even_in_float32(source, tmp_path):
    qconvert.quantize(source, output=tmp_path / "out", **DATA_FREE)
    report = qconvert.verify(tmp_path / "out", dtype="float32", samples=2, seq_len=16)
    assert (report.verdict, tiny.but_for_loops(report)) == ("pass", [])


def test_a_size_that_a_16_bit_source_meets_is_met(source, model_of, tmp_path):
    options = {"target": "sm120", "kv_cache": "none", "max_size": "400kB"}
    plans = [qconvert.plan(x, **options).plan for x in (source, model_of())]
    assert all(plans[0][key] == plans[1][key] for key in ("max_size", "bytes_per_gpu"))
    out = tmp_path / "out"
    qconvert.quantize(source, output=out, samples=2, seq_len=16, no_verify=True, **options)
    assert 350_000 < (out / "model.safetensors").stat().st_size <= 400_000
    with pytest.raises(QconvertError, match="in 16 bits, so it fits"):
        qconvert.plan(source, target="sm120", max_size="1MB")


@pytest.mark.parametrize(
    ("family", "kept"),
    [
        ("deepseek_v3", {"e_score_correction_bias"}),
        ("glm4_moe", {"e_score_correction_bias", "gate.weight"}),
        ("qwen3_5", {"A_log", "dt_bias"}),
    ],
)
def test_what_the_server_holds_in_fp32_stays(family_of, folder_of, tmp_path, family, kept):
    model = folder_of(family) if family == "glm4_moe" else family_of(family)
    source = in_fp32(model, tmp_path / "source")
    qconvert.quantize(source, output=tmp_path / "out", **DATA_FREE)
    expected = {x for x in read_tensors(source) if x.endswith(tuple(f".{end}" for end in kept))}
    assert expected and kept_in_fp32(tmp_path / "out") == expected


def test_a_16_bit_source_keeps_its_fp32_tensors(family_of, tmp_path):
    source = family_of("qwen3_5")
    qconvert.quantize(source, output=tmp_path / "out", **DATA_FREE)
    assert kept_in_fp32(tmp_path / "out") == kept_in_fp32(source)
    assert any(name.endswith("norm.weight") for name in kept_in_fp32(source))


@pytest.mark.parametrize("method", ["nearest", "refine"])
def test_a_value_that_float16_cannot_hold_is_refused(source, tmp_path, method):
    large = tiny.altered(source, tmp_path / "large", lambda x: x[EMBEDDINGS][271].fill_(7e4))
    options = DATA_FREE | {"target": "t4", "scheme": "int8", "method": method}
    with pytest.raises(QconvertError, match=f"{EMBEDDINGS} holds a value over 65504"):
        qconvert.quantize(large, output=tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == [large]


def as_released(patch):
    patch.setattr(planning, "is_fp32", lambda *_: False)


def test_repair_casts_an_old_output_and_a_tower_that_it_restores(family_of, tmp_path):
    source = in_fp32(family_of("idefics3"), tmp_path / "source", dtype="float32")
    old, new, mended, again = (tmp_path / x for x in ("old", "new", "mended", "again"))
    with pytest.MonkeyPatch.context() as patch:
        as_released(patch)
        qconvert.quantize(source, output=old, **DATA_FREE)
    qconvert.quantize(source, output=new, **DATA_FREE)
    options = {"target": "sm120", "kv_cache": "none", "no_verify": True}
    qconvert.repair(old, output=mended, **options)
    qconvert.repair(new, output=again, reference=source, restore_vision=True, **options)
    assert kept_in_fp32(old) and not kept_in_fp32(new)
    for folder in (mended, again):
        assert read_config(folder) == read_config(new)
        assert len({(x / "model.safetensors").read_bytes() for x in (folder, new)}) == 1


@pytest.mark.parametrize(
    ("options", "said"),
    [({"method": "refine"}, "Resuming from"), ({"scheme": "auto", "max_size": "600kB"}, "anew")],
)
def test_work_that_kept_fp32_ends_as_a_new_run_does(
    source, tmp_path, monkeypatch, capsys, options, said
):
    def shards(name):
        qconvert.quantize(source, output=tmp_path / name, **DATA_FREE | options)
        return {x.name: x.read_bytes() for x in Path(tmp_path / name).glob("model*")}

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(write, "SHARD_BYTES", 500_000)  # two in fp32, and one in 16 bits
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        as_released(patch)
        patch.setattr(build, "begin_card", stop)
        shards("out")
    (index,) = tmp_path.glob("out.partial/*/checkpoint/*.index.json")
    assert json.loads(index.read_text())["metadata"]["total_size"] > 500_000
    assert shards("out") == shards("fresh")
    assert said in capsys.readouterr().err
