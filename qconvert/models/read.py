"""Tells a model's layout from its config and the names and shapes of its tensors."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from qconvert.checkpoint.header import natural_order
from qconvert.formats.schemes import TensorSpec
from qconvert.models import roles
from qconvert.models.config_limits import EXPERT_COUNTS
from qconvert.models.families import text_section, vision_section
from qconvert.models.layout import TOWER_WIDTH, Layout, Linear, Stack, UnsupportedLayout
from qconvert.models.names import DECODER_PREFIXES, split_block_name, tower_root

MAX_LAYERS = 1024
MAX_EXPERT_LAYERS = 1 << 18  # experts times layers
# Matrices of unknown purpose stay in 16 bits. Past this share of a decoder, that is no default.
_UNKNOWN_SHARE = 0.2

# With any of these, attention has other sizes or projections from layer to layer.
_UNEVEN_ATTENTION = ("attention_k_eq_v", "global_head_dim", "num_kv_shared_layers", "swa_head_dim")
# By the owner of an MLP's linears: the keys that may set its width. The first one present does.
_WIDTH_KEYS = {
    "mlp": ("intermediate_size",),
    "mlp.shared_expert": ("shared_expert_intermediate_size",),
    "mlp.shared_experts": ("moe_intermediate_size",),
    "mlp.experts.E": ("moe_intermediate_size", "intermediate_size"),
    "block_sparse_moe.experts.E": ("intermediate_size",),
}


def read_layout(config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> Layout:
    """Works on original and quantized checkpoints alike. Raises UnsupportedLayout."""
    _refuse_other_kinds(config)
    shapes = _matrices(specs)
    places = {module: split_block_name(module) for module in shapes}
    prefixes = Counter(place.prefix for place in places.values() if place)
    decoder, tower = _decoder(config, prefixes), _tower(config, prefixes)
    stacks = {stack.prefix: stack for stack in (decoder, tower) if stack}

    linears, others = [], {}
    for module, shape in shapes.items():
        place = places[module]
        if place and (stack := stacks.get(place.prefix)) and place.layer < stack.layers:
            path, expert = roles.split_expert(place.path)
            if (role := stack.roles.get(path)) and len(shape) == 2:
                key = width_key(stack, path)
                linears.append(Linear(module, stack, place.layer, path, role, *shape, expert, key))
                continue
        others[module] = shape
    layout = Layout(
        model_type=str(config.get("model_type")),
        decoder=decoder,
        tower=tower,
        experts=_count_experts(decoder),
        widths=_widths(linears),
        linears={linear.name: linear for linear in _in_order(linears)},
        other_matrices={name: others[name] for name in sorted(others, key=natural_order)},
    )
    _refuse_mostly_unknown(layout)
    return layout


@lru_cache(256)
def width_key(stack: Stack, path: str) -> str | None:
    if stack.is_tower:  # Qwen2-VL's tower has no such key, only a ratio
        has_key = path.startswith("mlp.") and "intermediate_size" in stack.settings
        return TOWER_WIDTH if has_key else None
    if stack.roles[path].width != "mlp":
        return None
    keys = _WIDTH_KEYS[path.rpartition(".")[0]]
    return next((key for key in keys if stack.settings.get(key)), keys[0])


def _widths(linears: Iterable[Linear]) -> dict[str, int]:
    stacks = {x.width_key: x.stack for x in linears if x.width_key}
    return {key: _count(stack.settings, key.rpartition(".")[2]) for key, stack in stacks.items()}


def _in_order(linears: list[Linear]) -> list[Linear]:
    tables = (roles.DECODER, roles.MLA_DECODER, roles.TOWER)
    order = {id(table): {path: at for at, path in enumerate(table)} for table in tables}

    def key(x: Linear) -> tuple[bool, int, int, int]:
        expert = -1 if x.expert is None else x.expert
        return x.stack.is_tower, x.layer, expert, order[id(x.stack.roles)][x.path]

    return sorted(linears, key=key)


def _refuse_other_kinds(config: Mapping[str, Any]) -> None:
    if config.get("audio_config") or config.get("thinker_config"):
        raise UnsupportedLayout("it takes audio, on which qconvert can neither calibrate nor test")
    if key := next(filter(text_section(config).get, _UNEVEN_ATTENTION), None):
        raise UnsupportedLayout(f"its attention differs from layer to layer ({key})")
    endings = ["ForCausalLM", *(["ForConditionalGeneration"] * ("vision_config" in config))]
    classes = config.get("architectures")
    if classes and not any(ending in str(classes) for ending in endings):
        raise UnsupportedLayout(f"its architectures are {classes}, not a causal language model")


def _refuse_mostly_unknown(layout: Layout) -> None:
    known = sum(x.rows * x.columns for x in layout.linears.values() if not x.stack.is_tower)
    unknown = {name: math.prod(layout.other_matrices[name]) for name in layout.unknown_matrices()}
    share = sum(unknown.values()) / max(1, known + sum(unknown.values()))
    if share > _UNKNOWN_SHARE:
        raise UnsupportedLayout(
            f"{max(unknown, key=unknown.__getitem__)} is a matrix whose purpose qconvert does not "
            f"know, and such matrices hold {share:.0%} of its blocks' weights"
        )
    if not known:
        raise UnsupportedLayout(f"it has no linear layers under {layout.decoder.prefix}")


def _decoder(config: Mapping[str, Any], prefixes: Counter[str]) -> Stack:
    prefix = max(DECODER_PREFIXES, key=prefixes.__getitem__)
    if not prefixes[prefix]:
        raise UnsupportedLayout(f"it has no tensors under {prefix}, as Llama-like decoders do")
    text = text_section(config)
    heads, kv_key = _count(text, "num_attention_heads"), "num_key_value_heads"
    is_mla = bool(text.get("kv_lora_rank"))
    return Stack(
        prefix=prefix,
        layers=_count(text, "num_hidden_layers", most=MAX_LAYERS),
        hidden=_count(text, "hidden_size"),
        heads=heads,
        kv_heads=_count(text, kv_key) if text.get(kv_key) and not is_mla else heads,
        roles=roles.MLA_DECODER if is_mla else roles.DECODER,
        settings=text,
    )


def _tower(config: Mapping[str, Any], prefixes: Counter[str]) -> Stack | None:
    """None also for a tower that is not understood: its matrices then count among the others."""
    vision = vision_section(config)
    prefix = next((name for name, _ in prefixes.most_common() if tower_root(name)), None)
    choices = (
        ("depth", "num_hidden_layers"),
        ("embed_dim", "hidden_size"),
        ("num_heads", "num_attention_heads"),
    )
    keys = [key for pair in choices if (key := next(filter(vision.get, pair), None))]
    if prefix is None or len(keys) < len(choices):
        return None
    layers = _count(vision, keys[0], most=MAX_LAYERS)
    hidden, heads = _count(vision, keys[1]), _count(vision, keys[2])
    return Stack(prefix, layers, hidden, heads, heads, roles.TOWER, vision)


def _count_experts(decoder: Stack) -> int:
    key = next(filter(decoder.settings.get, EXPERT_COUNTS), None)
    return _count(decoder.settings, key, MAX_EXPERT_LAYERS // decoder.layers) if key else 0


def _count(config: Mapping[str, Any], key: str, most: int | None = None) -> int:
    value = config.get(key)
    if type(value) is not int or value < 1:
        raise UnsupportedLayout(
            f"{key} in its config is {value!r:.60}, not a positive whole number"
        )
    if most and value > most:
        raise UnsupportedLayout(f"{key} in its config is {value}, and the limit is {most}")
    return value


def _matrices(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[int, ...]]:
    """Each module that holds a matrix, with the shape that the matrix stands for."""
    shapes = {}
    for name, spec in specs.items():
        if len(spec.shape) < 2:
            continue
        module, _, suffix = name.rpartition(".")
        if suffix == "weight_packed":
            shapes[module] = (*spec.shape[:-1], spec.shape[-1] * 2)
        elif suffix == "weight" and not module.endswith("norm"):
            shapes[module] = spec.shape
        elif len(spec.shape) == 3 and module.endswith("experts"):  # in a form that was not split
            shapes[name] = spec.shape
    return shapes
