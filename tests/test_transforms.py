"""compressed-tensors with Hadamard transforms. llm-compressor makes them, and is the judge."""

from functools import cache

import pytest
import tiny
import torch
from marks import swept
from served import served_logits
from tiny import altered, by_code, read_config, read_tensors

import qconvert
from qconvert.checkpoint.quantization import transforms
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.checkpoint.quantization.dialects import parse_raw
from qconvert.checkpoint.quantization.transform_tensors import sylvester_rows
from qconvert.checks.weights.transforms import centered, find_rotation, with_mean_turned

SAMPLE = tiny.sample_ids(48)
DOWN = "model.layers.1.mlp.down_proj"
R4 = "model.layers.0.mlp.down_proj.R4_input.weight"
V = "model.layers.0.self_attn.o_proj.v_input.weight"
RANDOM = {"transform_type": "random-hadamard"}
# The family, the scheme, and SpinQuant's or QuIP's settings.
RECIPES = {
    "spinquant": ("qwen3", "W4A16", {"rotations": ["R1", "R2", "R4"], "transform_block_size": 64}),
    "quip": ("qwen3", "W8A16", {"rotations": ["v", "u"]}),
    "offline": ("qwen2", "W8A8", {"rotations": ["R1", "R2"], **RANDOM}),
    "heads": ("qwen3", "FP8_DYNAMIC", {"rotations": ["R2"]}),
    "16-bit": ("qwen3", None, {"rotations": ["R1", "R4"], **RANDOM}),
    "r3": ("qwen3", "W8A16", {"rotations": ["R3", "R4"]}),
    "matrix": ("qwen3", None, {"rotations": ["v", "u"], "transform_type": "random-matrix"}),
    "bias": ("qwen2", "W8A16", {"rotations": ["v"]}),
}
SLOW = ("offline", "heads", "16-bit", "r3", "matrix", "bias")


@pytest.fixture(scope="module")
def made(model_of, tmp_path_factory):
    """The checkpoint, its original, and the logits of llm-compressor's own emulation."""

    @cache
    def make(kind):
        from llmcompressor import oneshot
        from llmcompressor.modifiers.quantization import QuantizationModifier
        from llmcompressor.modifiers.transform import QuIPModifier, SpinQuantModifier
        from transformers import AutoModelForCausalLM

        family, scheme, settings = RECIPES[kind]
        settings = settings | ({"transform_block_size": 2} if kind == "matrix" else {})
        rotate = QuIPModifier if "v" in settings["rotations"] else SpinQuantModifier
        steps = [rotate(**settings)]
        if scheme:
            steps.append(QuantizationModifier(scheme=scheme, targets="Linear", ignore=["lm_head"]))
        network = AutoModelForCausalLM.from_pretrained(model_of(family), dtype="float32")
        oneshot(model=network, recipe=steps, pipeline="datafree")
        with torch.no_grad():
            logits = network(torch.tensor([SAMPLE])).logits[0]
        folder = tmp_path_factory.mktemp(kind) / "out"
        network.save_pretrained(folder, save_compressed=True)
        tiny.make_tokenizer().save_pretrained(folder)
        return folder, model_of(family), logits

    return make


def run(folder, reference, **options):
    settings = {"target": "h100", "samples": 1, "seq_len": 48} | options
    return qconvert.verify(folder, reference=reference, **settings)


def errors(report):
    return [(x.code, x.where) for x in report.findings if x.severity == "error"]


def static(folder, **options):
    return errors(qconvert.verify(folder, static=True, **{"target": "h100"} | options))


def changed(name, how):
    def apply(tensors):
        tensors[name] = how(tensors[name]) if how else None
        if how is None:
            del tensors[name]

    return apply


def groups_of(config):
    return config["quantization_config"]["transform_config"]["config_groups"]


@pytest.mark.parametrize("kind", swept(["spinquant", "quip", "16-bit", "r3", "matrix"], *SLOW))
def test_we_compute_what_llm_compressor_does(made, kind):
    folder, _, theirs = made(kind)
    ours = served_logits(folder, SAMPLE, torch.float32)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize(
    "kind", swept(["spinquant", "quip", "offline", "heads", "16-bit"], "quip", *SLOW)
)
def test_a_sound_one_passes_against_the_unrotated_model(made, kind):
    report = run(*made(kind)[:2])
    assert (report.verdict, errors(report)) == ("pass", [])


