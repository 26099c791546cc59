"""What one of vLLM's classes does with each tensor of a tiny model, in 16 bits and quantized."""

import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear

from qconvert.servers.vllm.architectures.names import (
    is_same_but_for_wrappers,
    pattern_of,
    without_wrappers,
)
from vllm_models import stand_ins
from vllm_models.attributes import mapper_rules
from vllm_models.build import Built, build, in_a_line, load

_USUAL_LEAVES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_NESTINGS = ("", "model.", "language_model.", "language_model.model.", "model.language_model.")
_MATCHED = ("Linear", "RoutedExperts")
_ATTENTION = re.compile(r"\.\d+\.(\w+\.)*\w*(attn|attention|mixer)(\.\d+|\.self)?$")
_EXPERT_NUMBER = re.compile(r"\.\d+\.\w+\.(weight|bias)$")


@dataclass
class Destination:
    """One module of vLLM's, the tensors that fill it, and its parameters once they have."""

    name: str
    module: Any
    tensors: dict[str, Tensor] = field(default_factory=dict)
    expected: dict[str, Tensor] = field(default_factory=dict)
    # For each form in which its matrices may be stored, the schemes that then load rightly.
    loads: dict[tuple[str, ...], list[str]] = field(default_factory=lambda: defaultdict(list))
    tried: list[str] = field(default_factory=list)
    apart: dict[str, str] = field(default_factory=dict)

    @property
    def is_experts(self) -> bool:
        return isinstance(self.module, RoutedExperts)

    @property
    def matrices(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.tensors.items() if _is_matrix(name, x)}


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
    stored, blocks = _stored(folder)
    tensors, places, unknown = _placed(built, stored)
    if not any(isinstance(built.owner(x), RoutedExperts) for y in places.values() for x in y):
        own = _own_stacks(built)
        tensors, places = tensors | own, places | load(built, own.items()).places
    destinations = _destinations(built, tensors, places)
    notes = []
    for scheme in stand_ins.TRIED:
        fitting = [x for x in destinations if _fits(x, scheme)]
        notes += _try_scheme(built, fitting, scheme, built_for)
    parameters = built.parameters()
    wide = (x for x in tensors if any(parameters[y].dtype == torch.float32 for y in places[x]))
    mapper = getattr(built.model, "hf_to_vllm_mapper", None)
    return {
        "renames": mapper_rules(mapper),
        "config_renames": [mapper_rules(x) for x in built.mappers],
        "fusions": built.config.quant_config.packed_modules_mapping,
        "modules": _modules(built, destinations, tensors, places, blocks),
        "experts": [_experts(built, x) for x in destinations if x.is_experts],
        **_kv_cache(built_for, [x for x in tensors if places[x]]),
        "mtp_names": _mtp_names(folder, config),
        "float32": sorted({pattern_of(x) for x in wide}),
        "saved_roots": sorted(unknown),
        "refused_roots": sorted({*unknown, *_refused_roots(built, destinations)}),
        "notes": notes,
    }


def _is_matrix(name: str, tensor: Tensor) -> bool:
    return tensor.ndim > 1 and not name.endswith("bias")


def _stored(folder: Path) -> tuple[dict[str, Tensor], Mapping[str, int]]:
    """Random tensors, for the first block of each kind and for all that is outside the blocks.

    With them, the number of blocks under each root.
    """
    shapes: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                found = re.match(r".*?\.\d+\.", name)
                shapes[found[0] if found else ""][name] = shard.get_slice(name).get_shape()
    seen, tensors = set[str](), dict[str, Tensor]()
    for block in sorted(shapes):
        if not (patterns := set(map(pattern_of, shapes[block]))) <= seen:
            seen |= patterns
            tensors |= {name: stand_ins.signs(shape) for name, shape in shapes[block].items()}
    return tensors, Counter(block.rsplit(".", 2)[0] for block in shapes)


def _placed(
    built: Built, stored: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, dict[str, int]], set[str]]:
    """The tensors under names that the loader takes, where each lands, and the names it refuses.

    transformers saves some families under other wrappers than their makers did.
    """
    for parameter in built.model.parameters():
        parameter.data.zero_()
    whole = load(built, stored.items())
    tensors, places, unknown = {}, {}, set()
    for name, tensor in stored.items():
        if whole.places[name] or not whole.error:
            tensors[name], places[name] = tensor, whole.places[name]
            continue
        tries = [(spelling, tensor) for spelling in (name, *_other_spellings(built, name))]
        for spelling, value in [*tries, (name, tensor.mT)] if tensor.ndim == 3 else tries:
            alone = load(built, [(spelling, value)])
            if spelling == name and not (alone.error or alone.places[name]):
                break  # it is passed over
            if alone.places[spelling]:
                tensors[spelling], places[spelling] = value, alone.places[spelling]
                if spelling != name and ".#." in pattern_of(name):
                    unknown.add(pattern_of(name).partition(".#.")[0])
                break
    return tensors, places, unknown


