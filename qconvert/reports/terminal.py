"""Reports for people. Every line reads the same without colour."""

import os
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from qconvert.findings import Finding
from qconvert.reports import fleet, serving
from qconvert.reports.accuracy.lines import accuracy_lines, exchange_lines, other_metrics
from qconvert.reports.figures import cache_trade, figure_lines, loss_lines, worst_blocks
from qconvert.reports.report import Report
from qconvert.reports.text import (
    describe_evidence,
    describe_shares,
    finding_lines,
    printable,
    search_lines,
    size,
    table_lines,
)
from qconvert.servers.backends import scheme_effect
from qconvert.servers.interface import tables_of
from qconvert.servers.versions import parse_server

_COLOURS = {
    **{"error": "red", "warning": "yellow", "note": "cyan"},
    **{"fail": "red", "incomplete": "yellow", "pass": "green"},
}
_REPLY_CHARACTERS = 60


def show(line: str, style_of: str | None = None) -> None:
    style = f"bold {_COLOURS[style_of]}" if style_of and not os.environ.get("NO_COLOR") else ""
    Console(soft_wrap=True).print(Text(printable(line), style=style))


def print_findings(findings: Iterable[Finding], verbose: bool = False) -> None:
    for finding in findings:
        headline, *rest = finding_lines(finding, verbose)
        show(headline, finding.severity)
        show("\n".join(rest) + "\n")


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
    show("\n".join([*table_lines(titles, rows, text_columns), ""]))


def print_report(report: Report, verbose: bool = False) -> None:
    """The verdict, the loss, the size and what to do come first."""
    show(f"{verdict_line(report)}\n", report.verdict)
    print_facts(_outcome(report))
    if lines := fleet.report_lines(report.fleet, report.plan):
        show("\n".join(lines))
    if report.serve_command:
        show(how_to_serve(report))
    print_findings(report.findings, verbose)
    if report.task and (lines := list(exchange_lines(report.task, verbose))):
        show("\n".join(lines))
    if report.refine:
        show(f"{report.refine['gain']}\n\n  {report.refine['command']}\n")
    if verbose:
        print_details(report)
    elif report.execution["device"]:
        show("--verbose adds where the loss comes from, the worst layers, and a sample reply.")
    can_go_on = report.verdict != "fail" and not report.endpoint
    show(evidence_line(report) + ". `verify --serve` asks the server itself." * can_go_on)


def evidence_line(report: Report) -> str:
    return f"Evidence: {evidence_of(report)}"


def evidence_of(report: Report) -> str:
    run, server = report.execution, report.endpoint or {}
    details = {
        "rules": report.server and parse_server(report.server).title,
        "emulation": f"on {run.get('device')}",
        "native-kernels": f"on {run.get('device_name')}",
        "real-server": "its verdict is " + str(server.get("verdict")),
    }
    return describe_evidence(report.evidence, details)


def print_details(report: Report) -> None:
    print_facts(_details(report))
    if rows := list(worst_blocks(report)):
        print_table(("worst blocks", "", "error", "nearest rounding", "fp16 headroom"), rows, 2)


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    if lines := [f"{label:<12}{value}" for label, value in facts]:
        show("\n".join([*lines, ""]))


