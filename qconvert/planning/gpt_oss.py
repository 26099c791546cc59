"""gpt-oss in MXFP4, which servers load only in the form in which it is published."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from qconvert import rules
from qconvert.checkpoint.quantization.gpt_oss import GPT_OSS, MODEL_TYPE
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.models.layout import Layout
from qconvert.planning.method import Method
from qconvert.servers.deployment import Deployment

_WHY = "servers load gpt-oss in MXFP4 only as it is published"


def is_published_form(layout: Layout, scheme: Scheme) -> bool:
    return layout.model_type == MODEL_TYPE and scheme.weights == GPT_OSS.scheme.weights


def published_schemes(layout: Layout, wanted: Mapping[str, Scheme]) -> dict[str, Scheme]:
    experts = [x for x in layout.linears.values() if x.expert is not None]
    for linear in experts:
        if linear.name not in wanted or not is_published_form(layout, wanted[linear.name]):
            message = f"{linear.unit} must be in MXFP4 too: {_WHY}, with all its experts so"
            raise QconvertError(message, "ignore no experts, or choose --scheme int8")
    return dict.fromkeys((x.name for x in experts), GPT_OSS.scheme)


def method_for(source: Checkpoint, schemes: Iterable[str], asked: Method) -> Method:
    """Weights that came from MXFP4 round to themselves. `refine` could only move them away."""
    stacks = (source.stacked_name(f"{module}.weight") or "" for module in schemes)
    if asked.name == "refine" and all(x.endswith("_blocks") for x in stacks):
        return Method("nearest", "the source is in MXFP4 already, so that loses nothing")
    return asked


def without_kv_scales(deployment: Deployment) -> Deployment:
    if deployment.fp8_kv and not deployment.may_keep_16_bit_kv:
        message = f"--kv-cache fp8: {_WHY}, and then read no KV scales"
        raise QconvertError(message, "use --kv-cache none")
    return replace(deployment, fp8_kv=False)


def refuse_mix(option: str) -> QconvertError:
    return QconvertError(f"{option}: {_WHY}, so there is nothing to mix", f"drop {option}")


def remark() -> Finding:
    message = (
        f"{_WHY}, so that is written: the experts are quantized, all else and the KV cache stay "
        "in 16 bits, and the server decides how inputs are rounded"
    )
    return rules.finding("scheme-substituted", "--scheme", message, "nothing")
