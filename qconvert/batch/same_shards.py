"""Finds jobs whose plans give the same shards, as one scheme for two GPUs often does."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from qconvert.batch.fingerprints import Sources
from qconvert.batch.jobs import Job
from qconvert.checkpoint.digests import digest
from qconvert.commands.build import unrecorded
from qconvert.commands.plan import decide, report_on
from qconvert.formats.schemes import FP8_DYNAMIC, INT8
from qconvert.options import MachineOptions, QuantizeOptions
from qconvert.planning.gpu_memory import spare_bytes
from qconvert.planning.int8_fallback import costly_units
from qconvert.planning.plan import Plan, reassigned
from qconvert.planning.size_budget import Choice, Losses
from qconvert.targets.fleet import AUTO, target_name


class SameShards:
    """For one run. Under `overwrite`, only the jobs that it has `built` may be copied.

    `planned_codes` are those of the findings that are about a job's own GPU and server.
    """

    def __init__(self, jobs: Sequence[Job], sources: Sources, is_local: bool) -> None:
        self._by_source: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            # On a cluster, only the node knows what `auto` is.
            if job.quantize and (is_local or AUTO not in target_name(job.quantize["target"])):
                self._by_source[job.source].append(job)
        self._sources = sources
        self._keys: dict[str, str] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._planning = threading.RLock()
        self.planned_codes: dict[str, set[str]] = {}
        self.built: set[str] = set()

    def others(self, job: Job) -> list[Job]:
        key = self._key(job)
        return [x for x in self._by_source[job.source] if x != job and self._key(x) == key]

    def lock(self, job: Job) -> threading.Lock:
        """Held while any job with these shards is built, copied or moved."""
        with self._planning:
            return self._locks[self._key(job)]

    def _key(self, job: Job) -> str:
        """The job's name, if it can share with no other."""
        with self._planning:
            related = self._by_source[job.source]
            if job.name not in self._keys and len(related) > 1 and job in related:
                self._keys[job.name] = job.name
                with suppress(Exception):  # its own build says what is wrong, and stops no other
                    options = job.options(self._sources.model(job.source).name)
                    report = report_on(made := decide(options), options)
                    self.planned_codes[job.name] = {x.code for x in report.findings}
                    # A search for a KL is confirmed in one GPU's arithmetic, attention and all.
                    if report.verdict == "pass" and not made.kl_target:
                        self._keys[job.name] = _shards_key(options, made)
            return self._keys.get(job.name, job.name)


def _shards_key(options: QuantizeOptions, plan: Plan) -> str:
    """All that the methods read of a plan, and the inputs that a record names."""
    method = plan.method
    how = (
        method.name,
        method.balances,
        method.distills,
        plan.turned_kinds,
        method.recipe and method.recipe.path,
    )
    rows = options.calibration, options.columns, options.num_samples, options.max_seq_len
    data = (rows, options.shared_with(MachineOptions)) if plan.needs_calibration else None
    cache = plan.kv_scales, bool(plan.kv_scales) and plan.deployment.may_keep_16_bit_kv
    mix = _mix(plan) if plan.is_mixed else None
    inputs = options.model, options.tokenizer, options.adapter, unrecorded(options)
    return digest(inputs, _tensors(plan), how, data, cache, mix)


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
        for is_expert in kinds:
            found.append(sorted({x.gemm(scheme, is_expert) for x in plan.deployment.members}))
        found.append(_tensors(reassigned(plan, dict.fromkeys(units, scheme))))
    if plan.prices_int8:
        ruinous: Losses = {unit: {INT8: 1.0, FP8_DYNAMIC: 0.0} for unit in units}
        finer: dict[str, Choice] = costly_units(plan, ruinous)
        found.append(finer)
        if any(finer.get(unit) != FP8_DYNAMIC for unit in units):  # 16 bits take more room
            weights = sum(math.prod(plan.layout.shape_of(module)) for module in plan.schemes)
            found.append(min(spare_bytes(plan.padded, plan.load, plan.deployment), weights))
    return found
