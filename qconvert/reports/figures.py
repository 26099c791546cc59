"""A report's measurements, in a few lines."""

from collections.abc import Iterator
from typing import Any

from qconvert.reports.report import Report
from qconvert.reports.text import table_lines

CAUSES = {"weights": "weights", "activations": "activations", "kv_cache": "KV cache"}
_KINDS_SHOWN = 8
_LAYERS_SHOWN = 3


def figure_lines(report: Report) -> Iterator[tuple[str, str]]:
    """Each line's label and text."""
    metrics = report.metrics
    if "kl_mean" not in metrics:
        if "perplexity" in metrics:
            yield "perplexity", f"{metrics['perplexity']:.2f} over {metrics['tokens']:,} tokens"
        return
    error = ""
    if (stderr := metrics.get("kl_stderr")) is not None:  # a small one must not read as none
        error = f" +- {stderr:.4f}" if stderr >= 1e-4 else f" +- {stderr:.1e}"
    yield "KL", f"{metrics['kl_mean']:.4f}{error} over {metrics['tokens']:,} tokens"
    names = {
        "median": "kl_median",
        "p99": "kl_p99",
        "max": "kl_max",
        "bf16 floor": "noise_floor_kl",
        "after images": "image_kl_mean",
    }
    yield "", ", ".join(f"{x} {metrics[key]:.2g}" for x, key in names.items() if key in metrics)
    causes = report.breakdown.get("causes", {})
    if total := sum(causes.values()):
        yield "  due to", ", ".join(f"{CAUSES[x]} {kl / total:.0%}" for x, kl in causes.items())
    if len(kinds := report.breakdown.get("kinds", [])) > 1:
        worst = sorted(kinds, key=lambda kind: -kind["kl_mean"])[:_KINDS_SHOWN]
        yield "  by kind", ", ".join(f"{x['name']} {x['kl_mean']:.2g}" for x in worst)
    if len(ranges := report.breakdown.get("positions", [])) > 1:
        yield "  by place", ", ".join(f"{x['start']}+ {x['kl_mean']:.2g}" for x in ranges)
    confident = metrics.get("confident_agreement")
    aside = "" if confident is None else f" ({confident:.1%} where the reference is confident)"
    yield "top-1", f"{metrics['top1_agreement']:.1%}{aside}"
    ratio = f"{metrics['perplexity_ratio']:.3f} times the reference's"
    yield (
        "perplexity",
        f"{metrics['perplexity']:.2f}, {ratio} {metrics['reference_perplexity']:.2f}",
    )


def blame_lines(report: Report) -> list[str]:
    """The blocks that are damaged, or else those that lose most."""
    blocks = [x for x in report.layers if x["kind"] == "block" and x["error"]]
    blocks.sort(key=lambda x: (not x["damaged"], -x["error"]))
    titles = ("worst blocks", "", "error", "nearest rounding", "fp16 headroom")
    rows = [_blame_row(block) for block in blocks[:_LAYERS_SHOWN]]
    return list(table_lines(titles, rows, 2)) if rows else []


def _blame_row(block: dict[str, Any]) -> tuple[str, ...]:
    errors = (f"{100 * block[key]:.3g}%" for key in ("error", "yardstick"))
    headroom = f"{block['fp16_headroom']:,.1f}x" if block["fp16_headroom"] else "-"
    return block["name"], "damaged" if block["damaged"] else "", *errors, headroom
