"""The kernels for int4 weights with 8-bit inputs. Laid out like linear_kernels.py."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from qconvert.formats.schemes import Scheme, scheme_for
from qconvert.servers.base import Evidence, KernelRow, Release, ServingKernel

_CT = "model_executor/layers/quantization/compressed_tensors"
_MIXED = "model_executor/kernels/linear/mixed_precision"
_GROUP = 128  # CUTLASS takes no other
_PACKED_INT8 = Evidence(f"{_CT}/schemes/compressed_tensors_wNa8.py", Release(0, 26))
_CUTLASS = ServingKernel("CUTLASS W4A8", "w4afp8")
_TORCH = ServingKernel("KleidiAI or torch", "w4a8-unpacked", prefers=1)


def w4a8_rows(
    scheme: Scheme, experts: bool, rows_of: Callable[[Scheme, bool], Sequence[KernelRow]]
) -> tuple[KernelRow, ...]:
    """`rows_of` gives those of another scheme."""
    is_packed, group = scheme.format.is_packed_in_words, scheme.weights.group
    if not scheme.integer_inputs:
        return (_cutlass(experts),) if is_packed and group == _GROUP and _is_plain(scheme) else ()
    if not is_packed:
        return (_torch(experts),)
    # Its class asks for a kernel with 16-bit inputs. Those come before Humming, and round none.
    same = () if experts else rows_of(scheme_for(scheme.weights, None), False)
    return tuple(_since_loaded(row) for row in same if _lasts(row.evidence))


def why_no_w4a8(scheme: Scheme) -> str:
    if not scheme.format.is_packed_in_words:
        where = "only on a CPU" if scheme.integer_inputs else "nowhere"
        return f"it runs one code to a byte {where}; save it in the format pack-quantized"
    return (
        ""
        if scheme.integer_inputs
        else f"only sm90 has one, for dynamic inputs and groups of {_GROUP}"
    )


def _is_plain(scheme: Scheme) -> bool:
    return not (scheme.static_inputs or scheme.weights.reordered)


def _lasts(evidence: Evidence) -> bool:
    assert _PACKED_INT8.since
    return evidence.until is None or evidence.until > _PACKED_INT8.since


def _since_loaded(row: KernelRow) -> KernelRow:
    since = max(filter(None, (row.evidence.since, _PACKED_INT8.since)))
    source = f"{_PACKED_INT8.source}, {row.evidence.source}"
    return replace(row, evidence=replace(row.evidence, source=source, since=since))


def _cutlass(experts: bool) -> KernelRow:
    """Before 0.13 it wanted scales in fp8 and a `weight_chan_scale`, which no tool writes."""
    if experts:
        kernel = replace(_CUTLASS, needs_width=256, needs_hidden=256, prefers=256)
        source = f"{_CT}/compressed_tensors_moe/compressed_tensors_moe_w4a8_fp8.py"
    else:
        kernel = replace(_CUTLASS, needs_rows=_GROUP, needs_columns=_GROUP, prefers=_GROUP)
        source = f"{_MIXED}/cutlass.py"
    return KernelRow("hopper", kernel, Evidence(source, Release(0, 13)))


def _torch(experts: bool) -> KernelRow:
    """No kernel for a GPU takes int4 with one code in each byte."""
    if not experts:
        return KernelRow("cpu", _TORCH, Evidence(f"{_MIXED}/dynamic_4bit.py", Release(0, 10, 1)))
    kernel = replace(_TORCH, unconfirmed="it is known to run only on Arm")
    source = "model_executor/layers/fused_moe/experts/cpu_int4_moe.py"
    return KernelRow("cpu", kernel, Evidence(source, Release(0, 11)))
