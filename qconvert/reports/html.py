"""One self-contained page, with no scripts and nothing to fetch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from qconvert import thresholds
from qconvert.reports import serving
from qconvert.reports.accuracy import lines as accuracy
from qconvert.reports.compare.plot import size_against_loss
from qconvert.reports.compare.result import Comparison
from qconvert.reports.compare.table import headline, table_of
from qconvert.reports.figures import CAUSES, cache_trade
from qconvert.reports.fleet import members_table, serve_commands
from qconvert.reports.html_plots import figure, is_number, kl_plots, layer_plots, percent
from qconvert.reports.plan import describe_plan
from qconvert.reports.report import Report, now
from qconvert.reports.text import describe_evidence, printable, size
from qconvert.version import __version__

# By metric: its label, and the wording of other metrics to show beneath it.
_Tiles = dict[str, tuple[str, dict[str, str]]]
_TOP1 = "top-1 agreement", {"confident_agreement": "{} where confident"}
_TILES: _Tiles = {
    "kl_mean": ("mean KL, nats", {"kl_stderr": "± {}", "tokens": "over {} tokens"}),
    "cosine_mean": ("mean cosine", {"cosine_min": "lowest {}", "samples": "over {} inputs"}),
    "score_error": ("error of a logit", {"score_error_max": "max {}", "score_spread": "spread {}"}),
    "rank_agreement": ("rank agreement", {"rank_agreement": "of pairs keep their order"}),
    "kl_median": ("median KL", {"kl_p99": "p99 {}", "kl_max": "max {}"}),
    "top1_agreement": _TOP1,
    "perplexity": (
        "perplexity",
        {"reference_perplexity": "reference {}", "perplexity_ratio": "ratio {}"},
    ),
    "noise_floor_kl": ("noise floor", {"noise_floor_kl": "the KL of 16-bit rounding"}),
    "image_kl_mean": ("KL after images", {"image_top1_agreement": "top-1 {}"}),
    "transcript_wer": ("word error rate", {"transcript_wer": "against the reference"}),
    "fp16_headroom": ("fp16 headroom", {"fp16_headroom": "times the peak activation"}),
}
_SERVER_TILES: _Tiles = {
    "gap": ("gap from the files, nats", {"gap_limit": "limit {}", "tokens": "{} tokens"}),
    "top1_agreement": _TOP1,
    "perplexity": ("perplexity", {"checkpoint_perplexity": "files {}"}),
    "batch_gap": ("gap in a batch", {"batch_gap": "against the same text alone"}),
    "decoding_gap": ("gap in decoding", {"decoding_gap": "writing against reading"}),
}


def render(
    reports: Mapping[str, Report], created: str | None = None, comparison: Comparison | None = None
) -> str:
    environment = Environment(
        loader=PackageLoader("qconvert.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "percent": percent}
    jobs = [_view(name, report) for name, report in reports.items()]
    template = environment.get_template("report.html")
    compared = comparison and _compared(comparison, list(reports))
    return template.render(
        jobs=jobs,
        comparison=compared,
        version=__version__,
        created=created or now(),
        accuracy=accuracy,
    )


def _compared(result: Comparison, paths: list[str]) -> dict[str, Any]:
    return {
        "result": result,
        "headline": headline(result),
        "table": table_of(result),
        "plot": size_against_loss(result),
        "jobs": [paths.index(x.path) + 1 for x in result.standings],
    }


def _as_text(value: Any) -> Any:
    """Sees every value that the template prints, before it is escaped."""
    is_plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value) if is_plain else value


def _view(name: str, report: Report) -> dict[str, Any]:
    causes = report.breakdown.get("causes") or {}
    kinds = report.breakdown.get("kinds") or []
    return {
        "name": name,
        "report": report,
        "facts": list(_facts(report)),
        "tiles": list(_tiles(report.metrics, _TILES)),
        "layer_plots": layer_plots(report.layers),
        "ranked": _ranked(report.layers),
        "has_headroom": any(x.get("fp16_headroom") is not None for x in report.layers),
        "kl_plots": list(kl_plots(report.breakdown)),
        "kinds": _with_shares([(x, x.get("kl_mean")) for x in kinds]),
        "causes": _with_shares([(CAUSES.get(key, key), kl) for key, kl in causes.items()]),
        "server_tiles": list(_tiles((report.endpoint or {}).get("metrics") or {}, _SERVER_TILES)),
        "members": members_table(report.fleet),
        "commands": serve_commands(report.fleet, report.serve_command),
        "serve_heading": serving.heading(report.serve_terms),
        "serve_remarks": list(serving.remarks(report.serve_terms)),
        "plan": describe_plan(report.plan) if report.plan else None,
    }


def _with_shares(rows: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any, float]]:
    """Adds each value's size in per cent of the largest."""
    sizes = [max(value, 0) if is_number(value) else 0 for _, value in rows]
    largest = max(sizes, default=0) or 1
    return [(*row, 100 * x / largest) for row, x in zip(rows, sizes, strict=True)]


def _ranked(layers: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Damaged layers first, by how far beyond nearest rounding; then blocks, then the rest.

    A part's error is relative to its own output, so it cannot be ranked among the blocks'.
    """

    def blame(layer: Mapping[str, Any]) -> tuple[int, float]:
        error = layer.get("error")
        if error is None or not is_number(error):
            return 2, float("inf")
        if layer.get("damaged"):  # the step keeps two specks of noise from ranking by their ratio
            return 2, error / ((layer.get("yardstick") or 0) + thresholds.BF16_STEP)
        return int(layer.get("kind") == "block"), error

    def ratio(layer: Mapping[str, Any]) -> float | None:
        error, rtn = layer.get("error"), layer.get("yardstick")
        return error / rtn if error is not None and rtn else None

    return [{**layer, "ratio": ratio(layer)} for layer in sorted(layers, key=blame, reverse=True)]


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    yield from report.origin.items()
    if report.checkpoint:
        yield "checkpoint", report.checkpoint
    if report.reference:
        yield "reference", report.reference
    if report.schemes:
        yield "schemes", ", ".join(report.schemes)
    where = [report.target, report.target and f"tp {report.tp}", report.server]
    if any(where):
        yield "for", ", ".join(filter(None, where))
    if after := report.sizes.get("checkpoint"):
        before = report.sizes.get("source")
        change = f", from {size(before)} ({after / before:.0%})" if before else ""
        yield "size", size(after) + change
    yield from serving.capacity_lines(report.capacity)
    if trade := " ".join(cache_trade(report)):
        yield "cache loss", trade
    yield from serving.speed_lines(report.endpoint)
    run = report.execution
    if run.get("device"):
        how = "native" if run.get("native") else "emulated"
        machine = run.get("device_name") or run["device"]
        settings = f"{report.dtype}, KV cache {report.kv_cache_dtype}"
        yield "ran", f"{how} on {machine}: {run.get('kernels')}; {settings}"
    else:
        yield "ran", "the model was not run"
    yield "evidence", describe_evidence(report.evidence)


def _tiles(metrics: Mapping[str, float], tiles: _Tiles) -> Iterator[tuple[str, str, str]]:
    def shown(key: str) -> str:
        if key.startswith("cosine") and is_number(metrics[key]):  # three digits would show 1
            return f"{metrics[key]:.4f}"
        return (percent if key.endswith(("agreement", "wer")) else figure)(metrics[key])

    for key, (label, asides) in tiles.items():
        if key in metrics:
            aside = (text.format(shown(x)) for x, text in asides.items() if x in metrics)
            yield label, shown(key), ", ".join(aside)
