"""A sample of scripts/sweep, and the sweep's own judgement."""

from dataclasses import replace

import pytest
import tiny
import torch
from marks import swept

from scripts.sweep import files, page, results
from scripts.sweep.entries import entries
from scripts.sweep.results import Failure, Result
from scripts.sweep.trial import Settings, try_type

HARD = ["gpt_oss", "bert", "gemma4", "nemotron_h", "granitemoe", "glm_moe_dsa", "llama4_text"]


@pytest.mark.parametrize("name", swept([*HARD, "whisper"], *HARD[2:], "whisper"))
def test_a_hard_type_passes_and_its_doubled_scale_is_caught(name, tmp_path):
    result = try_type(entries()[name], tmp_path / "models", tmp_path, Settings())
    assert result.passed, result.failure or result.not_built
    assert result.damaged and not result.damage_missed


def test_the_files_show_what_is_left_in_16_bits_and_a_quantized_router(
    model_of, checkpoint_of, tmp_path
):
    original = tiny.read_tensors(model_of())

    def change(tensors):
        tensors |= {name: x for name, x in original.items() if "down_proj" in name}
        tensors["model.layers.0.mlp.gate.weight"] = torch.zeros(4, 128).to(torch.float8_e4m3fn)

    llama = entries()["llama"]
    assert files.coverage(llama, model_of(), checkpoint_of()) == files.Coverage(1.0, [], [])
    found = files.coverage(llama, model_of(), tiny.altered(checkpoint_of(), tmp_path / "x", change))
    assert found.share == pytest.approx(7 / 9)
    assert found.left == ["model.layers.N.mlp.down_proj.weight"]
    assert found.routers == ["model.layers.0.mlp.gate.weight"]


def test_the_damaged_copy_differs_in_one_scale_and_has_no_checksums(checkpoint_of, tmp_path):
    name = files.double_a_scale(checkpoint_of(), tmp_path / "copy", "seed")
    before, after = map(tiny.read_tensors, (checkpoint_of(), tmp_path / "copy"))
    assert [x for x in before if not torch.equal(before[x].float(), after[x].float())] == [name]
    assert torch.equal(after[name], 2 * before[name])
    assert "checksums" not in (tmp_path / "copy/qconvert.json").read_text()


def test_only_the_damaged_block_counts_as_named():
    scale = "language_model.model.layers.1.mlp.up_proj.weight_scale"
    assert files.names_its_block("model.language_model.layers.1.mlp", scale)
    assert not files.names_its_block("model.layers.12.mlp.up_proj", scale)


def test_the_marks():
    def of(kind, passed, tried):
        return [Result(str(n), kind, passed=n < passed) for n in range(tried)]

    enough = of("text", 137, 144) + of("audio", 29, 36)
    assert results.meets_marks([*enough, Result("x", "vision", not_built="needs timm")])
    assert not results.meets_marks(of("text", 136, 144) + of("audio", 36, 36))
    assert not results.meets_marks(of("text", 144, 144) + of("audio", 28, 36))
    missed = replace(enough[0], damage_missed=Failure("damage", "not caught", ""))
    assert not results.meets_marks([missed, *enough[1:]])


def test_the_page_has_the_stored_results_and_they_meet_the_marks():
    stored, text = results.read([page.STORED]), page.PAGE.read_text("utf-8")
    assert [result.name for result in stored] == list(entries())
    assert page.with_table(text, stored) == text
    assert results.meets_marks(stored)
