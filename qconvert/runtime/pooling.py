"""What a pooling model gives for a sample: vectors or logits, one row for it or for each token."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qconvert.checkpoint.location import Location
from qconvert.checkpoint.pooling_files import MODES, PICKLED, Step, read_steps
from qconvert.checkpoint.read import open_shards
from qconvert.checkpoint.tensors import read_tensor
from qconvert.errors import QconvertError, failing_as
from qconvert.models.blueprint import Blueprint
from qconvert.models.tasks import is_dual_encoder

Stage = Callable[[Tensor], Tensor]


def _weighted_mean(tokens: Tensor) -> Tensor:
    weights = torch.arange(1, len(tokens) + 1).to(tokens)
    return weights @ tokens / weights.sum()


_POOLINGS: dict[str, Stage] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.amax(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens: tokens[-1],
}
# A file names its activation, so only these are ever built. None has parameters.
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish")


class Pooler:
    """`not_run` are the steps from the first that cannot be run; the output is the one before."""

    def __init__(self, network: Any, blueprint: Blueprint, location: Location) -> None:
        self._network, self._blueprint = network, blueprint
        has_own_head = blueprint.architecture.endswith(("Classification", "ForRetrieval"))
        self._is_whole = has_own_head or blueprint.modules.body == blueprint.modules.entry
        steps = [] if has_own_head or is_dual_encoder(blueprint) else read_steps(location)
        self._stages: list[Stage] = []
        while steps and (stage := _stage(steps[0], location)):
            self._stages.append(partial(_explained, stage, steps.pop(0), location.name))
        self.not_run = steps

    def __call__(self, entry: nn.Module, **inputs: Any) -> Tensor:
        """In fp32, as vLLM pools."""
        if is_dual_encoder(self._blueprint):
            return self._network.get_text_features(**inputs).pooler_output.float()
        part = (
            entry if self._is_whole else self._network.get_submodule(self._blueprint.modules.body)
        )
        output = part(**inputs, use_cache=False)
        key = next(x for x in ("logits", "embeddings", "last_hidden_state") if x in output)
        rows = output[key].flatten(0, -2).float()
        for stage in self._stages:
            rows = stage(rows)
        return rows


def _explained(stage: Stage, step: Step, name: str, rows: Tensor) -> Tensor:
    hint = "copy that folder from the original model"
    with failing_as(f"{step.folder} of {name} does not fit the model", hint, RuntimeError):
        return stage(rows)


def _stage(step: Step, location: Location) -> Stage | None:
    if step.kind == "Pooling" and step.modes and set(step.modes) <= set(MODES):
        return lambda tokens: torch.cat([_POOLINGS[x](tokens) for x in step.modes])[None]
    if step.kind == "Normalize":
        return partial(functional.normalize, dim=1)
    if step.kind == "Dropout":
        return nn.Identity()
    file = step.weights(location)
    if step.kind not in ("Dense", "LayerNorm") or not file or file.endswith(PICKLED):
        return None
    stored = open_shards(location, {}, [file])
    tensors = {name: read_tensor(stored, name).float() for name in stored.specs}
    own = {name.rpartition(".")[2]: x for name, x in tensors.items()}
    if "weight" not in own:
        raise QconvertError(f"{file} of {location.name} holds no weight", "download it again")
    activation = str(step.settings.get("activation_function", "Identity")).rpartition(".")[2]
    if (
        activation not in _ACTIVATIONS
        or len(own) < len(tensors)
        or step.settings.get("use_residual")
    ):
        return None

    def run(rows: Tensor) -> Tensor:
        weight, bias = (own[x].to(rows) if x in own else None for x in ("weight", "bias"))
        assert weight is not None
        if step.kind == "LayerNorm":
            return functional.layer_norm(rows, weight.shape, weight, bias)
        return getattr(nn, activation)()(functional.linear(rows, weight, bias))

    return run


def random_gradient(output: Tensor, tokens: int, gives_logits: bool, signs: Tensor) -> Tensor:
    """For which half the squared change, per token of the sample, is the mean loss of a row.

    That is one less the cosine for a vector. For logits it is the KL of an even choice: that of
    the model's own is next to nothing where it is sure, though scores and ranks still count there.
    """
    signs = signs * (tokens / len(output)) ** 0.5
    if gives_logits:
        return signs / 2
    lengths = output.norm(dim=1, keepdim=True).clamp(min=1e-12)
    directions = output / lengths
    return (signs - directions * (signs * directions).sum(1, keepdim=True)) / lengths
