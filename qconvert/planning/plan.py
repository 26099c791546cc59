"""The plan: every tensor that `quantize` will write, and why."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from qconvert import rules
from qconvert.checkpoint.arrangement import Arrangement
from qconvert.checkpoint.header import natural_order
from qconvert.checkpoint.quantization import gpt_oss as published
from qconvert.checkpoint.quantization.compressed_tensors import (
    stops_transformers,
    with_scales_per_head,
)
from qconvert.checkpoint.quantization.dialects import tensors_of
from qconvert.checkpoint.quantization.quantized_source import decoded_from
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.findings import Finding, merge
from qconvert.formats.schemes import INT8, SCALAR, UNQUANTIZED, Scheme, TensorSpec
from qconvert.models.completeness import check_guessed
from qconvert.models.layout import Layout
from qconvert.planning import gpt_oss
from qconvert.planning.audio import check_audio
from qconvert.planning.gpu_memory import Load, check_fit, measure_load
from qconvert.planning.ignore_list import describe_quantization
from qconvert.planning.llmcompressor_recipe.rotations import added_tensors, rotated_config
from qconvert.planning.method import NEAREST, SMOOTHING_METHODS, Method, takes_turns
from qconvert.planning.padding import Padding, check_skipped_padding, plan_padding
from qconvert.planning.selection import resolve_ignore, select, substitute
from qconvert.planning.servability import check_input_type, check_servable
from qconvert.planning.served_types import Cast, is_fp32, plan_cast
from qconvert.planning.size_budget import Budget, Choice
from qconvert.planning.source_model import read_for_release
from qconvert.planning.unquantized.output import (
    cache_form,
    check_purpose,
    plain_arrangement,
    served_schemes,
)
from qconvert.servers.base import Release
from qconvert.servers.cache_faults import rounds_queries
from qconvert.servers.deployment import Deployment
from qconvert.servers.fleet import on_each_member
from qconvert.servers.interface import server_of
from qconvert.servers.loaders.prefixes import check_names
from qconvert.servers.loaders.tensors import written_scales
from qconvert.servers.releases.misread_files import spelled_for
from qconvert.servers.served_model import attention_of, check_planned
from qconvert.servers.vllm.kv_cache import why_no_kv_scales
from qconvert.servers.vllm.lora import fused_widths
from qconvert.servers.vllm.stored_forms import written_arrangement
from qconvert.servers.vllm.workarounds import kv_scale_kinds
from qconvert.targets.fleet import Member

Assignment = Callable[[Layout], Mapping[str, Choice]]

_PADDED_BY_NAME = (
    "serve it at another --tp; --method nearest or refine pads it, and adapters then need `adapt`"
)


@dataclass(frozen=True)
class Alone:
    """The plan that a member of a fleet would have alone, and how the fleet's differs from it."""

    scheme: str
    kernels: list[dict[str, Any]]
    kv_cache: str
    output_bytes: int
    cache_tokens: int | None
    costs: dict[str, str]