@pytest.mark.parametrize(
    ("kind", "name", "how", "block"),
    swept(
        [
            ("spinquant", f"{DOWN}.weight_scale", lambda x: 2 * x, 1),
            ("quip", f"{DOWN}.weight_scale", lambda x: 2 * x, 1),
            ("offline", f"{DOWN}.weight_scale", lambda x: 2 * x, 1),
            ("16-bit", R4, lambda x: x.flip(0), 0),  # another Hadamard matrix, and so well-formed
        ],
        "quip",
        *SLOW,
    ),
)
def test_damage_is_blamed_on_its_block(made, tmp_path, kind, name, how, block):
    folder, reference, _ = made(kind)
    report = run(altered(folder, tmp_path / "bad", changed(name, how)), reference)
    code, where = errors(report)[0]
    assert (code, where.split(".")[:3]) == ("layer-damaged", ["model", "layers", str(block)])


@pytest.mark.sweep
def test_a_transform_that_is_lost_without_a_trace_is_blamed(made, tmp_path):
    folder, reference, _ = made("spinquant")
    bad = altered(folder, tmp_path / "bad", changed(R4, None), lambda x: groups_of(x).pop("R4"))
    assert static(bad) == []
    assert errors(run(bad, reference))[0] == ("layer-damaged", "model.layers.0")


def with_one_sign_turned(matrix):
    matrix[3, 5] *= -1
    return matrix


@pytest.mark.parametrize(
    ("kind", "name", "how"),
    [
        ("quip", V, None),
        ("quip", V, with_one_sign_turned),
        ("quip", V, lambda x: x / 16),
        ("quip", V, lambda x: x * torch.nan),
        ("quip", V, lambda x: x[:128].contiguous()),
        ("quip", V, lambda x: x.to(torch.int8)),
        ("spinquant", R4, lambda x: x.flip(0)),
    ],
)
def test_a_damaged_matrix_is_named(made, tmp_path, kind, name, how):
    found = static(altered(made(kind)[0], tmp_path / "bad", changed(name, how)))
    assert ("transform-damaged", name) in found


def test_vllm_needs_no_matrix_of_the_type_hadamard(made, tmp_path):
    folder, _, theirs = made("spinquant")
    bare = altered(folder, tmp_path / "bare", changed(R4, None))
    assert by_code(qconvert.verify(bare, static=True))["transform-damaged"].severity == "warning"
    assert (served_logits(bare, SAMPLE, torch.float32) - theirs).norm() < 0.01 * theirs.norm()


def test_copies_of_a_matrix_must_agree(made, tmp_path):
    second = V.replace("layers.0", "layers.1")
    for sign, expected in ((1, []), (-1, [("transform-damaged", second)])):
        copied = {second: sign * read_tensors(made("quip")[0])[V]}
        folder = altered(made("quip")[0], tmp_path / str(sign), lambda x, y=copied: x.update(y))
        assert static(folder) == expected


def test_the_config_must_agree_with_the_matrices(made, tmp_path):
    folder = made("spinquant")[0]
    lost = altered(folder, tmp_path / "lost", config=lambda x: groups_of(x).pop("R4"))
    assert static(lost) == [("tensor-unexpected", R4)]
    odd = altered(folder, tmp_path / "odd", config=lambda x: groups_of(x)["R4"].update(head_dim=96))
    assert ("config-invalid", "transform_config") in static(odd)


FIRST = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("kind", "options", "where"),
    swept(
        [
            ("quip", {"target": "cpu"}, "transform_config"),
            ("quip", {"target": "t4"}, None),
            ("quip", {"tp": 2}, "transform_config"),
            ("quip", {"tp": 2, "target": None}, "transform_config"),
            ("quip", {"server": "sglang"}, "transform_config"),
            ("quip", {"server": "vllm==0.10.1"}, "transform_config"),
            ("quip", {"server": "vllm==0.10.2"}, None),
            ("spinquant", {"server": "vllm==0.10.2"}, "model.layers.0.mlp.down_proj"),
            ("spinquant", {"target": "t4"}, "model.layers.0.mlp.down_proj"),
            ("spinquant", {"target": "mi300x"}, "model.layers.0.mlp.down_proj"),
            ("offline", {"server": "sglang", "tp": 2}, None),
            ("r3", {}, "model.layers.0.self_attn.R3_q_attn.weight"),
            ("matrix", {}, FIRST),
            ("bias", {}, FIRST),
        ],
        *SLOW,
    ),
)
def test_what_a_server_does_not_apply(made, kind, options, where):
    found = [place for code, place in static(made(kind)[0], **options) if code == "format-unserved"]
    assert found == [where] * bool(where)


