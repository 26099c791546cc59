"""`adapt`: an adapter of the original keeps its effect, or is refused with the remedy."""

import json
import shutil
from dataclasses import replace
from functools import cache

import peft_adapters as peft
import pytest
import tiny
import torch
from safetensors.torch import load_file

import qconvert
from qconvert import QconvertError
from qconvert.checkpoint.arrangement import Assembly
from qconvert.checkpoint.output.staging import Stage
from qconvert.checkpoint.read import Derived, open_checkpoint
from qconvert.checkpoint.record import record_in
from qconvert.checkpoint.tensors import as_bytes
from qconvert.commands.publish import _public_files
from qconvert.formats.schemes import TensorSpec
from qconvert.methods.refine import run as refine_run
from qconvert.methods.source import padded
from qconvert.planning.unquantized.output import plain_arrangement
from qconvert.reports.report import Report

sweep = pytest.mark.sweep
FOLDS = "qconvert.folds"
REFINE = {"target": "sm100", "method": "refine", "kv_cache": "none", "no_verify": True}
EXPERTS = {"target_modules": ["v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.fixture(scope="module")
def refined(tmp_path_factory):
    """A refined checkpoint, and the model in fp32 that its solver was given to round."""

    @cache
    def make(base, scheme, tp=1):
        folder, seen = tmp_path_factory.mktemp("refined"), {}
        backward_pass = refine_run.run_backward_pass

        def watched(context, *rest):
            seen.update(plan=context.plan, backward=(backward := backward_pass(context, *rest)))
            return backward

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(refine_run, "run_backward_pass", watched)
            given = REFINE | tiny.QUICK | {"scheme": scheme, "tp": tp}
            assert qconvert.quantize(base, output=folder / "out", **given).verdict == "pass"
        unrounded(seen["plan"], seen["backward"].folds, folder / "exact")
        return folder / "out", folder / "exact"

    return make


def unrounded(plan, folds, folder):
    tensors = {x: padded(plan, x, folds.read(plan.source, x)).float() for x in plan.source.specs}
    specs = {name: TensorSpec("F32", tuple(x.shape)) for name, x in tensors.items()}
    arrangement = plain_arrangement(plan.source, plan.layout, specs)
    assembly, stored = Assembly(arrangement, specs), arrangement.stored_specs(specs)
    data = {name: torch.empty(x.nbytes, dtype=torch.uint8).numpy() for name, x in stored.items()}
    for name, x in tensors.items():
        is_piece = name in arrangement.pieces
        if ready := assembly.add(name, as_bytes(x), 0) if is_piece else (as_bytes(x), 0):
            own = ready[0].ravel().view("u1")
            data[arrangement.stored_name(name)][ready[1] :][: len(own)] = own
    view = plan.source.with_tensors({k: Derived(x, data[k].copy) for k, x in stored.items()})
    config = {k: x for k, x in plan.config.items() if k != "quantization_config"}
    peft.saved(replace(view, specs=dict(stored), config=config), folder)


@pytest.fixture(scope="module")
def base(model_of):
    return model_of(intermediate_size=200)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    peft.trained(base, folder := tmp_path_factory.mktemp("adapter") / "tuned")
    return folder


@pytest.fixture
def checkpoint(refined, base, tmp_path):
    """A copy, for the test to change."""
    return shutil.copytree(refined(base, "nvfp4")[0], tmp_path / "checkpoint")


def assert_exact(base, checkpoint, exact, tmp_path, **settings):
    model = peft.trained(base, tmp_path / "adapter", **settings)
    report = qconvert.adapt(tmp_path / "adapter", checkpoint=checkpoint, output=tmp_path / "new")
    assert [x.code for x in report.findings] == ["adapter-rewritten"]
    wanted = peft.logits(model)
    found = peft.logits(peft.attached(peft.load(exact), tmp_path / "new"))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)
    assert (peft.logits(peft.load(exact)) - wanted).abs().max() > 1e-2
    return wanted


def change_record(folder, **keys):
    record = json.loads((folder / "qconvert.json").read_text())
    record["options"] |= keys.pop("options", {})
    (folder / "qconvert.json").write_text(json.dumps(record | keys))


@pytest.mark.parametrize(
    "scheme", ["nvfp4", *(pytest.param(x, marks=sweep) for x in ("int8", "w4a16-g64"))]
)
def test_an_adapter_keeps_its_effect(scheme, refined, base, tmp_path):
    checkpoint, exact = refined(base, scheme)
    assert (checkpoint / FOLDS).exists()  # or padding alone would be tested
    wanted = assert_exact(base, checkpoint, exact, tmp_path)
    model = peft.load(checkpoint, torch.bfloat16)
    plain, before = peft.logits(model), peft.logits(peft.load(base))
    # peft needs each `weight`, which compressed-tensors decodes at the first forward pass.
    adapted = peft.logits(peft.attached(model, tmp_path / "new"))
    assert (adapted - wanted).norm() < 1.5 * (plain - before).norm() + 0.05 * wanted.norm()
    assert (adapted - wanted).norm() < 0.6 * (plain - wanted).norm()


def test_biases_embeddings_and_the_head_are_carried(refined, base, tmp_path):
    modules = [*peft.LINEARS, "embed_tokens"]
    settings = {"bias": "all", "modules_to_save": ["lm_head", "model.norm"]}
    assert_exact(base, *refined(base, "nvfp4"), tmp_path, target_modules=modules, **settings)


@sweep
def test_the_bias_of_b_is_carried(refined, base, tmp_path):
    assert_exact(base, *refined(base, "nvfp4"), tmp_path, lora_bias=True, use_rslora=True)


@sweep
@pytest.mark.parametrize(
    ("family", "settings"),
    [("phi3", {"target_modules": "all-linear"}), ("gemma2", {}), ("qwen3", {})],
)
def test_fused_matrices_and_other_norms(family, settings, refined, model_of, tmp_path):
    base = model_of(family, intermediate_size=200)
    assert_exact(base, *refined(base, "nvfp4"), tmp_path, **settings)


@sweep
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
def test_each_expert_gets_its_own_folds(family, refined, family_of, tmp_path):
    # Padded to the hidden size, a stack would be square, and transformers would not turn it.
    base = family_of(family, text={"moe_intermediate_size": 136, "num_experts": 3})
    assert_exact(base, *refined(base, "nvfp4"), tmp_path, **EXPERTS)


def test_padding_alone_is_carried_and_so_is_that_of_a_repair(model_of, tmp_path):
    base, first, second = model_of("phi3", intermediate_size=203), tmp_path / "a", tmp_path / "b"
    given = {"target": "sm120", "kv_cache": "none", "no_verify": True}
    qconvert.quantize(base, scheme="none", tp=2, output=first, **given)
    qconvert.repair(first, tp=4, output=second, **given | {"target": "sm75"})
    assert tiny.read_config(second)["intermediate_size"] > 203
    assert not (second / FOLDS).exists()
    model = peft.trained(base, tmp_path / "adapter", target_modules="all-linear")
    qconvert.adapt(tmp_path / "adapter", checkpoint=second, output=tmp_path / "new")
    found = peft.logits(peft.attached(peft.load(second), tmp_path / "new"))
    torch.testing.assert_close(found, peft.logits(model), rtol=1e-3, atol=1e-4)


def test_one_that_fits_is_copied(model_of, checkpoint_of, command, tmp_path):
    peft.trained(model_of(), tmp_path / "adapter", use_dora=True)
    checkpoint = checkpoint_of("fp8-dynamic", kv_cache="none")
    result = command("adapt", "adapter", "--checkpoint", checkpoint, "-o", "new")
    assert result.status == 0 and "as it is" in result.out
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        assert (tmp_path / "new" / file).read_bytes() == (tmp_path / "adapter" / file).read_bytes()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"use_dora": True}, "lora_magnitude_vector is DoRA's"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm.weight replaces"),
        pytest.param({"modules_to_save": ["o_proj"]}, "o_proj.weight replaces", marks=sweep),
        pytest.param({"vocabulary": 280}, "280 tokens", marks=sweep),
    ],
)
def test_what_would_not_be_exact_is_refused(settings, said, base, checkpoint, tmp_path):
    peft.trained(base, tmp_path / "adapter", **settings)
    with pytest.raises(QconvertError, match=f"{said}.*--adapter"):
        qconvert.adapt(tmp_path / "adapter", checkpoint=checkpoint, output=tmp_path / "new")
    assert {x.name for x in tmp_path.iterdir()} == {"adapter", "checkpoint"}


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda x: (x / FOLDS).unlink(), "is missing"),
        (lambda x: (x / FOLDS).write_bytes((x / FOLDS).read_bytes()[:-1] + b"\1"), "has changed"),
        (lambda x: (x / "qconvert.json").unlink(), "has no qconvert.json"),
        (lambda x: change_record(x, channels=None), "folds were not kept"),
        (lambda x: change_record(x, channels=None, options={"method": "awq"}), "--method awq"),
    ],
)
def test_unknown_folds_are_refused(damage, said, adapter, checkpoint, tmp_path):
    damage(checkpoint)
    with pytest.raises(QconvertError, match=f"{said}.*quantize the original again"):
        qconvert.adapt(adapter, checkpoint=checkpoint, output=tmp_path / "new")


