"""Where attention's heads lie in its matrices, and which two channels RoPE may turn together.

A pairing is named by its span. Channel i of the span's first half goes with channel i of its
second, as in Llama. Beyond the span neighbours go together, so interleaved RoPE has a span of 0.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qconvert.models.layout import Layout, Linear, Stack, grouped

NEIGHBOURS = 0


class Heads(NamedTuple):
    """They follow each other in a matrix's rows, or in the columns of o."""

    linear: Linear
    start: int
    number: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.number * self.size


def attention_heads(
    layout: Layout, linears: Sequence[Linear]
) -> Iterator[tuple[Heads, Heads, Heads, Heads]]:
    """q, k, v and o of each self-attention whose matrices, by their sizes, hold no more."""
    inside = (x for x in linears if x.role.width not in ("mlp", "other"))
    for module, (*before, out) in grouped(inside, lambda x: x.name.rpartition(".")[0]).items():
        shape = layout.attention.get(module)
        if shape is None or shape.is_cross or shape.latent or out.role.split != "columns":
            continue
        heads, kv_heads, size, value_size = shape[:4]
        rows = [heads * size, kv_heads * size, kv_heads * value_size]
        if heads % kv_heads or size % 2 or value_size % 2 or out.columns != heads * value_size:
            continue
        if [x.rows for x in before] == rows:
            q, k, v = ((x, 0) for x in before)
        elif [x.rows for x in before] == [sum(rows)]:
            q, k, v = ((before[0], sum(rows[:at])) for at in range(3))
        else:
            continue
        cached = Heads(*k, kv_heads, size), Heads(*v, kv_heads, value_size)
        yield Heads(*q, heads, size), *cached, Heads(out, 0, heads, value_size)


def possible_spans(stack: Stack, head_size: int) -> list[int]:
    """The likeliest first. No config says whether RoPE is interleaved."""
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