def labelled(label: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    return (("" if number else label, x) for number, x in enumerate(lines))


def how_to_serve(report: Report) -> str:
    server = parse_server(report.server)
    terms = report.serve_terms
    commands = "\n".join(fleet.command_lines(report.fleet, report.serve_command))
    text = f"{serving.heading(terms)}:\n\n{commands}\n"
    text += "".join(f"\n{remark}\n" for remark in serving.remarks(terms))
    if terms and terms["release"] and report.oldest_server not in (None, terms["release"]):
        text += (
            f"\n{parse_server(report.oldest_server).title} or later can serve it, but not all with "
            "this command.\n`qconvert verify --static --server RELEASE` gives each one's.\n"
        )
    cache = terms["kv_cache_dtype"] if terms else report.kv_cache_dtype
    # Older releases keep the cache 16-bit without a flag, or cannot turn it off.
    if cache == "fp8_e4m3" and scheme_effect(server) == "optional":
        plain = "float16" if report.dtype == "float16" else "bfloat16"
        has_flag = plain in tables_of(server).caches.plain
        text += f"\nThis turns {server.product}'s fp8 KV cache on. To turn it off, "
        text += f"serve with --kv-cache-dtype {plain},\nor " * has_flag
        text += "quantize with --kv-cache none.\n"
    return text


def _outcome(report: Report) -> Iterator[tuple[str, str]]:
    yield from labelled("loss", [*loss_lines(report), *cache_trade(report)])
    yield from labelled("accuracy", accuracy_lines(report.task))
    yield from search_lines((report.plan or {}).get("target_kl"))
    if after := report.sizes.get("checkpoint"):
        before = report.sizes.get("source")
        change = before and f"{size(before)} -> {size(after)} ({after / before:.0%})"
        schemes = describe_shares(report.plan) or ", ".join(report.schemes) or "not quantized"
        yield "size", f"{change or size(after)}, {schemes}" if report.dtype else size(after)
    if report.verdict != "fail":
        yield from serving.capacity_lines(report.capacity)
        yield from serving.speed_lines(report.endpoint)
    if report.checkpoint:
        yield "checkpoint", report.checkpoint
    if report.reference:
        yield "original", report.reference
    for support, targets in report.targets_by_support.items():
        yield "targets", f"{support}: {' '.join(targets)}"
    if server := report.endpoint:
        engine = " ".join(filter(None, (server.get("engine"), server.get("version"))))
        if server.get("log"):
            yield "server", f"{engine or 'it'} was started and stopped; its log is {server['log']}"
        else:
            told = f"{server['url']} serves {server['model']}"
            yield "server", told + f" ({engine})" * bool(engine)
        yield "verdicts", f"files {server['files_verdict']}, server {server['verdict']}"
    if report.repair:
        yield from (("changed", change) for change in report.repair["changed"] or ["nothing"])
        yield from (("not fixed", fault) for fault in report.repair["not_mended"])
    if report.published:
        yield "published", report.published
    for skipped in report.skipped:
        yield "skipped", skipped


def _details(report: Report) -> Iterator[tuple[str, str]]:
    yield from report.origin.items()
    if report.execution["device"]:
        settings = f"{report.dtype}, KV cache {report.kv_cache_dtype}"
        yield "ran as", f"{report.execution['kernels']}; {settings}"
    yield from figure_lines(report)
    for part in (x for x in (report.task or {}).get("parts", ()) if x["rows"] and x["metrics"]):
        yield "harness", f"{part['name']}: {other_metrics(part)}"
    if report.answers:
        yield "images", ", ".join(f"{x['probe']}: {x['answer']}" for x in report.answers)
    for exchange in report.replies[:1]:
        yield "reply", f"{exchange['prompt']!r} -> {exchange['reply'][:_REPLY_CHARACTERS]!r}"
    served = (report.endpoint or {}).get("metrics", {})
    if "gap" in served:
        apart = f"{served['gap']:.3f} nats a token from ours (limit {served['gap_limit']:.3f})"
        yield "server gap", f"{apart}, over {served['tokens']:,} tokens"
    elif "perplexity" in served:
        yield "server ppl", f"{served['perplexity']:.2f} over {served['tokens']:,} tokens"


def verdict_line(report: Report) -> str:
    where = f" for {report.target}, tp {report.tp}" if report.target else ""
    if not report.execution["device"]:
        is_tried = search_lines((report.plan or {}).get("target_kl"))
        how = "only its trials were run" if is_tried else "the model was not run"
    elif report.execution["native"]:
        how = f"native on {report.execution['device_name']}"
    else:
        how = f"emulated on {report.execution['device']}"
    severities = [finding.severity for finding in report.findings]
    counts = [
        f"{count} {severity}{'s' * (count > 1)}"
        for severity in ("error", "warning")
        if (count := severities.count(severity))
    ]
    return f"{report.verdict.upper()}{where} ({', '.join([how, *counts])})"
