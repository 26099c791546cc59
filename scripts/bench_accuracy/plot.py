"""Size against KL, as an SVG file for the docs."""

from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any


def plot_sizes(results: Sequence[Mapping[str, Any]], texts: Sequence[str]) -> str:
    """The first result is all in NVFP4, and the last all in fp8."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, sizes = figure.subplots(), [x["bytes"] / 1e6 for x in results]
    for text in texts:
        losses = [x[text]["kl_mean"] for x in results]
        (line,) = axes.plot(sizes, losses, "o-", label=f"{text} text")
        ends = slice(None, None, len(results) - 1)
        axes.plot(sizes[ends], losses[ends], ":", color=line.get_color())
    axes.set(xlabel="MB, from all NVFP4 to all fp8", ylabel="KL", ylim=(0, None))
    axes.legend(title="dotted: the straight line")
    svg = StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "qconvert"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    return svg.getvalue()
