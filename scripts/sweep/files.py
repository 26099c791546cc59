"""What was quantized, judged from the files alone, and a copy with one scale doubled."""

import json
import math
import random
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .entries import Entry

_BLOCK = re.compile(r"(.*?)(\w+\.\d+)\.")
_TOWER = re.compile(
    r"vision|visual|vit\.|vqmodel|sam_model|qwen2_model|audio|tokenizer_encoder"
    r"|project|qformer|merger|resampler|^mlp1"
)
_NO_MATRIX = re.compile(r"scale|zero_point|bias|embed")
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)\.")
_WEIGHTS_PER_VALUE = {"F8_E4M3": 1, "I8": 1, "U8": 2}


@dataclass(frozen=True)
class Coverage:
    share: float  # of the weights in the text blocks' matrices
    left: list[str]  # the matrices there that are not quantized, with N for a number
    routers: list[str]  # that are quantized


def coverage(entry: Entry, source: Path, output: Path) -> Coverage:
    total = sum(size for _, size in text_matrices(entry, source).values())
    quantized, left = {}, {}
    for name, (dtype, size) in text_matrices(entry, output).items():
        if dtype in _WEIGHTS_PER_VALUE:
            quantized[name] = size * _WEIGHTS_PER_VALUE[dtype]
        else:
            left[name] = size
    # Padding would raise the first count, and a lost tensor the second.
    weights = min(sum(quantized.values()), total - sum(left.values()))
    return Coverage(
        weights / total,
        sorted({re.sub(r"\.\d+\.", ".N.", name) for name in left}),
        [name for name in quantized if _ROUTER.search(name) and "attn" not in name],
    )


def text_matrices(entry: Entry, folder: Path) -> dict[str, tuple[str, int]]:
    """The type and the number of values of each."""
    found = {}
    for name, (_, dtype, shape) in _tensors(folder).items():
        block = _BLOCK.match(name)
        if not block or _TOWER.search(block[0]) or _NO_MATRIX.search(name):
            continue
        hears = entry.kind == "audio" and "encoder" in block[0]
        if not hears and dtype != "I64" and len(shape) - shape.count(1) >= 2:
            found[name] = dtype, math.prod(shape)
    return found


def _tensors(folder: Path) -> dict[str, tuple[Path, str, list[int]]]:
    found = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "np") as shard:
            for name in list(shard.keys()):
                part = shard.get_slice(name)
                found[name] = path, part.get_dtype(), part.get_shape()
    return found


def double_a_scale(checkpoint: Path, copy: Path, seed: str) -> str:
    """Returns the scale's name. The copy has no checksums, which would catch any change."""
    shutil.copytree(checkpoint, copy)
    tensors = _tensors(copy)
    scales = sorted(name for name in tensors if name.endswith("weight_scale"))
    name = random.Random(seed).choice(scales)
    # NVFP4's own scales are fp8, and would overflow.
    overall = name.replace("weight_scale", "weight_global_scale")
    name = overall if overall in tensors else name
    path = tensors[name][0]
    content = {key: tensor.clone() for key, tensor in load_file(path).items()}
    content[name] *= 2
    save_file(content, path, metadata={"format": "pt"})
    record = json.loads((copy / "qconvert.json").read_text())
    del record["checksums"]
    (copy / "qconvert.json").write_text(json.dumps(record))
    return name


def names_its_block(where: str, tensor: str) -> bool:
    """By `layers.3` alone, since what comes before it differs between the files and the model."""
    block = _BLOCK.match(tensor)
    place = block[2] if block else tensor.rpartition(".")[0]
    return bool(re.search(rf"\b{re.escape(place)}\b", where))
