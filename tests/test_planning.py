import pytest
from tiny import by_code

import qconvert
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import SCHEMES, TensorSpec
from qconvert.planning.plan import make_plan
from qconvert.servers.deployment import Deployment
from qconvert.servers.lookup import default_scheme
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import TARGETS, parse_target


def headers(hidden=8192, width=29568, heads=64, kv_heads=8, **extra):
    """One layer of a Llama with the sizes of Qwen2.5-72B, as headers alone."""
    keys = hidden // heads * kv_heads
    shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **extra,
    }
    specs = {f"model.layers.0.{k}.weight": TensorSpec("BF16", v) for k, v in shapes.items()}
    specs["model.embed_tokens.weight"] = TensorSpec("BF16", (1000, hidden))
    specs["model.norm.weight"] = TensorSpec("BF16", (hidden,))
    config = {
        "model_type": "llama",
        "vocab_size": 1000,
        "tie_word_embeddings": True,
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    return Checkpoint(Location("model", None, ()), config, specs, {})


def plan(source, scheme, target, tp=1, fp8_kv=False):
    return make_plan(source, SCHEMES[scheme], Deployment(TARGETS[target], NEWEST, tp, fp8_kv))


@pytest.mark.parametrize(
    ("width", "tp", "scheme", "target", "padded"),
    [
        (29568, 8, "fp8-dynamic", "sm120", 29568),
        (29568, 8, "nvfp4", "sm120", 29696),
        (29568, 4, "nvfp4", "sm120", 29568),
        (29568, 4, "nvfp4a16", "sm120", 29696),
        (29568, 2, "fp8-block", "sm90", 29696),
        (3420, 2, "fp8-dynamic", "gfx942", 3424),
        (3420, 4, "int8", "sm80", 3456),
        (4304, 1, "nvfp4", "sm100", 4320),
    ],
)
def test_widths_are_padded_for_each_ranks_kernel(width, tp, scheme, target, padded):
    made = plan(headers(width=width), scheme, target, tp)
    assert made.config["intermediate_size"] == padded
    assert (made.padding is None) == (padded == width)
    assert made.findings == []


@pytest.mark.parametrize(
    ("scheme", "target", "options", "code", "severity"),
    [
        ("fp8-dynamic", "gfx90a", {}, "scheme-unsupported", "error"),
        ("nvfp4a16", "gfx942", {}, "scheme-unsupported", "error"),
        ("nvfp4", "cpu", {}, "scheme-unsupported", "error"),
        ("int8", "sm75", {"fp8_kv": True}, "kv-cache-unsupported", "error"),
        ("int8", "cpu", {"fp8_kv": True}, "kv-cache-unsupported", "warning"),
        ("int8", "sm80", {"tp": 3}, "tp-indivisible", "error"),
        ("int8", "sm100", {}, "server-flag-needed", "warning"),
        ("fp8-dynamic", "sm80", {}, "scheme-fallback", "warning"),
        ("fp8-block", "gfx90a", {}, "scheme-unconfirmed", "warning"),
    ],
)
def test_what_a_target_cannot_serve(scheme, target, options, code, severity):
    (finding,) = plan(headers(), scheme, target, **options).findings
    assert (finding.code, finding.severity) == (code, severity)


def test_what_padding_cannot_mend_is_refused():
    assert "shape-unsupported" in by_code(plan(headers(72, 64, 9, 3), "fp8-block", "gfx942"))
    assert "shape-unsupported" in by_code(plan(headers(72, 64, 9, 3), "nvfp4", "sm120"))


def test_a_layer_that_blocks_do_not_fit_takes_fp8_dynamic_and_the_plan_says_so():
    made = plan(headers(576, 1536, 9, 3), "fp8-block", "sm90")
    in_blocks = [name for name, scheme in made.schemes.items() if scheme.name == "fp8-block"]
    assert (in_blocks, len(made.schemes)) == (["model.layers.0.mlp.down_proj"], 7)
    (note,) = made.findings
    assert (note.code, note.count, "fp8-dynamic" in note.message) == ("scheme-substituted", 3, True)


def test_a_small_matrix_of_unknown_purpose_stays_in_16_bits_with_a_warning():
    made = plan(headers(**{"self_attn.indexer.wk": (128, 8192)}), "int8", "sm80")
    assert "model.layers.0.self_attn.indexer.wk" in made.config["quantization_config"]["ignore"]
    assert by_code(made)["layer-unknown"].severity == "warning"


def test_an_mlp_with_a_norm_across_its_width_is_not_padded():
    made = plan(headers(width=3420, **{"mlp.ffn_sub_norm": (3420,)}), "fp8-dynamic", "gfx942")
    assert made.padding is None
    assert "shape-unsupported" in by_code(made)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"mixer.in_proj": (65536, 8192)}, "in_proj is a matrix whose purpose"),
        ({"mlp.up_proj": (8, 8192)}, r"up_proj.weight has the shape \[8, 8192\]"),
    ],
)
def test_a_model_that_is_not_understood_is_refused_with_the_reason(extra, reason):
    with pytest.raises(qconvert.QconvertError, match=reason):
        plan(headers(**extra), "int8", "sm80")


def test_the_default_scheme_is_fp8_only_where_it_is_native():
    int8 = [
        name for name, target in TARGETS.items() if default_scheme(target, NEWEST).name == "int8"
    ]
    assert int8 == ["sm75", "sm80", "sm86", "gfx90a", "cpu"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *((text, "sm120") for text in ("SM_120", "sm120a", "12.0", "RTX PRO 6000", "rtx5090")),
        *((text, "sm90") for text in ("h100", "NVIDIA H100 80GB HBM3", "9.0", "sm_90a")),
        ("NVIDIA A100-SXM4-80GB", "sm80"),
        ("RTX A6000", "sm86"),
        ("mi300x", "gfx942"),
        ("GFX90A", "gfx90a"),
    ],
)
def test_targets_as_people_type_them(text, name):
    assert parse_target(text).name == name