@sweep
def test_the_smoothing_of_llmcompressor_is_recorded_as_unknown(base, adapter, tmp_path):
    given = REFINE | tiny.QUICK | {"scheme": "int8", "method": "smoothquant", "target": "sm90"}
    qconvert.quantize(base, output=tmp_path / "out", **given)
    with pytest.raises(QconvertError, match="smoothquant may have moved"):
        qconvert.adapt(adapter, checkpoint=tmp_path / "out", output=tmp_path / "new")


def test_an_adapter_is_never_folded_twice(base, adapter, checkpoint, checkpoint_of, tmp_path):
    once, twice = tmp_path / "once", tmp_path / "twice"
    qconvert.adapt(adapter, checkpoint=checkpoint, output=once)
    assert "adapter-unchanged" in tiny.by_code(
        qconvert.adapt(once, checkpoint=checkpoint, output=twice)
    )

    torch.testing.assert_close(*(load_file(x / "adapter_model.safetensors") for x in (once, twice)))
    other = checkpoint_of("fp8-dynamic", kv_cache="none")
    with pytest.raises(QconvertError, match="for another checkpoint"):
        qconvert.adapt(twice, checkpoint=other, output=tmp_path / "other")
    with pytest.raises(QconvertError, match="as it was trained"):
        qconvert.plan(base, adapter=once, target="h100")


