"""The terms of the table of loaders, which its generator shares."""

import re
from enum import StrEnum
from itertools import product
from typing import NamedTuple

from qconvert.servers.vllm.architectures.names import pattern_of, without_wrappers


class Fate(StrEnum):
    """What a loader does with a tensor. The table has a letter for each spelling."""

    LOADED = "L"
    DROPPED = "."
    KEY_ERROR = "K"
    VALUE_ERROR = "V"
    ASSERTION = "A"
    ERROR = "E"
    UNLESS_ONE = "1"  # dropped if its value is 1.0, and otherwise an assertion fails
    UNKNOWN = "?"

    @property
    def is_fatal(self) -> bool:
        return self not in (Fate.LOADED, Fate.DROPPED, Fate.UNKNOWN)


COMPRESSED_TENSORS, MODELOPT, UNQUANTIZED = "compressed-tensors", "modelopt", "none"
# Within an attention module. One for values that is not here fares as the one for keys.
_SCALES = ("q_scale", "k_scale", "v_scale", "k_proj.k_scale", "v_proj.v_scale", "kv_scale")
_INNER = ("attn.q_scale", "attn.k_scale", "qkv_proj.k_scale")
_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "masked_bias", "bias")
SPELLINGS = {
    COMPRESSED_TENSORS: (*_SCALES, *_INNER, "q_zero_point", "k_zero_point", *_BUFFERS),
    "fp8": (
        *(*_SCALES, *_INNER, "prob_scale", "q.scale", "k_cache.scale"),
        *("q_proj.output_scale", "k_proj.output_scale", "prob_output_scale"),
    ),
    "modelopt": (*_SCALES, *_INNER, "q_proj.q_scale", "k_proj.k_bias"),
    UNQUANTIZED: ("q_scale", "k_scale"),
}

MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
TIED_HEAD, MTP, NEXT_BLOCK = "tied head", "mtp", "next block"

_IN_BLOCK = re.compile(r".*?\.\d+\.(.*)")
_NESTINGS = ("", "model.", "language_model.", "language_model.model.", "model.language_model.")


class Spare(NamedTuple):
    """A stored tensor that the model itself has no place for.

    `spelling` is its name within `attention`, or else one of TIED_HEAD, MTP and NEXT_BLOCK.
    """

    name: str
    spelling: str
    attention: str = ""
    is_passed_over: bool = False  # by transformers, whose list the stand-ins lacked


class Tensors(NamedTuple):
    """What a loader is given, with one tensor standing for all of its kind.

    `attention` names the modules with a cache, as in their blocks. A plan has no `spare` tensors
    yet: its KV scales will be named as the release wants them.
    """

    architectures: tuple[str, ...] = ()
    decoder: str = ""  # its model type, if it has a section of the config to itself
    attention: tuple[str, ...] = ("self_attn",)
    spare: tuple[Spare, ...] | None = None
    quantized: tuple[str, ...] = ()


def spellings_in(dialect: str) -> tuple[str, ...]:
    return SPELLINGS.get(dialect, ())


def kind_of(spelling: str) -> str | None:
    """Whether it is the scale of q, k or v. One for both keys and values counts as k's."""
    found = re.search(r"\b([qkv])(v?_|\.|_cache\.|_proj\.output_)scale$", spelling)
    return found[1] if found else None


def parameter_of(spelling: str) -> str:
    """How the name of the parameter that it is meant for ends."""
    return f"{kind}_scale" if (kind := kind_of(spelling)) else ""


def in_block(name: str) -> str:
    """`model.layers.3.self_attn` gives `self_attn`."""
    return pattern_of(found[1]) if (found := _IN_BLOCK.match(name)) else ""


def core_of(name: str) -> str:
    return without_wrappers(pattern_of(name))


def nestings(root: str) -> list[str]:
    """The prefixes that a run of blocks has had in one release of transformers or another."""
    first, _, inner = (core := without_wrappers(root)).partition(".")
    if not inner:
        return [x + core for x in _NESTINGS[1:]]
    return [x + y for x, y in product(_NESTINGS[:2], (core, f"{first}.vision_model.{inner}"))]
