"""A model as transformers builds it from a config: plain data, under transformers' names."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from qconvert.models.roles import Role

Task = Literal["generate", "embed", "token_embed", "rerank", "classify", "token_classify"]
Modality = Literal["text", "vision", "other"]


class UnsupportedLayout(ValueError):
    """The model is not one whose matrices qconvert can account for."""


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    latent: int = 0  # the values that it caches for a token in place of keys and values (MLA)
    is_shared: bool = False  # it reads the cache of an earlier layer
    is_cross: bool = False  # its keys and values are an encoder's
    is_causal: bool = True
    is_observable: bool = True  # it calls transformers' attention function, where q, k and v show


class Experts(NamedTuple):
    """A layer's routed experts, which transformers holds in 3-D parameters."""

    number: int
    hidden: int
    width: int
    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False
    is_interleaved: bool = False  # the rows of gate and up alternate
    identities: int = 0  # further experts, which pass their input on
    is_routed_outside: bool = False  # it is given each expert's tokens, already weighted


class Renaming(NamedTuple):
    """One of transformers' rules for stored names. With `operations`, it also changes tensors.

    `scopes` are the prefixes under which it holds. Each operation has a name, and its axes.
    """

    pattern: str
    targets: list[str]
    scopes: list[str]
    operations: list[tuple[str, list[int]]]


class Along(NamedTuple):
    """A tensor's axis that is as long as an MLP is wide, or `parts` times that."""

    key: str
    axis: int
    parts: int


@dataclass(frozen=True)
class BlockKind:
    """By the path in a block, with `E` for an expert's number. `unknown` matrices have no role."""

    roles: dict[str, Role] = field(default_factory=dict)
    attention: dict[str, Attention] = field(default_factory=dict)
    experts: dict[str, Experts] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)


class Blocks(NamedTuple):
    """A numbered run of blocks. `kinds` gives each one's place among a blueprint's."""

    prefix: str
    modality: Modality
    hidden: int
    kinds: list[int]
    settings: dict[str, Any]  # its section of the config, with the defaults filled in


class Settings(NamedTuple):
    """A section of the config as transformers reads it, with the defaults filled in.

    Its class declares the `known` keys, and has `aliases` for the usual names of some.
    """

    values: dict[str, Any]
    known: list[str]
    aliases: dict[str, str]
    default_theta: Any


class Modules(NamedTuple):
    """The modules that a run needs to know. An empty name is the whole model's."""

    embeddings: str
    head: str | None  # the one that gives logits over the vocabulary
    entry: str = ""  # takes the tokens
    body: str = ""  # gives the final hidden states
    head_owner: str = ""  # calls the body, and then the head


@dataclass(frozen=True)
class Blueprint:
    """`why_guessed` is set if the model could not be built, so that all comes from stored names.

    `remedy` then says what the user can do about it.
    """

    architecture: str
    tensors: dict[str, tuple[int, ...]]
    stacks: list[Blocks]
    kinds: list[BlockKind]
    modules: Modules
    multimodal: list[str] = field(default_factory=list)  # towers, projectors and their like
    lookups: list[str] = field(default_factory=list)  # the tables of embeddings
    tied: dict[str, str] = field(default_factory=dict)  # each copy, and its original
    optional: list[str] = field(default_factory=list)  # patterns of tensors that may be absent
    passed_over: list[str] = field(default_factory=list)  # and of stored ones that do no harm
    base_prefix: str = ""
    renamings: list[Renaming] = field(default_factory=list)
    widths: dict[str, int] = field(default_factory=dict)
    along_widths: dict[str, Along] = field(default_factory=dict)
    why_guessed: str = ""
    task: Task = "generate"  # it depends on a checkpoint's files too, so `tasks` sets it
    remedy: str = ""
    settings: dict[str, Settings] = field(default_factory=dict)  # by prefix, as `text_config.`
    draft: str = ""  # the method of speculative decoding that it is for
    has_own_code: bool = False  # it was built by code that came with it
    takes_audio: bool = False
    encoded: int = 0  # of an encoder-decoder, the width of the encoder's output

    @cached_property
    def blocks(self) -> dict[str, tuple[Blocks, BlockKind]]:
        return {
            f"{stack.prefix}.{layer}": (stack, self.kinds[kind])
            for stack in self.stacks
            for layer, kind in enumerate(stack.kinds)
        }

    @cached_property
    def experts(self) -> dict[str, Experts]:
        return {
            f"{block}.{path}": experts
            for block, (_, kind) in self.blocks.items()
            for path, experts in kind.experts.items()
        }

    @property
    def decoder(self) -> Blocks:
        """The blocks that text passes through, even where they are an encoder's."""
        return next(stack for stack in self.stacks if stack.modality == "text")

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)


def blueprint_from(text: str) -> Blueprint:
    def each(kind: Any, rows: dict[str, Any]) -> dict[str, Any]:
        return {name: kind(*row) for name, row in rows.items()}

    raw = json.loads(text)
    raw["tensors"] = {name: tuple(shape) for name, shape in raw["tensors"].items()}
    raw["stacks"] = [Blocks(*row) for row in raw["stacks"]]
    raw["modules"] = Modules(*raw["modules"])
    raw["renamings"] = [Renaming(*row) for row in raw["renamings"]]
    raw["settings"] = each(Settings, raw["settings"])
    raw["along_widths"] = each(Along, raw["along_widths"])
    tables = {"roles": Role, "attention": Attention, "experts": Experts}
    raw["kinds"] = [
        BlockKind(**kind | {key: each(row, kind[key]) for key, row in tables.items()})
        for kind in raw["kinds"]
    ]
    return Blueprint(**raw)
