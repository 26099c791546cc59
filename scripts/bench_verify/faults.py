"""Draws one fault, and puts it into a copy of a sound checkpoint."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random

from . import in_files, in_numbers, rule
from .damaged import changed_tensors, linked_copy, save_tensors

GROUPS = in_numbers.KINDS | in_files.KINDS
KINDS = {kind: x for kinds in GROUPS.values() for kind, x in kinds.items()}
_OF_NUMBERS = {kind for kinds in in_numbers.KINDS.values() for kind in kinds}
_ROUND_QUERIES = ("sm90", "sm100")  # on other GPUs, vLLM reads no scale of the queries
_TRIES = 4  # of one kind, so that a kind whose edits are often harmless is not lost from the draw


@dataclass(frozen=True)
class Fault:
    """`places` are the modules, files and keys at fault, and `tensors` those that changed.

    `size` is `rule`'s measure. So many edits were drawn before it and found `harmless`.
    """

    kind: str
    how: str
    places: list[str]
    tensors: list[str]
    size: float | None
    harmless: int


def put_fault(rng: Random, base: Path, folder: Path, reference: Path, target: str) -> Fault:
    harmless = 0
    for attempt in count():
        if attempt % _TRIES == 0:
            (kind,) = rng.choices(list(KINDS), [weight for weight, _ in KINDS.values()])
        copy = linked_copy(base, folder, reference)
        before = dict(copy.tensors)
        if (how := KINDS[kind][1](copy, rng)) is None:
            continue
        size, counts = rule.measure(copy, before, base) if kind in _OF_NUMBERS else (None, True)
        is_unread = target not in _ROUND_QUERIES and all(
            x.endswith(".q_scale") for x in changed_tensors(copy, before) or [""]
        )
        if counts and not is_unread:
            break
        harmless += bool(size)
    assert how
    save_tensors(copy, before)
    tensors = changed_tensors(copy, before)
    # A cache's scale belongs to the attention, which is too wide a place.
    modules = (x if x.endswith(rule.KV_SUFFIXES) else x.rpartition(".")[0] for x in tensors)
    places = sorted({*copy.places, *modules})
    return Fault(kind, how, places, tensors, size and float(f"{size:.3g}"), harmless)
