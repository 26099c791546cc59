"""Where a release does not load one of ModelOpt's algorithms, or leaves out a part of it.

Which it loads is generated. The tables of methods and kernels already speak for an algorithm that
a later vLLM has, and for the plain fp8 and NVFP4.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from qconvert import rules
from qconvert.checkpoint.quantization.modelopt_algorithms import (
    MIXED,
    WEIGHT_ONLY_NVFP4,
    ModelOptScheme,
)
from qconvert.checkpoint.quantization.transform_tensors import INPUT_FACTORS
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.models.layout import Layout
from qconvert.servers.base import TITLES, Release
from qconvert.servers.generated import part
from qconvert.servers.releases.doubts import doubt_in, with_doubt
from qconvert.servers.releases.quantization import ALGORITHMS
from qconvert.targets.gpus import Target

# Of the part `modelopt`.
ALONE, MIXES = "alone", "in a mix"
TAKES_MIX_FOR, LEAST_CAPABILITY = "takes a mix for", "least capability for a mix"

_PLAIN = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4")
_CAPABILITIES = {"turing": 75, "ampere": 80, "ada": 89}  # later ones meet any need
_MARLIN_TARGETS = "ampere ada hopper"  # of SGLang's NVFP4
_AGAIN = "quantize the original model with qconvert"


def key_of(use: str, experts: bool) -> str:
    return f"{'experts' if experts else 'layers'} {use}"


class Held(NamedTuple):
    """A scheme of a checkpoint, the first module in it, and the first AWQ factors of any."""

    scheme: ModelOptScheme
    experts: bool
    module: str
    factors: str | None


def find_held(view: Checkpoint, layout: Layout, schemes: Mapping[str, Scheme]) -> list[Held]:
    found: dict[tuple[Scheme, bool], Held] = {}
    for module, scheme in schemes.items():
        if isinstance(scheme, ModelOptScheme):
            experts = module in layout.linears and layout.linears[module].expert is not None
            held = found.setdefault((scheme, experts), Held(scheme, experts, module, None))
            if not held.factors and (name := f"{module}.{INPUT_FACTORS}") in view.specs:
                found[scheme, experts] = held._replace(factors=name)
    return list(found.values())


def check_algorithms(
    held: Sequence[Held], model_type: str, server: Release, target: Target | None
) -> Iterator[Finding]:
    """At most one: the first is reason enough."""

    def refusal(release: Release) -> tuple[str, str] | None:
        causes = (_of_scheme(x, release, target) for x in held)
        return _of_mix(held, model_type, release, target) or next(filter(None, causes), None)

    if not held or _comes_later(held[0].scheme, server) or not (found := refusal(server)):
        return
    where, why = found
    finding = rules.finding(
        "format-unserved", where, f"{server.title} {why}", _fix(refusal, server)
    )
    yield with_doubt(finding, doubt_in("modelopt", server, refusal))


def _comes_later(scheme: ModelOptScheme, server: Release) -> bool:
    table, algorithm = part(server.name, "methods"), MIXED if scheme.is_mixed else scheme.algorithm

    def has(release: Release) -> bool:
        return algorithm in table.get(release, ALGORITHMS, ())

    return not has(server) and table.first(has, server) is not None


def _fix(refusal: Callable[[Release], object], server: Release) -> str:
    if later := part(server.name, "modelopt").first(lambda x: not refusal(x), server):
        return f"upgrade to {later.title} or later"
    newest = (part(name, "modelopt").releases[-1] for name in TITLES if name != server.name)
    others = "".join(f"serve it with {x.title}, or " for x in newest if not refusal(x))
    return others + _AGAIN


def _of_mix(
    held: Sequence[Held], model_type: str, release: Release, target: Target | None
) -> tuple[str, str] | None:
    if not held[0].scheme.is_mixed:
        return None
    table, where = part(release.name, "modelopt"), "quantization_config"
    has_nvfp4 = any(x.scheme.algorithm in ("NVFP4", WEIGHT_ONLY_NVFP4) for x in held)
    if {"any", model_type, "NVFP4" * has_nvfp4}.isdisjoint(table.get(release, TAKES_MIX_FOR, ())):
        return (
            where,
            f"takes this {MIXED} for DeepSeek's W4AFP8, and does not read quantized_layers",
        )
    least = table.get(release, LEAST_CAPABILITY, 0)
    if target and _CAPABILITIES.get(target.generation, least) < least:
        return where, f"loads no {MIXED} on {target.name}: `Minimum capability: {least}`"
    return None


def _of_scheme(held: Held, release: Release, target: Target | None) -> tuple[str, str] | None:
    scheme, module = held.scheme, held.module
    algorithm, table = scheme.algorithm, part(release.name, "modelopt")

    def loads(use: str, experts: bool) -> bool:
        return algorithm in table.get(release, key_of(use, experts), ())

    if scheme.is_mixed and not loads(MIXES, held.experts):
        return module, f"has no {algorithm} for {module} in a mix, and builds it in 16 bits"
    # The class of `quant_method: fp8` loads a mix's blocks, but for vLLM's dense layers.
    wants_native = held.experts or release.name == "sglang"
    if scheme.is_mixed and scheme.weights.block and wants_native != scheme.has_native_scales:
        stored, wanted = ["weight_scale", "weight_scale_inv"][:: 1 if wants_native else -1]
        return f"{module}.{stored}", f"looks for the scales of {module} as {wanted}"
    if scheme.is_mixed or algorithm in _PLAIN:
        return None
    if not loads(ALONE, False):
        return "quantization_config", f"does not load the ModelOpt quant_algo {algorithm}"
    if held.experts and not loads(ALONE, True):
        return module, f"loads the ModelOpt quant_algo {algorithm} in no experts, such as {module}"
    if held.factors and held.experts:
        return held.factors, f"has no place for AWQ's factors in experts, such as {held.factors}"
    if held.factors and target and target.is_in(_MARLIN_TARGETS):
        why = f"runs NVFP4 with Marlin on {target.name}, and there leaves out {held.factors} "
        return held.factors, why + "without a word, so its replies are wrong"
    return None
