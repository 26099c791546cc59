"""The attention backends for an fp8 cache on a target, as `qconvert targets` shows them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert.reports.terminal import print_table, show
from qconvert.servers.backends import Case, forced_backends, look_up, scheme_effect
from qconvert.servers.base import Attention, Release
from qconvert.servers.cache_faults import (
    E4M3,
    E5M2,
    fp8_cache_support,
    serving_backends,
    takes_per_head_scales,
    why_unserved,
)
from qconvert.servers.interface import tables_of
from qconvert.targets.gpus import Target

_SHOWN_SIZES = (64, 80, 96, 128, 192, 256, 512)
_CASES = {
    "plain": Case(E4M3),
    "images": Case(E4M3, images=True),
    "sinks": Case(E4M3, sinks=True),
    "per-head scales": Case(E4M3, per_head=True),
    "e5m2": Case(E5M2),
    "latent": Case(E4M3, latent=True),
    "sparse latent": Case(E4M3, latent=True, sparse=True),
}
_EFFECTS = {
    "ignored": "is passed over",
    "flag": "turns nothing on without --kv-cache-dtype",
    "forced": "turns the fp8 cache on, whatever --kv-cache-dtype says",
    "optional": "turns the fp8 cache on, unless --kv-cache-dtype names another type",
}


def describe_cache(target: Target, server: Release) -> dict[str, Any]:
    """The first four keys are for plain attention with heads of size 128."""
    usual = next(iter(serving_backends(server, target, Attention()).values()), None)
    return {
        "fp8": fp8_cache_support(target, server),
        "backend": usual and usual.name,
        "fp8_queries": bool(usual and usual.rounds_queries),
        "per_head_scales": takes_per_head_scales(target, server, Attention()),
        "scheme": scheme_effect(server),
        "backends": list(_backends(target, server)),
        "forced": forced_backends(server, target),
        "source": tables_of(server).caches.source,
    }


def _backends(target: Target, server: Release) -> Iterator[dict[str, Any]]:
    for name, case in _CASES.items():
        if case.per_head and scheme_effect(server, per_head=True) == "ignored":
            continue
        sizes = defaultdict(list)
        for size in (576,) if case.latent else _SHOWN_SIZES:
            is_served = not why_unserved(server, target, case, size)
            sizes[look_up(server, target, case, size).name if is_served else None].append(size)
        yield from ({"attention": name, "head_sizes": y, "backend": x} for x, y in sizes.items())


def print_backends(cache: Mapping[str, Any]) -> None:
    rows = [
        [x["attention"], " ".join(map(str, x["head_sizes"])), x["backend"] or "none"]
        for x in cache["backends"]
    ]
    print_table(["attention", "head sizes", "backend for an fp8 cache"], rows, 3)
    show(f"A checkpoint's kv_cache_scheme {_EFFECTS[cache['scheme']]}.\n")