def test_no_server_rotates_the_inputs_of_experts(family_of, tmp_path):
    entry = {"targets": [r"re:.*experts\.\d+\.(w2|down_proj)$"], "location": "input"}
    groups = {"R4": {"type": "hadamard", "head_dim": 16, "apply": [entry]}}
    raw = transforms.with_transforms(
        {"quant_method": "compressed-tensors"}, {"config_groups": groups}
    )
    folder = altered(
        family_of("mixtral"), tmp_path / "moe", config=lambda x: x.update(quantization_config=raw)
    )
    assert static(folder) == [("format-unserved", "model.layers.0.block_sparse_moe.experts.0.w2")]


def test_quantize_refuses_a_source_that_needs_its_transforms(made):
    with pytest.raises(qconvert.QconvertError, match="transforms"):
        qconvert.plan(made("quip")[0], target="h100")


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["offline", "heads"])
def test_rotations_in_the_weights_leave_an_ordinary_source(made, tmp_path, kind):
    folder, _, theirs = made(kind)
    given = {"target": "h100", "scheme": "none", "kv_cache": "none", "no_verify": True}
    assert qconvert.quantize(folder, output=tmp_path / "out", **given).verdict == "pass"
    assert "quantization_config" not in read_config(tmp_path / "out")
    ours = served_logits(tmp_path / "out", SAMPLE, torch.float32)
    assert (ours - theirs).norm() < 0.1 * theirs.norm()  # its inputs are no longer rounded


@pytest.mark.parametrize("change", [{}, {"ignore": None, "config_groups": 3}])
def test_repair_refuses_what_it_would_strip_of_its_transforms(made, tmp_path, change):
    def spoil(config):
        config["quantization_config"] |= change

    folder = altered(made("spinquant")[0], tmp_path / "in", config=spoil)
    with pytest.raises(qconvert.QconvertError, match=r"cannot repair.*transform_config"):
        qconvert.repair(folder, target="h100", output=tmp_path / "out")
    assert [x.name for x in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("group", "entry", "error"),
    [
        ({"type": "givens"}, {}, UnknownFormat),
        ({"head_dim": 0}, {}, InvalidConfig),
        ({"size": 16}, {}, InvalidConfig),
        ({"apply": ["Linear"]}, {}, InvalidConfig),
        ({}, {"location": "middle"}, InvalidConfig),
        ({}, {"targets": None}, InvalidConfig),
        ({}, {"ignore": ["re:("]}, InvalidConfig),
    ],
)
def test_configs_that_are_unknown_or_invalid(group, entry, error):
    own = {
        "type": "hadamard",
        "apply": [{"targets": "Linear", "location": "input"} | entry],
    } | group
    raw = {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"v": own}}}
    with pytest.raises(error):
        parse_raw(raw)


def test_the_library_has_the_same_keys_and_the_same_matrix(made):
    from compressed_tensors.transform import TransformArgs, TransformScheme
    from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix

    assert set(TransformScheme.model_fields) == transforms.GROUP_KEYS
    assert set(TransformArgs.model_fields) == transforms.ENTRY_KEYS
    theirs = deterministic_hadamard_matrix(512, torch.float32)
    assert torch.equal(torch.from_numpy(sylvester_rows(slice(0, 512), 512)), theirs)
    declared = parse_raw(read_config(made("spinquant")[0])["quantization_config"])
    assert [x.child for x in transforms.online(declared.transforms)] == ["R4_input"]


def test_the_weights_tell_the_sign_that_centered_embeddings_leave_open(made):
    from qconvert.checkpoint.read import open_checkpoint
    from qconvert.checks.contents import read_contents
    from qconvert.checks.weights.against_reference import oriented
    from qconvert.runtime.weights import AS_INTENDED, stored_weights

    folder, original, _ = made("spinquant")
    contents, reference = read_contents(open_checkpoint(folder)), open_checkpoint(original)
    name = contents.layout.embedding_tensor
    found = find_rotation(contents.checkpoint, name, reference, name)
    block = torch.from_numpy(sylvester_rows(slice(0, 64), 64)) / 8
    true = torch.block_diag(block, block)
    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, AS_INTENDED)
    for start in (found, with_mean_turned(found)):
        torch.testing.assert_close(centered(start.T), centered(true.T), atol=2e-3, rtol=0)
        chosen = oriented(start, contents, weights, reference)
        torch.testing.assert_close(chosen, true, atol=2e-3, rtol=0)
