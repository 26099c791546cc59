"""Reading and writing a checkpoint's files, with none of qconvert's code."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, content: Any) -> None:
    path.unlink(missing_ok=True)  # it may be a hard link to a sound checkpoint's file
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def read_tensors(folder: Path) -> Tensors:
    shards = sorted(folder.glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def write_shard(path: Path, tensors: Tensors) -> None:
    path.unlink(missing_ok=True)
    save_file({k: v.contiguous() for k, v in tensors.items()}, path, metadata={"format": "pt"})


def write_variant(source: Path, output: Path, tensors: Tensors, **config: Any) -> None:
    """`source` with other tensors, and these keys added to its config."""
    shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.safetensors", "README.md"))
    write_shard(output / "model.safetensors", tensors)
    write_json(output / "config.json", read_json(source / "config.json") | config)


def narrow(folder: Path, dtype: str) -> None:
    """We calibrate in fp32, which a CPU runs ten times faster; users keep the model's own type.

    Global scales are in fp32 whatever that is.
    """
    size, keep = 0, "global_scale"
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.itemsize == 4 and not name.endswith(keep):
                tensors[name] = tensor.to(getattr(torch, dtype))
        size += sum(tensor.nbytes for tensor in tensors.values())
        write_shard(shard, tensors)
    if (folder / INDEX).exists():
        index = read_json(folder / INDEX)
        index["metadata"]["total_size"] = size
        write_json(folder / INDEX, index)
    config = read_json(folder / "config.json")
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    write_json(folder / "config.json", config)
