"""transformers' modules of stacked experts: how one expert computes, and the proof of that."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from qconvert.models.blueprint import Experts

_WIDTH, _PADDING = 6, 2  # of the small experts that a module is tried with


def is_stack(module: nn.Module) -> bool:
    own = {name for name, x in module._parameters.items() if x is not None and x.ndim == 3}
    return own in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def read_experts(module: Any) -> Experts:
    """Most classes declare their form. In the others, the shapes and the signature tell it."""
    has_gate = "gate_up_proj" in module._parameters
    first, (number, rows, columns) = _first(module), module.down_proj.shape
    is_transposed = getattr(module, "is_transposed", has_gate and first.shape[1] != 2 * columns)
    return Experts(
        number,
        *((columns, rows) if is_transposed else (rows, columns)),
        has_gate=has_gate,
        has_bias="down_proj_bias" in module._parameters,
        is_transposed=is_transposed,
        is_interleaved=not getattr(module, "is_concatenated", True),
        identities=len(first) - number,
        is_routed_outside=len(inspect.signature(type(module).forward).parameters) == 2,
    )


def _first(module: Any) -> Tensor:
    return module.gate_up_proj if "gate_up_proj" in module._parameters else module.up_proj


def activate(module: Any, form: Experts, *parts: Tensor) -> Tensor:
    """The input of an expert's last matrix, from the outputs of its gate and up."""
    if not form.has_gate:
        return module.act_fn(*parts)
    if not hasattr(module, "_apply_gate"):
        return module.act_fn(parts[0]) * parts[1]
    return module._apply_gate(_joined(form, *parts))


def finish(module: Any, output: Tensor) -> Tensor:
    has_norm = getattr(module, "has_post_expert_norm", False)
    return module.post_expert_norm(output) if has_norm else output


def _joined(form: Experts, *parts: Tensor) -> Tensor:
    return torch.stack(parts, -1).flatten(-2) if form.is_interleaved else torch.cat(parts, -1)


def computes_as_assumed(module: Any, form: Experts) -> bool:
    """Whether `activate` and `finish`, on small experts that are padded, match its own forward."""
    count = 1 + form.has_gate
    ins, out = torch.randn(count, form.hidden, _WIDTH), torch.randn(_WIDTH, form.hidden)
    biases = torch.randn(count, _WIDTH) * form.has_bias, torch.randn(form.hidden) * form.has_bias
    tokens = torch.randn(3, form.hidden) / form.hidden**0.5

    parts = pad(tokens @ ins + biases[0][:, None], (0, _PADDING))
    active = activate(module, form, *parts)
    ours = finish(module, linear(active, pad(out.T, (0, _PADDING)), biases[1]))

    small, name = copy.copy(module), "gate_up_proj" if form.has_gate else "up_proj"
    matrices = {name: _joined(form, *ins), "down_proj": out}
    values = {k: x if form.is_transposed else x.T for k, x in matrices.items()}
    values |= {f"{name}_bias": _joined(form, *biases[0]), "down_proj_bias": biases[1]}
    small._parameters = {k: x.expand(form.number, *x.shape) for k, x in values.items()}
    forward = inspect.unwrap(type(module).forward)
    if form.is_routed_outside:
        return _is_close(ours, forward(small, tokens.repeat(form.number, 1))[:3])
    weights, chosen = torch.rand(3, 2), torch.tensor([[0, form.number - 1 + form.identities]] * 3)
    expected = ours * weights[:, :1] + (tokens if form.identities else ours) * weights[:, 1:]
    return _is_close(expected, forward(small, tokens, chosen, weights))


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    return torch.allclose(ours, theirs, rtol=1e-3, atol=1e-4)
