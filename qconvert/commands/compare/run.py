"""Verifies each candidate in turn, against one run of the reference."""

import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import TYPE_CHECKING

from qconvert import cache, rules
from qconvert.calibration.data.rows import Row
from qconvert.calibration.image_samples import processor_for
from qconvert.calibration.tokens import load_tokenizer
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checks.accuracy.examination import Examination, examination_for
from qconvert.checks.accuracy.requests import Exam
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
    _check_machine(settings[0])
    exams = _read_inputs(candidates, settings[0], original)

    reports: dict[object, Report] = {}
    runs: dict[Checkpoint, ReferenceRun] = {}
    count = len({x.identity for x in candidates})
    try:
        with nullcontext() if options.static else cluster_for(settings[0]):
            for candidate, own in zip(candidates, settings, strict=True):
                if candidate.identity not in reports:
                    say(printable(f"Candidate {len(reports) + 1} of {count}: {candidate.path}"))
                    beside = Beside(candidate.original, candidate.why_alone, runs, count, exams)
                    reports[candidate.identity] = _judge(candidate, own, beside)
                    _free_memory()
    finally:
        for run in runs.values():
            run.close()
    _raise_if_shared(candidates, reports)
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


def _check_machine(options: VerifyOptions) -> None:
    fleet = resolve_fleet(options.target, options.device) if options.target else ()
    if not options.static:
        gpus: Sequence[Target | None] = [*architectures(fleet)] or [None]
        is_known = options.require_native and bool(fleet)
        targets_to_run(options.device, gpus, is_known, options.ray)


def _read_inputs(
    candidates: Sequence[Candidate], options: VerifyOptions, original: Checkpoint | None
) -> Sequence[Exam]:
    """What would fail every candidate alike is the user's to correct, and no verdict.

    With no original, that is what suits none of them, since any one may be broken.
    """
    if original and not options.static:
        refuse_unfit(limits_in(vars(options)), original, read_original(original)[1].task)
    errors = []
    for model in [original] if original else [x.opened for x in candidates if x.opened]:
        try:
            rows = rows_for(options, model)
            if not (examination := examination_for(options, model)):
                return ()
            _check_prompts(examination, rows)
            return examination.exams
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return ()


def _check_prompts(examination: Examination, rows: Sequence[Row]) -> None:
    model, trusted = examination.checkpoint, examination.options.trust_remote_code
    try:
        tokenizer = load_tokenizer(model, trusted)
        processor = None if examination.uses_server else processor_for(model, rows, trusted)
    except QconvertError:  # a candidate may have the files that it lacks
        return
    examination.check(tokenizer, processor)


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


def _raise_if_shared(candidates: Sequence[Candidate], reports: Mapping[object, Report]) -> None:
    """An error that stopped each of several in the same words lies in what they have in common.

    One that failed before it was run says nothing against that.
    """
    first: dict[object, Candidate] = {}
    for candidate in (x for x in candidates if x.opened):
        report = reports[candidate.identity]
        if candidate.trouble or report.verdict != "fail" or report.execution["device"]:
            first.setdefault(candidate.identity, candidate)
    troubles = [x.trouble for x in first.values()]
    if len(troubles) > 1 and troubles[0] and len(set(map(str, troubles))) == 1:
        raise troubles[0]


def _free_memory() -> None:
    if "torch" in sys.modules:
        from qconvert.runtime.memory import release_memory

        release_memory()
