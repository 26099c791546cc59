from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_oracle import BY_FORMAT

from qconvert.errors import QconvertError
from qconvert.formats import fp8, int8, number_types, nvfp4
from qconvert.formats.schemes import SCHEMES, parse_scheme
from qconvert.formats.weight import decode, encode
from qconvert.kernels import plain
from qconvert.kernels.interface import BUNDLED_GEMMS

STORAGES = ["int8", "fp8", "fp8-block", "nvfp4"]


def every_finite_bf16():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    return values[values.isfinite()]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (number_types.E4M3, torch.float8_e4m3fn),
        (number_types.E4M3_FNUZ, torch.float8_e4m3fnuz),
        (number_types.E5M2, torch.float8_e5m2),
    ],
)
def test_rounding_equals_torchs_cast(kind, dtype):
    values = every_finite_bf16()
    expected = values.clamp(-kind.largest, kind.largest).to(dtype).float()
    assert torch.equal(number_types.round_to(values, kind), expected)


def test_e2m1_ties_go_to_even_and_large_values_saturate():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.01, 100.0])
    expected = torch.tensor([0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0, 6.0])
    assert torch.equal(number_types.round_to(values, number_types.E2M1), expected)
    assert torch.equal(number_types.round_to(-values, number_types.E2M1), -expected)


def test_the_even_column_is_the_low_nibble():
    values = torch.tensor([[0.5, -6.0, 0.0, 1.0, 1.5, 2.0, -3.0, 4.0]])
    assert nvfp4.pack(values).tolist() == [[0xF1, 0x20, 0x43, 0x6D]]
    assert torch.equal(nvfp4.unpack(nvfp4.pack(values)), values)


def test_inputs_round_as_vllm_rounds_them():
    x = torch.zeros(2, 16)
    x[0, :4] = torch.tensor([254.0, 1.0, 3.0, -5.0])
    codes, scale = int8.round_input(x)
    assert codes[0, :4].tolist() == [127, 0, 2, -2]
    assert scale.flatten().tolist() == [2.0, 0.0]
    assert fp8.round_input(x)[1].flatten().tolist() == pytest.approx([254 / 448, 1 / (448 * 512)])
    values, scales = nvfp4.round_input(x, torch.tensor([448.0 * 6 / 127]))
    assert scales.flatten().tolist() == [448.0, 0.0]
    assert values[0, 0] == 6  # clipped: twice the calibrated range
    assert not values[1].any()


@pytest.mark.parametrize(
    ("storage", "limit"), [*zip(STORAGES, [0.01, 0.03, 0.03, 0.1], strict=True)]
)
def test_decoding_gives_the_weight_back_within_the_formats_error(storage, limit):
    weight = torch.randn(1100, 272, generator=torch.Generator().manual_seed(0))  # several pieces
    assert (decode(encode(BY_FORMAT[storage], weight)) - weight).norm() / weight.norm() < limit


@pytest.mark.parametrize("storage", STORAGES)
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.one_of(st.none(), st.integers(-135, 120)), min_size=4, max_size=4))
def test_scales_are_finite_and_positive_for_any_mix_of_magnitudes(storage, exponents):
    sizes = torch.tensor([0.0 if e is None else 2.0**e for e in exponents]).view(2, 2)
    noise = torch.rand(2, 32, generator=torch.Generator().manual_seed(0)) - 0.5
    weight = noise * sizes.repeat_interleave(16, dim=1)
    encoded = encode(BY_FORMAT[storage], weight)
    for name, tensor in encoded.tensors().items():
        assert tensor.float().isfinite().all()
        assert "scale" not in name or (tensor.float() > 0).all()
    assert not decode(encoded)[weight == 0].any()


@pytest.mark.parametrize("storage", STORAGES)
def test_a_ranks_columns_decode_to_that_slice(storage):
    encoded = encode(
        BY_FORMAT[storage], torch.randn(130, 512, generator=torch.Generator().manual_seed(0))
    )
    assert torch.equal(decode(encoded.columns(256, 512)), decode(encoded)[:, 256:])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("W8A8", "int8"),
        ("FP8_DYNAMIC", "fp8-dynamic"),
        ("NVFP4", "nvfp4"),
        ("NVFP4A16", "nvfp4a16"),
    ],
)
def test_the_ecosystems_spellings(text, name):
    assert parse_scheme(text) is SCHEMES[name]


def test_an_unknown_scheme_lists_the_known_ones():
    with pytest.raises(QconvertError, match="nvfp4a16"):
        parse_scheme("int3")


@pytest.mark.parametrize("gemm", BUNDLED_GEMMS)
def test_an_input_with_no_rows_gives_an_output_with_none(gemm):
    weight = encode(BUNDLED_GEMMS[gemm], torch.ones(8, 32))
    weight = replace(weight, input_global_scale=torch.ones(1))
    assert plain.linear(gemm, torch.empty(0, 32), weight).shape == (0, 8)
