"""The names under which vLLM finds an attention layer's KV-cache scales."""

from collections.abc import Container

from qconvert.checkpoint.quantization.base import Dialect
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS

KINDS = ("q", "k", "v")


def scale_name(attention: str, kind: str) -> str:
    """The name that qconvert writes."""
    return f"{attention}.{kind}_scale"


def find_scale(
    names: Container[str], attention: str, kind: str, dialect: Dialect = COMPRESSED_TENSORS
) -> str | None:
    """vLLM drops a scale under any other name without a word."""
    spellings = [scale_name(attention, kind), scale_name(f"{attention}.attn", kind)]
    if kind != "q":
        spellings += [scale_name(f"{attention}.{proj}_proj", kind) for proj in (kind, "qkv")]
    spellings.append(f"{attention}.{'q' if kind == 'q' else f'{kind}_cache'}.scale")
    if kind == "k":
        spellings.append(scale_name(attention, "kv"))
    if dialect.kv_output_scales:
        spellings.append(f"{attention}.{kind}_proj.output_scale")
    return next((name for name in spellings if name in names), None)


def scale_in_use(names: Container[str], attention: str, kind: str, dialect: Dialect) -> str | None:
    """Outside compressed-tensors, values with no scale of their own take that of the keys."""
    found = find_scale(names, attention, kind, dialect)
    if found or kind != "v" or not dialect.has_common_kv_loader:
        return found
    return find_scale(names, attention, "k", dialect)
