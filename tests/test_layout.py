"""The derived layout, and the runtime on it, with transformers as the judge."""

import json
import re
from fnmatch import fnmatchcase

import pytest
import tiny
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.models import roles
from qconvert.models.blueprint import Blueprint, blueprint_from
from qconvert.models.derive.run import derive
from qconvert.planning.source_model import read_original
from qconvert.runtime import generation
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import Weights
from scripts.sweep.entries import entries

# Each has something that no other has: see `test_roles` and docs/models.md.
HARD = [
    *("gemma4_text", "gpt_oss", "llama4_text", "granitemoehybrid", "nemotron_h", "glm_moe_dsa"),
    *("deepseek_v4", "longcat_flash", "hrm_text", "zamba2", "falcon", "opt"),
]
NOT_RUN = ("diffusion_gemma",)
GENERATORS = [
    name if name in HARD else pytest.param(name, marks=pytest.mark.sweep)
    for name, entry in entries().items()
    if entry.kind in ("text", "vision") and name not in NOT_RUN
]


@pytest.fixture
def layout_of(folder_of):
    return lambda name: read_original(open_checkpoint(folder_of(name)))[1]


@pytest.mark.parametrize("name", GENERATORS)
def test_names_splits_logits_and_replies_equal_transformers_own(folder_of, name):
    folder = folder_of(name)
    source, layout = read_original(open_checkpoint(folder))
    theirs = entries()[name].model_class.from_pretrained(folder, dtype=torch.float32)

    mapping, state = get_model_conversion_mapping(theirs), theirs.state_dict()
    converters = [x for x in mapping if isinstance(x, WeightConverter)]
    renamings = [x for x in mapping if x not in converters]
    for stored in (x for x in source.stored.specs if not re.search(r"experts\.\d", x)):
        built, _ = rename_source_key(stored, renamings, converters, theirs.base_model_prefix, state)
        assert layout.naming.place(stored).targets[0] == (built if built in state else stored)

    for linear in (x for x in layout.linears.values() if x.role.split != "none"):
        built = layout.naming.neutral(linear.name)
        styles = {x for pattern, x in theirs._tp_plan.items() if fnmatchcase(built, pattern)}
        assert {"rows": "rowwise", "columns": "colwise"}[linear.role.split] not in styles

    ours = Model(Weights(source), torch.float32, Machine((torch.device("cpu"),)))
    theirs = theirs.get_submodule(layout.blueprint.modules.entry)
    samples = [tiny.sample_ids(length, seed=length) for length in (48, 5)]  # past the windows
    for sample, final in zip(samples, final_states(ours, samples, "test"), strict=True):
        with torch.no_grad():
            expected = theirs(input_ids=torch.tensor([sample]), use_cache=False).logits[0]
        torch.testing.assert_close(ours.logits(final), expected, atol=2e-4, rtol=1e-4)
    ids = torch.tensor([samples[1]])
    given = {"attention_mask": torch.ones_like(ids), "eos_token_id": None, "do_sample": False}
    expected = theirs.generate(input_ids=ids, max_new_tokens=3, **given)[0, 5:].tolist()
    assert generation.generate(ours, samples[1:], 3, set(), "test").tokens == [expected]


@pytest.mark.parametrize(
    ("name", "path", "group", "split"),
    [
        ("gemma4_text", "per_layer_input_gate", roles.GATES, "none"),
        ("gpt_oss", "mlp.experts.E.down_proj", roles.EXPERTS, "columns"),
        ("llama4_text", "feed_forward.router", roles.GATES, "none"),
        ("granitemoehybrid", "block_sparse_moe.router.layer", roles.GATES, "none"),
        ("granitemoehybrid", "shared_mlp.input_linear", roles.SHARED_EXPERTS, "rows"),
        ("nemotron_h", "mixer.in_proj", roles.LINEAR_ATTENTION, "rows"),
        ("nemotron_h", "mixer.o_proj", roles.ATTENTION, "columns"),
        ("glm_moe_dsa", "self_attn.indexer.wq_b", roles.GATES, "none"),
        ("glm_moe_dsa", "self_attn.q_a_proj", roles.ATTENTION, "none"),
        ("falcon", "self_attention.dense", roles.ATTENTION, "columns"),
        ("opt", "fc1", roles.MLP, "rows"),
    ],
)
def test_roles(layout_of, name, path, group, split):
    found = {x.role[:2] for x in layout_of(name).linears.values() if x.path == path}
    assert found == {(group, split)}


