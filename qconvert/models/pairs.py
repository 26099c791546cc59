"""Which two channels of a head RoPE may turn together.

A pairing is named by its span. Channel i of the span's first half goes with channel i of its
second, as in Llama. Beyond the span neighbours go together, so interleaved RoPE has a span of 0.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from qconvert.models.layout import Stack

NEIGHBOURS = 0


def possible_spans(stack: Stack, head_size: int) -> list[int]:
    """The likeliest first. No config says whether RoPE is interleaved."""
    if head_size % 2:
        return []
    partial = (int(head_size * share) for share in _rotary_shares(stack.settings))
    spans = dict.fromkeys([*partial, head_size, NEIGHBOURS])
    return [x for x in spans if 0 <= x <= head_size and x % 2 == 0]


def _rotary_shares(settings: Mapping[str, Any]) -> Iterator[float]:
    for key, value in settings.items():
        if isinstance(value, Mapping):  # each type of layer may have its own
            yield from _rotary_shares(value)
        elif key == "partial_rotary_factor" and isinstance(value, float):
            yield value


def partners(head_size: int, span: int) -> list[int]:
    """For each channel of a head, the other of its pair."""
    return [(at + span // 2) % span if at < span else at ^ 1 for at in range(head_size)]
