"""The measurements of an embedder, a reranker or a classifier, in words."""

from collections.abc import Iterator, Mapping

from qconvert import thresholds

_GRADES = ("very small", "small", "moderate", "large")
_FIRST = {
    "embed": "finds the original's nearest neighbour",
    "rerank": "ranks the original's best document first",
}


def grade(loss: float, limits: tuple[float, float, float]) -> str:
    return _GRADES[sum(loss > most for most in limits)]


def grade_of(metrics: Mapping[str, float]) -> str | None:
    """None if it was compared with no original. Also grades a model that generates."""
    if "cosine_mean" in metrics:
        limits = thresholds.HIGH_COSINE, thresholds.GOOD_COSINE, thresholds.LOW_COSINE
        return grade(-metrics["cosine_mean"], (-limits[0], -limits[1], -limits[2]))
    limits = thresholds.TINY_KL, thresholds.SMALL_KL, thresholds.LARGE_KL
    losses = [metrics["kl_mean"]] if "kl_mean" in metrics else []
    if metrics.get("score_spread") and ("rank_agreement" in metrics or not losses):
        # Where a model is sure, KL hides errors that change ranks. This is the KL between two
        # bell curves that are as wide as the scores are spread, and as far apart as their error.
        losses.append((metrics["score_error"] / metrics["score_spread"]) ** 2 / 2)
    return grade(max(losses), limits) if losses else None


def seen(metrics: Mapping[str, float]) -> str:
    if "cosine_mean" in metrics:
        mean, least = metrics["cosine_mean"], metrics["cosine_min"]
        return f"cosine {mean:.4f} on average, and {least:.4f} at least"
    error, spread = metrics["score_error"], metrics["score_spread"]
    return f"logits are off by {error:.3g}, where the original's vary by {spread:.3g}"


def loss_lines(task: str, metrics: Mapping[str, float], doubt: str) -> Iterator[str]:
    if not metrics.keys() & {"cosine_mean", "score_error"}:
        yield from ["not measured, since it was compared with no original"] * bool(metrics)
        return
    by_token = ", token by token" * task.startswith("token")
    yield f"{grade_of(metrics) or 'not graded'}{doubt}{by_token}: {seen(metrics)}"
    if (top1 := metrics.get("top1_agreement")) is not None:
        first = _FIRST.get(task, "gives the original's label")
        ranks = metrics.get("rank_agreement")
        order = "" if ranks is None else f", and keeps the order of {ranks:.1%} of all pairs"
        yield f"it {first} {top1:.1%} of the time{order}"


def figure_lines(metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    if metrics:
        yield "measured", f"{metrics['samples']:,} inputs of {metrics['tokens']:,} tokens"
    if "score_error" in metrics:
        mean, most = metrics["score_error"], metrics["score_error_max"]
        yield "logit error", f"{mean:.3g} on average, and {most:.3g} at most"
    if "kl_mean" in metrics:
        yield "KL", f"{metrics['kl_mean']:.4f} on average, and {metrics['kl_max']:.2g} at most"
