"""The names under which vLLM finds an attention layer's KV-cache scales."""

from collections.abc import Container

KINDS = ("q", "k", "v")


def scale_name(attention: str, kind: str) -> str:
    """The name that qconvert writes."""
    return f"{attention}.{kind}_scale"


def find_scale(names: Container[str], attention: str, kind: str) -> str | None:
    """vLLM drops a scale under any other name without a word."""
    spellings = [scale_name(attention, kind), scale_name(f"{attention}.attn", kind)]
    if kind != "q":
        spellings += [scale_name(f"{attention}.{proj}_proj", kind) for proj in (kind, "qkv")]
    return next((name for name in spellings if name in names), None)
