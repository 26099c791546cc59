"""How much a checkpoint loses, in plain words."""

from collections.abc import Iterator, Mapping

from qconvert.checks.thresholds import LARGE_KL, SMALL_KL, TINY_KL
from qconvert.findings import has_error
from qconvert.reports.report import Report

_GRADES = {"very small": TINY_KL, "small": SMALL_KL, "moderate": LARGE_KL}


def grade(kl: float) -> str:
    return next((word for word, most in _GRADES.items() if kl <= most), "large")


def loss_lines(report: Report) -> Iterator[str]:
    metrics = report.metrics
    if "kl_mean" not in metrics:
        if "perplexity" in metrics:
            yield "not measured, since it was compared with no original"
        return
    # A damaged layer may cost little on a few thousand tokens, and much on others.
    doubt = " on the text tried, but see the errors" if has_error(report.findings) else ""
    kl = metrics["kl_mean"]
    scale = f"0 is identical, up to {SMALL_KL} is small, and over {LARGE_KL} is large"
    yield f"{grade(kl)}{doubt}: KL {kl:.3g}, where {scale}"
    yield _agreement(metrics)


def _agreement(metrics: Mapping[str, float]) -> str:
    same = f"it picks the original's next token {metrics['top1_agreement']:.1%} of the time"
    if (confident := metrics.get("confident_agreement")) is None:
        return same
    return f"{same}, and {confident:.1%} where that is confident"
