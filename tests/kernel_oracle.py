"""A float64 oracle for the GEMM kernels, and inputs for them. Runs on any device.

It shares no arithmetic with qconvert: values come from tables built from each format's
definition, and rounding searches those tables.
"""

import math
from dataclasses import replace

import torch

from qconvert.checks.self_test import run
from qconvert.formats.base import Arguments
from qconvert.formats.inputs import InputRounding, mode_of
from qconvert.formats.schemes import FORMATS, scheme_for
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.interface import BUNDLED_GEMMS, VARIANTS
from qconvert.targets.gpus import TARGETS

GEMMS = list(BUNDLED_GEMMS)
BY_FORMAT = {scheme.storage: scheme for scheme in BUNDLED_GEMMS.values()}
# A kind is a GEMM's name, perhaps with a slash and a scheme that takes other branches of it.
_SCHEMES = BUNDLED_GEMMS | {f"{gemm}/{x.name}": x for gemm in VARIANTS for x in VARIANTS[gemm]}
KINDS = list(_SCHEMES)
# CI has time for one small case of each of these.
SWEPT_KINDS = [x for x in KINDS if "/" in x or x.startswith(("mx", "int-"))]
GPU_TARGETS = [name for name in TARGETS if name != "cpu"]


def gemm_of(kind):
    return kind.partition("/")[0]


def variant_of(kind):
    return _SCHEMES[kind] if "/" in kind else None


def served_gemms(target):
    return sorted({gemm for gemm, _ in run.served_kinds([TARGETS[target]])})


def served_kinds(target):
    served = served_gemms(target)
    return [kind for kind in KINDS if gemm_of(kind) in served]


# MX weights need bf16's range, which its matrix instructions lack.
TURING_KINDS = [kind for kind in served_kinds("sm75") if not kind.startswith("mx")]


def _magnitudes(count, mantissa_bits, bias):
    steps = 2**mantissa_bits
    fields = (divmod(code, steps) for code in range(count))
    return [(m / steps + (e > 0)) * 2.0 ** (max(e, 1) - bias) for e, m in fields]


E2M1 = _magnitudes(8, 1, bias=1)
E4M3 = _magnitudes(127, 3, bias=7)
E4M3_FNUZ = _magnitudes(127, 3, bias=8)  # up to 224, where vLLM stops
INT8 = list(range(128))


def _as_fp32(x):
    """One float64 operation and this rounding give what the fp32 operation gives."""
    return x.float().double()


def _nearest(x, magnitudes):
    table = x.new_tensor(magnitudes)
    middles, size = (table[1:] + table[:-1]) / 2, x.abs().contiguous()
    below, above = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return table[torch.where(below % 2 == 0, below, above)] * x.sign()


def _look_up(codes, magnitudes):
    values = [*magnitudes, *(-size for size in magnitudes)]
    return torch.tensor(values, dtype=torch.float64, device=codes.device)[codes.int()]


def _e4m3_values(codes):
    return _look_up(codes.view(torch.uint8), [*E4M3, math.nan])


def _group_amax(x, size):
    """For each element, the largest magnitude in its group."""
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[1] % size))
    return padded.unflatten(1, (-1, size)).amax(2).repeat_interleave(size, 1)[:, : x.shape[1]]


def _int8_input(x):
    amax = x.abs().amax(1, keepdim=True)
    multiplier = torch.where(amax > 0, _as_fp32(127 / amax), 0)
    return _nearest(_as_fp32(x * multiplier), INT8), _as_fp32(amax / 127)


def _input_under(how, x):
    if how.format.name == "fp8":
        own = (x.abs().max() / 448).clamp(min=1 / 448 / 512)
        scale = _as_fp32(own if how.is_per_tensor else x.new_tensor(how.scale))
        return _nearest(_as_fp32(x * _as_fp32(1 / scale)), E4M3) * scale
    if how.scale is None:
        low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
        if (is_flat := low == high).any():  # then the range reaches to zero
            low, high = low - is_flat * low.clamp(min=0), high - is_flat * high.clamp(max=0)
        scale = _as_fp32(_as_fp32(high - low) / 255).where(low < high, 1)
        zero_point = _as_fp32(-128 - _as_fp32(low / scale)).round()
    else:
        scale, zero_point = _as_fp32(x.new_tensor(how.scale)), how.zero_point
    return ((_as_fp32(x / scale).round() + zero_point).clamp(-128, 127) - zero_point) * scale


def _mx_input(gemm, x):
    """The least power of two that clips nothing, or on AMD nothing by 1/6 or more."""
    table, amax = E4M3 if gemm.endswith("mxfp8") else E2M1, _group_amax(x, 32)
    powers = torch.tensor([2.0**e for e in range(-126, 128)], dtype=x.dtype, device=x.device)
    is_amd = gemm == "mxfp4-amd"
    scale = powers[torch.bucketize(amax, powers * (7 if is_amd else table[-1]), right=is_amd)]
    return _nearest(x / scale, table) * scale


