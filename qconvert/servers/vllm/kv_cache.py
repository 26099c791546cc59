"""The names under which vLLM finds an attention layer's KV-cache scales."""

from collections.abc import Collection, Container
from itertools import product

from qconvert.checkpoint.quantization.base import Dialect
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.models.layout import Layout
from qconvert.servers.vllm.modules import architecture_of

KINDS = ("q", "k", "v")


def scale_name(attention: str, kind: str) -> str:
    """The usual one."""
    return f"{attention}.{kind}_scale"


def written_scale(layout: Layout, attention: str, kind: str) -> str | None:
    """The name under which this architecture's loader finds it, if there is one."""
    fates = architecture_of(layout).kv_scales(attention)
    if fates is None:
        return scale_name(attention, kind)
    tried = kind.replace("v", "k")
    inner = next((x for x in ("", "attn.") if fates.get(f"{x}{tried}_scale") == "loaded"), None)
    return None if inner is None else f"{attention}.{inner}{kind}_scale"


def written_scales(layout: Layout, kinds: Collection[str]) -> dict[str, tuple[str, str]]:
    """Each one's attention and kind. A layer that shares a cache reads it by its own scales."""
    places = product(layout.attention_modules, kinds)
    return {name: place for place in places if (name := written_scale(layout, *place))}


def why_no_kv_scales(layout: Layout) -> str | None:
    """Why no scales for an fp8 cache can be calibrated, or none would be loaded."""
    architecture = architecture_of(layout)
    if why := layout.why_no_kv_scales:
        return why
    if refusal := architecture.row.get("kv_refusal") or architecture.row.get("kv_doubt"):
        return f"vLLM gives {architecture.name} no fp8 cache: `{refusal}`"
    if not all(written_scale(layout, attention, "k") for attention in layout.attention_modules):
        return f"vLLM loads no KV scales for {architecture.name}"
    return None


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
