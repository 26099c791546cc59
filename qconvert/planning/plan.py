"""The plan: every tensor that `quantize` will write, and why."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qconvert.checkpoint import quantization_config
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.findings import Finding, merge
from qconvert.formats.schemes import FLOAT_DTYPES, Scheme, TensorSpec
from qconvert.layout.completeness import check_complete
from qconvert.layout.kv_scales import KINDS, scale_name
from qconvert.layout.model import (
    HEAD,
    WIDTH_KEY,
    Layout,
    UnsupportedLayout,
    natural_order,
    read_layout,
)
from qconvert.planning.padding import Padding, plan_padding
from qconvert.planning.selection import resolve_ignore
from qconvert.planning.servability import Deployment, check_servable
from qconvert.targets.dtypes import check_dtype


@dataclass(frozen=True)
class Plan:
    """`layout` is the source's. `schemes` holds the quantized modules, `outputs` every tensor.

    `kv_scales` gives for each such tensor the attention module and which of q, k and v it scales.
    """

    source: Checkpoint
    layout: Layout
    deployment: Deployment
    scheme: Scheme
    schemes: dict[str, Scheme]
    ignored: dict[str, list[str]]
    padding: Padding | None
    kv_scales: dict[str, tuple[str, str]]
    config: dict[str, Any]
    outputs: dict[str, TensorSpec]
    findings: list[Finding]

    @property
    def output_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())

    @property
    def needs_calibration(self) -> bool:
        return self.deployment.fp8_kv or any(s.has_input_scale for s in self.schemes.values())


def make_plan(
    source: Checkpoint, scheme: Scheme, deployment: Deployment, ignore: Sequence[str] = ()
) -> Plan:
    layout = original_layout(source)
    ignored = resolve_ignore(layout, ignore)
    left_alone = {module for modules in ignored.values() for module in modules}
    schemes = {name: scheme for name in layout.linears if name not in left_alone}
    if not schemes:
        raise QconvertError("--ignore leaves nothing to quantize", "narrow the patterns")
    padding = plan_padding(layout, source.specs, schemes, deployment.target, deployment.tp)
    padded = layout.with_width(padding.padded_width) if padding else layout

    # Derived from what will be written. A tied head has no tensor, but servers still build it.
    sixteen_bit = [
        *(name for name in layout.linears if name not in schemes),
        *(name for name in layout.other_matrices if "embed_tokens" not in name),
        HEAD,
    ]
    config = source.config | {WIDTH_KEY: padded.width}
    config["quantization_config"] = quantization_config.build(
        scheme, list(dict.fromkeys(sixteen_bit)), deployment.fp8_kv
    )
    cached = layout.attention_modules if deployment.fp8_kv else []
    kv_scales = {scale_name(module, kind): (module, kind) for module in cached for kind in KINDS}
    dtype_faults = check_dtype(source.config, deployment.target, "auto", is_quantized=True)
    return Plan(
        source=source,
        layout=layout,
        deployment=deployment,
        scheme=scheme,
        schemes=schemes,
        ignored=ignored,
        padding=padding,
        kv_scales=kv_scales,
        config=config,
        outputs=_outputs(source.specs, schemes, padding, kv_scales),
        findings=merge([*check_servable(padded, schemes, deployment), *dtype_faults]),
    )


def original_layout(source: Checkpoint) -> Layout:
    """The layout of a model that must be whole and unquantized: a source, or a reference."""
    unquantized = "use the model's bf16, fp16 or fp32 release"
    if quantization_config.find(source.config):
        raise QconvertError(f"{source.name} is already quantized", unquantized)
    try:
        layout = read_layout(source.config, source.specs)
    except UnsupportedLayout as error:
        raise QconvertError(
            f"{source.name} is not supported: {error}",
            "qconvert takes dense text decoders, such as Llama, Qwen, Mistral, Gemma and Phi-3",
        ) from error
    for name in layout.linears:
        spec = source.specs.get(f"{name}.weight")
        if spec is None or spec.dtype not in FLOAT_DTYPES:
            raise QconvertError(f"{name} in {source.name} is already quantized", unquantized)
    for finding in check_complete(source.config, source.specs, layout):
        raise QconvertError(f"{source.name}: {finding.message}", "download the model again")
    return layout


def _outputs(
    specs: Mapping[str, TensorSpec],
    schemes: Mapping[str, Scheme],
    padding: Padding | None,
    kv_scales: Iterable[str],
) -> dict[str, TensorSpec]:
    outputs: dict[str, TensorSpec] = {}
    for name, spec in specs.items():
        spec = padding.padded_spec(name, spec) if padding else spec
        module, _, suffix = name.rpartition(".")
        if suffix == "weight" and module in schemes:
            stored = schemes[module].tensors(*spec.shape)
            outputs |= {f"{module}.{suffix}": part for suffix, part in stored.items()}
        else:
            outputs[name] = spec
    outputs |= dict.fromkeys(kv_scales, TensorSpec("F32", (1,)))
    return {name: outputs[name] for name in sorted(outputs, key=natural_order)}
