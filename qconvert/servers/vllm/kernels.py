"""The rows of kernels for any scheme. Those of the schemes that qconvert only reads are here."""

from dataclasses import replace

from qconvert.formats.base import Arguments
from qconvert.formats.schemes import Scheme
from qconvert.servers.base import Evidence, KernelRow, Release, ServingKernel
from qconvert.servers.vllm.linear_kernels import DENSE_KERNELS
from qconvert.servers.vllm.moe_kernels import EXPERT_KERNELS
from qconvert.targets.gpus import NVIDIA, ROCM

# With `quant_method: fp8`, vLLM cuts the blocks of experts down to this to fit a rank's share.
REFINED_BLOCK = 32

_MIXED = "model_executor/kernels/linear/mixed_precision"
_INT_EXPERTS = Evidence("model_executor/layers/fused_moe/oracle/int_wna16.py")
_FP8_EXPERTS = "model_executor/layers/fused_moe/oracle/fp8.py"
_MARLIN_GROUPS = (0, 32, 64, 128)
_TRITON_GROUPS = (*_MARLIN_GROUPS, 16, 256)

_INT = ServingKernel("Machete or Marlin", "int-weight-only", "weight-only", prefers=1)
_INT_HUMMING = replace(
    _INT, name="Humming", unconfirmed="Marlin refuses it, and other kernels are not known to run it"
)


def kernel_rows(scheme: Scheme, experts: bool) -> tuple[KernelRow, ...]:
    """Empty where vLLM refuses the scheme on every target."""
    if scheme.storage == "packed-int":
        return _packed_experts(scheme.weights) if experts else _packed(scheme.weights)
    if scheme.gemm in ("fp8-weight-only", "fp8-block-weight-only"):
        return () if experts else _fp8_weights(replace(_INT, gemm=scheme.gemm))
    if experts and not _suits_experts(scheme):
        return ()
    rows = (EXPERT_KERNELS if experts else DENSE_KERNELS).get(scheme.family, ())
    if scheme.dialect == "modelopt" and scheme.storage == "fp8":  # it asks for sm80
        rows = tuple(replace(row, targets=row.targets.replace("turing", "")) for row in rows)
    if experts and scheme.is_online:  # it leaves vLLM's own CUTLASS experts out
        triton = ServingKernel("Triton or FlashInfer", "fp8")
        rows = (KernelRow("hopper blackwell-dc", triton, Evidence(_FP8_EXPERTS)), *rows)
    if experts and has_refined_blocks(scheme):
        rows = tuple(x for row in rows for x in _refined(row))
    return rows


def has_refined_blocks(scheme: Scheme) -> bool:
    return scheme.dialect == "fp8" and scheme.storage == "fp8-block"


def _fp8_weights(kernel: ServingKernel) -> tuple[KernelRow, ...]:
    rule = Evidence("model_executor/kernels/linear/__init__.py")
    nvidia = KernelRow(NVIDIA, replace(kernel, name="Humming or Marlin"), rule)
    since = replace(rule, since=Release(0, 36))
    if kernel.gemm == "fp8-weight-only":
        return nvidia, KernelRow(f"{ROCM} cpu", replace(kernel, name="torch or CPU"), since)
    amx = replace(kernel, name="AMX", unconfirmed="it runs only on CPUs with AMX")
    return nvidia, KernelRow("cpu", amx, since)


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


def _suits(weights: Arguments, groups: tuple[int, ...]) -> bool:
    return weights.group in groups and (weights.bits != 8 or weights.symmetric)


def _packed(weights: Arguments) -> tuple[KernelRow, ...]:
    marlin = Evidence(f"{_MIXED}/marlin.py")
    unpadded = replace(marlin, until=Release(0, 24), doubt="a slower kernel may take it")
    rows = [KernelRow(NVIDIA, _INT_HUMMING, Evidence(f"{_MIXED}/humming.py"))]
    if _suits(weights, _MARLIN_GROUPS):
        tiled = replace(_INT, needs_rows=64, needs_columns=128)
        rows = [KernelRow(NVIDIA, tiled, unpadded), KernelRow(NVIDIA, _INT, marlin)]
    if _suits(weights, _TRITON_GROUPS):
        triton = replace(_INT, name="Triton", needs_rows=32 // weights.bits)
        rows.append(KernelRow(ROCM, triton, Evidence(f"{_MIXED}/triton_w4a16.py")))
    else:
        conch = replace(_INT, name="Conch", unconfirmed="it needs a package that vLLM may lack")
        rows.append(KernelRow(ROCM, conch, Evidence(f"{_MIXED}/conch.py")))
    if weights.bits == 4:
        cpu = replace(_INT, name="CPU WNA16", needs_rows=32, needs_columns=32)
        rows.append(KernelRow("cpu", cpu, Evidence(f"{_MIXED}/cpu.py")))
    return tuple(rows)


def _packed_experts(weights: Arguments) -> tuple[KernelRow, ...]:
    """Every backend but Marlin needs groups."""
    if not weights.group:
        marlin = replace(_INT, name="Marlin", needs_hidden=128)
        doubtful = replace(marlin, unconfirmed="only Marlin takes it, and vLLM may pick Humming")
        return KernelRow("hopper", doubtful, _INT_EXPERTS), KernelRow(NVIDIA, marlin, _INT_EXPERTS)
    unread = replace(_INT, name="Triton or CPU", unconfirmed="its backends' limits were not read")
    known = replace(_INT, name="Marlin, Humming or Triton")
    usual = known if _suits(weights, _MARLIN_GROUPS) else unread
    return KernelRow(NVIDIA, usual, _INT_EXPERTS), KernelRow(f"{ROCM} cpu", unread, _INT_EXPERTS)
