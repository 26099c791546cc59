"""Measures mixes until one is under the target, and writes that one."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qconvert import rules
from qconvert.calibration.held_out import HeldOut
from qconvert.checkpoint.digests import digest
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.output.destination import check_room
from qconvert.checkpoint.output.work import Work
from qconvert.checkpoint.output.write import copy_side_files
from qconvert.checkpoint.tokenizer_config import respell_tokenizer
from qconvert.findings import Finding, has_error
from qconvert.methods.calibrate import MethodContext
from qconvert.methods.mixed import prices
from qconvert.methods.target_kl.mixes import Mix, ranked_mixes
from qconvert.methods.target_kl.rounded import Rounded, Rounding
from qconvert.methods.target_kl.search import next_mix, smallest_met
from qconvert.planning.gpu_memory import spare_bytes
from qconvert.planning.mixing import KlUnreachable, sizes_with
from qconvert.planning.plan import Plan, reassigned, with_16_bit_cache
from qconvert.progress import say
from qconvert.reports.plan import shares_of
from qconvert.reports.text import describe_trial, size
from qconvert.runtime.model import Machine

# Past this mean width of a weight, an fp8 cache is not worth the weights that must make up for it.
_BITS_FOR_A_CACHE = 9

Trial = dict[str, Any]  # as in a report


@dataclass(frozen=True)
class Judge:
    """`measure` gives the `kl`, `stderr`, `bound` and `tokens` of the checkpoint in a folder.

    `bound` is the least target that it meets. All are None if an output is not finite.
    """

    held: HeldOut
    measure: Callable[[Path, Machine], Mapping[str, Any]]


def meet_target(context: MethodContext, rounding: Rounding, judge: Judge) -> Plan:
    """Writes the shards, and returns their plan. Raises KlUnreachable."""
    plan = context.plan
    assert plan.budget and plan.kl_target
    losses, finer = prices(context)
    sizes = sizes_with(plan.budget, finer)
    towers = {x.unit for x in plan.layout.linears.values() if x.stack.is_tower}
    mixes = ranked_mixes(sizes, losses, plan.kl_target.can_mix, towers)
    search = _Search(context, Rounded(context, sizes, rounding), judge, plan.kl_target.limit, [])
    if not (plan.kv_scales and plan.deployment.may_keep_16_bit_kv):
        found = search.among(plan, mixes, mixes[0])
    else:
        most = sum(x[None] for x in sizes.values()) * _BITS_FOR_A_CACHE / 16
        narrow = [x for x in mixes if x.nbytes <= most] or mixes[:1]
        if not (found := search.among(plan, narrow, mixes[0])):
            context.result.findings.append(_cache_given_up(search.trials[-1]))
            found = search.among(with_16_bit_cache(plan), mixes, narrow[-1])
    held = judge.held
    data = "calibration" if held.own else "bundled"
    outcome = {"data": data, "samples": held.own or len(held.samples), "trials": search.trials}
    if not found:
        raise KlUnreachable(_unreachable(plan, search), outcome)
    made, trial = found
    search.write(made, context.work)
    return replace(made, kl_target=replace(plan.kl_target, outcome=outcome | {"met": trial}))


@dataclass
class _Search:
    context: MethodContext
    rounded: Rounded
    judge: Judge
    limit: float
    trials: list[Trial]
    is_cut_by_memory: bool = False

    def among(self, plan: Plan, mixes: Sequence[Mix], first: Mix) -> tuple[Plan, Trial] | None:
        """The smallest that was found to meet the limit. If none does, the largest came last."""
        room = mixes[0].nbytes + spare_bytes(plan.padded, plan.load, plan.deployment)
        left = [x for x in mixes if x.nbytes <= room]
        self.is_cut_by_memory = len(left) < len(mixes)
        tried: dict[Mix, tuple[Plan, Trial]] = {}
        bounds: dict[Mix, float] = {}
        mix: Mix | None = first if first in left else left[-1]
        while mix:
            mixed = reassigned(plan, mix.units)
            if _is_served(mixed, mix):
                tried[mix] = mixed, self._measure(mixed)
                bounds[mix] = _bound(tried[mix][1])
            else:
                left.remove(mix)
            if not left:
                break
            mix = next_mix(left, bounds, self.limit) if bounds else left[0]
        return tried[met] if (met := smallest_met(bounds, self.limit)) else None

    def write(self, plan: Plan, work: Work) -> None:
        held = sum(x.stat().st_size for x in work.checkpoint.glob("*.safetensors"))
        check_room(work.folder, plan.output_bytes - held)
        self.rounded.write(plan, work)

    def _measure(self, plan: Plan) -> Trial:
        work, cache = self.context.work, "fp8" if plan.kv_scales else "none"
        name = "trial-" + digest({k: x.name for k, x in plan.schemes.items()}, cache)[:16]

        def measured() -> Trial:
            shutil.rmtree(work.scratch / name, ignore_errors=True)  # if the GPU ran out of memory
            own = Work(work.scratch / name)
            for folder in (own.checkpoint, own.notes):
                folder.mkdir(parents=True)
            self.write(plan, own)
            copy_side_files(plan.source, own.checkpoint)
            respell_tokenizer(own.checkpoint)
            write_json(own.checkpoint / "config.json", plan.config)
            figures = self.judge.measure(own.checkpoint, self.context.machine)
            shutil.rmtree(own.folder)
            facts = {"bytes": plan.output_bytes, "shares": shares_of(plan), "kv_cache": cache}
            return {**facts, **figures}

        trial = work.remember(name, measured)
        self.trials.append(trial := trial | {"meets": _bound(trial) <= self.limit})
        say(f"Trial {len(self.trials)}: {describe_trial(trial)}")
        return trial


def _bound(trial: Trial) -> float:
    return math.inf if trial["bound"] is None else trial["bound"]


def _is_served(plan: Plan, mix: Mix) -> bool:
    """Just as it was chosen: a scheme that the plan put in its place has not been rounded."""
    units = ((plan.layout.linears[name].unit, x) for name, x in plan.schemes.items())
    return not has_error(plan.findings) and all(mix.units.get(k) == x for k, x in units)


def _cache_given_up(largest: Trial) -> Finding:
    message = (
        f"the KV cache stays in 16 bits: with an fp8 one, even {size(largest['bytes'])} of "
        "weights miss --target-kl"
    )
    fix = "nothing; --kv-cache fp8 would keep that cache, and look for a larger mix"
    return rules.finding("kv-cache-kept", "--target-kl", message, fix)


def _unreachable(plan: Plan, search: _Search) -> Finding:
    message = f"no mix meets {search.limit:g}"
    message += " and fits the card" * search.is_cut_by_memory
    finite = [x for x in search.trials if x["kl"] is not None]
    if not finite:
        return rules.finding("kl-unreachable", "--target-kl", f"{message}: no output was finite")
    best, last = min(finite, key=lambda x: x["kl"]), finite[-1]
    message += f": the lowest KL measured is {best['kl']:.3g}, at {size(best['bytes'])}"
    # Any search that has not met its target before comes to that last trial.
    step = 10 ** (math.floor(math.log10(last["bound"])) - 1)
    others = {
        f"give --target-kl {math.ceil(last['bound'] / step) * step:.2g} or more, which goes on "
        "from the work so far": True,
        "drop --kv-cache fp8": last["kv_cache"] == "fp8",
        "use a larger --tp": search.is_cut_by_memory,
        "try --method refine": search.is_cut_by_memory and not plan.method.balances,
        "serve the original model": not search.is_cut_by_memory,
    }
    fix = "; or ".join(filter(others.get, others))
    return rules.finding("kl-unreachable", "--target-kl", message, fix)
