"""How a scheme fares on a target and server, with kernels and faults taken together."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from qconvert.findings import Finding, has_error
from qconvert.formats.base import Arguments
from qconvert.formats.schemes import SCHEMES, SUGGESTED, Scheme, scheme_for
from qconvert.servers.base import Attention, Evidence, Release, ServedModel, ServingKernel
from qconvert.servers.faults import matching_faults
from qconvert.servers.interface import tables_of
from qconvert.servers.loaders.table import unlike_types
from qconvert.servers.lookup import serving_kernel
from qconvert.targets.gpus import Target

Status = Literal["native", "fallback", "flag", "unconfirmed", "no"]
KnownFault = tuple[Finding, Evidence]


_REORDERED = scheme_for(Arguments("int", 4, "group", 128, reordered=True), None)
_SCALED: dict[str, Any] = {
    **{"kv_cache_dtype": "fp8_e4m3", "has_kv_scales": True},
    "kv_scaled": frozenset("qkv"),
}
# Between them, these meet each kind of fault in the table of backends.
_CACHES: tuple[dict[str, Any], ...] = (
    _SCALED,
    {**_SCALED, "kv_cache_dtype": "bfloat16"},
    {**_SCALED, "attention": Attention(sizes=(96,))},
    {"kv_cache_dtype": "fp8_e5m2"},
    {"quantization_config": {"kv_cache_scheme": {"strategy": "attn_head"}}},
)
_TIED_MODELOPT: dict[str, Any] = {"quant_method": "modelopt", "is_tied": True}


@dataclass(frozen=True)
class Support:
    """`native` means as the scheme intends, which for nvfp4a16 is weight-only."""

    status: Status
    kernel: ServingKernel | None


def support(scheme: Scheme, target: Target, server: Release, experts: bool = False) -> Support:
    """A model with experts has dense layers too, so their faults count in both answers."""
    kernel = serving_kernel(scheme, target, server, experts)
    faults = [finding for finding, _ in scheme_faults(scheme, target, server, experts)]
    if kernel is None or has_error(faults):
        return Support("no", None)
    if kernel.server_flags or kernel.server_env:
        return Support("flag", kernel)
    if kernel.unconfirmed:
        return Support("unconfirmed", kernel)
    as_intended = kernel.mode == "native" or not scheme.inputs
    return Support("native" if as_intended else "fallback", kernel)


def native_schemes(target: Target, server: Release) -> list[str]:
    """The schemes to suggest: they run as intended, with no flag and no known fault."""
    return [
        scheme.name
        for scheme in SUGGESTED
        if support(scheme, target, server).status == "native"
        and not scheme_faults(scheme, target, server)
    ]


def scheme_faults(
    scheme: Scheme, target: Target, server: Release, experts: bool = False, tower: bool = False
) -> list[KnownFault]:
    names, none = frozenset([scheme.family]), frozenset[str]()
    towers, in_experts = (names if tower else none), (names if experts else none)
    served = ServedModel(target, server, "", None, names, towers, in_experts)
    return _faults(replace(served, has_group_index=scheme.weights.reordered))


def known_faults(target: Target, server: Release) -> list[KnownFault]:
    """Every fault that some checkpoint would meet here."""
    found = [
        fault
        for scheme in (*SCHEMES.values(), _REORDERED)
        for fault in scheme_faults(scheme, target, server, experts=True, tower=True)
    ]
    plain = ServedModel(target, server, "llama", "compressed-tensors")
    for changes in (*tables_of(server).examples, *_CACHES, *_families(server)):
        found += _faults(replace(plain, **changes))
    return list({(rule, finding.where): (finding, rule) for finding, rule in found}.values())


def _families(server: Release) -> list[dict[str, Any]]:
    """One for each way in which this release's loaders treat KV scales and a tied head."""
    cases = (_SCALED, _TIED_MODELOPT)
    return [{**case, "model_type": name} for name in unlike_types(server) for case in cases]


def _faults(served: ServedModel) -> list[KnownFault]:
    return [(finding, fault.evidence) for fault, finding in matching_faults(served)]
