"""The rules by which a release matches entries, and a test of qconvert's matcher against it."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS, build
from qconvert.formats import fp8
from qconvert.formats.schemes import FP8_DYNAMIC, Scheme, scheme_for
from qconvert.servers.sglang.matching import Answer, Matching, Refusal
from qconvert.servers.sglang.modules import Lookup

from ...source import Unreadable
from .layers import REFUSALS, layer_of

_STATIC = scheme_for(fp8.PER_TENSOR, fp8.PER_TENSOR)  # a second scheme that every release has
_CLASSES = {"Linear": "RowParallelLinear", "experts": "FusedMoE", "head": "ParallelLMHead"}
_QKV = ("q_proj", "k_proj", "v_proj")
_PARTS = [f"model.attn.{part}" for part in _QKV]
_UNDECLARED, _DECLARED = Lookup("model.attn.qkv_proj"), Lookup("model.attn.qkv_proj", parts=_QKV)
_DOWN, _GATE_UP = Lookup("model.mlp.down_proj"), Lookup("model.mlp.gate_up_proj")
_EXPERTS, _HEAD = Lookup("model.mlp.experts", "experts"), Lookup("model.lm_head", "head")
_FIRST_EXPERT = r"re:.*experts\.0\."
_ENTRIES = (
    _PARTS,
    [f"{part}.linear" for part in _PARTS],
    *([x.name] for x in (_DECLARED, _DOWN, _GATE_UP, _EXPERTS, _HEAD)),
    *([x] for x in (_PARTS[0], "down_proj", "qkv_proj", "model.mlp.gate", "model.mlp", "lm_head")),
    *([f"re:{x}"] for x in (".*[qkv]_proj$", ".*v_proj$", ".*qkv", "mlp", ".*mlp", ".*head")),
    *([_FIRST_EXPERT], ["model.mlp.experts.0.up_proj"], ["gate_proj", "up_proj"]),
)
_TRIALS = 1500


def read_matching(config_class: Any) -> dict[str, bool]:
    """Each rule in which releases differ, by a config that shows it."""

    def ignores(lookup: Lookup, *entries: str) -> bool:
        return (
            _answer(config_class, build({FP8_DYNAMIC: ["Linear"]}, entries, False), lookup) is None
        )

    def targets(lookup: Lookup, entry: str) -> bool:
        return _answer(config_class, build({_STATIC: [entry]}, [], False), lookup) == _STATIC

    rules = {
        "suffixes": ignores(_DOWN, "down_proj"),
        "substrings": ignores(_GATE_UP, "mlp.gate"),
        "usual_fusions": ignores(_UNDECLARED, *_PARTS),
        "fused_patterns": ignores(_DECLARED, "re:.*qkv_proj"),
        "wrapped_parts": ignores(_DECLARED, *(f"{part}.linear" for part in _PARTS)),
        "ignores_experts": ignores(_EXPERTS, _EXPERTS.name, _FIRST_EXPERT),
        "targets_experts": targets(_EXPERTS, _FIRST_EXPERT),
        "targets_head": targets(_HEAD, _HEAD.name),
    }
    _compare(config_class, Matching(**rules))
    return rules


def _compare(config_class: Any, matching: Matching) -> None:
    """On random configs. A release with a rule of its own must not pass for an older one."""
    draws = random.Random(0)

    def some(most: int) -> list[str]:
        return [x for entries in draws.sample(_ENTRIES, draws.randint(0, most)) for x in entries]

    for _ in range(_TRIALS):
        targets = {_STATIC: some(2), FP8_DYNAMIC: some(1) + ["Linear"] * (draws.random() < 0.7)}
        config = build(targets, some(3), False)
        lookup = draws.choice([_UNDECLARED, _DECLARED, _DOWN, _GATE_UP, _EXPERTS, _HEAD])
        ours = matching.answer(COMPRESSED_TENSORS.parse(config), lookup)
        theirs = _answer(config_class, config, lookup)
        if any(targets.values()) and ours != theirs and {type(ours), type(theirs)} != {Refusal}:
            entries = {x.name: y for x, y in targets.items()} | {"ignore": config["ignore"]}
            raise Unreadable(f"for {lookup} and {entries} it gives {theirs}, and qconvert {ours}")


def _answer(config_class: Any, config: Mapping[str, Any], lookup: Lookup) -> Answer:
    fusions: Mapping[str, Sequence[str]] = {"qkv_proj": lookup.parts} if lookup.parts else {}
    layer = layer_of(_CLASSES[lookup.kind])
    try:
        declared = config_class.from_config({**config, "packed_modules_mapping": fusions})
        method = declared.get_quant_method(layer, lookup.name)
    except (*REFUSALS, KeyError) as error:
        return Refusal(str(error))
    if not type(method).__name__.startswith("CompressedTensors"):
        return None
    settings = vars(getattr(layer, "scheme", method))
    is_static = settings.get("is_static_input_scheme") or settings.get("static_input_scales")
    found: Scheme = _STATIC if is_static else FP8_DYNAMIC
    return found