def _own_stacks(built: Built) -> dict[str, Tensor]:
    """One layer's experts under vLLM's own names, for a loader that took none of those stored."""
    stacks = [x for x in built.parameters().items() if x[0].endswith((".w13_weight", ".w2_weight"))]
    return {x.replace(".routed_experts", ""): stand_ins.signs(y.shape) for x, y in stacks[:2]}


def _other_spellings(built: Built, name: str) -> Iterator[str]:
    found = re.match(r"(.*?)(\.\d+\..*)", name) or re.match(r"(.*)(\..*)", name)
    if found:
        owners = (x for x, _ in built.model.named_modules())
        for owner in (x for x in owners if is_same_but_for_wrappers(x, found[1])):
            yield from (f"{parent}{owner}{found[2]}" for parent in ("", "model."))
    yield f"thinker.{name}"


def _refused_roots(built: Built, destinations: list[Destination]) -> Iterator[str]:
    """The other ways to nest each run of blocks, under which its tensors do not arrive."""
    firsts: dict[str, tuple[str, Tensor]] = {}
    for name, tensor in (pair for x in destinations for pair in x.matrices.items()):
        found = re.match(r"(.*?)(\.\d+\..*)", name)
        if found and found[1] not in firsts and load(built, [(name, tensor)]).places[name]:
            firsts[found[1]] = found[2], tensor
    for root, (rest, tensor) in firsts.items():
        first, _, inner = (core := without_wrappers(root)).partition(".")
        cores = (core, f"{first}.vision_model.{inner}", inner) if inner else (core,)
        for other in sorted({x + y for x, y in product(_NESTINGS, cores)} - firsts.keys()):
            if not load(built, [(other + rest, tensor)]).places[other + rest]:
                yield other


def _destinations(
    built: Built, tensors: Mapping[str, Tensor], places: Mapping[str, Mapping[str, int]]
) -> list[Destination]:
    found: dict[str, Destination] = {}
    for name in sorted(tensors, key=lambda x: min(places[x].values(), default=0)):
        for parameter in places[name]:
            owner, module = parameter.rpartition(".")[0], built.owner(parameter)
            if isinstance(module, LinearBase | RoutedExperts):
                found.setdefault(owner, Destination(owner, module)).tensors[name] = tensors[name]
    kinds: dict[tuple[str, ...], Destination] = {}
    for each in found.values():
        each.expected = {x: y.detach().float() for x, y in each.module.named_parameters()}
        key = (pattern_of(each.name), *sorted(set(map(pattern_of, each.tensors))))
        kinds.setdefault(key, each)
    return [x for x in kinds.values() if x.matrices]


def _fits(destination: Destination, scheme: str) -> bool:
    matrices = destination.matrices.values()
    if destination.is_experts:
        return not any(size % stand_ins.BLOCK for x in matrices for size in x.shape[-2:])
    module = destination.module
    rows = getattr(module, "output_sizes", [module.output_size])
    return all(x.ndim == 2 for x in matrices) and stand_ins.fits(scheme, rows, module.input_size)


def _try_scheme(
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
        return [note for half in halves for note in _try_scheme(plain, half, scheme, built_for)]
    notes = []
    for destination in destinations:
        _set_apart(destination, plain, built)
        destination.tried.append(scheme)
        faults = []
        for form, tensors in _forms(destination, scheme):
            faults.append(_misloaded(built, destination, tensors, scheme))
            destination.loads[form] += [] if faults[-1] else [scheme]
        if all(faults) and _asked(plain, destination.module, "")["asks"] in _MATCHED:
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
    parent = _experts_parent(destination)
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


def _experts_parent(destination: Destination) -> str:
    name = next(iter(destination.matrices))
    if _EXPERT_NUMBER.search(name) and destination.tensors[name].ndim == 2:
        return _EXPERT_NUMBER.sub("", name)
    return name.removesuffix(".weight").rpartition(".")[0]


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
    names = question.names if question else []
    return {
        "stored": pattern_of(_experts_parent(destination)),
        "names": [re.sub(r"#(\.\w+)$", r"0\1", pattern_of(x)) for x in names],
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
