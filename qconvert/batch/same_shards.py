"""Twins: jobs whose plans give the same shards, as one scheme for two GPUs often does."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.batch.fingerprints import Sources
from qconvert.batch.jobs import Job
from qconvert.batch.recipe import target_name
from qconvert.checkpoint.digests import digest
from qconvert.commands.build import unrecorded
from qconvert.commands.plan import decide, report_on
from qconvert.formats.schemes import FP8_DYNAMIC, INT8
from qconvert.options import MachineOptions
from qconvert.planning.gpu_memory import spare_bytes
from qconvert.planning.int8_fallback import Losses, costly_units
from qconvert.planning.plan import Plan, reassigned
from qconvert.planning.size_budget import Choice


@dataclass(frozen=True)
class _Planned:
    key: str
    codes: frozenset[str]


class Twins:
    """For one run. `built` names the jobs that it has built, the only twins under `overwrite`."""

    def __init__(self, jobs: Sequence[Job], sources: Sources, is_local: bool) -> None:
        # On a cluster, only the node knows what `auto` is.
        known = [
            x
            for x in jobs
            if x.quantize and (is_local or target_name(x.quantize["target"]) != "auto")
        ]
        counts = Counter(x.source for x in known)
        self._jobs = {x.name: x for x in known if counts[x.source] > 1}
        self._sources = sources
        self._planned: dict[str, _Planned | None] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._planning = threading.RLock()
        self.built: set[str] = set()

    def of(self, job: Job) -> list[Job]:
        if not (own := self._plan(job)):
            return []
        others = (x for x in self._jobs.values() if x.source == job.source and x.name != job.name)
        return [x for x in others if (theirs := self._plan(x)) and theirs.key == own.key]

    def planned_codes(self, job: Job) -> frozenset[str]:
        """Of the findings that are about its own GPU and server."""
        return own.codes if (own := self._plan(job)) else frozenset()

    def lock(self, job: Job) -> threading.Lock:
        """Held while a job or its twin is built, copied or moved."""
        with self._planning:
            return self._locks[own.key if (own := self._plan(job)) else job.name]

    def _plan(self, job: Job) -> _Planned | None:
        with self._planning:
            if job.name in self._jobs and job.name not in self._planned:
                try:
                    made = decide(job.options(self._sources.pinned(job.source)))
                    report = report_on(made, job.options())
                    own = _Planned(
                        _shards_key(job, made), frozenset(x.code for x in report.findings)
                    )
                    self._planned[job.name] = own if report.verdict == "pass" else None
                except Exception:  # the job's own build says what is wrong, and stops no other
                    self._planned[job.name] = None
            return self._planned.get(job.name)


def _shards_key(job: Job, plan: Plan) -> str:
    """All that the methods read of a plan, and the inputs that a record names."""
    options, method = job.options(), plan.method
    how = method.name, method.balances, method.recipe and method.recipe.path
    rows = options.calibration, options.columns, options.num_samples, options.max_seq_len
    data = (rows, options.shared_with(MachineOptions)) if plan.needs_calibration else None
    cache = plan.kv_scales, bool(plan.kv_scales) and plan.deployment.may_keep_16_bit_kv
    mix = _mix(plan) if plan.is_mixed else None
    return digest(
        job.source, options.tokenizer, unrecorded(options), _tensors(plan), how, data, cache, mix
    )


def _tensors(plan: Plan) -> str:
    schemes = {module: scheme.name for module, scheme in plan.schemes.items()}
    return digest(plan.outputs, schemes, plan.padding and plan.padding.tensors)


def _mix(plan: Plan) -> list[object]:
    """A mix is measured as the target computes, and chosen from what it serves and has room for."""
    units = {plan.layout.linears[module].unit for module in plan.schemes}
    schemes = plan.budget.schemes if plan.budget else [INT8]
    schemes = [*schemes, *[FP8_DYNAMIC] * plan.prices_int8]
    kinds = sorted({x.expert is not None for x in plan.layout.linears.values()})
    found: list[object] = [repr(plan.budget), plan.prices_int8]
    for scheme in schemes:
        found += [plan.deployment.gemm(scheme, is_expert) for is_expert in kinds]
        found.append(_tensors(reassigned(plan, dict.fromkeys(units, scheme))))
    if plan.prices_int8:
        ruinous: Losses = {unit: {INT8: 1.0, FP8_DYNAMIC: 0.0} for unit in units}
        finer: dict[str, Choice] = costly_units(plan, ruinous)
        found.append(finer)
        if any(finer.get(unit) != FP8_DYNAMIC for unit in units):  # 16 bits take more room
            weights = sum(math.prod(plan.layout.shape_of(module)) for module in plan.schemes)
            found.append(min(spare_bytes(plan.padded, plan.load, plan.deployment), weights))
    return found
