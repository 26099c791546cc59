"""Gives a built model one tensor at a time, and sees what becomes of it."""

import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qconvert.servers.loaders import names as keys
from qconvert.servers.loaders.names import Fate
from qconvert.servers.vllm.architectures.names import pattern_of, without_wrappers

from .servers import DIALECTS, Server, TransformersLayer, is_a
from .stand_ins import ANYTHING, Config, Module, Tensor
from .tiny import Tiny

_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.*)")
_ERRORS: dict[type, Fate] = {
    KeyError: Fate.KEY_ERROR,
    ValueError: Fate.VALUE_ERROR,
    AssertionError: Fate.ASSERTION,
}
_OF_A_STAND_IN = re.compile(r"Anything|Having|Tensor|Config|Classes|stand_ins|unpack|empty seq")
_TIED_WITH_MTP = {"tie_word_embeddings": True, **dict.fromkeys(keys.MTP_COUNTS, 1)}
_KINDS_OF_LAYER = ("layer_types", "layers_block_type")


class NotRun(Exception):
    """Why nothing is known of a class."""


@dataclass(frozen=True)
class Outcome:
    written: list[str]
    error: BaseException | None


class Loader:
    """Some loaders end by asking for what is missing, which is no fault of the tensor tried."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.parameters = dict(model.named_parameters())
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.usual = {_origin(self.load().error)}

    def load(self, *names: str, value: float = 0.5) -> Outcome:
        tensors, error = [Tensor() for _ in names], None
        for tensor in tensors:
            tensor.value = value
        try:
            self.model.load_weights(iter(zip(names, tensors, strict=True)))
        except Exception as raised:
            error = raised
        written = [name for name, x in self.parameters.items() if x.is_written]
        for name in written:
            self.parameters[name].is_written = False
        return Outcome(written, error)

    def place(self, matrix: str) -> str | None:
        """The module that takes its weight."""
        outcome = self.load(f"{matrix}.weight")
        if len(outcome.written) != 1:
            return None
        self.usual.add(_origin(outcome.error))
        return outcome.written[0].rpartition(".")[0]

    def fate(self, name: str, parameter: str = "", beside: Sequence[str] = ()) -> Fate:
        """It counts as loaded if it reaches a parameter whose name ends in `parameter`."""
        if beside:
            self.usual.add(_origin(self.load(*beside).error))
        outcome = self.load(*beside, name)
        if outcome.error and _origin(outcome.error) not in self.usual:
            if not _is_meant(outcome.error):
                return Fate.UNKNOWN
            is_by_value = _origin(self.load(*beside, name, value=1.0).error) in self.usual
            return Fate.UNLESS_ONE if is_by_value else _ERRORS.get(type(outcome.error), Fate.ERROR)
        if not outcome.written:
            return Fate.DROPPED
        return Fate.LOADED if all(x.endswith(parameter) for x in outcome.written) else Fate.UNKNOWN


def _origin(error: BaseException | None) -> object:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__) if error else [(None, 0)]
    return type(error), frame and frame.f_code.co_filename, line


def _is_meant(error: BaseException) -> bool:
    """Whether the real server would raise it too. A bare assertion may be about a shape."""
    return bool(str(error)) and not _OF_A_STAND_IN.search(str(error))


def _why(error: BaseException) -> str:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return f"{type(error).__name__} in {frame.f_code.co_name}"


def observe(server: Server, cls: Any, architecture: str, tiny: Tiny | None) -> dict[str, Any]:
    """A class's row. With no tiny model, tensors are taken to be stored under its own names."""
    values = dict(tiny.config) if tiny else {**Config.SMALL, "model_type": ""}
    values = _with(values | {"architectures": [architecture]}, _TIED_WITH_MTP)
    row = _tried(server, cls, values, tiny)
    if "attention" not in row and (older := _in_older_words(values)) != values:
        again = _tried(server, cls, older, tiny)
        return again if "attention" in again else row
    return row


def _in_older_words(values: Mapping[str, Any]) -> dict[str, Any]:
    """A hybrid with attention in every layer, as the configs of transformers 4 would say it."""
    if section := values.get("text_config"):
        return {**values, "text_config": _in_older_words(section)}
    if not (count := max(len(values.get(key) or ()) for key in _KINDS_OF_LAYER)):
        return dict(values)
    kinds = dict.fromkeys(_KINDS_OF_LAYER, ["attention"] * count)
    return {**values, **kinds, "hybrid_override_pattern": "*" * count, "num_hidden_layers": count}


def _tried(server: Server, cls: Any, values: dict[str, Any], tiny: Tiny | None) -> dict[str, Any]:
    try:
        return _observed(server, cls, values, tiny)
    except NotRun as error:
        return {"unknown": str(error)}
    except Exception as error:
        return {"unknown": _why(error)}


