"""The rows of kernels for any scheme."""

from dataclasses import replace
from functools import cache

from qconvert.checkpoint.quantization.modelopt_algorithms import ModelOptScheme
from qconvert.formats.schemes import SCHEMES, Scheme
from qconvert.formats.w4a8 import W4a8
from qconvert.servers.base import Evidence, KernelRow, Release, ServingKernel
from qconvert.servers.vllm.formats.chosen_kernels import chosen_rows, why_refused, without_refusals
from qconvert.servers.vllm.formats.w4a8 import w4a8_rows, why_no_w4a8
from qconvert.servers.vllm.linear_kernels import DENSE_KERNELS
from qconvert.servers.vllm.moe_kernels import EXPERT_KERNELS, GPT_OSS_KERNELS
from qconvert.targets.gpus import Target

# With `quant_method: fp8`, vLLM cuts the blocks of experts down to this to fit a rank's share.
REFINED_BLOCK = 32

_FP8_EXPERTS = "model_executor/layers/fused_moe/oracle/fp8.py"


@cache
def kernel_rows(scheme: Scheme, experts: bool) -> tuple[KernelRow, ...]:
    """Empty where vLLM refuses the scheme on every target."""
    if scheme.dialect == "mxfp4":
        return GPT_OSS_KERNELS if experts else ()
    if isinstance(scheme.format, W4a8):
        return w4a8_rows(scheme, experts, kernel_rows)
    if scheme.gemm in ("int-weight-only", "fp8-weight-only", "fp8-block-weight-only"):
        return chosen_rows(scheme, experts)
    if experts and not _suits_experts(scheme):
        return ()
    rows = (EXPERT_KERNELS if experts else DENSE_KERNELS).get(scheme.family, ())
    if rows and scheme.dialect == "compressed-tensors" and scheme.name != scheme.family:
        rows = without_refusals(rows, scheme, SCHEMES[scheme.family], experts)
    if isinstance(scheme, ModelOptScheme):
        rows = tuple(_for_modelopt(row, scheme, experts) for row in rows)
    if experts and scheme.is_online:  # it leaves vLLM's own CUTLASS experts out
        triton = ServingKernel("Triton or FlashInfer", "fp8")
        rows = (KernelRow("hopper blackwell-dc", triton, Evidence(_FP8_EXPERTS)), *rows)
    if experts and has_refined_blocks(scheme):
        rows = tuple(x for row in rows for x in _refined(row))
    return rows


def _for_modelopt(row: KernelRow, scheme: ModelOptScheme, experts: bool) -> KernelRow:
    if not (scheme.is_mixed or scheme.is_sub_byte):  # those configs ask for sm80
        row = replace(row, targets=row.targets.replace("turing", ""))
    if scheme.weights.block and not experts:  # its loader pads only the rows
        row = replace(row, kernel=replace(row.kernel, needs_columns=scheme.weights.block[1]))
    return row


def has_refined_blocks(scheme: Scheme) -> bool:
    return scheme.dialect == "fp8" and scheme.storage == "fp8-block"


def why_no_kernel(scheme: Scheme, target: Target, release: Release, experts: bool) -> str:
    if isinstance(scheme.format, W4a8):
        return why_no_w4a8(scheme)
    is_generated = scheme.dialect == "compressed-tensors" and scheme.name not in DENSE_KERNELS
    return why_refused(scheme, target.generation, release, experts) if is_generated else ""


def _suits_experts(scheme: Scheme) -> bool:
    """Experts take 8-bit weights and inputs in fewer pairings than dense layers do."""
    if scheme.storage == "int8":
        return not (scheme.per_tensor or scheme.static_inputs)
    if scheme.storage != "fp8" or scheme.dialect == "fp8":
        return True
    if scheme.dialect == "modelopt":
        return scheme.static_inputs
    return scheme.per_tensor == scheme.static_inputs


def _refined(row: KernelRow) -> tuple[KernelRow, KernelRow]:
    older = replace(row.evidence, until=Release(0, 35), unread_from=Release(0, 29))
    refined = replace(row.kernel, needs_width=REFINED_BLOCK)
    return replace(row, evidence=older), KernelRow(row.targets, refined, Evidence(_FP8_EXPERTS))
