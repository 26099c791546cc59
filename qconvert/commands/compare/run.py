"""Verifies each candidate in turn, against one run of the reference."""

import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import TYPE_CHECKING

from qconvert import cache, rules
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checks.accuracy.examination import examination_for
from qconvert.checks.gates import limits_in, refuse_unfit
from qconvert.commands.compare.candidates import (
    Candidate,
    open_candidate,
    settings_for,
    share_original,
)
from qconvert.commands.compare.choice import choose
from qconvert.commands.device import cluster_for, resolve_fleet, targets_to_run
from qconvert.commands.verify import Beside, judge_checkpoint, rows_for
from qconvert.errors import QconvertError, explain
from qconvert.options import CompareOptions, VerifyOptions, with_keywords
from qconvert.planning.source_model import read_original
from qconvert.progress import say
from qconvert.reports.compare.result import Comparison
from qconvert.reports.report import Report
from qconvert.reports.text import printable
from qconvert.servers.versions import parse_server
from qconvert.targets.fleet import architectures
from qconvert.targets.gpus import Target

if TYPE_CHECKING:
    from qconvert.checks.forward.reference_run import ReferenceRun


@with_keywords(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Judge `checkpoints` of one model on the same tokens, and recommend the smallest that passes.

    One that cannot be judged gets a failing report. Bad input to all of them raises QconvertError.
    """
    _check_options(options)
    candidates = [open_candidate(x, options.trust_remote_code) for x in options.paths]
    settings = settings_for(candidates, options)
    original = None
    if options.needs_original:
        if options.reference is not None:  # a slip here is no candidate's fault
            open_checkpoint(options.reference)
        original = share_original(candidates, settings)
    _check_inputs(candidates, settings, original)

    reports: dict[object, Report] = {}
    runs: dict[Checkpoint, ReferenceRun] = {}
    count = len({x.identity for x in candidates})
    try:
        with nullcontext() if options.static else cluster_for(settings[0]):
            for candidate, own in zip(candidates, settings, strict=True):
                if candidate.identity not in reports:
                    say(printable(f"Candidate {len(reports) + 1} of {count}: {candidate.path}"))
                    beside = Beside(candidate.original, candidate.why_alone, runs, count)
                    reports[candidate.identity] = _judge(candidate, own, beside)
                    _free_memory()
    finally:
        for run in runs.values():
            run.close()
    _raise_if_shared(candidates)
    judged = [deepcopy(reports[x.identity]) for x in candidates]
    return choose(candidates, judged, original, options)


def _check_options(options: CompareOptions) -> None:
    cache.most_bytes()
    parse_server(options.server)
    if options.serves:
        from qconvert.checks.serve.launcher import find_launcher

        launcher = find_launcher(options.server_command, options.server)
        if not launcher.passes_checkpoint and len(options.paths) > 1:
            raise QconvertError(
                "--server-command would start the same model for every candidate",
                "put {checkpoint} where it names the model",
            )


def _check_inputs(
    candidates: Sequence[Candidate], settings: Sequence[VerifyOptions], original: Checkpoint | None
) -> None:
    """What would fail every candidate alike is the user's to correct, and no verdict."""
    options = settings[0]
    fleet = resolve_fleet(options.target, options.device) if options.target else ()
    if not options.static:
        gpus: Sequence[Target | None] = [*architectures(fleet)] or [None]
        is_known = options.require_native and bool(fleet)
        targets_to_run(options.device, gpus, is_known, options.ray)
    if model := original or next((x.opened for x in candidates if x.opened), None):
        rows_for(options, model)
        examination_for(options, model)
    if original and not options.static:
        refuse_unfit(limits_in(vars(options)), original, read_original(original)[1].task)


def _judge(candidate: Candidate, options: VerifyOptions, beside: Beside) -> Report:
    if candidate.trouble is None:
        try:
            return judge_checkpoint(options, beside)
        except Exception as error:
            if os.environ.get("QCONVERT_DEBUG"):
                traceback.print_exception(error)
            problem = explain(error)
            # A new one, since a traceback would hold on to the run's tensors.
            candidate.trouble = QconvertError(problem.message, problem.hint)
    trouble = candidate.trouble
    say(printable(f"  It cannot be judged: {trouble.message}"))
    return Report(
        verdict="fail",
        checkpoint=candidate.opened.name if candidate.opened else candidate.path,
        sizes={"checkpoint": candidate.opened.nbytes} if candidate.opened else {},
        findings=[
            rules.finding("candidate-unjudged", candidate.path, trouble.message, trouble.hint)
        ],
        skipped=["all: it could not be judged"],
    )


def _raise_if_shared(candidates: Sequence[Candidate]) -> None:
    """An error that stopped each of several in the same words lies in what they have in common."""
    first: dict[object, Candidate] = {}
    for candidate in (x for x in candidates if x.opened):
        first.setdefault(candidate.identity, candidate)
    troubles = [x.trouble for x in first.values()]
    if len(troubles) > 1 and troubles[0] and len(set(map(str, troubles))) == 1:
        raise troubles[0]


def _free_memory() -> None:
    if "torch" in sys.modules:
        from qconvert.runtime.memory import release_memory

        release_memory()
