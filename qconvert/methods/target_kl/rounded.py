"""The model is rounded once in each scheme, and any mix is then copied together from those.

That works because a method learns from the unquantized model alone, so no matrix's codes depend on
the scheme of another. All share the backward pass of the first, and with it its folds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from qconvert.checkpoint.loader_files import FOLDS_FILE
from qconvert.checkpoint.location import Location, list_files
from qconvert.checkpoint.output.work import Work
from qconvert.checkpoint.output.write import ShardWriter, writing, written_checksums
from qconvert.checkpoint.read import Checkpoint, open_shards
from qconvert.checkpoint.tensors import TORCH_DTYPES, put_tensor
from qconvert.findings import finding_from
from qconvert.methods.calibrate import Calibration, MethodContext
from qconvert.methods.refine.folds import Fold, Folds
from qconvert.methods.refine.kept_folds import keep_folds
from qconvert.methods.refine.run import study
from qconvert.methods.source import padded
from qconvert.methods.target_kl.mixes import finest_of
from qconvert.planning.plan import Plan, reassigned, with_16_bit_cache
from qconvert.planning.size_budget import Sizes, smallest_of
from qconvert.progress import progress, say

Rounding = Callable[[MethodContext], None]  # writes the shards of a plan, by its method

_PIECE_BYTES = 1 << 28


@dataclass(frozen=True)
class _Whole:
    context: MethodContext
    tensors: Checkpoint  # by the names of its plan's outputs


class Rounded:
    """Each scheme's checkpoint is made when a mix first needs it, and outlives an interruption."""

    def __init__(self, context: MethodContext, sizes: Sizes, rounding: Rounding) -> None:
        self._context, self._sizes, self._rounding = context, sizes, rounding

    def write(self, plan: Plan, work: Work) -> None:
        """`plan` is a mix of the sizes' choices."""
        folds, unfolded = Folds(), set[str]()
        for fold in self._folds:
            if _is_needed(fold, plan):
                folds.add(fold)
            else:
                unfolded.update(fold.site.modules)
        (work.checkpoint / FOLDS_FILE).unlink(missing_ok=True)
        keep_folds(folds, plan.source, work.checkpoint)
        first = self._smallest.context.plan.schemes
        moved = {x: plan.schemes.get(x) for x in first if plan.schemes.get(x) != first[x]}
        finer = self._finest if any(moved.values()) else self._smallest
        with (
            writing(work, plan.outputs, plan.arrangement) as writer,
            progress("Copying the mix together", plan.output_bytes) as advance,
        ):
            for name in [x for x in plan.outputs if writer.lacks(x)]:
                module, _, suffix = name.rpartition(".")
                is_kept = name in plan.source.specs and suffix != "weight"  # as a bias is
                if moved.get(module) and not is_kept:
                    _copy(finer.tensors, name, writer)
                elif module in unfolded or (module in moved and not is_kept):
                    dtype = TORCH_DTYPES[plan.source.specs[name].dtype]
                    folded = folds.read(plan.source, name).to(dtype)
                    put_tensor(writer, name, padded(plan, name, folded))
                else:
                    _copy(self._smallest.tensors, name, writer)
                advance(plan.outputs[name].nbytes)

    @cached_property
    def _smallest(self) -> _Whole:
        return self._round("smallest", reassigned(self._context.plan, smallest_of(self._sizes)))

    @cached_property
    def _finest(self) -> _Whole:
        first = smallest_of(self._sizes)
        units = {k: None if x == first[k] else x for k, x in finest_of(self._sizes).items()}
        plan = reassigned(self._context.plan, units)
        # The first has the cache's scales, for which alone `nearest` would run the model again.
        return self._round("finest", with_16_bit_cache(plan) if plan.method.rounds_alone else plan)

    @cached_property
    def _folds(self) -> list[Fold]:
        context = self._smallest.context
        if context.plan.method.name != "refine":
            return []
        backward, layout = study(context), context.plan.layout
        return [x for block in backward.blocks for x in backward.saved.folds(block, layout)[0]]

    def _round(self, name: str, plan: Plan) -> _Whole:
        result = self._context.result
        own = Calibration(samples=result.samples)
        context = replace(self._context, plan=plan, work=self._context.work.part(name), result=own)

        def write() -> dict[str, object]:
            say(f"Rounding in {' and '.join(dict.fromkeys(x.name for x in plan.schemes.values()))}")
            self._rounding(context)
            return {"samples": own.samples, "findings": list(map(vars, own.findings))}

        noted = context.work.remember("rounded", write)
        result.samples = min(result.samples, noted["samples"])
        result.findings += [
            x for x in map(finding_from, noted["findings"]) if x not in result.findings
        ]
        folder = context.work.checkpoint
        place = Location(str(folder), folder, list_files(folder))
        stored = open_shards(place, plan.config, list(written_checksums(context.work)))
        return _Whole(context, plan.arrangement.view(stored))


def _is_needed(fold: Fold, plan: Plan) -> bool:
    """By codes, or by the scale of cached values. Any other would only round 16 bits once more."""
    is_cached = fold.site.kind == "values" and bool(plan.kv_scales)
    return is_cached or any(x in plan.schemes for x in fold.site.modules)


def _copy(tensors: Checkpoint, name: str, writer: ShardWriter) -> None:
    if tensors.is_whole_when_read(name):
        return writer.put(name, tensors.read(name))
    for start in range(0, tensors.specs[name].nbytes, _PIECE_BYTES):
        writer.put(name, tensors.read(name, start, _PIECE_BYTES), start)
