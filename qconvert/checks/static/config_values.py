"""What a config means, in one spelling, however a release of transformers has written it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.read import Checkpoint
from qconvert.models.blueprint import Blueprint, Settings
from qconvert.models.lookup import find_blueprint
from qconvert.models.sections import DRAFT_LAYERS

_DECODERS = (
    "text_config.",
    "decoder_config.",
    "llm_config.",
    "language_config.",
    f"{DRAFT_LAYERS}.",
)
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
# Older files give a rule, from which transformers lists each layer's kind.
_LAYER_RULES = ("max_window_layers", "sliding_window_pattern", "full_attention_interval")
_ROPE_AT_TOP = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# Of training, of the tools, or judged by another check.
_NO_EFFECT = re.compile(
    r"_.*|.*(drop|initializer|init_std|_loss|jitter|_version|_cache|cache_|_name_or_path).*|.*_config"
    r"|(output|return|is_encoder|is_decoder|tie|id2|label2|chunk_size|problem|task|auto_map).*"
    r"|(torch_)?dtype|architectures|pretraining_tp|.*attn_implementation|ep_size|num_labels"
    r"|(bos|eos|pad|sep|unk)_token_id|num_nextn_predict_layers|(num_)?mtp_.*|model_type"
    r"|temperature|top_p|do_sample|repetition_penalty|m(ax|in)_length|num_beams|projection_dim"
    r"|.*suppress_tokens|forced_.*|summary_.*|gradient_checkpointing"
    r"|init_.*|mask_(time|feature)_.*"
)


@dataclass(frozen=True)
class Section:
    """`given` is what the file says, and `values` what transformers makes of it.

    Without `settings`, the model could not be built, and the two are alike. `widths` are the
    values of the keys that padding may raise.
    """

    prefix: str
    given: dict[str, Any]
    values: dict[str, Any]
    settings: Settings | None
    widths: dict[str, int]

    @property
    def kind(self) -> str | None:
        return self.settings.values.get("model_type") if self.settings else None

    def get(self, key: str, is_stated: bool = False) -> Any:
        """By the usual name, such as `num_hidden_layers` for GPT-2's `n_layer`."""
        values, aliases = (
            self.given if is_stated else self.values,
            self.settings and self.settings.aliases,
        )
        return values.get(key, values.get((aliases or {}).get(key, key)))


def read_sections(checkpoint: Checkpoint, as_stated: bool = False) -> dict[str, Section]:
    """By their paths. The decoder's is `text_config`, and the top of a nested config `whole`."""
    found = None if as_stated else find_blueprint(checkpoint)
    given = dict(_nested(checkpoint.config, ""))
    read, widths = (found.settings, found.widths) if isinstance(found, Blueprint) else ({}, {})
    prefixes = list(read or given)
    decoder = min((x for x in prefixes if x.endswith(_DECODERS)), key=_talks, default="")
    sections = {}
    for prefix in prefixes:
        # The first Qwen-VL models keep the decoder's keys at the top.
        stated = "" if prefix == decoder and prefix not in given else prefix
        content, settings = given.get(stated, {}), read.get(prefix)
        own = {k.rpartition(".")[2]: x for k, x in widths.items() if _owner(k, decoder) == prefix}
        values = _completed(settings.values if settings else content)
        name = "text_config" if prefix == decoder else prefix.removesuffix(".") or "whole"
        sections[name] = Section(stated, respelled(content), values, settings, own)
    return sections


def _talks(prefix: str) -> bool:
    """An omni model has a second decoder, for speech."""
    return "talker" in prefix


def _owner(key: str, decoder: str) -> str:
    return key[: key.rfind(".") + 1] or decoder


def _nested(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield prefix, section
    for key, value in section.items():
        is_section = key.endswith("_config") and not key.startswith(("quant", "compression"))
        if is_section and isinstance(value, dict) and value:
            yield from _nested(value, f"{prefix}{key}.")


def _completed(content: Mapping[str, Any]) -> dict[str, Any]:
    values = {f"rope.{key}": value for key, value in _ROPE_DEFAULTS.items()} | respelled(content)
    if values["rope.rope_type"] == "default":
        values["rope.original_max_position_embeddings"] = None
    else:  # only these types use it
        uses = values["rope.rope_type"] in ("llama3", "yarn", "longrope")
        longest = values.get("max_position_embeddings") if uses else None
        values.setdefault("rope.original_max_position_embeddings", longest)
    if content.get("model_type") == "gemma" and values.get("hidden_act") == "gelu":
        values["hidden_act"] = "gelu_pytorch_tanh"  # a known slip, which loaders fix
    if values.pop("use_sliding_window", None) is False:
        values["sliding_window"] = values["max_window_layers"] = None
    for rule in _LAYER_RULES if values.get("layer_types") else ():
        values.pop(rule, None)
    return values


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
