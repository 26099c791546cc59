"""A plan under `--max-size` or `--target-kl`: before the measuring, and after."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from qconvert import rules
from qconvert.checkpoint.quantization.dialects import tensors_of
from qconvert.errors import QconvertError
from qconvert.findings import Finding, has_error, merge
from qconvert.formats.packed_int import GROUPS
from qconvert.formats.schemes import INT8, NVFP4, NVFP4A16, Scheme, TensorSpec, packed
from qconvert.models.layout import Layout
from qconvert.planning.gpt_oss import is_published_form, refuse_mix
from qconvert.planning.gpu_memory import check_fit
from qconvert.planning.method import OWN_METHODS, Method
from qconvert.planning.padding import widest
from qconvert.planning.plan import KlTarget, Plan, reassigned
from qconvert.planning.size_budget import Budget, Choice, Losses, choose, file_bytes
from qconvert.servers.deployment import Audio, Deployment
from qconvert.servers.fleet import standings

_OF_FIT = ("memory-insufficient", "memory-tight")


@dataclass
class KlUnreachable(Exception):
    """`outcome` is as in a `KlTarget`."""

    finding: Finding
    outcome: Mapping[str, Any]


def plan_within(
    nbytes: int,
    smallest: Scheme | None,
    in_8_bits: Scheme,
    deployment: Deployment,
    plan_in: Callable[[Scheme], Plan],
) -> Plan:
    """The plan in the smallest scheme, with its `budget`. It fails if even that is too large."""
    plan, *others = _ladder("--max-size", nbytes, smallest, in_8_bits, deployment, plan_in)
    sizes = _unit_sizes([plan, *islice((x for x in others if _can_mix(plan, x.scheme)), 1)])
    if (whole := file_bytes(plan.cast.specs(plan.source.specs))) <= nbytes:
        raise QconvertError(
            f"--max-size: {plan.source.name} takes {_megabytes(whole)} in 16 bits, so it fits",
            "give a smaller size, or drop --max-size",
        )
    least = file_bytes(plan.outputs)
    budget = Budget(nbytes, least - sum(min(x.values()) for x in sizes.values()), sizes)
    # The card must hold what the budget allows, not only the smallest mix.
    load = replace(plan.load, shared=plan.load.shared + max(0, nbytes - least))
    findings = [x for x in plan.findings if x.code not in _OF_FIT]
    findings += check_fit(plan.padded, plan.scheme, load, plan.deployment)
    if least > nbytes:
        findings.append(_unreachable(plan, budget))
    return replace(plan, budget=budget, load=load, findings=merge(findings))


def plan_for_kl(
    limit: float,
    smallest: Scheme | None,
    in_8_bits: Scheme,
    deployment: Deployment,
    plan_in: Callable[[Scheme], Plan],
) -> Plan:
    """The plan in the smallest scheme, with its `kl_target` and a budget that allows any mix."""
    first, *others = _ladder("--target-kl", 0, smallest, in_8_bits, deployment, plan_in)
    mixed = list(islice((x for x in others if _can_mix(first, x.scheme)), 1))
    plans = [first, *(mixed or others[:1])]
    target = KlTarget(limit, widest(x.padding for x in plans), can_mix=bool(mixed))
    plans = [replace(x, kl_target=target) for x in plans]
    plans = [x if x.padding == target.padding else reassigned(x, {}) for x in plans]
    sizes = _unit_sizes(plans)
    fixed = file_bytes(plans[0].outputs) - sum(min(x.values()) for x in sizes.values())
    most = fixed + sum(x[None] for x in sizes.values())
    return replace(plans[0], budget=Budget(most, fixed, sizes))


def check_searchable(name: str, layout: Layout, method: Method | None, audio: Audio) -> None:
    """Refuses what `--target-kl` cannot measure, or cannot mix without starting anew."""
    if method and method.name not in OWN_METHODS:
        raise QconvertError(
            "--target-kl cannot be used with llm-compressor's methods, which would have to run "
            "anew for each mix",
            "use --method auto, refine or nearest; or keep the method, with --max-kl as a gate",
        )
    if not layout.generates:
        raise QconvertError(
            f"--target-kl measures the next token's probabilities, and {name} generates no text",
            "use --max-size, and gate an embedder with --min-cosine, or a classifier with --max-kl",
        )
    if layout.blueprint.encoded and audio != "covered":
        raise QconvertError(
            f"--target-kl: {name} is only ever sent audio, so its KL on text would say nothing",
            "give recordings with --calibration",
        )


def sizes_with(budget: Budget, finer: Mapping[str, Choice]) -> dict[str, dict[Choice, int]]:
    """A unit that `finer` gives fp8 takes that in place of int8, which is as large."""
    return {
        unit: {(finer.get(unit) or x) if x == INT8 else x: size for x, size in own.items()}
        for unit, own in budget.sizes.items()
    }


def best_mix(plan: Plan, losses: Losses, finer: Mapping[str, Choice]) -> Plan:
    budget = plan.budget
    assert budget
    sizes = sizes_with(budget, finer)
    room = budget.nbytes - budget.fixed
    while room >= budget.least - budget.fixed:
        mixed = reassigned(plan, choose(sizes, losses, room))
        # Two schemes may together need more padding than either.
        if (excess := file_bytes(mixed.outputs) - budget.nbytes) <= 0:
            return mixed
        room -= excess
    return reassigned(plan, {})


def _ladder(
    option: str,
    nbytes: int,
    smallest: Scheme | None,
    in_8_bits: Scheme,
    deployment: Deployment,
    plan_in: Callable[[Scheme], Plan],
) -> list[Plan]:
    """In the smallest scheme, and then in those of 8 bits. int4 joins if they exceed `nbytes`."""
    # Where it falls back, nvfp4 computes as nvfp4a16 does, so a fleet loses nothing by it.
    fares = standings(NVFP4, (x.target for x in deployment.members), deployment.server)
    is_native = "native" in fares and fares[0] in ("native", "fallback")
    first = smallest or (NVFP4 if is_native and deployment.audio != "missing" else NVFP4A16)
    plans = [plan_in(scheme) for scheme in (first, *_finer(first, in_8_bits))]
    if is_published_form(plans[0].layout, first):
        raise refuse_mix(option)
    usable = [x for x in plans if _is_servable(x) or x.scheme == smallest] or plans[-1:]
    if not (smallest or usable[0].scheme.is_sub_byte) and file_bytes(usable[0].outputs) > nbytes:
        in_int4 = (plan_in(packed(4, group)) for group in sorted(GROUPS, reverse=True))
        if found := next(filter(_is_servable, in_int4), None):  # where NVFP4 has no kernel
            usable = [found, *filter(_is_servable, map(plan_in, _finer(found.scheme, in_8_bits)))]
    return usable


def _finer(smallest: Scheme, in_8_bits: Scheme) -> list[Scheme]:
    """Those of 8 bits that may be mixed with it, the best first.

    Beside int4, w8a16 runs on the same kernels, and every release reads both as one format.
    """
    if not smallest.is_sub_byte:
        return []
    if smallest.format.is_packed_in_words:
        return [packed(8, smallest.weights.group), in_8_bits]
    return [in_8_bits]


def _is_servable(plan: Plan) -> bool:
    return not has_error(x for x in plan.findings if x.code not in _OF_FIT)


def _can_mix(plan: Plan, other: Scheme) -> bool:
    unit = plan.layout.linears[next(iter(plan.schemes))].unit
    return _is_servable(reassigned(plan, {unit: other}))


def _unit_sizes(plans: list[Plan]) -> dict[str, dict[Choice, int]]:
    """Of the weights, scales and all, for the units that the first plan quantizes."""
    first = plans[0]
    plain = first.cast.specs(first.source.specs)
    tensors: dict[str, dict[Choice, dict[str, TensorSpec]]] = defaultdict(lambda: defaultdict(dict))
    for module in first.schemes:
        choices, name = tensors[first.layout.linears[module].unit], f"{module}.weight"
        shape = first.padded.shape_of(module)
        for scheme in filter(None, (plan.schemes.get(module) for plan in plans)):
            choices[scheme] |= {f"{module}.{k}": v for k, v in tensors_of(scheme, *shape).items()}
        choices[None][name] = TensorSpec(plain[name].dtype, shape)
    return {unit: {k: file_bytes(v) for k, v in x.items()} for unit, x in tensors.items()}


def _megabytes(nbytes: int) -> str:
    """Rounded up, so that it can be given back as an option."""
    step, unit = (10**7, "GB") if nbytes >= 10**9 else (10**4, "MB")
    return f"{-(-nbytes // step) / 100:.2f}{unit}"


def _unreachable(plan: Plan, budget: Budget) -> Finding:
    message = (
        f"the weights cannot be smaller than {_megabytes(budget.least)}, which is all in "
        f"{plan.scheme.name} but for {_megabytes(budget.fixed)} that stay in 16 bits"
    )
    has_plain_tower = plan.layout.tower and not any(map(plan.layout.is_multimodal, plan.schemes))
    others = {
        "choose --scheme nvfp4 or nvfp4a16 or w4a16": not plan.scheme.is_sub_byte,
        "narrow --ignore": any(plan.ignored.values()),
        "pass --quantize-vision": has_plain_tower,
    }
    fixes = [f"give --max-size {_megabytes(budget.least)} or more", *filter(others.get, others)]
    return rules.finding("size-unreachable", "--max-size", message, ", or ".join(fixes))
