"""A plan as JSON, and in a few lines."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from qconvert.formats.schemes import UNQUANTIZED
from qconvert.planning.gpu_memory import (
    Loaded,
    cache_tokens,
    capacity,
    fits,
    load_in_16_bits,
    working_tp_sizes,
)
from qconvert.planning.plan import Plan
from qconvert.planning.resources import Needs
from qconvert.planning.selection import select
from qconvert.planning.servability import member_kernels
from qconvert.progress import duration
from qconvert.reports.fleet import planned_lines
from qconvert.reports.report import Report
from qconvert.reports.serving import capacity_lines
from qconvert.reports.terminal import evidence_line, print_findings, show, verdict_line
from qconvert.reports.text import printable, search_lines, size, table_lines
from qconvert.servers.cache_faults import serving_backends
from qconvert.servers.served_model import attention_of
from qconvert.servers.versions import parse_server
from qconvert.targets.fleet import Member

_SIXTEEN_BIT = "16-bit"
_METHODS = {"nearest": "nearest rounding", "refine": "refine"}


def plan_facts(plan: Plan, needs: Needs, cards: Sequence[Member]) -> dict[str, Any]:
    """A report's `plan`. `cards` are those that `--target` names."""
    deployment = plan.deployment
    known_card = deployment.memory is not None
    widths = plan.padding.widths if plan.padding else {}
    return {
        "model": plan.source.name,
        "target": deployment.target_name,
        "tp": deployment.tp,
        "server": str(deployment.server),
        "scheme": plan.scheme.name,
        "quantization": None,
        "is_written": True,
        "method": plan.method.name,
        "method_reason": plan.method.why or None,
        "distill": plan.method.distills,
        "fits_adapters": plan.fits_adapters,
        "max_size": _budget(plan),
        "target_kl": search_facts(plan),
        "kv_cache": "fp8" if plan.kv_scales else "none",
        "attention_backends": _attention_backends(plan),
        "groups": _groups(plan),
        "shares": shares_of(plan),
        "ignored": {pattern: len(modules) for pattern, modules in plan.ignored.items()},
        "padding": [{"key": key, **vars(widening)} for key, widening in widths.items()],
        "source_bytes": plan.source.nbytes,
        "output_bytes": plan.output_bytes,
        "bytes_per_gpu": plan.load.on_each_rank(deployment.tp),
        "gpu_memory": deployment.memory,
        "fits": fits(plan.padded, plan.load, deployment) if known_card else None,
        "cache_tokens": cache_tokens(plan.padded, plan.load, deployment),
        "tp_sizes": working_tp_sizes(plan.padded, plan.schemes, plan.load, deployment),
        "needs": vars(needs),
        "fleet": list(_members(plan)),
        "capacity": list(_capacity(plan, cards)),
    }


def _capacity(plan: Plan, cards: Sequence[Member]) -> Iterator[dict[str, Any]]:
    before = Loaded(plan.layout, {}, load_in_16_bits(plan.layout, plan.schemes, plan.outputs))
    after = Loaded(plan.padded, plan.schemes, plan.load)
    for card, here in zip(cards, plan.deployment.members, strict=True):
        yield from capacity(before, after, replace(card, memory=here.memory), here)


def _members(plan: Plan) -> Iterator[dict[str, Any]]:
    for member, here in zip(plan.deployment.fleet, plan.deployment.members, strict=False):
        yield {
            "name": member.name,
            "target": member.target.name,
            "kernels": member_kernels(plan.padded, plan.schemes, here),
            "gpu_memory": here.memory,
            "fits": fits(plan.padded, plan.load, here) if here.memory else None,
            "cache_tokens": cache_tokens(plan.padded, plan.load, here),
            "alone": asdict(plan.alone[member]) if member in plan.alone else None,
        }


def _attention_backends(plan: Plan) -> dict[str, list[str]]:
    """By GPU, those that will read the fp8 cache."""
    layers = attention_of(plan.source.config, plan.layout)
    members = plan.deployment.members if plan.kv_scales else ()
    found = {x.target.name: serving_backends(x.server, x.target, layers) for x in members}
    return {
        name: list(dict.fromkeys(x.name for x in each.values())) for name, each in found.items()
    }


