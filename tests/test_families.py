"""Vision, mixture-of-experts and hybrid families, from the runtime to other loaders."""

from functools import cache

import families
import pytest
import tiny
import torch
import transformers
from marks import swept
from tiny import QUICK, altered, by_code, read_config, read_tensors

import qconvert
from qconvert.calibration.bundled_images import calibration_image_rows
from qconvert.calibration.image_samples import image_sample, load_processor
from qconvert.checkpoint.read import open_checkpoint
from qconvert.planning.source_model import read_original
from qconvert.runtime import generation
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import Weights

CPU = Machine((torch.device("cpu"),))


def streamed(folder, **weights):
    source, _ = read_original(open_checkpoint(folder))
    return Model(Weights(source, **weights), torch.float32, CPU)


def loaded(folder, family, dtype=torch.float32, **options):
    kind = getattr(transformers, families.ARCHITECTURES[family])
    return kind.from_pretrained(folder, dtype=dtype, **options)


def samples_for(folder, family):
    texts = [tiny.sample_ids(length, seed=length) for length in (40, 5)]
    if family not in families.VISION:
        return texts
    checkpoint = open_checkpoint(folder)
    processor = load_processor(checkpoint, False)
    first, second = (image_sample(x, processor, checkpoint, 20) for x in calibration_image_rows(2))
    return [first, texts[0], second, texts[1]]


def logits_of(model, sample):
    given = getattr(sample, "inputs", {}).items()
    inputs = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in given}
    with torch.no_grad():
        return model(input_ids=torch.tensor([sample]), use_cache=False, **inputs).logits[0].float()


def quantize(source, output, target="sm120", **options):
    return qconvert.quantize(source, output=output, target=target, **(QUICK | options))


@pytest.mark.parametrize("family", families.ALL)
def test_logits_and_replies_equal_transformers_own(family_of, family):
    ours, theirs = streamed(family_of(family)), loaded(family_of(family), family)
    samples = samples_for(family_of(family), family)
    for sample, final in zip(samples, final_states(ours, samples, "test"), strict=True):
        theirs.model.rope_deltas = None
        torch.testing.assert_close(ours.logits(final), logits_of(theirs, sample), atol=1e-4, rtol=0)
    for prompts in ([samples[0]], [x for x in samples if type(x) is list]):
        replies = generation.generate(ours, prompts, 4, set(), "test").tokens
        for prompt, reply in zip(prompts, replies, strict=True):
            theirs.model.rope_deltas = None
            ids, inputs = torch.tensor([prompt]), getattr(prompt, "inputs", {})
            mask = torch.ones_like(ids)
            expected = theirs.generate(
                ids, attention_mask=mask, max_new_tokens=4, eos_token_id=None, **inputs
            )
            assert reply == expected[0, len(prompt) :].tolist()


def test_one_expert_is_in_memory_at_a_time_and_read_once_for_all_samples(family_of):
    reads, models = [], []

    def read(checkpoint, name):
        if ".experts." in name:
            reads.append(name)
            held = [
                x.name
                for x in models[0].network.modules()
                if getattr(x, "_loaded", None) is not None
            ]
            assert {x.rpartition(".")[0] for x in held if ".experts." in x} <= {
                name.rsplit(".", 2)[0]
            }
        return Weights(checkpoint).read(checkpoint, name)

    models.append(streamed(family_of("qwen3_moe"), read=read))
    list(final_states(models[0], [tiny.sample_ids(60, seed) for seed in range(4)], "test"))
    assert len(reads) == len(set(reads)) > 48


@pytest.mark.parametrize(
    "family",
    swept(
        families.ALL,
        "qwen3_5",
        "qwen3_next",
        "qwen2_vl",
        "qwen3_vl",
        "qwen3_moe",
        "qwen3_vl_moe",
        "idefics3",
    ),
)
def test_each_family_is_padded_quantized_and_verified_and_loads_in_transformers(
    family_of, tmp_path, family
):
    is_visual = family in families.VISION
    key = "moe_intermediate_size" if "moe_intermediate_size" in families.TEXT[family] else None
    key = key or "intermediate_size"
    tower = {"intermediate_size": 200} if is_visual and family != "qwen2_vl" else None
    source = family_of(family, text={key: 200}, vision=tower)
    report = quantize(
        source, tmp_path / "out", scheme="nvfp4", method="nearest", tp=2, quantize_vision=is_visual
    )
    assert report.verdict == "pass", report.findings
    assert 0 < report.metrics["kl_mean"] < 0.1
    assert ("image_kl_mean" in report.metrics, len(report.answers)) == (is_visual, 6 * is_visual)
    config = read_config(tmp_path / "out")
    assert config.get("text_config", config)[key] == 256
    assert not tower or config["vision_config"]["intermediate_size"] == 256

    before, after = read_tensors(source), read_tensors(tmp_path / "out")
    for name in before:
        is_mtp = name.startswith(("mtp.", "model.layers.2."))
        is_gate = name.endswith(("gate.weight", "in_proj_ba.weight", "in_proj_b.weight"))
        if (is_mtp and "mlp." not in name) or is_gate or "embed" in name or "lm_head" in name:
            assert torch.equal(before[name], after[name])
        assert name in after or f"{name}_packed" in after or name.endswith("_proj")


