"""A small converter to `quant_method: fp8`: transformers' own quantizes only on a GPU."""

from pathlib import Path

import torch

from .families import family_of
from .files import read_tensors, write_variant
from .sound import Recipe

BLOCK = 128


def make(recipe: Recipe, source: Path, output: Path) -> None:
    in_blocks, tensors = recipe.scheme == "fp8-block", read_tensors(source)
    inside = [x for x in tensors if x.startswith(family_of(source).blocks)]
    for name in [x for x in inside if x.endswith(".weight") and tensors[x].ndim == 2]:
        weight = tensors[name].float()
        if in_blocks:
            tiles = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            scale = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448
            tensors[f"{name}_scale_inv"] = scale[:, 0, :, 0]
            codes = (tiles / scale).reshape(weight.shape)
        else:
            tensors[f"{name}_scale"] = scale = weight.abs().max() / 448
            codes = weight / scale
        tensors[name] = codes.clamp(-448, 448).to(torch.float8_e4m3fn)
    config: dict[str, object] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    heads = ["lm_head", "embed_out"]
    if in_blocks:  # as Qwen's own
        config |= {"fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
        config |= {"modules_to_not_convert": heads}
    else:  # as AutoFP8's
        config |= {"ignored_layers": heads}
    write_variant(source, output, tensors, quantization_config=config)
