"""What an output holds, who may read it, and how it finds its source again."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from fake_hub import TOKEN
from safetensors.torch import save, save_file
from test_overwrite import PLAIN, RELEASED, held, put

import qconvert
from qconvert.checkpoint import fingerprint
from qconvert.checkpoint.loader_files import needed_files
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.record import read_record
from qconvert.commands.reference import NoReference, find_reference

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    {"path": "3_Own", "type": "own_module.Step"},
]
NEEDED = {
    "modules.json": json.dumps(MODULES).encode(),
    "own_module.py": b"",
    "2_Dense/config.json": b'{"in_features": 128, "out_features": 2, "bias": false}',
    "2_Dense/model.safetensors": save({"linear.weight": torch.ones(2, 128)}),
    **dict.fromkeys(("sentence_bert_config.json", "tekken.json"), b"{}"),
    **dict.fromkeys(("LICENSE-MODEL", "Notice.txt", "USE_POLICY.md", "LICENSES/MIT.txt"), b"law"),
    **dict.fromkeys(("tokenizer.model.v3", "qwen.tiktoken"), b"pieces"),
}
PRIVATE = (
    *("train.jsonl", "prod.env", "wandb/run-1/config.yaml", "train.log", "train.py", "token.txt"),
    *("train_config.json", "trainer_state.json", "license_key.txt", "license_plates.txt"),
    *("draft/config.json", "draft/model.safetensors", "2_Dense/pairs.jsonl", "params.json"),
)


def test_an_output_holds_what_is_needed_and_the_rest_is_named(model_of, command, tmp_path):
    source = shutil.copytree(model_of(), tmp_path / "source")
    put(source, NEEDED | dict.fromkeys(PRIVATE, b"{}"))
    put(tmp_path, {"shared/rag.jinja": b"{{ documents }}"})
    (source / "additional_chat_templates").symlink_to(tmp_path / "shared")
    how = "--target", "sm120", "--kv-cache", "none", "--no-verify", "-o", "out"
    result = command("quantize", source, *how)
    files = held(tmp_path / "out")
    ours = {"README.md", "qconvert.json", "additional_chat_templates/rag.jinja"}
    assert (result.status, files.keys()) == (0, {*held(model_of()), *NEEDED, *ours})
    assert NEEDED.items() <= files.items()
    for name in ("wandb/", "draft/", "prod.env", "2_Dense/pairs.jsonl"):
        assert name in result.err and name.encode() not in files["qconvert.json"]


def test_a_step_outside_the_model_is_never_copied(model_of, command, tmp_path):
    source = shutil.copytree(model_of(), tmp_path / "source")
    steps = [MODULES[0], {"path": "../private", "type": "own_module.Step"}]
    put(tmp_path, {"source/modules.json": json.dumps(steps).encode(), "private/config.json": b"{}"})
    assert not [x for x in needed_files(locate(source), {}) if "private" in x]
    result = command("quantize", source, "--target", "sm120", "--no-verify", "-o", "out")
    assert result.status == 1 and "outside the model" in result.out
    assert not (tmp_path / "out").exists()


def test_code_is_followed_through_its_imports_and_the_files_that_it_names(tmp_path):
    config = {"text_config": {"auto_map": {"AutoModel": "modeling.Model"}}}
    tokenizer = {"auto_map": {"AutoTokenizer": ["tok.Slow", None]}, "processor_class": "P"}
    needed = {
        "config.json": json.dumps(config).encode(),
        "tokenizer_config.json": json.dumps(tokenizer).encode(),
        "modeling.py": b"from . import (\n  a,\n  b as c)\nfrom .ops.fused import f\n'train.jsonl'",
        "ops/fused.py": b"from ..deep import x\nfrom .near import y",
        "tok.py": b'NAMES = {"vocab_file": "odd_vocab_v2.txt"}',
        "README.md": b"---\nlicense_link: docs/agreement.pdf\n---\n",
        **dict.fromkeys(("a.py", "b.py", "ops/__init__.py", "ops/near.py", "deep.py"), b""),
        **dict.fromkeys(("odd_vocab_v2.txt", "docs/agreement.pdf"), b""),
        "qformer_tokenizer/vocab.txt": b"",
    }
    others = ("c.py", "ops/unused.py", "train.jsonl", "docs/plan.md", "qformer_tokenizer/run.log")
    put(tmp_path, needed | dict.fromkeys(others, b""))
    assert needed_files(locate(tmp_path), config) == sorted(needed)


def test_unfinished_work_of_the_first_release_loses_what_it_had_copied(tmp_path, capsys):
    source = shutil.copytree(RELEASED / "source", tmp_path / "source")
    shutil.copytree(RELEASED / "unfinished-nearest", tmp_path / "out.partial")
    (work,) = tmp_path.glob("out.partial/*/work.json")
    put(work.parent / "checkpoint", {"prod.env": b"KEY=1", "wandb/log": b""})
    options = {"target": "sm120", "method": "nearest", "no_verify": True, **tiny.QUICK}
    qconvert.quantize(source, output=tmp_path / "out", **options)
    assert "Resuming" in capsys.readouterr().err
    assert {x.name for x in (tmp_path / "out").iterdir()} == set(held(RELEASED / "checkpoint"))


@pytest.fixture
def source(model_of, tmp_path):
    """Anyone may read it."""
    umask = os.umask(0o022)
    folder = shutil.copytree(model_of(), tmp_path / "alice/tuned", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    yield folder
    os.umask(umask)


def modes(folder):
    return {x.stat().st_mode & 0o777 for x in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize(
    ("file", "mode", "expected"),
    [
        ("model.safetensors", 0o444, {0o755, 0o644}),
        ("model.safetensors", 0o600, {0o700, 0o600}),
        ("tokenizer.json", 0o640, {0o750, 0o640}),
        ("", 0o700, {0o700, 0o600}),
    ],
)
def test_an_output_is_no_more_open_than_its_source(source, tmp_path, file, mode, expected):
    (source / file).chmod(mode)
    qconvert.quantize(source, output=tmp_path / "out", **PLAIN)
    qconvert.repair(tmp_path / "out", output=tmp_path / "mended", **PLAIN)
    assert modes(tmp_path / "out") == modes(tmp_path / "mended") == expected


def test_private_data_and_paths_stay_out_of_sight(source, tmp_path, monkeypatch):
    monkeypatch.setenv("QCONVERT_CACHE", str(tmp_path / "cache"))
    data, output = tmp_path / "alice/rows.jsonl", tmp_path / "alice/out"
    data.write_text(json.dumps({"text": "some words " * 9}))
    data.chmod(0o600)
    config = tiny.read_config(source) | {"_name_or_path": f"{tmp_path}/alice/base"}
    (source / "config.json").write_text(json.dumps(config))
    report = qconvert.quantize(source, output=output, target="sm90", calibration=data, **tiny.QUICK)
    assert (report.verdict, report.reference) == ("pass", str(source))
    assert modes(output) == modes(tmp_path / "cache/v1") == {0o700, 0o600}
    assert [file for file, content in held(output).items() if b"alice" in content] == []


def test_what_is_carried_is_fit_for_any_upload(source, tmp_path, capsys):
    noted = {"token": TOKEN, "cache_dir": "/home/alice/hub", "base": "/Users/alice/runs/step 5"}
    for file in ("config.json", "tokenizer_config.json", "generation_config.json"):
        (source / file).write_text(json.dumps(json.loads((source / file).read_text()) | noted))
    kept = f"Caf\xe9, see https://example.org{source}".encode("latin-1")
    card = f"\nFrom {source}/base and /home/alice/data/rows.jsonl, with HF_TOKEN={TOKEN}"
    put(source, {"README.md": kept + card.encode(), "NOTICE": b"See /home/bob/legal/terms"})
    report = qconvert.quantize(source, output=tmp_path / "out", **PLAIN)
    assert "NOTICE holds /home/bob" in capsys.readouterr().err
    files = held(tmp_path / "out")
    assert (
        files.pop("ORIGINAL_README.md") == kept + b"\nFrom base and rows.jsonl, with HF_TOKEN=..."
    )
    assert [file for file, x in files.items() if b"alice" in x or TOKEN.encode() in x] == []
    compared = qconvert.verify(tmp_path / "out", reference=source, static=True)
    assert (report.verdict, compared.findings) == ("pass", [])


def reference_of(folder, given=None):
    opened = open_checkpoint(folder)
    return Path(find_reference(given, read_record(opened.location), opened).name)


def test_the_source_is_found_wherever_the_output_goes(source, tmp_path, monkeypatch):
    monkeypatch.setenv("QCONVERT_CACHE_GB", "0")
    qconvert.quantize(source, output=tmp_path / "out", **PLAIN)
    qconvert.repair(tmp_path / "out", output=tmp_path / "mended", **PLAIN)
    assert str(tmp_path).encode() not in b"".join(held(tmp_path / "mended").values())
    moved = (tmp_path / "out").rename(tmp_path / "elsewhere")
    assert reference_of(moved) == reference_of(tmp_path / "mended") == source
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(NoReference, match="tuned"):
        reference_of(moved)
    assert reference_of(moved.rename(source.with_name("beside"))) == source


def test_a_user_without_a_home_folder_can_quantize(source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(source / "config.json"))
    qconvert.quantize(source, output=tmp_path / "out", **PLAIN)
    assert reference_of(tmp_path / "out") == source


def tune(folder, name="model.layers.1.self_attn.v_proj.weight"):
    tensors = {key: x.clone() for key, x in tiny.read_tensors(folder).items()}
    tensors[name] *= 1.02
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("sampled", [32 << 20, 1])
def test_a_source_that_was_tuned_since_is_not_compared_with(source, tmp_path, monkeypatch, sampled):
    monkeypatch.setattr(fingerprint, "_ALL_BYTES", sampled)
    output = tmp_path / "out"
    qconvert.quantize(source, output=output, **PLAIN)
    save_file({k: x.clone() for k, x in tiny.read_tensors(source).items()}, source / "again")
    (source / "again").replace(source / "model.safetensors")
    assert reference_of(output) == source
    tune(source)
    report = qconvert.verify(output, samples=1, seq_len=16)
    assert report.verdict == "incomplete" and "have changed" in report.skipped[0]
    with pytest.raises(qconvert.QconvertError, match="have changed"):
        reference_of(output, source)


def test_so_is_that_of_the_first_release_if_its_embeddings_show_it(tmp_path):
    source = shutil.copytree(RELEASED / "source", tmp_path / "source")
    output = shutil.copytree(RELEASED / "checkpoint", tmp_path / "out")
    record = output / "qconvert.json"
    record.write_text(record.read_text().replace("/models/", f"{tmp_path}/"))
    assert reference_of(output) == source
    tune(source, "model.embed_tokens.weight")
    with pytest.raises(NoReference, match="have changed"):
        reference_of(output)


def test_two_sets_of_weights_must_be_the_same(source, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_ALL_BYTES", 1)  # so that the sample misses the one value
    tensors = {key: x.clone() for key, x in tiny.read_tensors(source).items()}
    shard = "model-00001-of-00001.safetensors"
    index = {"weight_map": dict.fromkeys(tensors, shard)}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(tensors, source / shard)
    assert qconvert.quantize(source, output=tmp_path / "same", **PLAIN).verdict == "pass"
    tensors["lm_head.weight"][0, 0] += 1
    save_file(tensors, source / shard)
    with pytest.raises(qconvert.QconvertError, match="two sets of weights that differ"):
        qconvert.quantize(source, output=tmp_path / "out", **PLAIN)
    assert not list(tmp_path.glob("out*"))
    tensors["model.norm.weight"] *= 2
    save_file(tensors, source / shard)
    with pytest.raises(qconvert.QconvertError, match="two sets of weights that differ"):
        reference_of(tmp_path / "same")
