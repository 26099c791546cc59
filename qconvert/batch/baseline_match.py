"""Which job of the baseline a job continues. Its name changes with its model's folder."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from qconvert.batch.baseline import Measured
from qconvert.batch.jobs import Job

_SAME_SIZE = 0.1  # a vocabulary may have grown, or a mix shifted


def predecessors(
    job: Job, now: Measured, jobs: Sequence[Job], baseline: Mapping[str, Measured]
) -> list[Measured]:
    """None for a job that is plainly new, and several if nothing tells them apart."""
    if job.name in baseline:
        return [baseline[job.name]]
    names = {x.name for x in jobs}
    # A job that differs from an earlier one only in its numbers has the first claim to it.
    claimed = {_stem(x.name, x) for x in jobs if x.name not in baseline} - {_stem(job.name, job)}
    found = [
        x
        for x in baseline.values()
        if x.name not in names
        and _plain(x.name).endswith(_plain(job.suffix))
        and _stem(x.name, job) not in claimed
        and not _is_another_model(now, x)
    ]
    signs: list[Callable[[Measured], bool]] = [
        lambda x: _stem(x.name, job) == _stem(job.name, job),
        lambda x: x.reference is not None and x.reference == now.reference,
        lambda x: Path(x.recipe).name == job.file.name,
    ]
    # A job whose recipe lies elsewhere was only left out of this run.
    found = [x for x in found if any(sign(x) for sign in signs) or not _has_recipe(x, jobs)]
    for sign in (*signs, lambda x: x.line == job.line):
        found = list(filter(sign, found)) or found
    return found


def _plain(name: str) -> str:
    """The label for one GPU comes and goes with the other sizes in the recipe."""
    return name.removesuffix("-tp1")


def _stem(name: str, job: Job) -> tuple[str, str]:
    suffix = _plain(job.suffix)
    return re.sub(r"\d+", "0", _plain(name).removesuffix(suffix)), suffix


def _has_recipe(earlier: Measured, jobs: Sequence[Job]) -> bool:
    """The baseline may come from another checkout."""
    path = Path(earlier.recipe)
    return any(x.is_file() for x in (path, *(job.file.parent / path.name for job in jobs)))


def _is_another_model(now: Measured, before: Measured) -> bool:
    if now.blocks and before.blocks and now.blocks != before.blocks:
        return True
    kinds = ("source", "checkpoint") if now.schemes == before.schemes else ("source",)
    sizes = [(now.sizes[x], before.sizes[x]) for x in kinds if x in now.sizes and x in before.sizes]
    return bool(sizes) and not any(math.isclose(*x, rel_tol=_SAME_SIZE) for x in sizes)
