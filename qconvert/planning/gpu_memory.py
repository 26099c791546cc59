"""How many cards the weights need, and how much KV cache is left. All figures are estimates."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from qconvert import rules
from qconvert.checkpoint.quantization.dialects import tensors_of
from qconvert.findings import Finding, has_error
from qconvert.formats.schemes import FLOAT_DTYPES, SCHEMES, UNQUANTIZED, Scheme, TensorSpec
from qconvert.models.layout import Layout
from qconvert.planning.servability import check_servable
from qconvert.planning.shapes import LARGEST_TP, can_split
from qconvert.servers.deployment import Deployment
from qconvert.servers.fleet import on_each_member
from qconvert.servers.interface import server_of
from qconvert.servers.support import native_schemes
from qconvert.targets.fleet import Member
from qconvert.targets.gpus import usable_memory

_LEAST_CACHE_TOKENS = 2048
_WIDTH = 4096  # whole groups in any scheme


@dataclass(frozen=True)
class Load:
    """The bytes that a server loads: those that ranks share out, and those that each holds.

    `quantized` of the first are the codes and scales of `weights` weights.
    """

    shared: int
    copied: int
    quantized: int
    weights: int

    def in_scheme(self, scheme: Scheme) -> "Load":
        if scheme == UNQUANTIZED:
            return self
        codes, scales, *_ = tensors_of(scheme, 1, _WIDTH).values()
        row = codes.nbytes + (scales.nbytes if scheme.weights.group else 0)  # others are too few
        quantized = self.weights * row // _WIDTH
        return replace(self, shared=self.shared - self.quantized + quantized, quantized=quantized)

    def on_each_rank(self, tp: int) -> int:
        return self.shared // tp + self.copied


def measure_load(
    layout: Layout, schemes: Mapping[str, Scheme], outputs: Mapping[str, TensorSpec]
) -> Load:
    shared = copied = quantized = 0
    for name, spec in outputs.items():
        module = name.rpartition(".")[0]
        linear = layout.linears.get(module)
        if not linear and layout.is_speculative(name):
            continue
        is_plain = module not in schemes and spec.dtype in FLOAT_DTYPES
        nbytes = 2 * spec.size if is_plain else spec.nbytes  # nearly all is served in 16 bits
        if linear.role.split != "none" if linear else module in (layout.embeddings, layout.head):
            shared += nbytes
            quantized += nbytes if module in schemes else 0
        else:
            copied += nbytes
    chosen = (layout.linears[name] for name in schemes if name in layout.linears)  # not a head
    weights = sum(x.rows * x.columns for x in chosen if x.role.split != "none")
    return Load(shared, copied, quantized, weights)


def load_in_16_bits(
    layout: Layout, schemes: Mapping[str, Scheme], outputs: Mapping[str, TensorSpec]
) -> Load:
    """The original's, from a checkpoint's `outputs`. `layout` has the widths before any padding."""
    matrices = dict.fromkeys([*layout.linears, *schemes])
    weights = {f"{x}.weight": TensorSpec("BF16", layout.shape_of(x)) for x in matrices}
    others = {
        name: spec
        for name, spec in outputs.items()
        if name.rpartition(".")[0] not in matrices or name.endswith(".bias")
    }
    return measure_load(layout, {}, others | weights)


def cache_bytes_per_token(layout: Layout, deployment: Deployment) -> int:
    """On one rank. Sliding windows would need less for a long sequence."""
    values = sum(
        x.latent or max(1, x.kv_heads // deployment.tp) * (x.key_size + x.value_size)
        for x in map(layout.attention.__getitem__, layout.attention_modules)
        if not x.is_shared
    )
    return max(1, values * (1 if deployment.fp8_kv else 2))


def cache_tokens(layout: Layout, load: Load, deployment: Deployment) -> int | None:
    """None where the card is not known."""
    if deployment.memory is None:
        return None
    room = server_of(deployment.server).static_bytes(deployment.memory, deployment.tp)
    room -= load.on_each_rank(deployment.tp)
    return max(0, int(room // cache_bytes_per_token(layout, deployment)))


def fits(layout: Layout, load: Load, deployment: Deployment) -> bool:
    tokens = cache_tokens(layout, load, deployment)
    return tokens is None or tokens >= _LEAST_CACHE_TOKENS


def spare_bytes(layout: Layout, load: Load, deployment: Deployment) -> float:
    """How much larger the weights could be, and still fit."""
    if (tokens := cache_tokens(layout, load, deployment)) is None:
        return math.inf
    spare = max(0, tokens - _LEAST_CACHE_TOKENS)
    return spare * cache_bytes_per_token(layout, deployment) * deployment.tp


def working_tp_sizes(
    layout: Layout, schemes: Mapping[str, Scheme], load: Load, deployment: Deployment
) -> list[int]:
    """Those at which this very checkpoint is served, padded as it is."""
    choices = (replace(deployment, tp=tp) for tp in range(1, LARGEST_TP + 1))
    return [
        choice.tp
        for choice in choices
        if can_split(layout, choice.tp, choice.server)
        and fits(layout, load, choice)
        and not any(has_error(check_servable(layout, schemes, x)) for x in choice.members)
    ]


class Loaded(NamedTuple):
    """A model in one precision, as a server holds it."""

    layout: Layout
    schemes: Mapping[str, Scheme]
    load: Load


def capacity(
    before: Loaded, after: Loaded, card: Member, deployment: Deployment
) -> list[dict[str, Any]]:
    """An entry of a report's `capacity`, or none if memory cannot be reckoned.

    For an architecture, its first card stands as an example. The caches are compared on as many
    cards as both models can be served on, from the deployment's tp up.
    """
    blueprint = after.layout.blueprint
    example = None if card.memory else next(iter(card.target.cards), None)
    memory = usable_memory(example) if example else card.memory
    if not memory or blueprint.draft or blueprint.why_guessed:
        return []
    here = replace(deployment, target=card.target, memory=memory, fleet=())
    sides = {
        "before": _on_cards(before, replace(here, fp8_kv=False)),
        "after": _on_cards(after, here),
    }
    shared = [int(x) for x in sides["after"]["by_tp"] if x in sides["before"]["by_tp"]]
    own = map(int, sides["after"]["by_tp"])
    tp = next((x for x in (*shared, *own) if x >= deployment.tp), deployment.tp)
    about = {"card": example or card.name, "is_example": bool(example), "gpu_memory": memory}
    caches = {name: x | {"cache_tokens": x["by_tp"].get(str(tp))} for name, x in sides.items()}
    return [{**about, "tp": tp, **caches}]


def _on_cards(model: Loaded, deployment: Deployment) -> dict[str, Any]:
    layout, _, load = model
    sizes = working_tp_sizes(*model, deployment)
    has_cache = layout.generates and layout.attention_modules
    return {
        "cards": min(sizes, default=None),
        "kv_cache": "fp8" if deployment.fp8_kv else "none",
        "by_tp": {
            str(tp): cache_tokens(layout, load, replace(deployment, tp=tp)) if has_cache else None
            for tp in sizes
        },
    }


def check_fit(layout: Layout, scheme: Scheme, load: Load, deployment: Deployment) -> list[Finding]:
    return on_each_member(deployment, lambda x: _check_card(layout, scheme, load, x, deployment))


def _check_card(
    layout: Layout, scheme: Scheme, load: Load, deployment: Deployment, fleet: Deployment
) -> Iterator[Finding]:
    tokens = cache_tokens(layout, load, deployment)
    if tokens is None or deployment.memory is None:
        return
    context = layout.decoder.settings.get("max_position_embeddings")
    if tokens < _LEAST_CACHE_TOKENS:
        message = (
            f"each card would hold {load.on_each_rank(deployment.tp) / 2**30:.1f} GiB of weights "
            f"at tp {deployment.tp}, which leaves no room for the cache in "
            f"{deployment.memory / 2**30:.3g} GiB"
        )
        choices = " or ".join(_choices_that_fit(layout, scheme, load, fleet))
        fix = f"use {choices}" if choices else "use a card with more memory"
        fix += "; if the card is larger than that, pass --gpu-memory"
        if flag := server_of(deployment.server).memory_flag:
            fix += f"; a higher {flag} and shorter prefills may make room too"
        yield rules.finding("memory-insufficient", deployment.target.name, message, fix)
    elif isinstance(context, int) and tokens < context:
        message = f"the cache has room for about {tokens:,} tokens, and the context is {context:,}"
        product, flag = deployment.server.product, server_of(deployment.server).context_flag
        fix = f"if {product} refuses to start, serve with {flag} {tokens // 1024 * 1024}"
        yield rules.finding("memory-tight", deployment.target.name, message, fix)


def _choices_that_fit(
    layout: Layout, scheme: Scheme, load: Load, deployment: Deployment
) -> Iterator[str]:
    """The smallest tp for the scheme that was asked for, and for any smaller one that gains."""
    best = LARGEST_TP + 1
    on_each = [native_schemes(x.target, x.server) for x in deployment.members]
    native = (x for name, x in SCHEMES.items() if all(name in names for names in on_each))
    for choice in dict.fromkeys([scheme, *native]):
        for tp in range(deployment.tp, best):
            if can_split(layout, tp, deployment.server) and fits(
                layout, load.in_scheme(choice), replace(deployment, tp=tp)
            ):
                best = tp
                yield f"--scheme {choice.name} --tp {tp}"
                break
