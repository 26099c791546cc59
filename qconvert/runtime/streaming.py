"""Puts layers that read their weights from disk in the place of transformers' own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qconvert.models import roles
from qconvert.models.derive.roles import is_plain_linear
from qconvert.models.layout import Layout
from qconvert.runtime.experts import ExpertList, Experts
from qconvert.runtime.lazy_weight import LazyWeight
from qconvert.runtime.linear import RowsOfProduct, StoredProduct, StreamedLinear, linears_in
from qconvert.runtime.loading import Loader

# Given a module's name on disk, its weight without values, and its bias.
MakeLinear = Callable[[str, Tensor, Tensor | None], StreamedLinear]


def stream_linears(
    network: nn.Module, layout: Layout, loader: Loader, make: MakeLinear, room: float
) -> None:
    """Any other layer keeps its parameters, which are loaded with its block."""
    for name in layout.blueprint.experts:
        if f"{name}.0.down_proj.weight" in layout.stored:
            network.set_submodule(name, Experts(network.get_submodule(name), room))
    products: dict[str, StoredProduct] = {}
    for name, module in list(network.named_modules()):
        if not (isinstance(module, nn.Linear | Conv1D) and is_plain_linear(module)):
            continue
        weight = f"{name}.weight"
        if not (sources := [x.rpartition(".")[0] for x in loader.sources(weight)]):
            continue
        if isinstance(module, Conv1D):
            if sources[0] in layout.linears:
                network.set_submodule(name, make(sources[0], module.weight.data.T, module.bias))
        elif not loader.is_converted(weight):
            network.set_submodule(name, make(sources[0], module.weight.data, module.bias))
        elif all(source in layout.linears for source in sources):
            if sources[0] not in products:
                place = layout.naming.place(f"{sources[0]}.weight")
                linears = [make(x, module.weight.data, None) for x in sources]
                products[sources[0]] = StoredProduct(linears, len(place.targets) if place else 1)
            rows = _rows_of(weight, sources, layout, loader)
            network.set_submodule(name, RowsOfProduct(products[sources[0]], rows, module))
    for name, module in list(network.named_modules()):
        is_listed = isinstance(module, nn.ModuleList) and name.endswith("experts")
        if is_listed and len(module) and all(x is not None and linears_in(x) for x in module):
            owner = network.get_submodule(name.rpartition(".")[0])
            network.set_submodule(name, ExpertList(module, owner))


def _rows_of(weight: str, sources: list[str], layout: Layout, loader: Loader) -> Tensor:
    """Which of the stored rows it has: the conversion is run on their numbers."""
    heights = [layout.linears[x].rows for x in sources]
    numbers = dict(zip(sources, torch.arange(sum(heights))[:, None].split(heights), strict=True))
    return loader.read(weight, lambda stored: numbers[stored.rpartition(".")[0]])[:, 0]


def stream_embeddings(
    network: nn.Module, loader: Loader, device_of: Callable[[str], torch.device]
) -> None:
    """Only the rows in use are ever read."""
    module: Any
    for name, module in network.named_modules():
        if isinstance(module, nn.Embedding) and loader.sources(weight := f"{name}.weight"):
            like, device = module.weight, device_of(name)
            del module.weight
            module.weight = LazyWeight(like, device, partial(loader.rows, weight))
            # A model tells its device and its type by its first parameter.
            stand_in = torch.empty(0, dtype=like.dtype, device=device)
            module.register_parameter("stand_in", nn.Parameter(stand_in, requires_grad=False))


def parts_and_gates(
    layout: Layout, built: str, block: nn.Module
) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """By name on disk: the children that add to the residual stream, and the gates."""
    name, kind = layout.block_name(built), layout.blueprint.blocks[built][1]
    parts = {}
    for child in block.children():
        known = filter(None, (layout.linears.get(x.name) for x in linears_in(child)))
        output = next((x for x in known if x.role.split == "columns"), None)
        if output and not isinstance(child, StreamedLinear):
            parts[f"{name}.{output.path.partition('.')[0]}"] = child
    gates = {
        layout.spelled(f"{built}.{path}.weight").removesuffix(".weight"): block.get_submodule(path)
        for path, role in kind.roles.items()
        if role.group == roles.GATES
    }
    return parts, gates