def test_attention_is_known_layer_by_layer(layout_of):
    attention = layout_of("gemma4_text").attention.values()
    assert len({x.key_size for x in attention}) == 2
    assert {x.is_shared for x in attention} == {False, True}
    assert [x.rpartition(".")[2] for x in layout_of("nemotron_h").attention_modules] == ["mixer"]


@pytest.mark.parametrize(("name", "why"), [("falcon", "hides its keys"), ("glm_moe_dsa", "MLA")])
def test_a_cache_that_cannot_be_calibrated_stays_in_16_bits(folder_of, name, why):
    assert qconvert.plan(folder_of(name), target="h100").plan["kv_cache"] == "none"
    with pytest.raises(qconvert.QconvertError, match=why):
        qconvert.plan(folder_of(name), target="h100", kv_cache="fp8")


def config_of(model_type, **changes):
    return json.loads(transformers.AutoConfig.for_model(model_type, **changes).to_json_string())


def test_only_a_width_that_zeros_leave_alone_has_a_key():
    assert derive(config_of("opt", num_hidden_layers=1)).widths == {"ffn_dim": 3072}
    assert derive(config_of("bitnet", num_hidden_layers=1)).widths == {}  # a norm lies across it


def test_a_model_of_120_billion_weights_is_traced_and_leaves_the_random_numbers_alone():
    before = torch.get_rng_state()
    blueprint = derive(config_of("gpt_oss"))
    assert torch.equal(torch.get_rng_state(), before)
    assert sum(torch.Size(x).numel() for x in blueprint.tensors.values()) > 116e9
    (form,) = set(blueprint.experts.values())
    assert (form.number, form.is_transposed, form.is_interleaved) == (128, True, True)
    assert blueprint_from(blueprint.to_json()).to_json() == blueprint.to_json()


def test_experts_that_compute_otherwise_than_qconvert_would_get_no_role(monkeypatch):
    experts = transformers.models.llama4.modeling_llama4.Llama4TextExperts
    usual = experts.forward
    monkeypatch.setattr(experts, "forward", lambda self, tokens: usual(self, tokens).tanh())
    blueprint = derive(config_of("llama4_text", num_hidden_layers=1))
    assert isinstance(blueprint, Blueprint) and not blueprint.experts
    assert "feed_forward.experts.down_proj" in blueprint.kinds[0].unknown


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("nemotron_h", "mixer.D"),
        ("gpt_oss", "self_attn.sinks"),
        ("gpt_oss", "experts.down_proj_bias"),
        ("granitemoehybrid", "block_sparse_moe.output_linear.weight"),
        ("hrm_text", "gqkv_proj.weight"),
    ],
)
@pytest.mark.parametrize("fault", ["is missing", "has the shape"])
def test_a_source_with_a_lost_or_cut_tensor_is_refused(folder_of, tmp_path, name, tensor, fault):
    def damage(tensors):
        found = max(x for x in tensors if x.endswith(tensor))
        whole = tensors.pop(found)
        if fault == "has the shape":
            tensors[found] = whole[1:].contiguous()

    with pytest.raises(qconvert.QconvertError, match=fault):
        qconvert.plan(tiny.altered(folder_of(name), tmp_path / "bad", damage), target="h100")


def test_a_clipping_limit_may_be_infinite_but_not_nan(model_of, tmp_path):
    def with_limit(value):
        add = lambda tensors: tensors.update({"mtp.input_max": torch.tensor(value)})  # noqa: E731
        return tiny.altered(model_of(), tmp_path / str(value), add)

    options = {"target": "h100", "kv_cache": "none", "samples": 1, "seq_len": 16}
    options["server"] = "sglang"  # vLLM's Llama stops at MTP layers
    report = qconvert.quantize(with_limit(torch.inf), output=tmp_path / "out", **options)
    assert report.verdict == "pass"
    assert "mtp.input_max" in tiny.read_tensors(tmp_path / "out")
    damaged = qconvert.verify(with_limit(torch.nan), server="sglang")
    assert "weight-not-finite" in tiny.by_code(damaged)


def test_a_plain_linear_is_known_whatever_uninitialized_memory_holds(monkeypatch):
    from transformers.models.falcon.modeling_falcon import FalconLinear

    from qconvert.models.derive.roles import is_plain_linear

    monkeypatch.setattr(
        torch.nn.Linear, "reset_parameters", lambda x: x.weight.data.fill_(torch.nan)
    )
    assert is_plain_linear(FalconLinear(2, 2))
