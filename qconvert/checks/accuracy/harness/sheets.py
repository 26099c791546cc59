"""The harness's results as sheets: which metric is an accuracy, and what each row said."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean, nanmean

from qconvert.checks.accuracy.harness.model import HarnessModel, Place
from qconvert.checks.accuracy.requests import Marked, Sheet

# These give a row any value from 0 to 1, also where a poor model gets only zeros.
_GRADED = re.compile(r"f1|rouge|bleu|chrf|meteor|bert|comet|similarity|overlap", re.IGNORECASE)
_LENGTHS: dict[str, Callable[[str], int]] = {
    "acc_norm": len,
    "acc_bytes": lambda x: len(x.encode()),
}


def sheets_of(
    name: str, tasks: Mapping[str, Any], results: Any, model: HarnessModel
) -> list[Sheet]:
    """One for a task, or for all of a group's rows together. A member without accuracy is apart."""
    rows: list[Marked] = []
    keys, apart = [], []
    for own, task in tasks.items():
        samples, where = results["samples"][own], f"{own}, " * (own != name)
        if found := _accuracy(task, samples):
            keys.append(",".join(found).removesuffix(",none"))
            rows += _marked(task, samples, *found, where, model.replies_cut)
        else:
            cut = sum(x == own for x, _ in model.prompts_cut)
            apart.append(Sheet(own, None, [], _figures(results, own), cut))
    cut = len(model.prompts_cut) - sum(x.prompts_cut for x in apart)
    together = Sheet(name, " or ".join(dict.fromkeys(keys)), rows, _figures(results, name), cut)
    return [together] * bool(rows) + apart


def _figures(results: Any, name: str) -> dict[str, float]:
    found = results["results"].get(name, {})
    numbers = {k: float(x) for k, x in found.items() if "," in k and isinstance(x, Real)}
    return {k.removesuffix(",none"): x for k, x in numbers.items() if math.isfinite(x)}


def _accuracy(task: Any, samples: Sequence[Any]) -> tuple[str, str] | None:
    """The first metric, with its filter, that is the share of right rows."""
    for kind, metric in dict.fromkeys((x["filter"], key) for x in samples for key in x["metrics"]):
        values: list[Any] = [x.get(metric) for x in samples if x["filter"] == kind]
        is_mean = task.aggregation().get(metric, mean) in (mean, nanmean)
        is_marked = all(isinstance(x, Real | np.bool_) for x in values) and {*values} <= {0, 1}
        is_wanted = task.higher_is_better().get(metric) is not False
        if is_mean and is_marked and is_wanted and not _GRADED.search(metric):
            return metric, kind
    return None


def _marked(
    task: Any, samples: Sequence[Any], metric: str, kind: str, where: str, cut: Collection[Place]
) -> Iterator[Marked]:
    for sample in (x for x in samples if x["filter"] == kind):
        number, told = sample["doc_id"], _exchange(task, sample, metric)
        is_cut = (task.task_name, number) in cut
        yield Marked(f"{where}row {number + 1}", *told, bool(sample[metric]), is_cut)


def _exchange(task: Any, sample: Any, metric: str) -> tuple[str, str, str]:
    """The question without its solved examples, the answer, and the reply."""
    doc, said = sample["doc"], [x[0] for x in sample["resps"]]
    question, answer = task.doc_to_text(doc), sample["target"]
    choices = task.doc_to_choice(doc) if task.config.doc_to_choice is not None else []
    if getattr(task, "multiple_input", 0):  # the choices are ways to begin one ending
        question, answer = f"...{answer}", question
    if isinstance(answer, int) and 0 <= answer < len(choices):
        answer = choices[answer]
    if isinstance(said[0], str):
        return str(question), str(answer), said[0]
    if task.OUTPUT_TYPE != "multiple_choice" or not choices:
        return str(question), str(answer), str(answer) if sample[metric] else "(other words)"
    length = _LENGTHS.get(metric, lambda _: 1)
    weights = [x[0] / max(1, length(choice)) for x, choice in zip(said, choices, strict=False)]
    return str(question), str(answer), str(choices[weights.index(max(weights))])
