"""A report's `endpoint`, in a few lines."""

from collections.abc import Iterator, Mapping
from typing import Any


def endpoint_lines(endpoint: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    engine = " ".join(filter(None, (endpoint.get("engine"), endpoint.get("version"))))
    yield "server", f"{endpoint['url']} serves {endpoint['model']}" + f" ({engine})" * bool(engine)
    yield "verdicts", f"files {endpoint['files_verdict']}, server {endpoint['verdict']}"


def endpoint_figures(endpoint: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    metrics = endpoint.get("metrics", {})
    if "gap" in metrics:
        apart = f"{metrics['gap']:.3f} nats a token from ours (limit {metrics['gap_limit']:.3f})"
        yield "server gap", f"{apart}, over {metrics['tokens']:,} tokens"
    elif "perplexity" in metrics:
        yield "server ppl", f"{metrics['perplexity']:.2f} over {metrics['tokens']:,} tokens"