def test_an_adapter_of_another_base_is_refused(base, adapter, checkpoint, tmp_path):
    def tune(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] *= 1.05

    other = str(tiny.altered(base, tmp_path / "other", tune))
    theirs = peft.altered(adapter, tmp_path / "theirs", base_model_name_or_path=other)
    with pytest.raises(QconvertError, match="another base"):
        qconvert.adapt(theirs, checkpoint=checkpoint, output=tmp_path / "new")


def test_no_file_of_the_users_is_lost(adapter, checkpoint, tmp_path):
    def adapt(output, **options):
        return qconvert.adapt(adapter, checkpoint=checkpoint, output=output, **options)

    (mine := tmp_path / "mine").mkdir()
    (mine / "notes.txt").write_text("mine")
    for output in (mine, mine / "notes.txt", adapter, checkpoint / "inside"):
        with pytest.raises(QconvertError, match="another folder"):
            adapt(output, overwrite=True)
    adapt(new := tmp_path / "new")
    with pytest.raises(QconvertError, match="--overwrite"):
        adapt(new)
    adapt(new, overwrite=True)
    (mine / "notes.txt").rename(new / "notes.txt")
    with pytest.raises(QconvertError, match="would be lost"):
        adapt(new, overwrite=True)
    assert adapt(mine).verdict == "pass"
    assert {x.name for x in tmp_path.iterdir()} == {"checkpoint", "mine", "new"}


def test_the_folds_go_wherever_the_shards_go(checkpoint, tmp_path):
    record = record_in(checkpoint)
    assert FOLDS in record.files and "qconvert adapt" in (checkpoint / "README.md").read_text()
    assert FOLDS in _public_files(checkpoint, record, "me/model", Report())
    assert set(open_checkpoint(checkpoint, as_served=True).shard_of.values()) == {
        "model.safetensors"
    }
    given = {"target": "sm100", "kv_cache": "none", "no_verify": True}
    qconvert.repair(checkpoint, output=tmp_path / "repaired", **given)
    repaired = record_in(tmp_path / "repaired")
    assert (repaired.files[FOLDS], repaired.channels) == (record.files[FOLDS], record.channels)
    (checkpoint / FOLDS).write_bytes(b"other")
    qconvert.repair(checkpoint, output=tmp_path / "damaged", **given)
    assert record_in(tmp_path / "damaged").channels["folds"] == "unknown"


@sweep
def test_a_resumed_run_keeps_the_folds(base, checkpoint, tmp_path, monkeypatch):
    def stop(self):
        raise KeyboardInterrupt

    given = REFINE | tiny.QUICK | {"scheme": "nvfp4", "output": tmp_path / "out"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stage, "place", stop)
        qconvert.quantize(base, **given)
    qconvert.quantize(base, **given)
    assert (tmp_path / "out" / FOLDS).read_bytes() == (checkpoint / FOLDS).read_bytes()
