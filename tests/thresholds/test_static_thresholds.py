"""The limits on what the config, the small files, the headers and the scales hold."""

import pytest
import torch
from handmade import BLOCK, OUT, K, Q, V, contents_of, found, store

from qconvert.checks.static.files import check_files
from qconvert.checks.static.generation_settings import check_generation_file
from qconvert.checks.static.inventory import check_share
from qconvert.checks.static.run import check_static
from qconvert.checks.static.scales import check_fused_scales, check_scales
from qconvert.checks.static.side_files import read_side_files
from qconvert.formats.schemes import INT8, NVFP4
from qconvert.models.config_limits import check_limits
from qconvert.planning.gpu_memory import Load, check_fit
from qconvert.servers.deployment import Deployment
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import TARGETS

INVALID = "error config-invalid"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("suffix", "sound", "implausible"),
    [
        *((x, 2.55e-6, 2.45e-6) for x in ("weight_global_scale", "input_global_scale")),
        *((x, 2.76e9, 2.88e9) for x in ("weight_global_scale", "input_global_scale")),
        *((x, 3.62e-10, 3.48e-10) for x in ("weight_scale_2", "input_scale")),
        *((x, 3.92e5, 4.08e5) for x in ("weight_scale_2", "input_scale")),
    ],
)
def test_a_global_scale_that_no_data_gives(tmp_path, dtype, suffix, sound, implausible):
    for value, expected in ((sound, None), (implausible, "error scale-implausible")):
        checkpoint = store(tmp_path, {f"{Q}.{suffix}": torch.tensor([value], dtype=dtype)})
        assert found(check_scales(checkpoint)) == expected


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (1, None),
        (1.000001, "warning fused-scale-mismatch"),
        (1.0097, "warning fused-scale-mismatch"),
        (1.0103, "error fused-scale-mismatch"),
    ],
)
def test_the_global_scales_of_a_fused_matrix(tmp_path, ratio, expected):
    tensors = {}
    for module, scale in {Q: 100.0 * ratio, K: 100.0, V: 100.0}.items():
        tensors[f"{module}.weight"] = torch.ones(4, 128)
        tensors[f"{module}.weight_global_scale"] = torch.tensor([scale])
        tensors[f"{module}.input_global_scale"] = torch.ones(1)
    contents = contents_of(tmp_path, tensors, dict.fromkeys([Q, K, V], NVFP4))
    assert found(check_fused_scales(contents)) == expected


def shared_out(first, second, percent):
    rows = {first: percent, second: 100 - percent}
    return {f"{module}.weight": torch.ones(count, 128) for module, count in rows.items()}


@pytest.mark.parametrize(
    ("percent", "severity"), [(25, None), (26, "note"), (50, "note"), (51, "warning")]
)
def test_the_share_that_stays_in_16_bits(tmp_path, percent, severity):
    config = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    contents = contents_of(tmp_path, shared_out(Q, OUT, percent), {OUT: INT8}, config)
    assert found(check_share(contents)) == (severity and f"{severity} little-quantized")


def is_unknown(checkpoint):
    return "warning format-unknown" in str(found(check_static(checkpoint, "auto").findings))


@pytest.mark.parametrize(("percent", "expected"), [(20, False), (21, True)])
def test_the_share_of_matrices_of_unknown_purpose(tmp_path, percent, expected):
    assert is_unknown(store(tmp_path, shared_out(f"{BLOCK}.mystery", Q, percent))) is expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_hidden_layers": 1024}, False),
        ({"num_hidden_layers": 1025}, True),
        ({"num_hidden_layers": 512, "num_experts": 512}, False),
        ({"num_hidden_layers": 512, "num_experts": 513}, True),
    ],
)
def test_the_largest_model_of_an_unknown_family(tmp_path, config, expected):
    findings = check_static(
        store(tmp_path, config=config | {"model_type": "novel"}), "auto"
    ).findings
    assert ("error config-invalid" in str(found(findings))) is expected


