"""How the platform's kernels are called, judged by stand-ins that demand what the real ones do."""

import pickle
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch

from qconvert.formats import mx, nvfp4
from qconvert.kernels import plain, platform, samples
from qconvert.kernels.interface import BUNDLED_GEMMS, VARIANTS
from qconvert.kernels.platform import NotInThisVersion, platform_kernels
from qconvert.targets.gpus import TARGETS

BF16 = torch.bfloat16
QUANTIZATION = "vllm.model_executor.layers.quantization"


def spread(scale, shape):
    """One scale for each value, from one for each matrix, row, column or 128."""
    scale = scale.reshape(1, 1) if scale.dim() == 1 else scale
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(128, dim).narrow(dim, 0, size)
    return scale


def triton_mm(a, b, a_scale, b_scale, out_dtype):
    assert a.dtype == b.dtype and a.element_size() == 1
    left, right = a.float() * spread(a_scale, a.shape), b.float() * spread(b_scale, b.shape)
    return (left @ right).to(out_dtype)


def triton_block_mm(a, b, a_scale, b_scale, block, out_dtype):
    assert block == [128, 128] and a.is_contiguous() and a.shape[1] % 128 == 0
    return triton_mm(a, b.T, a_scale, b_scale.T, out_dtype)


def cutlass_mm(a, b, a_scale, b_scale, out_dtype):
    assert a.is_contiguous() and b.T.is_contiguous()
    assert a.dtype == torch.int8 or b.shape[0] % 16 == b.shape[1] % 16 == 0
    if a_scale.dim() == 2 and a_scale.shape[1] > 1:
        assert len(a) % 4 == 0 and a_scale.stride() == (1, len(a)) and b_scale.T.is_contiguous()
    elif b_scale.numel() > 1:
        b_scale = b_scale.view(1, b.shape[1])
    return triton_mm(a, b, a_scale, b_scale, out_dtype)


def cutlass_azp_mm(a, b, a_scale, b_scale, out_dtype, azp_adj, azp=None):
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0 and azp_adj.dtype == torch.int32
    assert azp is None or (azp.numel() == len(a) and azp.dtype == torch.int32)
    sums = a.float() @ b.float() - azp_adj * (1 if azp is None else azp)
    return (sums * a_scale * b_scale.T).to(out_dtype)


