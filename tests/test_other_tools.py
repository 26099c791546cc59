"""compressed-tensors, transformers and llm-compressor as outside judges."""

import pytest
import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from served import served_logits
from tiny import read_config, read_tensors
from transformers import AutoModelForCausalLM

import qconvert
from qconvert.checkpoint.quantization.compressed_tensors import ARGUMENT_KEYS, GROUP_KEYS
from qconvert.checkpoint.quantization.dialects import suffixes_of
from qconvert.checkpoint.read import open_checkpoint
from qconvert.formats.schemes import SCHEMES
from qconvert.formats.weight import decode
from qconvert.runtime.weights import load_weight
from scripts import llmcompressor_quantize

PRESETS = {
    "int8": "W8A8",
    "fp8-dynamic": "FP8_DYNAMIC",
    "nvfp4": "NVFP4",
    "nvfp4a16": "NVFP4A16",
    "fp8-block": "FP8_BLOCK",
}
# fp8-block cannot join projections that are shorter than a block.
SIZES = {"num_key_value_heads": 4, "intermediate_size": 200}


@pytest.fixture(scope="module", params=PRESETS)
def written(request, model_of, tmp_path_factory):
    output = tmp_path_factory.mktemp(request.param) / "out"
    options = {"scheme": request.param, "target": "sm120", "kv_cache": "none", **tiny.QUICK}
    report = qconvert.quantize(model_of(**SIZES), output=output, method="nearest", **options)
    assert report.verdict == "pass"
    return request.param, output


def test_our_config_is_their_preset(written):
    scheme, folder = written
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    ours, preset = (
        config.config_groups["group_0"],
        preset_name_to_scheme(PRESETS[scheme], ["Linear"]),
    )
    for part in ("weights", "input_activations"):
        found, expected = (
            x and x.model_dump(exclude={"observer", "zp_dtype"})
            for x in (getattr(ours, part), getattr(preset, part))
        )
        assert found == expected


def test_we_accept_exactly_the_keys_that_they_accept():
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    assert set(QuantizationArgs.model_fields) == ARGUMENT_KEYS
    assert set(QuantizationScheme.model_fields) == GROUP_KEYS


def test_their_decoder_gives_our_weights(written):
    scheme, folder = written
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    tensors, module = read_tensors(folder), "model.layers.1.mlp.down_proj"
    stored = {suffix: tensors[f"{module}.{suffix}"] for suffix in suffixes_of(SCHEMES[scheme])}
    compressor = BaseCompressor.get_value_from_registry(config.format)
    theirs = compressor.decompress(stored, config.config_groups["group_0"])["weight"]
    ours = decode(load_weight(open_checkpoint(folder), module, SCHEMES[scheme], [module], False))
    # They decode NVFP4 in bf16, rounding twice.
    torch.testing.assert_close(theirs.float(), ours, atol=0, rtol=2**-7 if "fp4" in scheme else 0)


def test_transformers_loads_it_and_computes_what_we_do(written, model_of):
    scheme, folder = written
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(loading.values())
    sample = tiny.sample_ids(96)
    ids = torch.tensor([sample])
    theirs, ours = model(ids).logits[0].float(), served_logits(folder, sample, torch.bfloat16)
    original = AutoModelForCausalLM.from_pretrained(model_of(**SIZES), dtype=torch.float32)
    loss = (ours - original(ids).logits[0]).norm()
    # Both hold the same weights, and round their inputs a little differently. So they must be
    # nearer to each other than to the original; unrelated rounding would give sqrt(2) times that.
    assert (ours - theirs).norm() < {"nvfp4a16": 0.15, "int8": 1.1}.get(scheme, 0.9) * loss


def test_transformers_loads_kv_scales(checkpoint_of):
    model = AutoModelForCausalLM.from_pretrained(checkpoint_of())
    tensors = read_tensors(checkpoint_of())
    for name in ("k_scale", "v_scale"):
        loaded = getattr(model.model.layers[1].self_attn, name).item()
        assert loaded == pytest.approx(
            tensors[f"model.layers.1.self_attn.{name}"].item(), rel=2**-8
        )


@pytest.mark.parametrize(
    ("preset", "kv_cache"),
    [("W8A8", False), ("FP8_DYNAMIC", True), ("NVFP4", False), ("NVFP4A16", False)],
)
def test_llm_compressors_checkpoints_pass(model_of, tmp_path, preset, kv_cache):
    source, output = str(model_of()), tmp_path / "peer"
    if preset == "NVFP4" or kv_cache:
        texts = [row.text for row in peer_texts()]
        llmcompressor_quantize.quantize_with_data(source, output, preset, texts, 256, kv_cache)
    else:
        llmcompressor_quantize.quantize_without_data(source, output, preset)
    report = qconvert.verify(output, reference=source, target="sm120", **tiny.QUICK)
    assert report.verdict == "pass", report.findings
    assert [PRESETS[scheme] for scheme in report.schemes] == [preset]
    assert report.kv_cache_dtype == ("fp8_e4m3" if kv_cache else "bfloat16")


def peer_texts():
    from qconvert.calibration.data.sources import calibration_rows

    return [row for row in calibration_rows(None, 48) if row.text]
