"""How much a checkpoint loses, in plain words."""

from collections.abc import Iterator, Mapping

from qconvert import thresholds
from qconvert.findings import has_error
from qconvert.reports.report import Report


def grade(kl: float) -> str:
    limits = thresholds.TINY_KL, thresholds.SMALL_KL, thresholds.LARGE_KL
    grades = zip(("very small", "small", "moderate"), limits, strict=True)
    return next((word for word, most in grades if kl <= most), "large")


def loss_lines(report: Report) -> Iterator[str]:
    metrics = report.metrics
    if "kl_mean" not in metrics:
        if "perplexity" in metrics:
            yield "not measured, since it was compared with no original"
        return
    # A damaged layer may cost little on a few thousand tokens, and much on others.
    doubt = " on the text tried, but see the errors" if has_error(report.findings) else ""
    kl, small, large = metrics["kl_mean"], thresholds.SMALL_KL, thresholds.LARGE_KL
    scale = f"0 is identical, up to {small} is small, and over {large} is large"
    yield f"{grade(kl)}{doubt}: KL {kl:.3g}, where {scale}"
    yield _agreement(metrics)


def _agreement(metrics: Mapping[str, float]) -> str:
    same = f"it picks the original's next token {metrics['top1_agreement']:.1%} of the time"
    if (confident := metrics.get("confident_agreement")) is None:
        return same
    return f"{same}, and {confident:.1%} where that is confident"