def marlin(takes_order):
    """Its layouts are stood in for by wrapping each operand in a dict under its name."""

    def repack(b_q_weight, size_k, size_n, num_bits):
        assert b_q_weight.shape == (size_k * num_bits // 32, size_n) and b_q_weight.is_contiguous()
        fields = b_q_weight[:, None] >> torch.arange(0, 32, num_bits)[:, None]
        return {"codes": fields.flatten(0, 1) % 2**num_bits, "bits": num_bits}

    def permute_scales(s, size_k, size_n, group_size):
        assert s.shape == (size_k // group_size, size_n) and s.element_size() == 2
        return {"scales": s.repeat_interleave(group_size, 0)}

    def zero_points(zp, size_k, size_n, num_bits):
        assert zp.shape == (size_k, size_n) and 0 <= zp.min() <= zp.max() < 2**num_bits
        return {"zero_points": zp}

    def multiply(
        input,
        weight,
        weight_scale,
        weight_zp,
        workspace,
        wtype,
        output_size_per_partition,
        input_size_per_partition,
    ):
        (bits, shift), k = wtype, input_size_per_partition
        assert weight["bits"] == bits and weight["codes"].shape == (k, output_size_per_partition)
        if not shift:
            shift = weight_zp["zero_points"].repeat_interleave(
                k // len(weight_zp["zero_points"]), 0
            )
        values = (weight["codes"] - shift) * weight_scale["scales"]
        return (input.float() @ values.float()).to(input.dtype)

    def old_repack(perm, **arguments):
        assert perm.numel() == 0
        return repack(**arguments)

    def old_multiply(g_idx, g_idx_sort_indices, is_k_full, **arguments):
        assert g_idx.numel() == g_idx_sort_indices.numel() == 0 and is_k_full
        return multiply(**arguments)

    return {
        "gptq_marlin_repack": old_repack if takes_order else repack,
        "marlin_permute_scales": permute_scales,
        "marlin_zero_points": zero_points,
        "marlin_make_workspace_new": lambda device: None,
        "apply_gptq_marlin_linear": old_multiply if takes_order else multiply,
    }


def unswizzled(scales, codes, bytes_in_group):
    """Reads the scales at the offsets that NVIDIA's 128 x 4 layout gives them."""
    row, group = torch.arange(len(codes))[:, None], torch.arange(codes.shape[1] // bytes_in_group)
    tiles_in_row = -(-len(group) // 4)
    assert scales.numel() == -(-len(codes) // 128) * tiles_in_row * 512 and scales.is_contiguous()
    tile = row // 128 * tiles_in_row + group // 4
    offset = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
    return scales.flatten()[offset]


def nvfp4_values(codes, scales):
    return nvfp4.apply_scales(nvfp4.unpack(codes), unswizzled(scales.float(), codes, 8))


def mxfp8_values(codes, scales):
    return mx.apply_scales(codes.float(), unswizzled(scales.view(torch.uint8), codes, 32))


def cutlass_fp4_mm(a, b, a_scale, b_scale, alpha, out_dtype):
    assert len(b) % 32 == b.shape[1] * 2 % 32 == 0
    return (nvfp4_values(a, a_scale) @ nvfp4_values(b, b_scale).T * alpha).to(out_dtype)


def scaled_mm(a, b, a_scale, b_scale, out_dtype):
    if a_scale.dtype == torch.float8_e8m0fnu:
        return (mxfp8_values(a, a_scale) @ mxfp8_values(b.T, b_scale).T).to(out_dtype)
    if a.dtype != torch.float4_e2m1fn_x2:
        return cutlass_mm(a, b, a_scale, b_scale, out_dtype)
    return cutlass_fp4_mm(
        a.view(torch.uint8), b.T.view(torch.uint8), a_scale, b_scale, 1, out_dtype
    )


@pytest.fixture
def stand_ins(monkeypatch):
    modules = {
        "vllm": {},
        "vllm._custom_ops": {
            "cutlass_scaled_mm": cutlass_mm,
            "cutlass_scaled_fp4_mm": cutlass_fp4_mm,
            "cutlass_scaled_mm_azp": cutlass_azp_mm,
            **marlin(takes_order=False),
        },
        "vllm.scalar_type": {
            "scalar_types": SimpleNamespace(uint4=(4, 0), uint4b8=(4, 8), uint8b128=(8, 128))
        },
        f"{QUANTIZATION}.utils.marlin_utils": marlin(takes_order=False),
        f"{QUANTIZATION}.compressed_tensors.triton_scaled_mm": {
            "triton_scaled_mm": lambda a, b, a_scale, b_scale, dtype: triton_mm(
                a, b, a_scale, b_scale.T, dtype
            )
        },
        f"{QUANTIZATION}.utils.fp8_utils": {"w8a8_triton_block_scaled_mm": triton_block_mm},
    }
    for name, functions in modules.items():
        module = ModuleType(name)
        vars(module).update(functions, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("kernel", platform._KERNELS, ids=lambda k: f"{k.name}-{k.gemm}")
def test_each_call_computes_the_kinds_arithmetic(kernel, dtype, stand_ins):
    n, k = (size + -size % step for size, step in zip((140, 290), kernel.needs, strict=True))
    x, bias = samples.sample_input(131, k, dtype), samples.sample_bias(n, dtype)
    schemes = BUNDLED_GEMMS[kernel.gemm], *VARIANTS.get(kernel.gemm, ())
    weights = [samples.sample_weight(scheme, n, k) for scheme in filter(kernel.takes, schemes)]
    assert weights
    for weight in weights:
        y = pickle.loads(pickle.dumps(kernel))(kernel.gemm, x, weight, bias)
        expected = plain.linear(kernel.gemm, x, weight, bias)
        torch.testing.assert_close(y, expected, rtol=0.02, atol=0.02)


def test_marlin_is_called_as_each_release_wants(stand_ins):
    (kernel,) = platform_kernels("int-weight-only", TARGETS["sm86"], 64, 256, BF16)
    x = samples.sample_input(3, 256, BF16)
    operands = kernel.gemm, x, samples.sample_weight(BUNDLED_GEMMS[kernel.gemm], 64, 256)
    newest, utilities = kernel(*operands), sys.modules[f"{QUANTIZATION}.utils.marlin_utils"]
    for module in sys.modules["vllm._custom_ops"], utilities:
        vars(module).update(marlin(takes_order=True))
    assert torch.equal(kernel(*operands), newest)
    utilities.apply_gptq_marlin_linear = lambda something_new, **arguments: None
    with pytest.raises(NotInThisVersion, match="something_new"):
        kernel(*operands)


@pytest.mark.parametrize(
    ("gemm", "target", "n", "k", "dtype", "expected"),
    [
        ("fp8", "sm120", 3420, 1280, BF16, ["vLLM CUTLASS", "torch._scaled_mm"]),
        ("fp8", "sm80", 4096, 4096, BF16, []),
        ("fp8", "sm90", 4096, 4096, torch.float32, []),
        ("fp8", "gfx942", 4096, 4096, BF16, []),
        ("fp8-fnuz", "gfx942", 1280, 3424, BF16, ["torch._scaled_mm"]),
        ("fp8-fnuz", "gfx942", 1280, 1710, BF16, []),  # the checkpoint's fault, not the machine's
        ("fp8-block", "sm120", 576, 4096, BF16, []),
        ("int8", "sm120", 4096, 4096, BF16, ["vLLM Triton", "torch._int_mm"]),
        ("int8", "sm75", 4096, 4096, BF16, []),
        ("int8", "sm75", 4096, 4096, torch.float16, ["vLLM CUTLASS"]),
        ("nvfp4", "sm90", 4096, 4096, BF16, []),
        ("nvfp4-weight-only", "sm120", 4096, 4096, BF16, []),
    ],
)
def test_only_what_a_server_would_run_is_tried(gemm, target, n, k, dtype, expected, stand_ins):
    kernels = platform_kernels(gemm, TARGETS[target], n, k, dtype)
    assert [kernel.name for kernel in kernels] == expected


def test_without_vllm_or_a_recent_cuda_less_is_tried(monkeypatch):
    monkeypatch.setattr(platform, "find_spec", lambda name: None)
    for cuda, expected in [("12.8", []), ("12.10", ["torch._scaled_mm"])]:
        monkeypatch.setattr(torch.version, "cuda", cuda)
        kernels = platform_kernels("fp8-block", TARGETS["sm90"], 4096, 4096, BF16)
        assert [kernel.name for kernel in kernels] == expected


def test_a_moved_function_is_told_from_a_broken_installation(monkeypatch, tmp_path):
    (tmp_path / "a_server.py").write_text("")
    (tmp_path / "a_broken_server.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    for module in "a_server", "a_server.ops":
        with pytest.raises(NotInThisVersion):
            platform._from_vllm(module, "multiply")
    with pytest.raises(ModuleNotFoundError):
        platform._from_vllm("a_broken_server", "multiply")