def _rounded_input(gemm, x, weight):
    if gemm.endswith("weight-only"):
        return x
    if weight.inputs:
        return _input_under(weight.inputs, x)
    if gemm.startswith("mx"):
        return _mx_input(gemm, x)
    if gemm == "int8":
        return torch.mul(*_int8_input(x))
    if gemm == "nvfp4":
        divisor = weight.input_global_scale.double()
        sixth = _as_fp32(_group_amax(x, 16) * _as_fp32(x.new_tensor(1 / 6)))
        scale = _nearest(_as_fp32(divisor * sixth), E4M3)
        multiplier = _as_fp32(1 / _as_fp32(scale * _as_fp32(1 / divisor)))
        return _nearest(_as_fp32(x * torch.where(scale > 0, multiplier, 0)), E2M1) * scale / divisor
    table = E4M3_FNUZ if gemm.endswith("fnuz") else E4M3
    if weight.storage == "fp8-block":
        scale = _as_fp32(_as_fp32(_group_amax(x, 128).clamp(min=1e-10)) / table[-1])
        return _nearest(_as_fp32(x / scale), table) * scale
    scale = _as_fp32((x.abs().amax(1, keepdim=True) / table[-1]).clamp(min=1 / table[-1] / 512))
    return _nearest(_as_fp32(x * _as_fp32(1 / scale)), table) * scale