@pytest.mark.parametrize("family", families.ALL)
def test_transformers_loads_each_family_and_computes_what_the_original_does(
    family_of, tmp_path, family
):
    source = family_of(family)
    options = {"kv_cache": "none", "no_verify": True}
    options["quantize_vision"] = family in families.VISION
    report = quantize(source, tmp_path / "out", **options)
    if family == "qwen3_vl_moe":  # it reads only stacked experts, and vLLM's layout wins
        assert "vllm-only" in by_code(report)
        with pytest.raises(ValueError, match="only vLLM loads these experts"):
            loaded(tmp_path / "out", family, torch.bfloat16)
        return
    model, loading = loaded(tmp_path / "out", family, torch.bfloat16, output_loading_info=True)
    assert not loading["missing_keys"]
    sample = samples_for(source, family)[0]
    ours, expected = logits_of(model, sample), logits_of(loaded(source, family), sample)
    # The median, since a token that is routed otherwise is far off.
    assert 0 < ((ours - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.15


def dropping(pattern):
    def drop(tensors):
        for name in [name for name in tensors if pattern in name]:
            del tensors[name]

    return drop


@pytest.fixture(scope="module")
def written(family_of, tmp_path_factory):
    @cache
    def write(family, scheme="fp8-dynamic"):
        folder = tmp_path_factory.mktemp(family) / "out"
        quantize(family_of(family), folder, scheme=scheme, kv_cache="none", no_verify=True)
        return folder

    return write


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("deepseek_v3", "e_score_correction_bias"),
        ("deepseek_v3", "kv_b_proj"),
        ("deepseek_v3", "shared_experts"),
        ("mixtral", ".gate."),
        ("qwen3_next", "dt_bias"),
        ("llava", "multi_modal_projector"),
    ],
)
def test_a_part_that_every_layer_has_lost_is_missed_statically(written, tmp_path, family, lost):
    report = qconvert.verify(
        altered(written(family), tmp_path / "bad", dropping(lost)), static=True
    )
    assert lost in by_code(report)["tensor-missing"].where


@pytest.mark.parametrize(
    ("name", "factor", "code"),
    [
        ("model.layers.0.linear_attn.dt_bias", 0, "weight-damaged"),
        ("model.layers.1.mlp.gate.weight", 2, "layer-damaged"),
        ("model.layers.1.mlp.shared_expert_gate.weight", 0, "layer-damaged"),
        ("mtp.fc.weight", 0, "mtp-damaged"),
    ],
)
def test_small_tensors_that_steer_are_checked_below_the_noise(
    written, tmp_path, name, factor, code
):
    bad = altered(written("qwen3_next", "nvfp4"), tmp_path / "bad", lambda t: t[name].mul_(factor))
    assert name.removesuffix(".weight") in by_code(qconvert.verify(bad, **QUICK))[code].message


def test_repair_restores_a_lost_patch_embedding(written, family_of, tmp_path):
    bad = altered(written("llava"), tmp_path / "bad", dropping("patch_embedding"))
    options = {"target": "sm120", "kv_cache": "none", "no_verify": True}
    qconvert.repair(bad, output=tmp_path / "out", reference=family_of("llava"), **options)
    assert read_tensors(tmp_path / "out").keys() == read_tensors(written("llava")).keys()


def test_a_tower_is_found_when_its_config_leaves_the_defaults_out(family_of, tmp_path):
    vision = {"depth": 32, "num_heads": 16, "intermediate_size": 3420, "hidden_size": 64}
    short = altered(
        family_of("qwen2_5_vl", vision=vision),
        tmp_path / "short",
        config=lambda c: [c["vision_config"].pop(key) for key in list(vision)[:3]],
    )
    plan = qconvert.plan(short, target="gfx942", tp=2, quantize_vision=True).plan
    assert [(x["width"], x["padded_width"]) for x in plan["padding"]] == [(3420, 3424)]


def test_siglips_pooling_head_is_padded_with_the_tower(family_of, tmp_path):
    source = family_of("gemma3", vision={"vision_use_head": True, "intermediate_size": 272})
    assert quantize(source, tmp_path / "out", quantize_vision=True).verdict == "pass"


def test_mixtral_under_llm_compressors_names_is_understood(written, tmp_path):
    def rename(tensors):
        for old, new in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
            for name in [name for name in tensors if f".{old}." in name]:
                tensors[name.replace(old, new)] = tensors.pop(name)

    theirs = altered(written("mixtral"), tmp_path / "theirs", rename)
    assert qconvert.verify(theirs, **QUICK).verdict == "pass"


@pytest.mark.parametrize("family", swept(["phimoe", "glm4_moe"], "glm4_moe"))
def test_a_family_without_a_fixture_works_by_the_defaults(model_of, tmp_path, family):
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 128} if family == "glm4_moe" else {}
    assert (
        quantize(model_of(family, num_experts_per_tok=2, **sizes), tmp_path / "out").verdict
        == "pass"
    )
