"""The keys of the generated part `qweight`. In some, `{}` stands for `awq` or `gptq`."""

from typing import Any

from qconvert.formats.schemes import Scheme
from qconvert.servers.base import Release
from qconvert.servers.generated import Part, part

MARLIN_FROM = "Marlin's least capability"
MARLIN_PADS = "pads matrices for Marlin"
ONLY_MARLIN = "takes only the GPTQ that Marlin does"
EXLLAMA = "has ExLlama's kernel"
EXLLAMA_READS_V2 = "ExLlama reads gptq_v2"
TRITON_GPTQ = "has GPTQ in Triton on ROCm"
ON_CPU = "has its own kernel for CPUs"
AWQ_IN_BF16 = "takes bfloat16 for AWQ without Marlin"
AWQ_MARLIN_ON_ROCM = "gives AWQ its general kernels on ROCm"
REFUSES_DESC_ACT = "refuses desc_act"
MATCHES_PARTS = "tries dynamic on the parts of a fused matrix"
LOW_BIT_AUTO_ROUND = "has Humming for AutoRound"
PLAIN_EXPERTS = "has {} experts without Marlin"
UNTILED_EXPERTS = "has {} experts in shapes that Marlin refuses"
SKIPS_PLAIN = "finds {}'s 16-bit layers in the files"
SKIPS_PLAIN_EXPERTS = "finds gptq's 16-bit experts in the files"

_PACKINGS = {
    **dict.fromkeys(["awq", "auto-round-awq"], "awq"),
    **dict.fromkeys(["gptq", "gptq-v2", "auto-round"], "gptq"),
}


def table(server: str) -> Part:
    return part(server, "qweight")


def fact(release: Release, key: str, packing: str = "") -> Any:
    return table(release.name).get(release, key.format(packing))


def packing_of(scheme: Scheme) -> str | None:
    """Which of a server's two loaders reads it, if either. `targets` imports no dialect."""
    return _PACKINGS.get(scheme.dialect)
