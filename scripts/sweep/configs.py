"""A type's default config, made small without losing any kind of layer."""

import copy
import dataclasses
import re
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from .entries import FACTS, Entry, merged

Settings = dict[str, Any]

# Whole blocks of 128, and all different, so that a matrix taken the wrong way round does not fit.
WIDTH, EXPERT_WIDTH, MLP_WIDTH = 256, 384, 512
VOCABULARY = 2304
LEAST_LAYERS = 2  # the time that `verify` takes grows with the layers
PATCHES_ALONG_IMAGE = 8
AUDIO_SECONDS = 4  # that an encoder like Whisper's takes at once

_WIDTH_KEYS = ("embed_dim", "hidden_size", "hidden_dim", "d_model", "n_embd")
_HEADS_KEY = re.compile(r"((conf_)?num|(en|de)coder)_attention_heads|num_heads|n_head")
_DEPTH_KEY = re.compile(r"((conf_)?num_hidden|num|n|(en|de)coder)_layers|n_layer|depth")

# The first pattern that matches a key's whole name gives its value.
_EXACTLY = {
    r"(moe|shared|shared_expert|moe_shared_expert)_intermediate_size": EXPERT_WIDTH,
    r"expert_ffn_hidden_size|share_expert_dim": EXPERT_WIDTH,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim)": MLP_WIDTH,
    r"((out|text|vision|encoder|projector|moe)_)?hidden_size|hidden_dim|d_model|n_embd": WIDTH,
    r"(vision_|projector_)?output_dim|projector_input_dim|output_proj_dims": WIDTH,
    r"projection_(dim|size)|(word_embed_proj|ple_embed)_dim|prediction_head_size": WIDTH,
    r"vocab_size(_per_layer_input)?": VOCABULARY,
}
_AT_MOST = {
    r"embed_dim|[qo]_lora_rank|position_embedding_size": WIDTH,
    r"kv_lora_rank|router_hidden_size": 128,
    r"hidden_size_per_layer_input|hc_lowrank": 32,
    r"downsample_hidden_size|subsampling_conv_channels": 32,
    r"ngram_vocab_size_base": 512,
    r"max_source_positions": 50 * AUDIO_SECONDS,
    r"(num|num_local|n_routed|moe_num)_experts": 4,
    r"num_experts_per_tok(en)?|moe_(top)?k|zero_expert_num": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"index_n_heads|linear_num(_key)?_heads|[no]_groups": 2,
    r"linear_num_value_heads": 4,
    r"mamba_n(um)?_heads": 8,
    r"(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size": 32,
    # Shorter than the samples, so that a lost mask or a lost choice of tokens shows.
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 16,
    r"index_topk": 32,
    r"index_block_size": 16,
    r"index_topk_blocks": 2,
}


def tiny_config(entry: Entry) -> PreTrainedConfig:
    sections = FACTS["sections"].get(entry.model_type, {})
    added = {key: AutoConfig.for_model(model_type) for key, model_type in sections.items()}
    return _shrunk(entry.model_class.config_class(**added), {})


def _shrunk(default: PreTrainedConfig, from_parent: Settings) -> PreTrainedConfig:
    """Only declared fields are passed on, so the class works out the rest from the new sizes."""
    declared = {field.name for field in dataclasses.fields(default)}
    declared |= {default.attribute_map.get(name, name) for name in declared}
    old = {key: value for key, value in vars(default).items() if key in declared}
    facts = copy.deepcopy(merged(FACTS["config"].get(default.model_type, {}), from_parent))
    new = {key: _resized(key, value) for key, value in old.items()}
    listed = [len(x) for key, x in facts.items() if re.search(r"_types?$", key)]
    new |= _heads(old) | _layers(new, max([LEAST_LAYERS, *listed])) | _image(old)
    for key, value in old.items():
        if isinstance(value, PreTrainedConfig):
            new[key] = _shrunk(value, facts.pop(key, {}))
    return type(default)(**merged(new, facts))


def _resized(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_resized(key, item) for item in value]
    if key == "initializer_range" and value:
        return 0.02
    if type(value) is not int or value <= 0:
        return value
    if re.search(r"_token_(id|index)$", key):
        return 0  # within the vocabulary, until the tokenizer gives it its own
    exact = (size for pattern, size in _EXACTLY.items() if re.fullmatch(pattern, key))
    limits = (size for pattern, size in _AT_MOST.items() if re.fullmatch(pattern, key))
    return next(exact, min([value, *limits]))


