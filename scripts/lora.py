"""A small LoRA adapter, trained on an original and applied to a checkpoint as vLLM applies it."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

Adapter = dict[str, tuple[Tensor, Tensor]]  # A and B, by module
Fact = tuple[list[int], list[int]]  # a prompt's tokens, and the reply's

_RANK = 8
_WEIGHTS = "adapter_model.safetensors"


def load(folder: str | Path) -> Any:
    """compressed-tensors decodes a checkpoint's weights, and rounds its inputs."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).requires_grad_(False)


def attach(model: Any, adapter: Adapter) -> Any:
    """vLLM copies A and B to the start of zeroed buffers of the layer's size."""

    def add(a: Tensor, b: Tensor, module: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
        change = inputs[0][..., : a.shape[1]].float() @ a.T @ b.T
        return y + pad(change, (0, y.shape[-1] - len(b))).to(y.dtype)

    for name, (a, b) in adapter.items():
        model.get_submodule(name).register_forward_hook(partial(add, a, b))
    return model


def save(adapter: Adapter, folder: Path) -> None:
    """As PEFT would."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": [*adapter]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {k: x for name in adapter for k, x in zip(_keys(name), adapter[name], strict=True)}
    save_file(tensors, folder / _WEIGHTS)


def read(folder: Path, modules: Iterable[str]) -> Adapter:
    tensors = load_file(folder / _WEIGHTS)
    return {name: (tensors[_keys(name)[0]], tensors[_keys(name)[1]]) for name in modules}


def _keys(module: str) -> list[str]:
    return [f"base_model.model.{module}.lora_{x}.weight" for x in "AB"]


def reply_logits(model: Any, fact: Fact) -> Tensor:
    prompt, reply = fact
    return model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].float()


def train(original: str | Path, facts: Sequence[Fact], steps: int, rate: float, on: str) -> Adapter:
    """It adapts the modules whose names end in `on`."""
    model, generator = load(original).float(), torch.Generator().manual_seed(0)
    adapter = {
        name: (
            torch.randn(_RANK, x.in_features, generator=generator) / x.in_features**0.5,
            torch.zeros(x.out_features, _RANK),
        )
        for name, x in model.named_modules()
        if name.endswith(on)
    }
    attach(model, adapter)
    parameters = [x.requires_grad_() for pair in adapter.values() for x in pair]
    optimizer = torch.optim.Adam(parameters, rate)
    for _ in range(steps):
        optimizer.zero_grad()
        for fact in facts:
            logits = reply_logits(model, fact)
            torch.nn.functional.cross_entropy(logits, torch.tensor(fact[1])).backward()
        optimizer.step()
    return {name: (a.detach(), b.detach()) for name, (a, b) in adapter.items()}


@torch.no_grad()
def known(model: Any, facts: Sequence[Fact]) -> int:
    """How many of the replies greedy decoding would give whole."""
    return sum(reply_logits(model, fact).argmax(1).tolist() == fact[1] for fact in facts)
