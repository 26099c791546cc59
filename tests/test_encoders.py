"""The compiled encoders give the bytes of the plain functions in `formats/`."""

import numpy as np
import pytest
import torch
from kernel_oracle import BY_FORMAT

from qconvert.checkpoint.quantization.compressed_tensors import stored_tensors
from qconvert.checkpoint.tensors import TORCH_DTYPES, as_bytes
from qconvert.formats.schemes import FORMATS, WRITTEN
from qconvert.formats.weight import encode
from qconvert.kernels.simd import encoders

STORAGES = ("int8", "fp8", "fp8-block", "nvfp4")


def as_array(weight, dtype):
    return as_bytes(weight).view(encoders.ARRAY_TYPES[dtype]).reshape(weight.shape)


def assert_same(storage, weight, dtype):
    weight = weight.to(TORCH_DTYPES[dtype])
    array, expected = as_array(weight, dtype), encode(BY_FORMAT[storage], weight)
    divisor = FORMATS[storage].divisor(encoders.largest_magnitude(array))
    codes, scales = encoders.ENCODERS[storage](array, divisor)
    assert scales.shape == expected.scale.shape
    assert scales.tobytes() == as_bytes(expected.scale).tobytes()
    assert codes.tobytes() == as_bytes(expected.codes).tobytes()


@pytest.mark.parametrize("dtype", encoders.ARRAY_TYPES)
@pytest.mark.parametrize("storage", STORAGES)
def test_ragged_shapes_and_rows_of_every_size(storage, dtype):
    generator = torch.Generator().manual_seed(0)
    for rows, columns in [(1, 16), (3, 48), (130, 272), (257, 1040), (5, 7), (129, 131)]:
        if storage == "nvfp4" and columns % 16:
            continue
        for spread in (0, 3, 12 if dtype == "F16" else 120):
            sizes = 2.0 ** torch.randint(-spread - 8, spread + 1, (rows, 1), generator=generator)
            weight = torch.randn(rows, columns, generator=generator) * sizes
            weight[1::7], weight[2::7, ::3] = 0.0, -0.0
            assert_same(storage, weight, dtype)


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
@pytest.mark.parametrize(
    ("storage", "largest"), [("int8", 127), ("fp8", 448), ("fp8-block", 448), ("nvfp4", 6)]
)
def test_every_value_and_so_every_tie(storage, largest, dtype):
    every = torch.arange(1 << 16).to(torch.int16).view(TORCH_DTYPES[dtype]).float()
    for top in (largest, largest * 0.75):
        values = every[every.abs() <= top]
        values = torch.nn.functional.pad(values, (0, -len(values) % 15)).view(-1, 15)
        assert_same(storage, torch.nn.functional.pad(values, (0, 1), value=top), dtype)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("place", [(0, 0), (2, 36)])
def test_a_value_that_is_not_finite_shows(value, place):
    weight = torch.ones(3, 37, dtype=torch.bfloat16)
    weight[place] = value
    assert not np.isfinite(encoders.largest_magnitude(as_array(weight, "BF16")))
    for storage in STORAGES[:3]:
        assert not np.isfinite(encoders.ENCODERS[storage](as_array(weight, "BF16"), 1)[1]).all()


@pytest.mark.parametrize(
    "name", ["w4a16-g32", "w4a16-g64-asym", "w8a16-channel-asym", "w8a16-g128"]
)
def test_packed_integers(name):
    scheme, generator = WRITTEN[name], torch.Generator().manual_seed(0)
    for rows, columns in [(1, 128), (37, 384), (130, 200)]:
        sizes = 2.0 ** torch.randint(-100, 100, (rows, 1), generator=generator)
        weight = (torch.randn(rows, columns, generator=generator) * sizes).bfloat16()
        weight[1::7], weight[2::7, ::3], weight[3::7] = 0.0, -0.0, weight[3::7].abs()
        expected = encode(scheme, weight)
        words, scales, *zeros = encoders.encoder_of(scheme)(as_array(weight, "BF16"), 1.0)
        assert (
            words.tobytes() == stored_tensors(scheme, expected)["weight_packed"].numpy().tobytes()
        )
        assert np.array_equal(scales, expected.scale.bfloat16().float())
        assert scheme.weights.symmetric or np.array_equal(zeros[0], expected.zero_point)
    for value in (torch.nan, -torch.nan, -torch.inf, torch.inf):
        weight[5, 199] = value
        assert not np.isfinite(encoders.encoder_of(scheme)(as_array(weight, "BF16"), 1.0)[1]).all()


@pytest.mark.parametrize("name", ["int8-tensor", "fp8a16-tensor"])
def test_one_scale_for_a_tensor(name):
    weight = torch.randn(9, 37, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = encode(WRITTEN[name], weight)
    (codes,) = encoders.encoder_of(WRITTEN[name])(
        as_array(weight, "BF16"), expected.scale[0].item()
    )
    assert codes.tobytes() == as_bytes(expected.codes).tobytes()
