"""Which key of the config sets an MLP's width, found by changing it and building the model again.

A key counts only if zeros can be added along every tensor that it sizes, with no effect.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from qconvert.models.blueprint import Along
from qconvert.models.derive.build import build, parse_config
from qconvert.models.derive.experts import read_experts
from qconvert.models.roles import Role
from qconvert.models.sections import with_values

_LIKELY_KEY = re.compile(r"intermediate|ffn|mlp|inner|d_ff|expert.*(dim|size)")
_STEP = 64

# By the class of its parent and its own name, each linear layer that zeros may be added to.
Paddable = Mapping[tuple[type, str], Role]


def find_widths(
    content: Mapping[str, Any],
    network: Any,
    sections: Mapping[str, Mapping[str, Any]],
    paddable: Paddable,
    code: Any,
) -> tuple[dict[str, int], dict[str, Along]]:
    """`sections` holds the settings of each stack, by the prefix that its keys get."""
    before = {name: x.shape for name, x in network.state_dict().items()}
    axes = dict(_axes(network, paddable))
    sizes = {before[name][axis] // parts for name, (axis, parts) in axes.items()}
    widths: dict[str, int] = {}
    along: dict[str, Along] = {}
    for key, value in _candidates(sections, sizes):
        try:
            config = parse_config(with_values(content, {key: value + _STEP}), code)
            after = build(config, torch.float32, bool(code)).state_dict()
        except Exception:  # other keys must agree with it, so it cannot be changed alone
            continue
        changed = [x for x in before if x not in after or after[x].shape != before[x]]
        if changed and after.keys() == before.keys() and axes.keys() >= set(changed):
            grown = (_grown(before[x], axes[x][0], value) == after[x].shape for x in changed)
            if all(grown) and along.keys().isdisjoint(changed):
                widths[key] = value
                along |= {name: Along(key, *axes[name]) for name in changed}
    return widths, along


def _candidates(
    sections: Mapping[str, Mapping[str, Any]], sizes: set[int]
) -> Iterator[tuple[str, int]]:
    for prefix, settings in sections.items():
        for key, value in settings.items():
            if not _LIKELY_KEY.search(key):
                continue
            if type(value) is int and value in sizes:
                yield prefix + key, value
            elif value is None and len(sizes) == 1:  # left to a multiple of the hidden size
                yield prefix + key, min(sizes)


def _grown(shape: torch.Size, axis: int, value: int) -> tuple[float, ...]:
    return (*shape[:axis], shape[axis] * (value + _STEP) / value, *shape[axis + 1 :])


def _axes(network: nn.Module, paddable: Paddable) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each tensor that can be padded, with its axis and the projections stacked along that."""
    for owner, parent in network.named_modules():
        for leaf, child in parent.named_children():
            if not (role := paddable.get((type(parent), leaf))):
                continue
            name, is_output = f"{owner}.{leaf}".lstrip("."), role.split == "columns"
            if hasattr(child, "weight"):
                yield f"{name}.weight", (int(is_output != role.is_transposed), role.parts)
                if not is_output and getattr(child, "bias", None) is not None:
                    yield f"{name}.bias", (0, role.parts)
                continue
            form = read_experts(child)
            first, parts = ("gate_up_proj", 2) if form.has_gate else ("up_proj", 1)
            yield f"{name}.{first}", (1 + form.is_transposed, parts)
            yield f"{name}.down_proj", (2 - form.is_transposed, 1)
            if form.has_bias:
                yield f"{name}.{first}_bias", (1, parts)
