"""How a scheme fares on a target and server, with kernels and faults taken together."""

from dataclasses import dataclass
from typing import Literal

from qconvert.findings import Finding, has_error
from qconvert.formats.foreign import packed
from qconvert.formats.schemes import SCHEMES, Scheme
from qconvert.targets.faults import matching_faults
from qconvert.targets.gpus import Target
from qconvert.targets.servers import NEWEST, Rule, Server
from qconvert.targets.serving import ServingKernel, serving_kernel
from qconvert.targets.situation import Situation

Status = Literal["native", "fallback", "flag", "unconfirmed", "no"]
KnownFault = tuple[Finding, Rule]

_NONE: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Support:
    """`native` means as the scheme intends, which for nvfp4a16 is weight-only."""

    status: Status
    kernel: ServingKernel | None


def support(
    scheme: Scheme, target: Target, server: Server = NEWEST, experts: bool = False
) -> Support:
    """A model with experts has dense layers too, so their faults count in both answers."""
    kernel = serving_kernel(scheme, target, server, experts)
    faults = [finding for finding, _ in scheme_faults(scheme, target, server, experts)]
    if kernel is None or has_error(faults):
        return Support("no", None)
    if kernel.server_flags or kernel.server_env:
        return Support("flag", kernel)
    if kernel.unconfirmed:
        return Support("unconfirmed", kernel)
    as_intended = kernel.mode == "native" or scheme.gemm.endswith("weight-only")
    return Support("native" if as_intended else "fallback", kernel)


def native_schemes(target: Target, server: Server = NEWEST) -> list[str]:
    """The schemes to suggest: they run as intended, with no flag and no known fault."""
    return [
        name
        for name, scheme in SCHEMES.items()
        if support(scheme, target, server).status == "native"
        and not scheme_faults(scheme, target, server)
    ]


def scheme_faults(
    scheme: Scheme, target: Target, server: Server, experts: bool = False, tower: bool = False
) -> list[KnownFault]:
    names = frozenset([scheme.family])
    towers, in_experts = (names if tower else _NONE), (names if experts else _NONE)
    return _faults(Situation(target, server, "", None, names, towers, in_experts, "float16", False))


def known_faults(target: Target, server: Server) -> list[KnownFault]:
    """Every fault that some checkpoint would meet here."""
    found = [
        fault
        for scheme in (*SCHEMES.values(), packed(4, 128, zero_points=False, reordered=True))
        for fault in scheme_faults(scheme, target, server, experts=True, tower=True)
    ]
    per_head = {"kv_cache_scheme": {"strategy": "attn_head"}}
    for method, cache, config in (
        ("compressed-tensors", "fp8_e4m3", per_head),
        ("compressed-tensors", "float16", per_head),
        ("compressed-tensors", "fp8_e5m2", {}),
        ("compressed-tensors", "float16", {"format": "mixed-precision"}),
        ("torchao", "float16", {}),
    ):
        found += _faults(
            Situation(
                target,
                server,
                "qwen2_5_vl",
                method,
                _NONE,
                _NONE,
                _NONE,
                cache,
                False,
                None,
                config,
            )
        )
    return list(dict.fromkeys(found))


def _faults(situation: Situation) -> list[KnownFault]:
    return [(finding, fault.rule) for fault, finding in matching_faults(situation)]
