"""The whole model in memory, padded as planned, in the form that llmcompressor works on."""

from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from llmcompressor.modeling.moe.linear_experts import LinearExperts2D
from llmcompressor.modeling.moe.linearize import get_non_linearized_moes

from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.location import Location, list_files
from qconvert.checkpoint.output.write import copy_side_files
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, first_line
from qconvert.methods.source import read_padded
from qconvert.models.config_limits import MTP_COUNTS
from qconvert.planning.plan import Plan
from qconvert.progress import progress
from qconvert.runtime.loading import Loader, held_type
from qconvert.runtime.meta_model import build_meta_model
from qconvert.runtime.weights import Weights


@dataclass(frozen=True)
class Loaded:
    """`in_memory` gives a stored tensor's name in the network, if it has a place there."""

    network: Any
    in_memory: dict[str, str]

    def module_name(self, module: str) -> str:
        return self.in_memory[f"{module}.weight"].removesuffix(".weight")


def with_padded_config(plan: Plan, folder: Path) -> Checkpoint:
    """The source's tensors beside a config that has the planned widths."""
    folder.mkdir()
    copy_side_files(plan.source, folder)
    config = quantization_config.without(plan.config)
    write_json(folder / "config.json", config)
    location = Location(plan.source.name, folder, list_files(folder))
    return replace(plan.source.with_tensors({}), location=location, config=config)


def empty_network(
    plan: Plan, configured: Checkpoint, dtype: torch.dtype
) -> tuple[Any, dict[str, str]]:
    """Also the stored name of each of its tensors. Refuses a model that cannot fill it."""
    if any(x.is_shared for x in plan.layout.attention.values()):
        raise _unsuited(plan, "it runs each block alone, and some read an earlier one's keys")
    network = build_meta_model(configured, dtype)
    loader = Loader(network, plan.layout, Weights(plan.source))
    if not network._no_split_modules:  # a model's own code need not name its blocks
        blocks = map(network.get_submodule, plan.layout.blueprint.blocks)
        network._no_split_modules = sorted({type(x).__name__ for x in blocks})
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.ModuleList) and name.endswith(".experts"):
            owner = network.get_submodule(name.rpartition(".")[0])
            owner.register_forward_pre_hook(partial(_show_to_each, module))
    if network._supports_sdpa:
        network.set_attn_implementation("sdpa")
    text = network.config.get_text_config()
    # We copy these layers; llmcompressor would look for their files.
    text.update({key: 0 for key in MTP_COUNTS if hasattr(text, key)})
    for name, module in get_non_linearized_moes(network):
        try:
            with init_empty_weights():
                kind = LinearExperts2D.get_linear_experts_cls(type(module))
                sizes: tuple[int, ...] = ()
                if "expert_dim" in signature(kind).parameters:  # Llama 4's class is told them
                    sizes = module.num_experts, module.hidden_size, module.expert_dim
                network.set_submodule(name, kind(*sizes, text))
        except Exception as error:  # it guesses their sizes from keys of the config
            raise _unsuited(plan, f"it cannot split {name}: {first_line(error)}") from error
    sources = {}
    for name, like in network.state_dict().items():
        stored = next(iter(loader.sources(name)), None)
        if stored is None or loader.is_converted(name):
            raise _unsuited(plan, f"it needs {name}, which is stored in another form")
        spec = plan.source.specs[stored]
        if plan.padding and configured is not plan.source:
            spec = plan.padding.padded_spec(stored, spec)
        if spec.shape != like.shape:
            raise _unsuited(plan, f"it builds {name} in another shape than the stored one")
        sources[name] = stored
    return network, sources


def _unsuited(plan: Plan, why: str) -> QconvertError:
    return QconvertError(
        f"llmcompressor cannot take {plan.source.name}: {why}", "use --method refine"
    )


def _show_to_each(experts: Any, owner: Any, given: tuple[torch.Tensor, ...]) -> None:
    """As llmcompressor does for the families that it knows: GPTQ zeroes an expert that saw none."""
    for expert in filter(None, experts):
        expert(given[0].flatten(0, -2))


def load(plan: Plan, padded: Checkpoint, dtype: torch.dtype) -> Loaded:
    """Filled from our reader, which also knows fp8 sources and every layout of experts."""
    network, sources = empty_network(plan, padded, dtype)
    state: dict[str, torch.Tensor] = {}
    in_memory: dict[str, str] = {}
    with progress("Loading the whole model", len(sources), "load") as advance:
        for name, like in network.state_dict().items():
            if (stored := sources[name]) in in_memory:  # tied
                state[name] = state[in_memory[stored]]
            else:
                wanted = dtype if like.is_floating_point() else like.dtype
                state[name] = read_padded(plan, stored).to(held_type(name, wanted))
                in_memory[stored] = name
            advance(1)
    network.load_state_dict(state, assign=True)
    return Loaded(network.requires_grad_(False), in_memory)
