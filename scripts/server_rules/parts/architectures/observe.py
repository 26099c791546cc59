"""What one of vLLM's classes does with each tensor of a tiny model, in 16 bits and quantized."""

import re
import traceback
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear

from qconvert.servers.vllm.architectures.names import (
    pattern_of,
)

from ...child import in_a_line
from . import stand_ins
from .attributes import mapper_rules
from .build import Built, build, load
from .placing import (
    Destination,
    experts_parent,
    find_destinations,
    own_stacks,
    place,
    refused_roots,
    stored_tensors,
)
from .schemes import suits, try_scheme

_ATTENTION = re.compile(r"\.\d+\.(\w+\.)*\w*(attn|attention|mixer)(\.\d+|\.self)?$")


def observe(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)

    def built_for(scheme: str, names: set[str], kv_cache: bool = False) -> Built:
        declared = {"quantization_config": stand_ins.quantization_config(scheme, kv_cache)}
        return build(folder, {**config, **declared}, names)

    try:
        built = built_for(stand_ins.TRIED[0], set())
    except Exception as error:
        build(folder, config)  # if this fails too, the tiny model is at fault
        return {"refusal": in_a_line(error)}
    stored, blocks = stored_tensors(folder)
    tensors, places, unknown = place(built, stored)
    if not any(isinstance(built.owner(x), RoutedExperts) for y in places.values() for x in y):
        own = own_stacks(built)
        tensors, places = tensors | own, places | load(built, own.items()).places
    destinations = find_destinations(built, tensors, places)
    notes = []
    for scheme in stand_ins.TRIED:
        fitting = [x for x in destinations if suits(x, scheme)]
        notes += try_scheme(built, fitting, scheme, built_for)
    parameters = built.parameters()
    wide = (x for x in tensors if any(parameters[y].dtype == torch.float32 for y in places[x]))
    mapper = getattr(built.model, "hf_to_vllm_mapper", None)
    return {
        "renames": mapper_rules(mapper),
        "inner_renames": _inner_renames(built),
        "config_renames": [mapper_rules(x) for x in built.mappers],
        "fusions": built.config.quant_config.packed_modules_mapping,
        "modules": _modules(built, destinations, tensors, places, blocks),
        "experts": [_experts(built, x) for x in destinations if x.is_experts],
        **_kv_cache(built_for, [x for x in tensors if places[x]]),
        "mtp_names": _mtp_names(folder, config),
        "float32": sorted({pattern_of(x) for x in wide}),
        "saved_roots": sorted(unknown),
        "refused_roots": sorted({*unknown, *refused_roots(built, destinations)}),
        "notes": notes,
    }


def _inner_renames(built: Built) -> dict[str, list[list[Any]]]:
    """The mappers of inner modules that load their own tensors, where they drop any.

    A rule that names a block holds only for this config, and is left out.
    """
    inner = ((x, y) for x, y in built.model.named_modules() if x and hasattr(y, "load_weights"))
    found = {x: mapper_rules(getattr(y, "hf_to_vllm_mapper", None)) for x, y in inner}
    found = {x: [rule for rule in y if pattern_of(rule[1]) == rule[1]] for x, y in found.items()}
    return {path: rules for path, rules in found.items() if any(x[2] is None for x in rules)}


def _modules(
    built: Built,
    destinations: list[Destination],
    tensors: Mapping[str, Tensor],
    places: Mapping[str, Mapping[str, int]],
    blocks: Mapping[str, int],
) -> dict[str, dict[str, Any]]:
    """By stored name. The parts of a fused matrix follow each other, in their order."""
    rows: dict[str, dict[str, Any]] = {}
    taken = {pattern_of(name) for x in destinations for name in x.tensors}
    # A name may be part of a fused matrix in one kind of block, and alone in another.
    linears = sorted(
        (x for x in destinations if not x.is_experts), key=lambda x: len(x.matrices) < 2
    )
    for each in linears:
        is_transposed = bool(each.loads["transposed",])
        loads = each.loads["transposed" if is_transposed else "as stored",]
        row = _asked(built, each.module, each.name) | {
            "fused": len(each.matrices) > 1 and each.name.rpartition(".")[2],
            "whole": isinstance(each.module, ReplicatedLinear) or each.module.disable_tp,
            "transposed": is_transposed,
        }
        if row["asks"] == "Linear":
            row["fails"] = [x for x in each.tried if x not in loads]
        for name in (x for x, y in each.matrices.items() if y.ndim == 2):
            numbering = {"numbering": _numbering(built, each, name, blocks)}
            first = rows.setdefault(pattern_of(name.removesuffix(".weight")), row | numbering)
            if first["name"] != row["name"] and not first["fused"]:
                first.setdefault("also", []).append(row["name"])
        for name, asked in each.apart.items():
            rows[pattern_of(name.removesuffix(".weight"))] = {
                "name": pattern_of(asked),
                "asks": "Linear",
            }
    for name, tensor in tensors.items():
        is_linear = name.endswith(".weight") and tensor.ndim == 2
        if is_linear and places[name] and pattern_of(name) not in taken:
            parameter = next(iter(places[name]))
            row = _asked(built, built.owner(parameter), parameter.rpartition(".")[0])
            rows.setdefault(pattern_of(name.removesuffix(".weight")), row)
    return {name: {x: y for x, y in row.items() if y} for name, row in rows.items()}


