"""The names under which vLLM finds an attention layer's KV-cache scales."""

from collections.abc import Container

from qconvert.checkpoint.quantization.base import Dialect
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.models.layout import Layout
from qconvert.servers.base import Release
from qconvert.servers.loaders.tensors import loads_kv_scales
from qconvert.servers.vllm.architectures.table import table_release
from qconvert.servers.vllm.modules import architecture_of

KINDS = ("q", "k", "v")


def scale_name(attention: str, kind: str) -> str:
    """The usual one."""
    return f"{attention}.{kind}_scale"


def why_no_kv_scales(layout: Layout, release: Release) -> str | None:
    """Why no scales for an fp8 cache can be calibrated, or no release of vLLM would load them."""
    architecture = architecture_of(layout)
    if (why := layout.why_no_kv_scales) or release.name != table_release().name:
        return why
    if refusal := architecture.row.get("kv_refusal") or architecture.row.get("kv_doubt"):
        return f"vLLM gives {architecture.name} no fp8 cache: `{refusal}`"
    built = filter(None, map(architecture.kv_scales, layout.attention_modules))
    if any("loaded" not in x.values() for x in built) and not loads_kv_scales(layout, release):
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
