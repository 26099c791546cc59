"""The generator of faults: its decoder, its rule, its scoring, and that a seed decides a draw."""

import pytest
import torch
from tiny import read_tensors

import qconvert
from qconvert.formats.schemes import parse_scheme
from qconvert.formats.weight import round_trip
from scripts.bench_verify.draw import draw, read_rows
from scripts.bench_verify.rule import moves
from scripts.bench_verify.scoring import is_caught, is_traced
from scripts.bench_verify.sound import OURS
from scripts.bench_verify.stored import Matrix
from scripts.bench_verify.table import table

BLOCK = "model.layers.1"
DOWN = f"{BLOCK}.mlp.down_proj"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "scheme", ["int8", "fp8-block", "nvfp4a16", "mxfp4a16", "mxfp8", "w4a16-g32-asym", "w8a16-g64"]
)
def test_its_decoder_agrees_with_ours(model_of, tmp_path, scheme):
    target = "sm80" if scheme == "int8" else "sm100"
    options = {"method": "nearest", "kv_cache": "none", "no_verify": True}
    qconvert.quantize(model_of(), output=tmp_path / "x", scheme=scheme, target=target, **options)
    matrix = Matrix(read_tensors(tmp_path / "x"), DOWN, is_transposed=False)
    matrix.put_fields(matrix.fields())
    expected = round_trip(parse_scheme(scheme), read_tensors(model_of())[f"{DOWN}.weight"])
    assert torch.allclose(matrix.decode(), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "factor", "counts"),
    [(100, 1.09, False), (100, 1.11, True), (1, 1.49, False), (1, 1.51, True)],
)
def test_what_counts_as_a_fault(rows, factor, counts):
    old, new = torch.ones(2, 100, 8)
    new[:rows] *= factor
    assert moves(old, new, 0.1)[1] is counts


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        *((DOWN, True), (f"{DOWN}.weight_scale", True), ("config.json: rope_theta", True)),
        *((BLOCK, False), (f"{BLOCK}.mlp", False), (f"{BLOCK}.mlp.up_proj", False)),
    ],
)
def test_only_the_very_place_counts_as_traced(where, expected):
    assert is_traced(where, [DOWN, "config.json"], [BLOCK]) is expected


def test_a_refusal_is_a_catch_only_if_it_names_the_file():
    said = [is_caught("refused", x, ["config.json"]) for x in ("config.json is cut", "no memory")]
    assert said == [True, False] and not is_caught("crashed", "config.json", ["config.json"])


@pytest.mark.sweep
def test_a_seed_decides_the_draw(model_of, tmp_path, capsys):
    deck = {(str(model_of(head_dim=64)), OURS, "nearest"): 1}

    def drawn(name, seed):
        draw(tmp_path / name, tmp_path / f"{name}.jsonl", seed, deck=deck, faults_each=3)
        rows = read_rows(tmp_path / f"{name}.jsonl")[1:]
        return [[x.get(key) for key in ("scheme", "kind", "how", "verdict")] for x in rows]

    assert drawn("one", 1) == drawn("again", 1) != drawn("other", 2)
    table(tmp_path / "one.jsonl")
    assert "| **All** | 3 |" in capsys.readouterr().out