def _numbering(
    built: Built, destination: Destination, stored: str, blocks: Mapping[str, int]
) -> list[int] | None:
    """`[a, b, c]` if block `n` of `count` is looked up as block `a * n + b + c * count`."""
    question = built.questions.get(destination.module)
    names = (stored, destination.name, question.names[0] if question else "")
    own, path, asked = (re.match(r"(?:(.*?)\.)??(\d+)\.", name) for name in names)
    if not (own and path and asked and (count := blocks.get(own[1]))):
        return None
    times = max(1, len(built.model.get_submodule(path[1])) // count)
    counts, plus = divmod(int(asked[2]) - times * int(own[2]), count * times)
    return [times, plus, counts] if (times, plus, counts) != (1, 0, 0) else None


def _asked(built: Built, module: Any, path: str) -> dict[str, Any]:
    if not (question := built.questions.get(module)):
        return {"name": pattern_of(path), "asks": ""}
    is_late = question.mappers == len(built.mappers)
    has_other_parts = question.parts != built.config.quant_config.packed_modules_mapping.get(
        question.names[0].rpartition(".")[2], []
    )
    kind = "RoutedExperts" if isinstance(module, RoutedExperts) else type(module).__name__
    return {
        "name": pattern_of(question.names[0]) or ".",
        "asks": "Linear" if "linear" in kind.lower() else kind,
        "unseen_renames": 0 if is_late else len(built.mappers) - question.mappers,
        "own_parts": [question.parts] if has_other_parts else None,
    }


def _experts(built: Built, destination: Destination) -> dict[str, Any]:
    question = built.questions.get(destination.module)
    # A config that names no expert is asked again, under the names of stacks.
    asked = question.names if question else []
    names = [x for x in asked if re.search(r"\.0\.\w+$", x)]
    return {
        "stored": pattern_of(experts_parent(destination)),
        "names": [re.sub(r"#(\.\w+)$", r"0\1", pattern_of(x)) for x in names],
        "stack_names": [pattern_of(x) for x in asked if x not in names],
        "tried": destination.tried,
        "forms": [
            {"form": form[0], "names": form[1:], "schemes": schemes}
            for form, schemes in destination.loads.items()
            if schemes or form[0] == "split"
        ],
    }


def _mtp_names(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """What its MTP layers ask the config about. `#` counts on from the decoder's last block."""
    counts = dict.fromkeys(["num_nextn_predict_layers", "mtp_num_hidden_layers"], 1)
    sections = {x: config[x] | counts for x in config.keys() & {"text_config"}}
    declared = {"quantization_config": stand_ins.quantization_config(stand_ins.TRIED[0], False)}
    try:
        built = build(folder, {**config, **counts, **sections, **declared}, set(), mtp=True)
    except Exception:  # most families have none
        return []
    asked = (y for x, y in built.questions.items() if isinstance(x, LinearBase | RoutedExperts))
    return sorted({pattern_of(x.names[0]) for x in asked})


def _kv_cache(built_for: Any, names: list[str]) -> dict[str, Any]:
    try:
        return {"kv_scales": _kv_scales(built_for(stand_ins.TRIED[0], set(), True), names)}
    except Exception as error:
        file = traceback.extract_tb(error.__traceback__)[-1].filename
        # An attention kernel's refusal may hold only for the GPU that is pretended.
        return {"kv_refusal" if "/models/" in file else "kv_doubt": in_a_line(error)}


def _kv_scales(built: Built, names: list[str]) -> dict[str, dict[str, str]]:
    """For each stored module that may be attention, what becomes of a scale at each place."""
    owners: dict[str, set[str]] = defaultdict(set)
    for words in (name.split(".") for name in sorted(names)):
        for end in range(2, len(words) - 1):
            if _ATTENTION.search(owner := ".".join(words[:end])):
                owners[owner].add(words[end])
    is_fussy = bool(load(built, []).error)

    def outcome(name: str) -> str:
        loaded = load(built, [(name, torch.ones(1))])
        if any(x.endswith(name[-len("k_scale") :]) for x in loaded.places[name]):
            return "loaded"
        return "error" if loaded.error and not is_fussy else "skipped"

    holders = [x.split(".")[:-1] for x in built.parameters() if x.endswith(".k_scale")]
    inner_paths = dict.fromkeys(".".join(x[-depth:]) for depth in (1, 2) for x in holders)
    found: dict[str, dict[str, str]] = {}
    loaded_with: dict[str, set[str]] = {}
    for owner, children in owners.items():
        # Under one name, another block may have no attention, or attention with more to it.
        if not loaded_with.get(pattern := pattern_of(owner), set()) <= children:
            continue
        row = {kind: outcome(f"{owner}.{kind}") for kind in ("k_scale", "q_scale")}
        for inner in () if row["k_scale"] == "loaded" else inner_paths:
            if outcome(f"{owner}.{inner}.k_scale") == "loaded":
                row |= {x: outcome(f"{owner}.{x}") for x in (f"{inner}.{y}_scale" for y in "kq")}
                break
        if pattern in loaded_with and "loaded" in row.values():
            continue
        found[pattern] = row
        loaded_with |= {pattern: children} if "loaded" in row.values() else {}
    return found
