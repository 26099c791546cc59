"""A small converter to `quant_method: fp8`: transformers' own quantizes only on a GPU."""

from pathlib import Path

import torch

from .corpus import Sound
from .files import read_tensors, write_variant

BLOCK = 128


def make(sound: Sound, source: Path, output: Path) -> None:
    in_blocks = "blocks" in sound.scheme
    tensors = read_tensors(source)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        if in_blocks:
            tiles = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            scale = tiles.abs().amax((1, 3), keepdim=True) / 448
            tensors[f"{name}_scale_inv"] = scale[:, 0, :, 0]
            codes = (tiles / scale).reshape(weight.shape)
        else:
            tensors[f"{name}_scale"] = scale = weight.abs().max() / 448
            codes = weight / scale
        tensors[name] = codes.clamp(-448, 448).to(torch.float8_e4m3fn)
    config: dict[str, object] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    if in_blocks:  # as Qwen's own
        routers = [name.removesuffix(".weight") for name in tensors if ".mlp.gate." in name]
        config |= {"fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
        config |= {"modules_to_not_convert": ["lm_head", *routers]}
    else:  # as AutoFP8's
        config |= {"ignored_layers": ["lm_head"]}
    write_variant(source, output, tensors, quantization_config=config)
