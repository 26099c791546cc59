"""What each target runs: one document, and the tables that show it."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from qconvert.findings import finding_from
from qconvert.formats.schemes import SCHEMES, SUGGESTED, Scheme
from qconvert.reports.backends import describe_cache, print_backends
from qconvert.reports.report import REPORT_FORMAT
from qconvert.reports.terminal import print_findings, print_table, show
from qconvert.servers.base import Release
from qconvert.servers.faults import check_server
from qconvert.servers.fleet import common_scheme, standings
from qconvert.servers.lookup import default_scheme
from qconvert.servers.support import known_faults, scheme_faults, support
from qconvert.targets.gpus import Target, card_memory

_CARDS_SHOWN = 3
_WIDTH = 100
_LEGEND = """\
native       runs as the scheme intends
fallback     saves memory, but computes in 16 bits
flag         runs with a server flag or variable
unconfirmed  may not run, or not on every such machine
no           does not run
*            a fault has been reported

For kernels, shapes, experts and faults: qconvert targets --target NAME"""
_NEEDS = ("rows", "columns", "width", "hidden", "either")


def targets_document(
    targets: Sequence[Target], server: Release, is_fleet: bool = False
) -> dict[str, Any]:
    return {
        "format": REPORT_FORMAT,
        "server": str(server),
        "targets": [_describe(target, server) for target in targets],
        "findings": [asdict(finding) for finding in check_server(server)],
        "fleet": _describe_fleet(targets, server) if is_fleet else None,
    }


def _describe_fleet(targets: Sequence[Target], server: Release) -> dict[str, Any]:
    return {
        "target": ",".join(x.name for x in targets),
        "default_scheme": common_scheme(targets, server).name,
        "default_scheme_with_experts": common_scheme(targets, server, has_experts=True).name,
        "schemes": {name: standings(x, targets, server)[0] for name, x in SCHEMES.items()},
    }


def _describe(target: Target, server: Release) -> dict[str, Any]:
    return {
        "name": target.name,
        "cards": [{"name": card, "memory": card_memory(card)} for card in target.cards],
        "default_scheme": default_scheme(target, server).name,
        "default_scheme_with_experts": default_scheme(target, server, has_experts=True).name,
        "bf16": target.has_bf16,
        "kv_cache": describe_cache(target, server),
        "schemes": {name: _describe_scheme(s, target, server) for name, s in SCHEMES.items()},
        "faults": [
            {
                **{key: getattr(finding, key) for key in ("code", "severity", "where")},
                **{"message": finding.message, "fix": finding.fix},
                **{"source": rule.source, "versions": rule.versions},
                "confirmed": not rule.doubt_for(server) and rule.holds(server),
            }
            for finding, rule in known_faults(target, server)
        ],
    }


def _describe_scheme(scheme: Scheme, target: Target, server: Release) -> dict[str, Any]:
    return {
        "dense": asdict(support(scheme, target, server)),
        "experts": asdict(support(scheme, target, server, experts=True)),
        "has_faults": bool(scheme_faults(scheme, target, server)),
    }


def print_overview(document: Mapping[str, Any]) -> None:
    _print_dense(document)
    print_findings(map(finding_from, document["findings"]))
    show(_LEGEND)


def _print_dense(document: Mapping[str, Any]) -> None:
    show(f"Dense layers under {document['server']}\n")
    first = [scheme.name for scheme in SUGGESTED]
    rows = [
        [
            target["name"],
            *(_cell(target["schemes"][name]) for name in first),
            target["kv_cache"]["fp8"],
            ", ".join(card["name"] for card in target["cards"][:_CARDS_SHOWN])
            + ", ..." * (len(target["cards"]) > _CARDS_SHOWN),
        ]
        for target in document["targets"]
    ]
    titles = ["target", *first, "fp8 KV", "cards"]
    print_table(titles, rows, len(titles))
    others = [name for name in SCHEMES if name not in first]  # one table would be too wide
    rows = [[x["name"], *(_cell(x["schemes"][k]) for k in others)] for x in document["targets"]]
    print_table(["target", *others], rows, 1 + len(others))


def _cell(scheme: Mapping[str, Any]) -> str:
    status = scheme["dense"]["status"]
    return f"{status}*" if scheme["has_faults"] and status != "no" else status


def print_details(document: Mapping[str, Any]) -> None:
    for target in document["targets"]:
        show(f"{target['name']} under {document['server']}\n")
        cards = (f"{card['name']} ({card['memory'] >> 30} GB)" for card in target["cards"])
        _fact("cards", ", ".join(cards) or "none")
        dense, other = target["default_scheme"], target["default_scheme_with_experts"]
        _fact("default", dense + f"; for a model with experts, {other}" * (other != dense))
        _fact("bfloat16", _yes(target["bf16"]))
        cache = target["kv_cache"]
        features = f"queries in fp8: {_yes(cache['fp8_queries'])}; "
        features += f"scales for each head: {_yes(cache['per_head_scales'])}"
        _fact("fp8 KV", cache["fp8"] + ("" if cache["fp8"] == "no" else f" ({features})"))
        show("")
        _print_kernels(target["schemes"])
        print_backends(cache)
        if target["faults"]:
            show("Known faults\n")
        for fault in target["faults"]:
            show(f"{fault['severity']}[{fault['code']}]: {fault['message']}", fault["severity"])
            show(f"  fix: {fault['fix']}")
            show(f"  source: {fault['source']} (versions: {fault['versions']})\n")
    if fleet := document["fleet"]:
        _print_dense(document)
        usual, with_experts = fleet["default_scheme"], fleet["default_scheme_with_experts"]
        usual += f", or {with_experts} for a model with experts" * (with_experts != usual)
        running = [name for name, worst in fleet["schemes"].items() if worst != "no"]
        show(f"One checkpoint for {fleet['target']}\n")
        _fact("may be in", ", ".join(running) or "no scheme")
        _fact("default", usual if running else "none")
        show("")
    print_findings(map(finding_from, document["findings"]))


def _print_kernels(schemes: Mapping[str, Any]) -> None:
    rows = []
    remarks = []
    sources: dict[str, int] = {}
    for name, scheme in schemes.items():
        for layers in ("dense", "experts"):
            status, kernel = scheme[layers]["status"], scheme[layers]["kernel"]
            if kernel is None:
                rows.append([name, layers, status, "-", "-", "-", "-"])
                continue
            needs = (
                f"{of} % {kernel[f'needs_{of}']}" for of in _NEEDS if kernel[f"needs_{of}"] > 1
            )
            number = sources.setdefault(kernel["source"], len(sources) + 1)
            shapes = [", ".join(needs) or "-", str(kernel["prefers"])]
            rows.append([name, layers, status, kernel["name"], *shapes, f"[{number}]"])
            remarks += [f"{name}, {layers}: {remark}" for remark in _remarks(kernel)]
    titles = ["scheme", "layers", "runs", "kernel", "needs on each rank", "padded to", "source"]
    print_table(titles, rows, len(titles))
    for lines in (remarks, [f"[{number}] {source}" for source, number in sources.items()]):
        if lines:
            show("\n".join(lines) + "\n")


def _remarks(kernel: Mapping[str, Any]) -> Iterable[str]:
    if settings := [*kernel["server_env"], *kernel["server_flags"]]:
        yield f"serve with {' '.join(settings)}"
    if kernel["in_float16"] and not settings:
        yield "with --dtype float16, a slower kernel takes more shapes"
    if kernel["unconfirmed"]:
        yield kernel["unconfirmed"]
    if kernel["shapes_unconfirmed"]:
        yield f"the needs are unconfirmed: {kernel['shapes_unconfirmed']}"


def _fact(label: str, value: str) -> None:
    show(textwrap.fill(f"{label:<10}{value}", _WIDTH, subsequent_indent=" " * 10))


def _yes(value: bool) -> str:
    return "yes" if value else "no"