@dataclass(frozen=True)
class KlTarget:
    """All its mixes have one `padding`, so that they can share tensors.

    Unless `can_mix`, the server takes the budget's schemes only apart, each beside 16 bits.
    `outcome` is what the search measured, as a report holds it.
    """

    limit: float
    padding: Padding | None
    can_mix: bool
    outcome: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """`layout` is the source's, and `padded` the output's.

    `schemes` holds the quantized modules, `outputs` every tensor. `kv_scales` gives for each such
    tensor the attention module and which of q, k and v it scales. Under a `budget`, all is in the
    smallest scheme until the mix has been measured. Under a `kl_target` too, whose budget allows
    any size. `unpadded` are the widths that the server needs padded for `scheme`, and that are not,
    for the sake of adapters. `added` are the tensors that a recipe's rotations bring.
    """

    source: Checkpoint
    layout: Layout
    padded: Layout
    deployment: Deployment
    scheme: Scheme
    schemes: dict[str, Scheme]
    ignored: dict[str, list[str]]
    padding: Padding | None
    kv_scales: dict[str, tuple[str, str]]
    config: dict[str, Any]
    outputs: dict[str, TensorSpec]
    load: Load
    findings: list[Finding]
    method: Method
    quantize_vision: bool
    assign: Assignment
    unpadded: set[str]
    cast: Cast
    added: tuple[str, ...] = ()
    budget: Budget | None = None
    kl_target: KlTarget | None = None
    alone: Mapping[Member, Alone] = field(default_factory=dict)

    @cached_property
    def output_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())

    @cached_property
    def arrangement(self) -> Arrangement:
        """How `outputs` lie in the files."""
        return _arrangement(self.source, self.layout, self.scheme, self.outputs)

    @cached_property
    def calibrated_points(self) -> list[tuple[str, str]]:
        """Each module, and its `input`, `q`, `k` or `v`, that our own calibration must reach."""
        inputs = [
            (name, "input")
            for name, scheme in self.schemes.items()
            if scheme.calibrates_inputs or self.method.name == "refine"
        ]
        return [*inputs, *self.kv_scales.values()]

    @cached_property
    def copied(self) -> list[str]:
        """The source's tensors that are not quantized."""
        replaced = {f"{module}.weight" for module in self.schemes} | self.kv_scales.keys()
        return sorted(self.source.specs.keys() - replaced, key=natural_order)

    @property
    def prices_int8(self) -> bool:
        """Whether the matrices that int8 would damage are looked for."""
        schemes = self.budget.schemes if self.budget else self.schemes.values()
        return self.method.is_auto and INT8 in schemes

    @property
    def is_only_auto(self) -> bool:
        """Whether no named method gives this output."""
        is_unbalanced = self.method.name == "refine" and not self.method.balances
        return bool(self.unpadded or self.prices_int8 or is_unbalanced)

    @cached_property
    def turned_kinds(self) -> tuple[str, ...]:
        """Those of q, k and v whose rounding `refine` lessens, by turning pairs of channels.

        Not under a budget, whose mixes share their folds whatever their schemes and cache.
        """
        has_schemes = any(map(takes_turns, set(self.schemes.values())))
        if self.budget or not (self.method.balances and self.kv_scales and has_schemes):
            return ()
        layers = attention_of(self.config, self.padded)
        members = self.deployment.members
        has_queries = any(rounds_queries(x.server, x.target, layers) for x in members)
        return ("q", "k", "v") if has_queries else ("k", "v")

    @property
    def fits_adapters(self) -> bool:
        """Whether each channel keeps its place and size, which a LoRA adapter relies on."""
        if self.turned_kinds or (self.padding and not self.padding.fits_adapters):
            return False
        if self.method.balances:
            # Each mix of a search has the folds of the smallest.
            schemes = [*self.schemes.values(), *[self.scheme] * bool(self.kl_target)]
            return not any(x.format.gains_from_smoothing for x in schemes)
        if recipe := self.method.recipe:
            return all(step.groups for step in recipe.steps)
        return self.method.name not in SMOOTHING_METHODS

    @property
    def max_size(self) -> int | None:
        return self.budget.nbytes if self.budget and not self.kl_target else None

    @property
    def is_mixed(self) -> bool:
        """Whether the units' schemes are chosen by measuring."""
        return bool(self.budget or self.prices_int8)

    @property
    def needs_calibration(self) -> bool:
        return bool(self.calibrated_points or self.is_mixed or self.method.holds_model)