def _with(values: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    section = values.get("text_config")
    return {**values, **more, **({"text_config": section | more} if section else {})}


def _observed(
    server: Server, cls: Any, values: dict[str, Any], tiny: Tiny | None
) -> dict[str, Any]:
    first, *others = DIALECTS
    loader = Loader(server.build(cls, values, first))
    stored = tiny.matrices if tiny else _own_matrices(loader.model)
    roots, places = _find_roots(
        loader, stored, is_multimodal="text_config" in values or "vision_config" in values
    )
    if not places:
        raise NotRun("its loader placed no weight")
    attention = _find_attention(loader.model, places)
    row: dict[str, Any] = {"decoder": server.inner, "roots": roots if tiny else None}
    if tiny:
        row["plain"] = _plain(loader, places)
        row["others"] = _others(loader, next(iter(attention.values()), None), tiny, values)
    fates: dict[str, dict[str, str]] = {x: {} for x in attention}
    for dialect in (first, *others, None) if attention else ():
        if dialect != first:
            loader = Loader(server.build(cls, values, dialect))
        if dialect == "modelopt":
            row["tie_fails"] = any(map(_is_from_tying, server.importer.failures))
        for key, (owner, matrix, layer) in attention.items():
            if loader.place(matrix) and _is_built(server, loader.modules[layer]):
                tried = keys.spellings_in(dialect or keys.UNQUANTIZED)
                found = (loader.fate(f"{owner}.{x}", keys.parameter_of(x)) for x in tried)
                fates[key][dialect or keys.UNQUANTIZED] = "".join(found)
    return {key: x for key, x in (row | {"attention": fates}).items() if x}


def _own_matrices(model: Module) -> list[str]:
    found: dict[str, str] = {}
    for path, module in model.named_modules():
        if is_a(module, "RowParallelLinear"):
            found.setdefault(pattern_of(path), path)
    return list(found.values())


def _find_roots(
    loader: Loader, stored: Sequence[str], is_multimodal: bool
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The prefixes under which each run of blocks loads, and where each matrix lands under one."""
    runs: dict[str, list[str]] = {}
    for found in filter(None, map(_BLOCK.fullmatch, stored)):
        if ".experts." not in f".{found[3]}":
            runs.setdefault(found[1], []).append(f"{found[2]}.{found[3]}")
    roots, places = {}, {}
    for root, paths in runs.items():
        # Nothing is fused into a layer's last matrix, so it is the likeliest to be placed.
        sample = max(paths, key=lambda x: (x.endswith(".o_proj"), x.endswith(".out_proj")))
        sample = next((x for x in (sample, *paths) if loader.place(f"{root}.{x}")), sample)
        taken = [root] if loader.place(f"{root}.{sample}") else []
        if is_multimodal or not taken:
            others = (x for x in keys.nestings(root) if x != root)
            taken += [x for x in others if loader.place(f"{x}.{sample}")]
        if taken and is_multimodal:
            roots[without_wrappers(root)] = sorted(taken)
        for name in (f"{x}.{path}" for x in taken[:1] for path in paths):
            if place := loader.place(name):
                places[name] = place
    return roots, places


def _find_attention(model: Module, places: Mapping[str, str]) -> dict[str, tuple[str, str, str]]:
    """By its name in a block: a stored attention module, a matrix of it, and the server's layer."""
    found = {}
    layers = [x for x, module in model.named_modules() if _has_cache(module)]
    for matrix, place in places.items():
        owner, beside = matrix.rpartition(".")[0], place.rpartition(".")[0]
        key = keys.in_block(owner)
        if layer := next((x for x in layers if f"{x}.".startswith(f"{beside}.")), None):
            found[key] = owner, matrix, layer
        elif "attention_instances" in vars(model) and re.search(r"att\w*$", key):
            found[key] = owner, matrix, ""  # the Transformers backend kept them outside the model
    return {key: x for key, x in found.items() if key}


def _has_cache(module: Module) -> bool:
    is_layer = is_a(module, "RadixAttention", "AttentionLayerBase") or "_k_scale" in vars(module)
    is_other = is_a(module, "EncoderOnlyAttention", "MambaBase", "CrossAttention")
    return is_layer and not is_other and ("_k_scale" in vars(module) or "k_scale" in vars(module))


def _is_built(server: Server, layer: Module) -> bool:
    """False if a stand-in may be why it has no scales."""
    if vars(layer).get("quant_config") is ANYTHING:
        return False
    method = server.kv_methods.get(layer)
    has_scales = "k_scale" in layer._parameters
    return has_scales or (method is not ANYTHING and not is_a(method, "BaseKVCacheMethod"))


def _plain(loader: Loader, places: Mapping[str, str]) -> list[str]:
    """The stored matrices whose layers did not ask the quantization config."""
    modules = {name: loader.modules[place] for name, place in places.items()}
    if not any("weight_scale" in vars(x) for x in modules.values()):
        return []  # a stand-in may have taken the config's place
    known = {name: x for name, x in modules.items() if not isinstance(x, TransformersLayer)}
    plain = (name for name, x in known.items() if "weight_scale" not in vars(x))
    return sorted(set(map(keys.core_of, plain)))


def _others(
    loader: Loader, attention: tuple[str, str, str] | None, tiny: Tiny, values: Mapping[str, Any]
) -> dict[str, Fate]:
    """The tensors that stop the loader, of those that some checkpoints have to spare."""
    if not (attention and (block := _BLOCK.fullmatch(attention[0]))):
        return {}
    fates = {}
    if layers := (values.get("text_config") or values).get("num_hidden_layers"):
        fates[keys.NEXT_BLOCK] = loader.fate(f"{block[1]}.{layers}.eh_proj.weight")
    fates[keys.MTP] = loader.fate("mtp.fc.weight")
    if block[1] == "model.layers" and "model.embed_tokens" in tiny.matrices:
        # Some releases refuse a head that comes without the table that it is tied to.
        fates[keys.TIED_HEAD] = loader.fate("lm_head.weight", "", ["model.embed_tokens.weight"])
    return {key: fate for key, fate in fates.items() if fate.is_fatal}


def _is_from_tying(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    is_raised = isinstance(error, NotImplementedError)
    return is_raised and any(x.f_code.co_name == "tie_weights" for x, _ in frames)
