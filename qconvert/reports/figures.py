"""A report's measurements, in a few lines."""

from collections.abc import Iterator

from qconvert import thresholds
from qconvert.findings import has_error
from qconvert.reports import pooling
from qconvert.reports.report import Report
from qconvert.reports.serving import about, card_label, tightest_card

CAUSES = {"weights": "weights", "activations": "activations", "kv_cache": "KV cache"}
_KINDS_SHOWN = 8
_LAYERS_SHOWN = 3


def loss_lines(report: Report) -> Iterator[str]:
    """How much the checkpoint loses, in plain words."""
    metrics = report.metrics
    # A damaged layer may cost little on a few thousand tokens, and much on others.
    doubt = " on the text tried, but see the errors" if has_error(report.findings) else ""
    if report.model_task not in (None, "generate"):
        yield from pooling.loss_lines(str(report.model_task), metrics, doubt)
        return
    if "kl_mean" not in metrics:
        if "perplexity" in metrics:
            yield "not measured, since it was compared with no original"
        return
    kl, small, large = metrics["kl_mean"], thresholds.SMALL_KL, thresholds.LARGE_KL
    scale = f"0 is identical, up to {small} is small, and over {large} is large"
    yield f"{pooling.grade_of(metrics)}{doubt}: KL {kl:.3g}, where {scale}"
    same = f"it picks the original's next token {metrics['top1_agreement']:.1%} of the time"
    confident = metrics.get("confident_agreement")
    yield same if confident is None else f"{same}, and {confident:.1%} where that is confident"


def cache_trade(report: Report) -> Iterator[str]:
    """What a 16-bit cache would gain and cost, where the cache is the largest cause of the loss."""
    causes = report.breakdown.get("causes", {})
    if not any(causes.values()) or max(causes, key=causes.__getitem__) != "kv_cache":
        return
    share = causes["kv_cache"] / sum(causes.values())
    left = f"a KL of about {report.metrics['kl_mean'] * (1 - share):.2g}"
    by_flag = ("kv-scale-uncalibrated", "kv_cache_scheme")  # the checkpoint asks for no such cache
    is_by_flag = any((x.code, x.where) == by_flag for x in report.findings)
    how = "a 16-bit --kv-cache-dtype" if is_by_flag else "--kv-cache none"
    yield f"the fp8 KV cache causes {share:.0%} of the loss: {how} would leave {left},"
    card = tightest_card(report.capacity)
    rooms = {int(tp): x for tp, x in card["after"]["by_tp"].items() if x} if card else {}
    # On the cards that it is served on, which may be fewer than 16-bit weights need.
    if not (card and (tp := min((x for x in rooms if x >= report.tp), default=0))):
        yield "and room for half as many tokens of cache"
        return
    room = f"about {about(rooms[tp] // 2)} tokens of cache in place of {about(rooms[tp])}"
    yield f"and room for {room}, on {tp} x {card_label(card)}"


def figure_lines(report: Report) -> Iterator[tuple[str, str]]:
    """Each line's label and text."""
    metrics = report.metrics
    if report.model_task not in (None, "generate"):
        yield from pooling.figure_lines(metrics)
        return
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
    if "transcript_wer" in metrics:
        yield "  audio", f"word error rate {metrics['transcript_wer']:.1%} against the reference"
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
    perplexity, theirs = metrics["perplexity"], metrics["reference_perplexity"]
    ratio = f"{metrics['perplexity_ratio']:.3f} times the reference's {theirs:.2f}"
    yield "perplexity", f"{perplexity:.2f}, {ratio}"


def worst_blocks(report: Report) -> Iterator[tuple[str, ...]]:
    """Rows for the blocks that are damaged, or else for those that lose most."""
    blocks = [x for x in report.layers if x["kind"] == "block" and x["error"]]
    for block in sorted(blocks, key=lambda x: (not x["damaged"], -x["error"]))[:_LAYERS_SHOWN]:
        errors = (f"{100 * block[key]:.3g}%" for key in ("error", "yardstick"))
        headroom = f"{block['fp16_headroom']:,.1f}x" if block["fp16_headroom"] else "-"
        yield block["name"], "damaged" if block["damaged"] else "", *errors, headroom
