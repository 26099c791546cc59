"""Which lost, stray and misnamed tensors are faults, where transformers and vLLM differ."""

import pytest
import torch
from tiny import QUICK, altered, by_code

import qconvert

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def errors(folder):
    return {x.code for x in qconvert.verify(folder, static=True).findings if x.severity == "error"}


def moved(old, new):
    return lambda tensors: tensors.update({new: tensors.pop(old)})


def added(name):
    return lambda tensors: tensors.update({name: torch.ones(2, 2)})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (moved(EMBEDDINGS, HEAD), {"tensor-missing"}),
        (moved("model.norm.weight", "norm.weight"), {"tensor-missing", "tensor-unexpected"}),
        (added("lm_head.lora_A.weight"), {"tensor-unexpected"}),
        (added("model.layers.0.self_attn.masked_bias"), set()),
    ],
)
def test_a_tied_text_model(model_of, tmp_path, change, expected):
    assert errors(altered(model_of(tie_word_embeddings=True), tmp_path / "x", change)) == expected


def test_a_head_is_not_spare_because_its_class_ties_by_default(family_of, tmp_path):
    def untied_inside(config):
        config.pop("tie_word_embeddings", None)
        config["text_config"]["tie_word_embeddings"] = False

    def without_head(tensors):
        tensors.pop(f"language_model.{HEAD}", None)

    copy = altered(family_of("gemma3"), tmp_path / "x", without_head, config=untied_inside)
    assert by_code(qconvert.verify(copy, static=True))["tensor-missing"].where.endswith(HEAD)


def test_a_towers_own_head_is_not_needed(family_of, tmp_path):
    def with_head(config):
        del config["vision_config"]["vision_use_head"]

    source = altered(family_of("gemma3"), tmp_path / "x", config=with_head)
    report = qconvert.quantize(source, output=tmp_path / "out", target="h100", **QUICK)
    assert report.verdict == "pass"