@pytest.mark.parametrize(
    ("keys", "least", "most"),
    [
        ("num_hidden_layers depth", 1, 1024),
        ("num_attention_heads num_heads num_key_value_heads", 1, 4096),
        ("head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim", 0, 16_384),
        ("linear_num_key_heads linear_num_value_heads", 1, 4096),
        ("linear_key_head_dim linear_value_head_dim", 1, 16_384),
        ("hidden_size embed_dim", 1, 262_144),
        ("kv_lora_rank q_lora_rank", 0, 262_144),
        ("intermediate_size moe_intermediate_size shared_expert_intermediate_size", 0, 4_194_304),
        ("num_experts num_local_experts n_routed_experts moe_num_experts", 0, 65_536),
        ("n_shared_experts num_experts_per_tok", 0, 65_536),
        ("vocab_size", 1, 16_777_216),
        ("max_position_embeddings", 1, 1_073_741_824),
    ],
)
def test_the_counts_of_a_config(keys, least, most):
    for key in keys.split():
        results = [found(check_limits({key: x})) for x in (least - 1, least, most, most + 1)]
        assert results == [INVALID, None, None, INVALID], key


@pytest.mark.parametrize(
    ("keys", "values"),
    [
        ("rms_norm_eps layer_norm_eps partial_rotary_factor", (-1e-9, 0, 1, 1.01)),
        ("rope_theta rope_local_base_freq", (0.99, 1, 1e15, 1.01e15)),
        ("factor", (0.00099, 0.001, 1e6, 1.01e6)),
    ],
)
def test_the_other_numbers_of_a_config(keys, values):
    for key in keys.split():
        assert [found(check_limits({key: x})) for x in values] == [INVALID, None, None, INVALID]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("presence_penalty", (-2.02, -2, 2, 2.02)),
        ("frequency_penalty", (-2.02, -2, 2, 2.02)),
        ("temperature", (-1e-9, 0, 1e9, 1.01e9)),
        ("top_p", (0.99e-30, 1e-30, 1, 1.01)),
        ("min_p", (-1e-9, 0, 1, 1.01)),
        ("top_k", (-2, -1, 10**18, 10**18 + 1)),
        ("repetition_penalty", (0.99e-30, 1e-30, 1e9, 1.01e9)),
        ("max_new_tokens", (0, 1, 10**18, 10**18 + 1)),
    ],
)
def test_the_sampling_settings_that_a_server_takes(tmp_path, key, values):
    checkpoints = (store(tmp_path, files={"generation_config.json": {key: x}}) for x in values)
    results = [found(check_generation_file(read_side_files(x))) for x in checkpoints]
    assert results == [INVALID, None, None, INVALID]


@pytest.mark.parametrize(
    ("levels", "length", "expected"),
    [
        (32, 0, []),
        (33, 0, ["file-damaged"]),
        (1, 16_700_000, []),
        (1, 16_800_000, ["file-damaged"]),
    ],
)
def test_the_depth_and_size_of_a_file_of_settings(tmp_path, levels, length, expected):
    file, text = "generation_config.json", '{"a":' * levels + "1" + "}" * levels
    files = read_side_files(store(tmp_path, files={file: text.ljust(length)}))
    assert [x.code for x in check_files(files) if x.where == file] == expected


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (7_921_900_000, None),
        (7_922_300_000, "note memory-tight"),
        (7_925_180_000, "note memory-tight"),
        (7_925_240_000, "error memory-insufficient"),
    ],
)
def test_the_room_for_the_cache(tmp_path, weights, expected):
    """Of 10 GB, 7,926,258,176 bytes are for the weights and for a cache of 512 bytes a token."""
    tensors = {f"{x}.weight": torch.ones(128, 128) for x in (Q, K, V, OUT)}
    layout = contents_of(tmp_path, tensors, config={"max_position_embeddings": 8192}).layout
    card = Deployment(TARGETS["sm90"], NEWEST, 1, fp8_kv=False, memory=10**10)
    assert found(check_fit(layout, INT8, Load(weights, 0, 0, 0), card)) == expected
