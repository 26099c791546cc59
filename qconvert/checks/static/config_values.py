"""What a config means, in one spelling, however a release of transformers has written it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from qconvert.checkpoint.json_files import loosely
from qconvert.models.sections import has_vision

SECTIONS = ("text_config", "vision_config")

_ALIASES = {
    **dict.fromkeys(["num_local_experts", "n_routed_experts"], "num_experts"),
    **{f"{x}_token_index": f"{x}_token_id" for x in ("image", "video", "boi", "eoi")},
    "in_chans": "in_channels",
    "_sliding_window_pattern": "sliding_window_pattern",
}
_SAME_ACTIVATION = {
    "swish": "silu",
    **dict.fromkeys(["gelu_new", "gelu_fast"], "gelu_pytorch_tanh"),
}
_SAME_ROPE = {"mrope": "default", "axial": "default", "su": "longrope"}
_ROPE_DEFAULTS = {
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
}
_ROPE_AT_TOP = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# Of training, of the tools, or judged by another check.
_NO_EFFECT = re.compile(
    r"_.*|.*(drop|initializer|init_std|_loss|jitter|_version|_cache|cache_|_name_or_path).*|.*_config"
    r"|(output|return|is_encoder|is_decoder|tie|id2|label2|chunk_size|problem|task|auto_map).*"
    r"|(torch_)?dtype|architectures|pretraining_tp|.*attn_implementation|ep_size|num_labels"
    r"|(bos|eos|pad|sep|unk)_token_id|num_nextn_predict_layers|(num_)?mtp_.*|model_type"
    r"|temperature|top_p|do_sample|repetition_penalty|m(ax|in)_length|num_beams|projection_dim"
)


@dataclass(frozen=True)
class Section:
    """`given` is what the file says, and `values` that with the family's defaults, if known."""

    prefix: str
    kind: str | None
    given: dict[str, Any]
    values: dict[str, Any]


@cache
def family_defaults() -> dict[str, dict[str, Any]]:
    """By model_type. scripts/config_defaults.py takes them from transformers' classes."""
    lines = (files(__package__) / "config_defaults.jsonl").read_text("utf-8").splitlines()
    return {row["model_type"]: row for row in map(json.loads, lines)}


def is_known_family(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in family_defaults()


def read_sections(config: Mapping[str, Any]) -> dict[str, Section]:
    """The decoder's settings, and of a vision model those of its tower and of the whole."""
    kind = str(config.get("model_type"))
    if not has_vision(config) and not config.get("text_config"):
        return {"text_config": _section("", kind, config)}
    sections = {"whole": _section("", kind, config)}
    for key in SECTIONS:
        given = loosely(config, key, dict)
        named, usual = str(given.get("model_type")), family_defaults().get(kind, {}).get(key)
        # Some name the whole model's type, and transformers then takes the usual class.
        inner = usual if usual and named in ("None", kind) else named
        is_flat = key == "text_config" and not given  # as in the first Qwen-VL models
        prefix, content = ("", config) if is_flat else (f"{key}.", given)
        sections[key] = _section(prefix, inner, content)
    return sections


def _section(prefix: str, kind: str, content: Mapping[str, Any]) -> Section:
    defaults = family_defaults().get(kind)
    given = respelled(content)
    values = {f"rope.{key}": value for key, value in _ROPE_DEFAULTS.items()}
    values |= (defaults["values"] if defaults else {}) | given
    longest = values.get("max_position_embeddings")
    if values["rope.rope_type"] == "default":
        values["rope.original_max_position_embeddings"] = None
    else:  # only these types use it
        uses = values["rope.rope_type"] in ("llama3", "yarn", "longrope")
        values.setdefault("rope.original_max_position_embeddings", longest if uses else None)
    if kind == "gemma" and values.get("hidden_act") == "gelu":  # a known slip, which loaders fix
        values["hidden_act"] = "gelu_pytorch_tanh"
    _resolve_windows(values)
    return Section(prefix, kind if defaults else None, given, values)


def respelled(content: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that do not bear on the computation, and with RoPE's under `rope.`."""
    values = {}
    for spelling, value in content.items():
        key = _ALIASES.get(spelling, spelling)
        if not _NO_EFFECT.fullmatch(key) and key not in ("rope_scaling", "rope_parameters"):
            values[key] = _SAME_ACTIVATION.get(value, value) if isinstance(value, str) else value
    at_top = {key: values.pop(key, None) for key in _ROPE_AT_TOP}
    stated = loosely(content, "rope_parameters", dict)
    scaling = loosely(content, "rope_scaling", dict)
    if "full_attention" in stated:  # one set for each kind of layer
        local = loosely(stated, "sliding_attention", dict)
        values |= {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
        stated = loosely(stated, "full_attention", dict) | scaling
    else:
        stated = scaling or stated  # as transformers 5 chooses
    rope = at_top | {key: value for key, value in stated.items() if value is not None}
    older = rope.pop("type", None)
    kind = str(rope.get("rope_type") or older or "default")
    rope["rope_type"] = _SAME_ROPE.get(kind, kind)
    return values | {f"rope.{key}": value for key, value in rope.items() if value is not None}


def _resolve_windows(values: dict[str, Any]) -> None:
    """Newer files list each layer's kind, where older ones give the rule."""
    layers, first = values.get("num_hidden_layers"), values.pop("max_window_layers", None)
    if values.pop("use_sliding_window", None) is False:
        values["sliding_window"] = None
    rules = {
        "sliding_attention": values.pop("sliding_window_pattern", None),
        "linear_attention": values.pop("full_attention_interval", None),
    }
    if values.get("layer_types") or type(layers) is not int or not 0 < layers <= 1024:
        return
    for other, step in rules.items():
        if type(step) is int and step > 0:
            kinds = [other if (at + 1) % step else "full_attention" for at in range(layers)]
            values["layer_types"] = kinds
    if type(first) is int:
        first = first if values.get("sliding_window") else layers
        kinds = ["sliding_attention" if at >= first else "full_attention" for at in range(layers)]
        values["layer_types"] = kinds
