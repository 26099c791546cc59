"""Asks a server of an embedder, a reranker or a classifier, and judges what it gives."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

from qconvert import rules, thresholds
from qconvert.checks.endpoint import api
from qconvert.checks.endpoint.api import Endpoint
from qconvert.checks.endpoint.probes import ALONE, BATCH, Observed, ask_in
from qconvert.checks.expected_outputs import ExpectedOutputs
from qconvert.findings import Finding

_MOST_INPUTS = 8

# By mode, then by the input's tokens. What failed is absent.
Outputs = dict[str, dict[tuple[int, ...], list[float]]]


def observe_outputs(endpoint: Endpoint, seen: Observed, task: str) -> Outputs:
    room = endpoint.max_length or math.inf
    inputs = list(dict.fromkeys(tuple(x.ids) for x in seen.texts if len(x.ids) < room))
    inputs, ask = inputs[:_MOST_INPUTS], partial(api.pool, endpoint, task)
    return {
        mode: {inputs[at]: x for at, x in ask_in(seen, mode, [*map(list, inputs)], ask).items()}
        for mode in (ALONE, BATCH)
    }


def distance(
    served: Mapping[tuple[int, ...], Sequence[float]], ours: Mapping[tuple[int, ...], list[float]]
) -> float | None:
    """The mean of one less the cosine, over the inputs that both have."""

    def cosine(a: Sequence[float], b: Sequence[float]) -> float:
        product = sum(x * y for x, y in zip(a, b, strict=True))
        return product / (math.hypot(*a) * math.hypot(*b) or 1)

    pairs = [(x, ours[ids]) for ids, x in served.items() if len(ours.get(ids, ())) == len(x)]
    return fmean(1 - cosine(*pair) for pair in pairs) if pairs else None


def distance_limit(cosine: float | None) -> float:
    """`cosine` is the checkpoint's to the reference."""
    rounding = 1 - (thresholds.GOOD_COSINE if cosine is None else cosine)
    return thresholds.VECTOR_GAP_RATIO * rounding + thresholds.VECTOR_GAP_FLOOR


def check_outputs(outputs: Outputs, expectation: ExpectedOutputs, where: str) -> Iterator[Finding]:
    alone, limit = outputs[ALONE], distance_limit(expectation.cosine)
    if len(alone) >= thresholds.LEAST_POOLED_INPUTS and len({*map(tuple, alone.values())}) == 1:
        message = f"the server gives all {len(alone)} inputs the very same output"
        yield rules.finding("server-collapse", where, message)
    for mode, code in ((ALONE, "server-differs"), (BATCH, "server-batch-differs")):
        if (apart := distance(outputs[mode], expectation.vectors) or 0) > limit:
            message = (
                f"asked {mode}, the server's vectors have a cosine of {1 - apart:.4f} to the "
                f"checkpoint's, where rounding explains {1 - limit:.4f}"
            )
            yield rules.finding(code, where, message)
            return