def _cache(facts: Mapping[str, Any]) -> str:
    if facts["kv_cache"] != "fp8":
        return _SIXTEEN_BIT
    backends = facts.get("attention_backends", {})
    told = [
        " and ".join(names) + f" on {target}" * (len(backends) > 1)
        for target, names in backends.items()
        if names
    ]
    return "fp8, calibrated" + f"; attention by {', '.join(told)}" * bool(told)


def _budget(plan: Plan) -> dict[str, Any] | None:
    if (budget := plan.budget) is None or plan.kl_target:
        return None
    schemes = [scheme.name for scheme in budget.schemes]
    return {"bytes": budget.nbytes, "least_bytes": budget.least, "schemes": schemes}


def search_facts(plan: Plan) -> dict[str, Any] | None:
    if not (plan.budget and (target := plan.kl_target)):
        return None
    schemes = [scheme.name for scheme in plan.budget.schemes]
    facts = {"limit": target.limit, "schemes": schemes, "can_mix": target.can_mix}
    return {**facts, "data": None, "samples": None, "trials": [], "met": None, **target.outcome}


def _planned_search(target: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    schemes = (", " if target["can_mix"] else " or ").join(target["schemes"])
    yield "target", f"KL {target['limit']:g}, by the smallest mix of {schemes} and {_SIXTEEN_BIT}"
    yield "", "quantize measures whether it can be met; the figures here are of the smallest"


def shares_of(plan: Plan) -> dict[str, float]:
    """Of the weights that were to be quantized, by the scheme that they took."""
    layout = plan.layout
    weights: Counter[str] = Counter()
    for module in select(layout, plan.ignored, plan.quantize_vision):
        scheme = plan.schemes.get(module)
        weights[scheme.name if scheme else _SIXTEEN_BIT] += math.prod(layout.shape_of(module))
    return {name: count / weights.total() for name, count in weights.most_common()}


def _groups(plan: Plan) -> list[dict[str, Any]]:
    layout = plan.layout
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for module in (*layout.linears, *layout.other_matrices):
        scheme, linear = plan.schemes.get(module), layout.linears.get(module)
        key = layout.group_of(module), scheme.name if scheme else _SIXTEEN_BIT
        if key not in groups:
            is_expert = linear is not None and linear.expert is not None
            kernel = plan.deployment.kernel(scheme, is_expert) if scheme else None
            widths = plan.padding.widths if plan.padding else {}
            groups[key] = {
                "name": key[0],
                "scheme": key[1],
                "kernel": kernel and kernel.name,
                "mode": kernel and kernel.mode,
                "padding": linear.width_key if linear and linear.width_key in widths else None,
                "modules": 0,
                "parameters": 0,
            }
        groups[key]["modules"] += 1
        groups[key]["parameters"] += math.prod(layout.shape_of(module))
    return list(groups.values())


def print_plan(report: Report, command: str, verbose: bool) -> None:
    """`command` carries the plan out."""
    assert report.plan is not None
    show(f"{verdict_line(report)}\n", report.verdict)
    if report.verdict == "pass" and not report.plan["is_written"]:
        is_warned = any(finding.severity == "warning" for finding in report.findings)
        how = "may fail on it, as the warnings say" if is_warned else "can quantize it as it is"
        show(f"The server {how}. This measures the loss:\n\n  {command}\n")
    elif report.verdict == "pass":
        if any(finding.code == "tokenizer-needed" for finding in report.findings):
            command += " --tokenizer BASE_MODEL"
        sizes = f"{size(report.plan['source_bytes'])} into {size(report.plan['output_bytes'])}"
        sizes += " or more" * bool(report.plan.get("target_kl"))
        show(f"This turns {sizes}, and then measures the loss:\n\n  {command}\n")
    print_findings(report.findings, verbose)
    show(f"{describe_plan(report.plan)}\n")
    show(evidence_line(report))


def describe_plan(facts: Mapping[str, Any]) -> str:
    title = f"Plan for {facts['model']} on {facts['target']}, tp {facts['tp']}, {facts['server']}"
    product = parse_server(facts["server"]).product
    titles = ("layers", "scheme", f"{product}'s kernel", "padding", "count", "share")
    rows, members = [titles, *_rows(facts)], facts.get("fleet") or []
    if members:  # each has kernels of its own, which are listed below
        rows = [(*row[:2], *row[3:]) for row in rows]
    table = [f"  {line}" for line in table_lines(rows[0], rows[1:], len(rows[0]) - 2)]
    details = [f"  {label:<10}{value}" for label, value in _details(facts)]
    fleet = [f"  {line}".rstrip() for line in planned_lines(members)]
    return printable("\n".join([title, "", *table, "", *details, *fleet]))


def _rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    total = sum(group["parameters"] for group in facts["groups"])
    widened = {x["key"]: f"{x['width']} to {x['padded_width']}" for x in facts["padding"]}
    for group in facts["groups"]:
        absent = "-" if group["scheme"] == _SIXTEEN_BIT else "none"
        kernel = f"{group['kernel']}, {group['mode']}" if group["kernel"] else absent
        share = f"{group['parameters'] / total:.1%}"
        padding = widened.get(group["padding"], "-")
        yield group["name"], group["scheme"], kernel, padding, str(group["modules"]), share


def _details(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    method, why = _METHODS.get(facts["method"]), facts.get("method_reason")
    method = method or f"llmcompressor's {facts['method']}, which holds the whole model in memory"
    if facts["scheme"] == UNQUANTIZED.name:
        rounded = f", and --quantization {x} rounds them" if (x := facts["quantization"]) else ""
        method = f"none: the weights stay in 16 bits{rounded}"
    method += ", distilled" * bool(facts.get("distill"))
    yield "method", f"{method} (auto: {why})" if why else method
    if facts.get("fits_adapters") is False:
        is_known = facts["method"] in (*_METHODS, "gptq", "autoround")
        cure = "rewrite them with `qconvert adapt`" if is_known else "for them use --method auto"
        yield "adapters", f"the original's LoRA adapters will not fit; {cure}"
    if budget := facts.get("max_size"):
        choices = ", ".join([*budget["schemes"], _SIXTEEN_BIT])
        verdict = "can" if budget["least_bytes"] <= budget["bytes"] else "cannot"
        yield "max size", f"{size(budget['bytes'])} {verdict} be met by a measured mix of {choices}"
    if target := facts.get("target_kl"):
        yield from search_lines(target) or _planned_search(target)
    for pattern, count in facts["ignored"].items():
        yield "ignore", f"{pattern}: {count} linears, with those fused to them"
    yield "KV cache", _cache(facts)
    for x in facts["padding"]:
        why = "required" if x["needed"] else "for speed"
        yield "padding", f"{x['key']} {x['width']} to {x['padded_width']}, {why}: {x['reason']}"
    is_written = facts.get("is_written", True)
    after = f" to {size(facts['output_bytes'])}" * is_written
    yield "size", f"{size(facts['source_bytes'])}{after}"
    held = f"{size(facts['bytes_per_gpu'])} of weights on each GPU"
    if facts["fits"] is None:
        yield "serving", f"{held}; name a card, or pass --gpu-memory, to see whether that fits"
    elif facts.get("fleet"):
        yield "serving", held
    else:
        room = f" with room for {facts['cache_tokens']:,} tokens of cache" if facts["fits"] else ""
        verdict = "fits" if facts["fits"] else "does not fit"
        yield "serving", f"{held}: {verdict} {facts['gpu_memory'] / 2**30:.3g} GiB{room}"
    yield from capacity_lines(facts.get("capacity") or [])
    yield "tp sizes", ", ".join(map(str, facts["tp_sizes"])) or "none"
    if not is_written:
        return
    needs = facts["needs"]
    download = f", {size(needs['download'])} of it to download" if needs["download"] else ""
    disk = f"{size(needs['disk'])} of disk{download}"
    yield "this run", f"about {size(needs['memory'])} of memory; {disk}"
    if time := facts.get("time"):
        yield (
            "time",
            _time(time["seconds"], bool(time["untimed"]))
            + (", besides the download" if needs["download"] and time["seconds"] else ""),
        )


def _time(seconds: float | None, is_partial: bool) -> str:
    if seconds is None:
        return "not known until quantize has done such work on this machine"
    if is_partial:
        return f"at least {duration(seconds)}; some stages have not been timed on this machine"
    return f"about {duration(seconds)}, from earlier runs on this machine"
