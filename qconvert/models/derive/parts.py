"""Finds a built model's blocks, the way that text takes through it, and what text leaves idle."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from qconvert.models.blueprint import Modules
from qconvert.models.derive.build import (
    HiddenStates,
)
from qconvert.models.derive.settings import (
    encoded_width,
)
from qconvert.models.derive.trace import ENCODER_TOKENS, TOKENS, Tracer
from qconvert.models.names import block_of, is_within

_LEAST_LINEARS = 4  # in a numbered module that is a block without being declared one


def find_blocks(network: nn.Module) -> dict[str, nn.Module]:
    declared = {x for m in network.modules() for x in getattr(m, "_no_split_modules", None) or ()}
    found = {}
    for name, module in network.named_modules():
        if name.rpartition(".")[2].isdecimal() and block_of(name) == name and "." in name:
            linears = sum(isinstance(x, nn.Linear) for x in module.modules())
            is_declared = isinstance(module, GradientCheckpointingLayer)
            if is_declared or type(module).__name__ in declared or linears >= _LEAST_LINEARS:
                found[name] = module
    runs = {name.rpartition(".")[0] for name in found}
    return {
        f"{run}.{number}": block
        for run in sorted(runs)
        if isinstance(network.get_submodule(run), nn.ModuleList)
        for number, block in network.get_submodule(run).named_children()
    }


def pass_text(network: nn.Module, tracer: Tracer) -> str:
    """Gives the outermost part of the model that takes text alone."""
    ids, failure = torch.arange(3, 3 + TOKENS)[None], None
    for name, part in network.named_modules():
        if not isinstance(part, PreTrainedModel):
            continue
        given: dict[str, Any] = {"input_ids": ids}
        asked = inspect.signature(part.forward).parameters
        if part.config.is_encoder_decoder and "encoder_outputs" in asked:
            states = torch.randn(1, ENCODER_TOKENS, encoded_width(part.config))
            encoded = HiddenStates(last_hidden_state=states)
            given = {"decoder_input_ids": ids, "encoder_outputs": encoded}
        elif "input_ids" not in asked:
            continue
        tracer.called.clear()
        try:
            output = part(**given, **{"use_cache": False} if "use_cache" in asked else {})
        except Exception as error:  # it may insist on an image, and hold a part that does not
            failure = failure or error
        else:
            logits = getattr(output, "logits", None)
            if logits is not None and logits.ndim == 3 and logits.shape[1] != TOKENS:
                raise ValueError("it does not predict the token that follows each of its inputs")
            if tracer.traces:
                return name
    raise failure or ValueError("no block of it takes text")


def find_modules(network: Any, entry: str, blocks: list[str], tracer: Tracer) -> Modules:
    part, names = network.get_submodule(entry), {x: name for name, x in network.named_modules()}
    try:
        embeddings = names[part.get_input_embeddings()]
    except NotImplementedError:  # a model's own code need not say
        embeddings = next(
            x for x in tracer.called if isinstance(network.get_submodule(x), nn.Embedding)
        )
    around = [x for x in tracer.called if all(is_within(block, x) for block in blocks)]
    last = next(x for x in reversed(tracer.called) if hasattr(network.get_submodule(x), "weight"))
    head = names.get(part.get_output_embeddings(), last) if _generates(part) else None
    if head is None and _generates(network):
        raise ValueError("it does not reach the head")
    if head is None:
        base = names[part.base_model]
        return Modules(embeddings, None, entry, base if base in around else entry, entry)
    body = next(x for x in around if not is_within(head, x))
    return Modules(embeddings, head, entry, body, around[around.index(body) - 1])


def _generates(model: Any) -> bool:
    """A model's own code may leave generating to the server."""
    return model.can_generate() or type(model).__name__.endswith("ForCausalLM")


def multimodal_parts(
    network: nn.Module, blocks: dict[str, nn.Module], text: list[str], tracer: Tracer
) -> Iterator[str]:
    """The largest parts that text leaves idle, outside the text model or with blocks in them."""
    modules = dict(network.named_modules())
    parts = (name for name, x in modules.items() if isinstance(x, PreTrainedModel))
    text_model = [x for x in parts if all(is_within(block, x) for block in text)][-1]
    busy = [*tracer.called, *tracer.used, *text]
    ancestors = {".".join(x.split(".")[:at]) for x in busy for at in range(x.count(".") + 2)}
    for name in (*modules, *(name for name, _ in network.named_parameters())):
        parent = name.rpartition(".")[0]
        if name in ancestors or parent not in ancestors or block_of(name) in text:
            continue
        has_weights = name not in modules or modules[name].state_dict()
        is_tower = any(is_within(block, name) for block in blocks)
        is_apart = is_tower or not is_within(name, text_model)
        if has_weights and is_apart and block_of(name) not in blocks:
            yield name