def _heads(old: Settings) -> Settings:
    """Fewer heads of the same size where possible, because RoPE's sections add up to that size."""
    counts = {key: x for key, x in old.items() if _HEADS_KEY.fullmatch(key) and x}
    width = next((old[key] for key in _WIDTH_KEYS if old.get(key, 0) >= 64), None)
    if not counts or not width:
        return {}
    before = max(counts.values())
    size = old.get("head_dim") or width // before
    new: Settings = {}
    if "kv_lora_rank" in old or (size > 128 and old.get("head_dim")):
        count = 2
    elif size in (64, 128):
        count = WIDTH // size if size * before == width else 4
    else:
        count = 4
        new = {"head_dim": WIDTH // count} if old.get("head_dim") else {}
    for key, value in old.items():
        if key in counts or re.fullmatch(r"(swa_num|num_sliding)_attention_heads", key):
            new[key] = count
        elif value and re.fullmatch(r"(swa_)?num_(key_value|kv)_heads", key):
            new[key] = count if value == before else min(value, count // 2)
    return new


def _layers(settings: Settings, depth: int) -> Settings:
    """The first layer of each kind, filled up to `depth` with the last layer and the earliest."""
    counts = {key: x for key, x in settings.items() if _DEPTH_KEY.fullmatch(key) and x}
    if not counts:
        return {}
    layers = range(max(counts.values()))
    lists = {key: x for key, x in settings.items() if isinstance(x, list | tuple) and x}
    chosen = {key: x for key, x in lists.items() if _lists_layers(key, x)}
    each = {key: x for key, x in lists.items() if len(x) == len(layers) > 4 and key not in chosen}
    first_of_kind: dict[str, int] = {}
    for layer in layers:
        kind = [x[layer] for x in each.values()], [layer in x for x in chosen.values()]
        first_of_kind.setdefault(repr(kind), layer)
    wanted = dict.fromkeys([*first_of_kind.values(), layers[-1], *layers])
    kept = sorted(list(wanted)[: max(depth, len(first_of_kind))])
    new: Settings = dict.fromkeys(counts, len(kept))
    new |= {key: [x[layer] for layer in kept] for key, x in each.items()}
    new |= {key: [kept.index(n) for n in x if n in kept] for key, x in chosen.items()}
    if "moe_layer_end_index" in settings:
        new["moe_layer_end_index"] = len(kept) - 1
    return new


def _lists_layers(key: str, value: Any) -> bool:
    """Whether it holds layers' numbers, as `moe_layers` does, and not a value for each layer."""
    return bool(re.search(r"_(layers|idxs|indexes)$", key)) and len(set(value)) == len(value)


def _image(old: Settings) -> Settings:
    if old.get("image_grid_pinpoints"):
        side = PATCHES_ALONG_IMAGE * _first(old["vision_config"].patch_size)
        return {"image_grid_pinpoints": [[side, side], [side, 2 * side], [2 * side, side]]}
    if not (old.get("image_size") and old.get("patch_size")):
        return {}
    side = PATCHES_ALONG_IMAGE * _first(old["patch_size"])
    return {"image_size": side if isinstance(old["image_size"], int) else [side, side]}


def _first(size: Any) -> int:
    return size if isinstance(size, int) else size[0]


def sections_of(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """It and all the configs within it, the outer ones first."""
    inner = (x for x in vars(config).values() if isinstance(x, PreTrainedConfig))
    return [config, *(section for x in inner for section in sections_of(x))]


def value_of(config: PreTrainedConfig, key: str, within: str = "") -> Any:
    """The first value of `key`, in the whole config or in its section named `within`."""
    if within:
        config = value_of(config, within)
    found = (vars(x).get(key) for x in sections_of(config)) if config else ()
    return next((x for x in found if x is not None), None)


def patch_and_image_side(config: PreTrainedConfig) -> tuple[int, int]:
    patch = _first(value_of(config, "patch_size", "vision_config") or 16)
    side = value_of(config, "image_size", "vision_config") or PATCHES_ALONG_IMAGE * patch
    return patch, _first(side)
