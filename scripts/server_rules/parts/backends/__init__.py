"""Which attention backend serves an fp8 cache, for each GPU, kind of layer and head size.

qconvert/servers/backends.py reads the keys. Most name a GPU and a `Case`, and give a `Backend`
for each head size, with `*` for those that they do not list.
"""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from qconvert.servers.backends import HEAD_SIZES, LATENT_SIZES, SIXTEEN_BIT, Backend, Case
from qconvert.targets.gpus import TARGETS, Target

from ...source import Source
from .in_sglang import Sglang
from .in_vllm import Vllm

SERVERS = ("vllm", "sglang")
_CACHES = ("fp8_e4m3", "fp8_e5m2")
Machine = Vllm | Sglang


def read(source: Source, targets: Sequence[Target] = tuple(TARGETS.values())) -> dict[str, Any]:
    gc.disable()  # it would walk the syntax trees again and again
    try:
        return _read(source, targets)
    finally:
        gc.enable()


def _read(source: Source, targets: Sequence[Target]) -> dict[str, Any]:
    kind = Vllm if source.name == "vllm" else Sglang
    found = kind(source, TARGETS["sm90"]).facts()
    for target in targets:
        machine = kind(source, target)
        forced = machine.forced()
        found[f"{target.name} forced"] = forced or None
        rows = {x: _row(machine, x) for x in _cases(sorted(set(forced.values())))}
        if isinstance(machine, Vllm):
            rows = {x: _with_other_backend(machine, x, rows) for x in rows}
        for case, row in rows.items():
            if row != rows.get(case.simpler()):  # type: ignore[arg-type]
                found[case.key(target)] = _stored(_sizes(case), row)
    return found


def _cases(forced: Sequence[str]) -> Iterator[Case]:
    for backend in ("", *forced):
        for plain in (Case(x, backend) for x in _CACHES):
            yield from (plain, plain._replace(sinks=True), plain._replace(images=True))
        # Scales for each head narrow the choice even with a 16-bit cache.
        yield from (Case(x, backend, per_head=True) for x in (_CACHES[0], SIXTEEN_BIT))
    for cache, sparse in product(_CACHES, (False, True)):
        yield Case(cache, latent=True, sparse=sparse)


def _sizes(case: Case) -> tuple[int, ...]:
    return LATENT_SIZES if case.latent else HEAD_SIZES


def _row(machine: Machine, case: Case) -> list[Backend]:
    return list(machine.backends(case, _sizes(case)))


def _with_other_backend(
    machine: Vllm, case: Case, rows: dict[Case, list[Backend]]
) -> list[Backend]:
    """Where the default misreads the cache, one of this GPU's other backends may be named."""
    row = rows[case]
    if any("kv_misread" in x.faults for x in row):
        sound = {x.name for each in rows.values() for x in each if _is_sound(x) and x.name}
        for name in sorted(sound - {x.name for key in rows if key.latent for x in rows[key]}):
            tried = _row(machine, case._replace(forced=name))
            row = [
                replace(x, instead=name) if "kv_misread" in x.faults and _is_sound(y) else x
                for x, y in zip(row, tried, strict=True)
            ]
    return row


def _is_sound(backend: Backend) -> bool:
    return not backend.refusal and "kv_misread" not in backend.faults


def _stored(sizes: Sequence[int], row: Sequence[Backend]) -> dict[str, dict[str, Any]]:
    groups = defaultdict(list)
    for size, backend in sorted(zip(sizes, row, strict=True), key=lambda x: x[0]):
        groups[backend].append(str(size))
    usual = max(groups, key=lambda x: len(groups[x]))
    return {
        "*" if backend == usual else " ".join(listed): {k: x for k, x in vars(backend).items() if x}
        for backend, listed in groups.items()
    }