def _e2m1_values(packed):
    return _look_up(torch.stack([packed % 16, packed // 16], 2).flatten(1), E2M1)


def _weight_values(weight, dtype):
    n, k = weight.shape
    if weight.storage == "packed-int":  # a server computes these in the input's type
        index = weight.group_index
        if index is None:
            index = torch.arange(k, device=weight.codes.device) // (k // weight.scale.shape[1])
        zero_point = 0 if weight.zero_point is None else weight.zero_point[:, index]
        values = (weight.codes.double() - zero_point) * weight.scale.to(dtype)[:, index]
        return values.to(dtype).double()
    if weight.storage.startswith("mx"):
        values = (_e2m1_values if weight.storage == "mxfp4" else _e4m3_values)(weight.codes)
        return values * (2.0 ** (weight.scale.double() - 127)).repeat_interleave(32, 1)
    if weight.storage == "nvfp4":
        scale = _e4m3_values(weight.scale).repeat_interleave(16, 1)
        return _e2m1_values(weight.codes) * scale / weight.global_scale.double()
    scale = weight.scale.double()
    if weight.storage == "fp8-block":
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    return (weight.codes if weight.storage == "int8" else _e4m3_values(weight.codes)) * scale


def _exact_int8(x, weight, bias):
    """The sum is an integer, so the three fp32 operations that follow leave no freedom."""
    codes, scale = _int8_input(x)
    y = _as_fp32(codes @ weight.codes.double().T)
    y = _as_fp32(_as_fp32(y * weight.scale.double().T) * scale)
    return (y if bias is None else y + bias.double()).float()


def assert_right(y, gemm, x, weight, bias=None, sum_error=2.0**-17):
    """int8 must match bit for bit, and the others but for the rounding of the sum and the result.

    `sum_error` is relative to the root of the squared terms: the size that a sum typically has.
    """
    (n, k), gemm = weight.shape, gemm_of(gemm)
    assert (y.shape, y.dtype, y.device) == ((*x.shape[:-1], n), x.dtype, x.device)
    y, x = y.reshape(-1, n), x.reshape(-1, k).double()
    rounded = _rounded_input(gemm, x, weight)
    # A few rows of the weight at a time: a large one in float64 would fill a small card.
    for start in range(0, n, 1024):
        piece, found = weight.rows(start, start + 1024), y[:, start : start + 1024]
        shift = None if bias is None else bias[start : start + 1024].double()
        if gemm == "int8" and not weight.inputs:
            expected, allowed = _exact_int8(x, piece, shift).to(y.dtype).double(), 0
        else:
            values, kind = _weight_values(piece, y.dtype), torch.finfo(y.dtype)
            expected = rounded @ values.T + (0 if shift is None else shift)
            allowed = (expected.abs() + kind.smallest_normal) * kind.eps / 2
            allowed += sum_error * (rounded.square() @ values.square().T).sqrt()
        wrong = ~((found.double() - expected).abs() <= allowed)
        if wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            raise AssertionError(
                f"{gemm}: {int(wrong.sum())} of {wrong.numel()} outputs are wrong, the first at "
                f"[{row}, {start + column}]: {found[row, column]} for {expected[row, column]}"
            )


def random_input(shape, dtype, device="cpu"):
    """Rows and columns differ in size, so a scale taken from the wrong place shows."""
    generator = torch.Generator(device).manual_seed(1)

    def normal(*size):
        return torch.randn(size, generator=generator, device=device)

    return (normal(*shape) * (normal(*shape[:-1], 1) / 2 + normal(shape[-1]) / 2).exp()).to(dtype)


def random_weight(kind, n, k, device="cpu"):
    """Every finite code occurs, the subnormals and minus zero among them."""
    scheme = _SCHEMES[kind]
    return replace(random_weight_of(scheme, n, k, device), inputs=_rounding(scheme, 0.0371))


def _rounding(scheme, scale):
    if (mode := mode_of(scheme)) == "static":
        return InputRounding(scheme.format, scale, 23 * scheme.asymmetric_inputs)
    return mode and InputRounding(scheme.format, is_per_tensor=mode == "tensor")


def random_weight_of(scheme, n, k, device="cpu"):
    generator = torch.Generator(device).manual_seed(2)

    def random_bytes(stop, *size):
        return torch.randint(stop, size, generator=generator, device=device, dtype=torch.uint8)

    def scales(*size):
        return (torch.rand(size, generator=generator, device=device) + 0.1) / 2000

    def integers(*size):
        count = 2**scheme.weights.bits
        return (random_bytes(count, *size) - count // 2).view(torch.int8)

    storage, how = scheme.storage, scheme.weights
    if storage == "packed-int":
        group, index = how.group or k, torch.arange(k, device=device)
        if how.reordered:
            index = torch.randperm(k, generator=generator, device=device)
        size = n, -(-k // group)
        return QuantizedWeight(
            scheme.format,
            integers(n, k),
            scales(*size),
            zero_point=None if how.symmetric else integers(*size).float(),
            group_index=index // group if how.reordered or (k % group and k > group) else None,
        )
    if storage == "mxfp4":
        scale = random_bytes(8, n, k // 32) + 117
        return QuantizedWeight(scheme.format, random_bytes(256, n, k // 2), scale)
    if storage == "nvfp4":
        scale = random_bytes(127, n, k // 16).view(torch.float8_e4m3fn)
        divisors = torch.tensor([[9000.7], [93.3]], device=device)
        return QuantizedWeight(FORMATS[storage], random_bytes(256, n, k // 2), scale, *divisors)
    codes = random_bytes(256, n, k)
    if storage == "int8":
        return QuantizedWeight(FORMATS[storage], codes.view(torch.int8), scales(n, 1))
    codes = codes.masked_fill_(codes & 0x7F == 0x7F, 0x80).view(torch.float8_e4m3fn)
    if storage == "mxfp8":
        return QuantizedWeight(scheme.format, codes, random_bytes(8, n, k // 32) + 111)
    size = (-(-n // 128), -(-k // 128)) if storage == "fp8-block" else (n, 1)
    return QuantizedWeight(FORMATS[storage], codes, scales(*size))


def integer_layouts(n, device="cpu"):
    """Groups within a vector and beyond a step, short last ones, odd widths, and ranks' shares."""
    for bits, group, k, symmetric, reordered in [
        (4, 32, 288, False, False),
        (8, 64, 1088, False, False),
        (4, 8, 40, True, False),
        (4, 48, 1152, False, False),
        (8, 512, 1536, True, False),
        (4, 128, 330, False, False),
        (4, 0, 77, False, False),
        (4, 0, 1110, True, False),
        (8, 32, 192, True, True),
    ]:
        strategy = "group" if group else "channel"
        how = Arguments("int", bits, strategy, group, symmetric=symmetric, reordered=reordered)
        weight = random_weight_of(scheme_for(how, None), n, k, device)
        yield from (weight, weight.columns(k // 2, k))


def fitting_width(kind, k):
    """NVFP4 and the MX formats store whole groups only."""
    return k + -k % {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}.get(_SCHEMES[kind].storage, 1)


def _identity(gemm, k, device):
    """Its product is the rounded input, so that one wrong code shows."""
    storage, eye = BUNDLED_GEMMS[gemm].storage, torch.eye(k, device=device)
    pairs = (2 * eye[:, 0::2] + 32 * eye[:, 1::2]).to(torch.uint8)
    if storage == "nvfp4":
        scale = eye.new_ones(k, k // 16).to(torch.float8_e4m3fn)
        return QuantizedWeight(FORMATS[storage], pairs, scale, eye.new_ones(1), eye.new_ones(1))
    if storage.startswith("mx"):
        codes = pairs if storage == "mxfp4" else eye.to(torch.float8_e4m3fn)
        return QuantizedWeight(FORMATS[storage], codes, pairs.new_full((k, k // 32), 127))
    scale = eye.new_ones((k // 128, k // 128) if storage == "fp8-block" else (k, 1))
    codes = eye.to(torch.int8 if "int" in storage else torch.float8_e4m3fn)
    return QuantizedWeight(FORMATS[storage], codes, scale)


def _around_ties(magnitudes):
    """Every value, every tie and the fp32 neighbours of each tie."""
    table = torch.tensor(magnitudes, dtype=torch.float32)
    ties = (table[1:] + table[:-1]) / 2
    return torch.cat([table, ties, ties.nextafter(table[1:]), ties.nextafter(table[:-1])])


def rounding_case(kind, device="cpu"):
    """An fp32 input of ties, zero rows, and rows that meet the scales' floors and ceilings."""
    gemm = gemm_of(kind)
    table = INT8 if gemm == "int8" else E2M1 if "fp4" in gemm and "fp8" not in gemm else E4M3
    values = _around_ties(table)
    values = torch.cat([values, -values])
    # The largest value leads each group of 16, which makes every scale exactly 1.
    values = torch.nn.functional.pad(values, (0, -len(values) % 120)).view(-1, 15)
    ties = torch.nn.functional.pad(values, (1, 0), value=table[-1]).view(-1, 128)
    rows = [ties, torch.zeros(1, 128), *(ties[:2] * size for size in (1e-15, 3e-6, 2e-3, 1e4))]
    if gemm == "nvfp4":  # groups whose scales are ties themselves
        tops = 6 * _around_ties(E4M3)[-376:]
        rows.append((tops[:, None] * torch.linspace(-1, 0.9, 16)).view(-1, 128))
    if gemm.startswith("mx"):  # groups on both sides of where the scale doubles
        tops = _around_ties([1.0, 1.5, 1.5, 1.75, 1.75, 2.0, 2.0, 3.0, 3.5])[-32:]
        rows.append((tops[:, None] * torch.linspace(-1, 0.9, 32)).view(-1, 128))
    if "asym" in kind:  # rows that do not reach zero, or have no range
        rows += [ties[:1].abs() + 300, torch.full((1, 128), 0.3), torch.full((1, 128), -7.0)]
    identity = replace(_identity(gemm, 128, device), inputs=_rounding(_SCHEMES[kind], 1.0))
    return torch.cat(rows).to(device), identity


def check_non_finite_rows(linear, gemm, device="cpu", **tolerance):
    x = random_input((5, 160), torch.bfloat16, device)
    weight = random_weight(gemm, 40, 160, device)
    x[0, 3], x[2, 159], x[3, 130] = math.nan, math.inf, -math.inf
    y = linear(gemm_of(gemm), x, weight)
    assert not y[[0, 2, 3]].isfinite().any(), "a fault in the input was hidden"
    if not (weight.inputs and weight.inputs.is_per_tensor):  # or one row spoils all
        assert_right(y[[1, 4]], gemm, x[[1, 4]], weight, **tolerance)


def check_nan_weights(linear, gemm, device="cpu"):
    x = random_input((3, 160), torch.bfloat16, device)
    weight = random_weight(gemm, 130, 160, device)
    spoilt = [2, 7]
    if "int" in weight.storage:
        weight.scale[2, 0] = weight.scale[7, -1] = math.nan
    elif weight.storage.startswith("mx"):
        weight.scale[2, 0] = weight.scale[7, -1] = 0xFF
        if weight.storage == "mxfp8":
            weight.codes.view(torch.uint8)[9, 159] = 0xFF
            spoilt.append(9)
    elif weight.storage == "nvfp4":
        weight.scale.view(torch.uint8)[2, 0] = 0x7F
        weight.scale.view(torch.uint8)[7, 9] = 0xFF
    else:
        weight.codes.view(torch.uint8)[2, 0] = 0x7F
        weight.codes.view(torch.uint8)[7, 159] = 0xFF
        weight.scale[-1, -1] = math.nan
        spoilt += [128, 129] if weight.storage == "fp8-block" else [129]
    for row in linear(gemm_of(gemm), x, weight):
        found = row.isnan().nonzero().flatten().tolist()
        assert found == spoilt, f"NaN in columns {found}, not {spoilt}"


def check_fp16_overflow(linear, device="cpu"):
    """A weight or a scale beyond fp16 spoils its output, however small the input is."""
    weight = random_weight("int-weight-only", 20, 256, device)
    weight.codes[3, 5], weight.scale[3, 0], weight.scale[11, 1] = 7, 1e4, 7e4
    for dtype, spoilt in (torch.float16, [3, 11]), (torch.bfloat16, []):
        x = torch.full((2, 256), 2.0**-12, dtype=dtype, device=device)
        for row in linear("int-weight-only", x, weight):
            assert (~row.isfinite()).nonzero().flatten().tolist() == spoilt
