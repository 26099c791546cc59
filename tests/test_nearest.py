"""The fast path writes the bytes of the plain functions, whatever the pieces and the padding."""

import pytest
import tiny
import torch

import qconvert
from qconvert.checkpoint import row_chunks
from qconvert.checkpoint.quantization.compressed_tensors import stored_tensors
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import as_bytes, read_tensor
from qconvert.commands import quantize
from qconvert.formats import nvfp4
from qconvert.formats.padding import pad_parts
from qconvert.formats.weight import encode, largest_magnitude
from qconvert.methods.source import read_padded


@pytest.mark.parametrize("scheme", ["int8", "fp8-dynamic", "fp8-block", "nvfp4a16"])
@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_vl_moe"])
def test_the_bytes_are_those_of_formats(model_of, family_of, tmp_path, monkeypatch, family, scheme):
    monkeypatch.setattr(row_chunks, "PIECE_BYTES", 3000)
    plans, decide = [], quantize.decide
    monkeypatch.setattr(
        quantize, "decide", lambda *x, **y: plans.append(decide(*x, **y)) or plans[0]
    )
    is_dense = family in tiny.FAMILIES
    model = model_of(family, intermediate_size=301) if is_dense else family_of(family)
    options = {"scheme": scheme, "method": "nearest", "kv_cache": "none", "no_verify": True}
    options["tp"] = 2 if family == "phi3" else 1  # its fused MLP is padded only where it must be
    assert (
        qconvert.quantize(model, target="sm90", output=tmp_path / "out", **options).verdict
        == "pass"
    )

    (plan,) = plans
    assert plan.padding or not is_dense
    expected = {name: read_padded(plan, name) for name in plan.copied}
    for group in plan.layout.fused_groups.values():
        weights = {x.name: read_padded(plan, f"{x.name}.weight") for x in group}
        shared = nvfp4.global_scale(max(map(largest_magnitude, weights.values())))
        for module in weights.keys() & plan.schemes.keys():
            scheme = plan.schemes[module]
            parts = encode(scheme, weights[module], shared if scheme.storage == "nvfp4" else None)
            stored = stored_tensors(scheme, parts)
            expected |= {f"{module}.{suffix}": x for suffix, x in stored.items()}
    found = tiny.read_tensors(tmp_path / "out")
    assert found.keys() == expected.keys()
    assert [x for x in found if (as_bytes(found[x]) != as_bytes(expected[x])).any()] == []


@pytest.mark.parametrize("along", [(0, 1, 9), (0, 2, 10), (1, 2, 14), (2, 1, 5), (2, 2, 8)])
def test_pieces_are_padded_as_whole_tensors_are(model_of, tmp_path, monkeypatch, along):
    monkeypatch.setattr(row_chunks, "PIECE_BYTES", 200)
    extra = {"extra": torch.randn(6, 10, 4).bfloat16()}
    source = open_checkpoint(
        tiny.altered(model_of(), tmp_path / "model", lambda t: t.update(extra))
    )
    found = b"".join(piece.tobytes() for piece in row_chunks.pieces(source, "extra", along))
    assert found == as_bytes(pad_parts(read_tensor(source, "extra"), *along)).tobytes()
