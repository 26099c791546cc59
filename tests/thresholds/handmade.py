"""Checkpoints of a few tensors, whose distance from a limit can be worked out by hand.

The tests in this folder hold each limit of `verify` between two literal inputs, a few percent to
either side. None takes its inputs from a limit, so whoever changes one must change its test
too. scripts/mutate_thresholds.py shows that.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.contents import read_contents

BLOCK = "model.layers.0"
Q, K, V, OUT = (f"{BLOCK}.self_attn.{x}_proj" for x in "qkvo")
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "num_attention_heads": 4,
}


def store(parent, tensors=None, config=None, files=None):
    """A checkpoint in a new folder. `files` are texts, or what to write as JSON."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    tensors = tensors or {f"{Q}.weight": torch.ones(1, 128)}
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    for name, content in {"config.json": CONFIG | (config or {}), **(files or {})}.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return open_checkpoint(folder)


def contents_of(parent, tensors=None, schemes=None, config=None):
    """The modules in `schemes` count as quantized, though they hold exactly these values."""
    return replace(read_contents(store(parent, tensors, config)), schemes=schemes or {})


def signs(*shape, seed=0):
    return torch.randint(2, shape, generator=torch.Generator().manual_seed(seed)) * 2.0 - 1


def found(findings):
    """Such as "error layer-damaged", or None."""
    return ", ".join(sorted({f"{x.severity} {x.code}" for x in findings})) or None
