"""The image probes on a pretrained model: a random one has no answer to flip."""

import pytest
from tiny import altered, by_code

import qconvert
from qconvert.checkpoint.read import open_checkpoint

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Powers of two that leave the function exactly as it is, and everything within float16's range,
# but make keys 2^4 and values 2^17 times smaller. The residual stream shrinks by 2^3.
EXPONENTS = {
    "input_layernorm": -8,
    "q_proj": 12,
    "k_proj": 4,
    "v_proj": -9,
    "o_proj": 14,
    "down_proj": -3,
    "embed_tokens": -3,
    "modality_projection.proj": -3,
}


def rescale(tensors):
    for name, tensor in tensors.items():
        for module, exponent in EXPONENTS.items():
            if name.endswith(f"{module}.weight") and "vision_model" not in name:
                tensor *= 2.0**exponent


def shrink_epsilon(config):
    config["text_config"]["rms_norm_eps"] /= 2**6


def rescaled_smolvlm(folder):
    source = open_checkpoint(MODEL)
    source.location.path("model.safetensors")
    return altered(source.fetch_side_files(), folder, rescale, shrink_epsilon)


@pytest.mark.sweep
def test_an_e5m2_cache_at_scale_one_flips_the_colour_of_an_unquantized_model(tmp_path):
    model = rescaled_smolvlm(tmp_path / "model")
    served = {"kv_cache_dtype": "fp8_e5m2", "dtype": "float16", "target": "sm89"}
    report = qconvert.verify(model, reference=model, samples=1, seq_len=32, **served)
    assert [x["reference_answer"] for x in report.answers[:4]] == ["red", "green", "blue", "yellow"]
    flipped = by_code(report)["answer-flipped"]
    assert (report.verdict, flipped.severity, flipped.where[:4]) == ("fail", "error", "flat")
    assert "--kv-cache-dtype auto" in flipped.fix
    assert "layer-damaged" not in by_code(report)  # the files are sound
