"""Checkpoints in AWQ, GPTQ and compressed-tensors, packed from one set of codes."""

import re
from typing import NamedTuple

import numpy as np
import torch
from tiny import altered

LINEAR = r"((?<!eh)_proj|_with_mqa|\.w\d)\.weight$"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}


class Codes(NamedTuple):
    """Without signs: `values` is `[N, K]`, and the next two `[N, G]`."""

    values: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    index: torch.Tensor
    bits: int

    @property
    def weight(self):
        return (self.values - self.zeros[:, self.index]) * self.scales.float()[:, self.index]


def rounded(weight, bits=4, group=32, sym=True, desc_act=False):
    """The scales fit bf16 and fp16 alike, and no zero point is 0."""
    columns, top = weight.shape[1], 2**bits - 1
    group = columns if group == -1 else group
    index = torch.arange(columns) // group
    if desc_act:
        index = index[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
    groups = weight.float()[:, index.argsort()].unflatten(1, (-1, group))
    low, high = groups.amin(2), groups.amax(2)
    scales = ((2 * torch.maximum(-low, high) if sym else high - low) / top).bfloat16().half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(1, top)
    values = (weight.float() / scales[:, index]).round() + zeros[:, index]
    return Codes(values.clamp(0, top).int(), scales, zeros.int(), index, bits)


def words(values, bits):
    """Each row as a run of bits, the lowest first."""
    each = (values.numpy()[..., None] >> np.arange(bits)) & 1
    packed = np.packbits(each.reshape(len(values), -1), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def as_gptq(codes, offset=1):
    return {
        "qweight": words(codes.values, codes.bits).T,
        "qzeros": words(codes.zeros.T - offset, codes.bits),
        "scales": codes.scales.T,
        "g_idx": codes.index.int(),
    }


def as_awq(codes):
    def interleaved(x):
        return words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    packed = {"qweight": interleaved(codes.values), "qzeros": interleaved(codes.zeros)}
    return packed | {"scales": codes.scales.T}


def as_compressed_tensors(codes, sym):
    zeros = {} if sym else {"weight_zero_point": words(codes.zeros.T, codes.bits).T}
    packed = {"weight_packed": words(codes.values, codes.bits), "weight_scale": codes.scales}
    return packed | zeros | {"weight_shape": torch.tensor(codes.values.shape)}


def packed_model(source, copy, pack, config, pattern=LINEAR):
    """`pack` is given each matrix's module and weight, and returns its tensors."""

    def encode(tensors):
        for name in [x for x in tensors if re.search(pattern, x)]:
            module = name.removesuffix(".weight")
            stored = pack(module, tensors.pop(name))
            tensors |= {f"{module}.{k}": x.contiguous().clone() for k, x in stored.items()}

    altered(source, copy, encode, lambda x: x.update(quantization_config=config))
    settings = copy / "tokenizer_config.json"  # so that releases with transformers 4 load it
    settings.write_text(
        settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast")
    )
    return copy


def gptq_model(source, copy, pattern=LINEAR, of_module=lambda _: {}, **changes):
    config = GPTQ | changes

    def pack(module, weight):
        x = config | of_module(module)
        codes = rounded(weight, x["bits"], x["group_size"], x["sym"], x["desc_act"])
        return as_gptq(codes, offset=int(x.get("checkpoint_format") != "gptq_v2"))

    return packed_model(source, copy, pack, config, pattern)


def awq_model(source, copy, pattern=LINEAR, sym=False, **changes):
    config = AWQ | changes

    def pack(_, weight):
        return as_awq(rounded(weight, 4, config["group_size"], sym))

    return packed_model(source, copy, pack, config, pattern)


def compressed_tensors_model(source, copy, sym):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": sym}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config |= {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return packed_model(
        source, copy, lambda _, x: as_compressed_tensors(rounded(x, sym=sym), sym), config
    )