def make_plan(
    checkpoint: Checkpoint,
    scheme: Scheme,
    deployment: Deployment,
    ignore: Sequence[str] = (),
    quantize_vision: bool = False,
    method: Method = NEAREST,
    assign: Assignment = lambda layout: {},
    pads: bool = True,
    fixed_padding: Padding | None = None,
) -> Plan:
    """`assign` gives the units that take another choice than `scheme`."""
    source, layout = read_for_release(checkpoint, deployment.server)
    if is_published := gpt_oss.is_published_form(layout, scheme):
        deployment = gpt_oss.without_kv_scales(deployment)
    if deployment.fp8_kv:
        require_kv_scales(layout, deployment.server)
    ignored = resolve_ignore(layout, ignore)
    is_plain = scheme == UNQUANTIZED
    schemes = {} if is_plain else dict.fromkeys(select(layout, ignored, quantize_vision), scheme)
    schemes = _changed(layout, schemes, assign(layout))
    if is_published:
        schemes = gpt_oss.published_schemes(layout, schemes)
        method = gpt_oss.method_for(source, schemes, method)
    withheld = fused_widths(layout, deployment) if method.is_auto else set()
    wanted = plan_padding(layout, source, schemes, deployment) if withheld else None
    unpadded = withheld.intersection(wanted.widths if wanted else ())

    def pad() -> tuple[Padding | None, Layout]:
        served = schemes or served_schemes(layout, deployment)
        spares_adapters = not method.balances
        given = layout, source, served, deployment, withheld, spares_adapters
        made = fixed_padding or plan_padding(*given)
        return made, layout.with_widths(made.padded_widths) if made else layout

    padding, padded = pad() if pads else (None, layout)
    if substitutes := {} if is_published else substitute(padded, schemes, deployment, unpadded):
        others = {unit: x[0] for unit, x in substitutes.items()}
        if not any(others.get(layout.linears[x].unit, scheme) for x in schemes):
            message = f"no layer can be quantized: {next(iter(substitutes.values()))[1]}"
            raise QconvertError(message, "serve the original model, or choose another --server")
        schemes = _changed(layout, schemes, others)
        padding, padded = pad()

    main = scheme if scheme in schemes.values() else next(iter(schemes.values()), scheme)
    cast = plan_cast(source, layout, deployment.target, is_fp32(source, layout))
    config = cast.config(padding.padded_config(source.config) if padding else source.config)
    kinds = kv_scale_kinds(config, layout, deployment) if deployment.fp8_kv else ()
    if is_published:
        config["quantization_config"] = published.build()
    elif schemes:
        config["quantization_config"] = describe_quantization(
            layout, schemes, main, deployment.fp8_kv, deployment.server
        )
    elif deployment.fp8_kv:
        config["quantization_config"], kinds, _ = cache_form(config, layout, deployment)
    if kinds and method.has_scales_per_head:
        config["quantization_config"] = with_scales_per_head(config["quantization_config"])
    rotating = method.recipe if method.recipe and method.recipe.rotates else None
    if rotating:
        config = rotated_config(config, rotating, padded)
    server = server_of(deployment.server)
    config = spelled_for(config, deployment.server)
    dialect = config["quantization_config"]["quant_method"] if kinds else ""
    kv_scales = written_scales(layout, kinds, deployment.server, dialect)
    outputs = _outputs(cast.specs(source.specs), schemes, padding, kv_scales)
    if method.has_scales_per_head:
        outputs |= {name: _per_head(layout, *point) for name, point in kv_scales.items()}
    added = added_tensors(config, padded, outputs) if rotating else {}
    outputs |= added
    load = measure_load(padded, schemes, outputs)

    def check_member(member: Deployment) -> Iterator[Finding]:
        yield from check_planned(config, layout, schemes, member, kinds if kv_scales else ())
        for x in check_servable(padded, schemes, member):
            yield replace(x, fix=_PADDED_BY_NAME) if x.where in unpadded else x
        yield from server.check_dtype(source.config, member.target, "auto", bool(schemes))
        dtype = server.dtype(config, member.target)
        yield from check_input_type(padded, schemes, member, dtype, is_asked=False)

    stored = _arrangement(source, layout, scheme, outputs).stored_specs(outputs)
    findings = [
        *check_audio(layout, schemes.values(), deployment, method),
        *on_each_member(deployment, check_member, set(schemes.values()), bool(layout.experts)),
        *check_names(source, layout, deployment.server),
        *server_of(deployment.server).check_stored_experts(stored, layout),
        *(
            check_purpose(config, padded, outputs, deployment, is_padded=bool(padding))
            if is_plain
            else check_fit(padded, scheme, load, deployment)
        ),
        *on_each_member(deployment, partial(check_skipped_padding, padded, schemes)),
        *_remarks(source, config, layout, schemes, substitutes),
        *([gpt_oss.remark()] if is_published else []),
    ]
    if method.recipe:
        findings += method.recipe.remarks(layout, set(schemes).union(*ignored.values()))
    return Plan(
        source=source,
        layout=layout,
        padded=padded,
        deployment=deployment,
        scheme=scheme,
        schemes=schemes,
        ignored=ignored,
        padding=padding,
        kv_scales=kv_scales,
        config=config,
        outputs=outputs,
        load=load,
        findings=merge(findings),
        method=method,
        quantize_vision=quantize_vision,
        assign=assign,
        unpadded=unpadded,
        cast=cast,
        added=tuple(added),
    )


