"""The KV-cache scheme against the stored scales. vLLM takes 1.0 for any that it cannot find."""

from collections.abc import Iterator, Mapping

from qconvert import rules
from qconvert.checkpoint.floats import read_floats
from qconvert.checks.contents import Contents
from qconvert.findings import Finding
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.servers.vllm.kv_cache import KINDS, find_scale, scale_in_use, scale_name

_CALIBRATE = "run `qconvert repair` with --kv-cache fp8, which calibrates them"


def check_kv_scales(contents: Contents, kv_cache_dtype: str) -> Iterator[Finding]:
    specs, dialect = contents.checkpoint.specs, contents.dialect
    places = [(module, kind) for module in contents.layout.attention_modules for kind in KINDS]
    found = {place: name for place in places if (name := find_scale(specs, *place, dialect))}
    for (module, kind), name in found.items():
        yield from _check_form(contents, module, name, kind)
    if contents.kv_strategy is None:
        yield from _check_without_scheme(list(found.values()), kv_cache_dtype)
        if dialect.has_kv_scheme or not found:
            return
    elif not (found or dialect.kv_scheme_needs_scales):
        yield from _check_without_scheme([], "fp8")
        return
    for module, kind in places:
        is_shared = found.get((module, "k"), "").endswith(".kv_scale")
        in_use = scale_in_use(specs, module, kind, dialect)
        if kind != "q" and (module, kind) not in found and not (is_shared and in_use):
            yield _missing(contents, module, kind, in_use, list(found.values()))
    readable = [name for name in found.values() if specs[name].dtype in FLOAT_DTYPES]
    yield from _check_shared(contents, {at: x for at, x in found.items() if x in readable})
    if readable and all((read_floats(contents.checkpoint, name) == 1).all() for name in readable):
        message = "every KV scale is 1.0, so they were probably never calibrated"
        yield rules.finding("kv-scale-uncalibrated", readable[0], message)


def _check_shared(contents: Contents, found: Mapping[tuple[str, str], str]) -> Iterator[Finding]:
    """vLLM decodes a shared cache by the scales of the layer that reads it."""
    attention = contents.layout.attention
    if not any(x.is_shared for x in attention.values()):
        return
    values = {at: read_floats(contents.checkpoint, x).ravel().tolist() for at, x in found.items()}
    written = [(kind, x) for (module, kind), x in values.items() if not attention[module].is_shared]
    for (module, kind), name in found.items():
        if (
            attention[module].is_shared
            and kind != "q"
            and (kind, values[module, kind]) not in written
        ):
            message = f"{name} is unlike the {kind}_scale of every layer whose cache it may read"
            yield rules.finding("kv-scale-unshared", name, message)


def _missing(
    contents: Contents, module: str, kind: str, stand_in: str | None, others: list[str]
) -> Finding:
    # Spell it as the checkpoint spells the others.
    ends = (x.partition(f".{module.rpartition('.')[2]}.")[2] for x in others)
    end = next((end for end in ends if end.startswith(f"{kind}_")), None)
    name = f"{module}.{end}" if end else scale_name(module, kind)
    why = "kv_cache_scheme is set" if contents.kv_strategy else "other KV scales are stored"
    effect = f"silently uses {stand_in or '1.0'}"
    has_values = find_scale(contents.checkpoint.specs, module, "v", contents.dialect)
    if kind == "k" and has_values and contents.dialect.has_common_kv_loader:
        effect = "stops at an assertion if the cache is fp8"
    message = f"{why}, but {name} is missing; the server {effect}"
    return rules.finding("kv-scale-missing", name, message)


def _check_form(contents: Contents, module: str, name: str, kind: str) -> Iterator[Finding]:
    spec, attention = contents.checkpoint.specs[name], contents.layout.attention[module]
    heads = attention.heads if kind == "q" else attention.kv_heads
    wanted = heads if contents.kv_strategy == "attn_head" else 1
    if spec.dtype not in FLOAT_DTYPES:
        message = f"{name} is {spec.dtype}, not a 16-bit or 32-bit float"
        yield rules.finding("tensor-dtype", name, message, _CALIBRATE)
    elif spec.size != wanted:
        message = f"{name} holds {spec.size} values, where kv_cache_scheme implies {wanted}"
        yield rules.finding("tensor-shape", name, message, _CALIBRATE)


def _check_without_scheme(scales: list[str], kv_cache_dtype: str) -> Iterator[Finding]:
    if scales and kv_cache_dtype == "auto":
        message = "KV scales are stored, but with no kv_cache_scheme the cache stays 16-bit"
        yield rules.finding("kv-scale-unused", scales[0], message)
    elif not scales and kv_cache_dtype.startswith("fp8"):
        message = "the checkpoint has no KV scales, so an fp8 cache uses 1.0 for all"
        yield rules.finding("kv-scale-uncalibrated", "kv_cache_scheme", message)
