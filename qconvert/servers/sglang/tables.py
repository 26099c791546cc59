"""SGLang's releases, kernels and faults."""

from dataclasses import replace

from qconvert.formats.schemes import Scheme
from qconvert.servers.base import KernelRow
from qconvert.servers.interface import Tables
from qconvert.servers.sglang.versions import RELEASES, evidence
from qconvert.servers.vllm import kernels


def kernel_rows(scheme: Scheme, experts: bool) -> list[KernelRow]:
    rows = kernels.kernel_rows(scheme, experts)
    return [replace(x, evidence=evidence("")) for x in rows if not x.evidence.until]


TABLES = Tables(RELEASES, kernel_rows, (), ())