def _arrangement(
    source: Checkpoint, layout: Layout, scheme: Scheme, names: Iterable[str]
) -> Arrangement:
    if scheme == UNQUANTIZED:
        return plain_arrangement(source, layout, names)
    if gpt_oss.is_published_form(layout, scheme):
        return published.stacked(names)
    return written_arrangement(layout, names)


def reassigned(plan: Plan, units: Mapping[str, Choice]) -> Plan:
    return _again(replace(plan, assign=lambda layout: units))


def with_16_bit_cache(plan: Plan) -> Plan:
    return _again(replace(plan, deployment=replace(plan.deployment, fp8_kv=False)))


def _again(plan: Plan) -> Plan:
    request = plan.scheme, plan.deployment, list(plan.ignored), plan.quantize_vision, plan.method
    padding = plan.kl_target.padding if plan.kl_target else None
    made = make_plan(plan.source.stored, *request, plan.assign, fixed_padding=padding)
    return replace(made, budget=plan.budget, kl_target=plan.kl_target, alone=plan.alone)


def _changed(
    layout: Layout, schemes: dict[str, Scheme], units: Mapping[str, Choice]
) -> dict[str, Scheme]:
    if not units:
        return schemes
    taken = {x: units.get(layout.linears[x].unit, scheme) for x, scheme in schemes.items()}
    if not any(taken.values()):
        raise QconvertError("nothing is left to quantize", "narrow what is ignored")
    return {module: scheme for module, scheme in taken.items() if scheme}


def require_kv_scales(layout: Layout, release: Release) -> None:
    if why := why_no_kv_scales(layout, release):
        hint = "; or, ".join(filter(None, ("use --kv-cache none", layout.blueprint.remedy)))
        raise QconvertError(f"--kv-cache fp8: {why}", hint)


def _remarks(
    source: Checkpoint,
    config: Mapping[str, Any],
    layout: Layout,
    schemes: Mapping[str, Scheme],
    substitutes: Mapping[str, tuple[Scheme | None, str]],
) -> Iterator[Finding]:
    """What was decided without being asked for."""
    yield from check_guessed(layout)
    for unit, (other, why) in substitutes.items():
        message = f"{why}; it {f'takes {other.name}' if other else 'stays in 16 bits'}"
        yield rules.finding("scheme-substituted", unit, message)
        if not other and unit.endswith(".experts"):
            message = f"{why}; so the experts, which are most of the model, stay in 16 bits"
            fix = "choose a --target on which the server has a kernel for a scheme that loads"
            yield rules.finding("little-quantized", unit, message, fix, severity="warning")
    for module in layout.unknown_matrices():
        message = f"qconvert does not know what {module} is for, so it stays in 16 bits"
        yield rules.finding("layer-unknown", module, message)
    if stops_transformers(config.get("quantization_config", {})):
        what = "experts" if layout.experts else "layers"
        message = f"transformers 5 would load these {what} wrongly, so the config makes it refuse"
        yield rules.finding("vllm-only", what, message)
    if form := decoded_from(source):
        message = (
            f"the source is in {form}, so its weights are rounded twice; KL is measured from it"
        )
        yield rules.finding("source-quantized", source.name, message)


def _per_head(layout: Layout, module: str, kind: str) -> TensorSpec:
    attention = layout.attention[module]
    return TensorSpec("F32", (attention.heads if kind == "q" else attention.kv_heads, 1, 1))


def _outputs(
    specs: Mapping[str, TensorSpec],
    schemes: Mapping[str, Scheme],
    padding: Padding | None,
    kv_scales: Iterable[str],
) -> dict[str, TensorSpec]:
    every = {**specs, **dict.fromkeys(kv_scales, SCALAR)}
    stored_as = cache(tensors_of)  # a hundred thousand experts have only a few shapes
    outputs: dict[str, TensorSpec] = {}
    for name, spec in every.items():
        spec = padding.padded_spec(name, spec) if padding else spec
        module, _, suffix = name.rpartition(".")
        if suffix == "weight" and module in schemes:
            for stored, part in stored_as(schemes[module], *spec.shape).items():
                outputs[f"{module}.{stored}"] = part
        else:
            outputs[name] = spec
    return outputs
