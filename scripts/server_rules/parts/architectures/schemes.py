"""In which schemes, and stored in which form, a module is loaded with the right values."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor

from qconvert.servers.vllm.architectures.names import (
    is_same_but_for_wrappers,
    pattern_of,
)

from ...child import in_a_line
from . import stand_ins
from .build import Built, load
from .placing import (
    Destination,
    experts_parent,
)

_USUAL_LEAVES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def suits(destination: Destination, scheme: str) -> bool:
    matrices = destination.matrices.values()
    if destination.is_experts:
        return not any(size % stand_ins.BLOCK for x in matrices for size in x.shape[-2:])
    module = destination.module
    rows = getattr(module, "output_sizes", [module.output_size])
    return all(x.ndim == 2 for x in matrices) and stand_ins.fits(scheme, rows, module.input_size)


def try_scheme(
    plain: Built, destinations: list[Destination], scheme: str, built_for: Any
) -> list[str]:
    """If the class cannot be built with all of them quantized, the halves are tried apart."""
    if not destinations:
        return []
    questions = (plain.questions.get(x.module) for x in destinations)
    try:
        built = built_for(scheme, {name for x in questions if x for name in x.names})
    except Exception as error:
        if len(destinations) == 1:
            destinations[0].tried.append(scheme)
            return [f"{scheme} {pattern_of(destinations[0].name)}: {in_a_line(error)}"]
        halves = destinations[::2], destinations[1::2]
        return [note for half in halves for note in try_scheme(plain, half, scheme, built_for)]
    notes = []
    for destination in destinations:
        _set_apart(destination, plain, built)
        destination.tried.append(scheme)
        faults = []
        for form, tensors in _forms(destination, scheme):
            faults.append(_misloaded(built, destination, tensors, scheme))
            destination.loads[form] += [] if faults[-1] else [scheme]
        if all(faults) and destination.module in plain.questions:
            notes.append(f"{scheme} {pattern_of(destination.name)}: {faults[0]}")
    return notes


def _set_apart(destination: Destination, plain: Built, built: Built) -> None:
    """A class may append a layer to a fused matrix only as long as that is in 16 bits."""
    known = dict(plain.model.named_modules())
    added = (module for name, module in built.model.named_modules() if name not in known)
    new = (built.questions[x].names[0] for x in added if x in built.questions)
    for asked, name in product(new, destination.matrices):
        if is_same_but_for_wrappers(f"{asked}.weight", name) and len(destination.matrices) > 1:
            destination.apart[name] = asked
            rows = len(destination.tensors.pop(name))
            destination.expected["weight"] = destination.expected["weight"][:-rows]


def _forms(
    destination: Destination, scheme: str
) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    """The ways in which a checkpoint might hold its matrices."""
    matrices = destination.matrices
    rest = {name: x for name, x in destination.tensors.items() if name not in matrices}
    is_stacked = any(x.ndim == 3 for x in matrices.values())

    def in_place(is_transposed: bool, weight: str = ".weight") -> dict[str, Tensor]:
        result = dict(rest)
        for name, matrix in matrices.items():
            result |= _named(name.removesuffix(".weight"), matrix, scheme, is_transposed, weight)
        return result

    if not is_stacked:
        yield ("as stored",), in_place(False)
        if not destination.is_experts and not destination.loads["as stored",]:
            yield ("transposed",), in_place(True)
        if destination.is_experts and scheme == stand_ins.TRIED[0]:
            yield from _split_forms(destination, scheme)
        return
    yield from _split_forms(destination, scheme)
    stacks = sorted(matrices, key=lambda name: -matrices[name].numel())  # down comes last
    leaves = [name.removesuffix(".weight").rpartition(".")[2] for name in stacks]
    for weight in ("", ".weight"):
        yield ("stacked", weight, *leaves), in_place(False, weight)


def _named(
    module: str, matrix: Tensor, scheme: str, is_transposed: bool, weight: str = ".weight"
) -> dict[str, Tensor]:
    """Of a transposed matrix, only `weight` is stored so: the rest is as for any linear layer."""
    matrix = matrix.mT if is_transposed else matrix
    if not stand_ins.fits(scheme, [], matrix.shape[-1]):
        return {f"{module}.weight_scale": torch.ones(1)}  # which cannot load rightly
    tensors = {f"{module}.{x}": y for x, y in stand_ins.encode(matrix, scheme).items()}
    if (codes := tensors.pop(f"{module}.weight", None)) is not None:
        tensors[module + weight] = codes.mT.contiguous() if is_transposed else codes
    return tensors


def _split_forms(
    destination: Destination, scheme: str
) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    """One module for each expert's matrix, with the values that vLLM holds in 16 bits."""
    module, expected = destination.module, destination.expected
    parent = experts_parent(destination)
    own = (module.ckpt_gate_proj_name, module.ckpt_up_proj_name, module.ckpt_down_proj_name)
    parts = 2 if module.moe_config.is_act_and_mul else 1

    def tensors(owner: str, leaves: tuple[str, ...], turned: bool) -> dict[str, Tensor]:
        result = {}
        for expert in range(len(expected["w2_weight"])):
            for kind in (x for x in ("weight", "bias") if f"w2_{x}" in expected):
                first = expected[f"w13_{kind}"][expert].chunk(len(leaves) - 1)
                for leaf, x in zip(leaves, (*first, expected[f"w2_{kind}"][expert]), strict=True):
                    name = f"{owner}.{expert}.{leaf}"
                    coded = stand_ins.encode(x, scheme) if kind == "weight" else {kind: x}
                    for suffix, y in coded.items():
                        result[f"{name}.{suffix}"] = y.T if turned and y.ndim == 2 else y
        return result

    beside = f"{parent.removesuffix('.experts')}.experts"
    for owner in dict.fromkeys([beside, re.sub(r"(\.\d+\.).*", r"\1mlp.experts", parent)]):
        for three in dict.fromkeys([own, *_USUAL_LEAVES]):
            leaves = (*three[:parts], three[-1])
            yield ("split", pattern_of(owner), *leaves), tensors(owner, leaves, False)
    if "w2_bias" in expected:
        leaves = ("gate_up_proj", "down_proj")
        yield ("split transposed", pattern_of(parent), *leaves), tensors(parent, leaves, True)


def _misloaded(
    built: Built, destination: Destination, tensors: Mapping[str, Tensor], scheme: str
) -> str:
    """Why vLLM would not then hold the same matrix as in 16 bits. Empty if it would."""
    try:
        parameters = dict(built.model.get_submodule(destination.name).named_parameters())
        for parameter in parameters.values():
            parameter.data.zero_()
        loaded = load(built, tensors.items())
        if lost := [name for name, places in loaded.places.items() if not places]:
            return loaded.error or f"it passes over {pattern_of(lost[0])}"
        for name in ("weight", "w13_weight", "w2_weight", "w13_bias", "w2_bias"):
            value = destination.expected.get(name)
            if value is not None and not stand_ins.decode(parameters, name, scheme).equal(value):
                return f"{name} gets other values"
    except (AttributeError, KeyError, RuntimeError) as error:  # it has other parameters or shapes
        return in_a_line(error)
    return ""
