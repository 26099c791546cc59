"""`--score` and `--tasks` in a run of `verify`: who takes the exams, and what the report gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.image_samples import Processor
from qconvert.calibration.limits import context_length
from qconvert.calibration.tokens import load_tokenizer
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.accuracy.own_rows import own_rows
from qconvert.checks.accuracy.requests import Exam, Prompting, Respondent, Sheet
from qconvert.checks.accuracy.results import check_task, task_of, ungated
from qconvert.errors import QconvertError
from qconvert.models.lookup import any_naming
from qconvert.options import VerifyOptions
from qconvert.reports.report import Report
from qconvert.servers.vllm.architectures.runner import is_pooling

if TYPE_CHECKING:
    from qconvert.checks.endpoint.api import Endpoint
    from qconvert.checks.forward.context import ForwardContext
    from qconvert.checks.forward.reference_run import ReferenceRun


@dataclass
class Examination:
    """A server, if there is one, answers for the checkpoint, and does so before anything runs here.

    Its context then limits the reference's too, so that both are asked the same.
    """

    options: VerifyOptions
    checkpoint: Checkpoint
    exams: Sequence[Exam]
    served: list[Sheet] | None = None
    served_room: int | None = None
    why_unserved: str = "the server did not start"

    @property
    def uses_server(self) -> bool:
        return self.options.serves or self.options.endpoint is not None

    def check(self, tokenizer: Tokenizer, processor: Processor | None) -> None:
        for exam in self.exams:
            exam.check(self._prompting(tokenizer, processor))

    def ask_server(self, endpoint: "Endpoint") -> None:
        """Its failure is noted, so that the probes and the files are still judged."""
        from qconvert.checks.accuracy.on_server import OnServer
        from qconvert.checks.endpoint.client import RequestError
        from qconvert.checks.endpoint.probes import SPARE_TOKENS
        from qconvert.checks.forward.generation import stop_tokens

        self.served = None
        self.served_room = endpoint.max_length and endpoint.max_length - SPARE_TOKENS
        try:
            tokenizer = load_tokenizer(self.checkpoint, self.options.trust_remote_code)
            server = OnServer(endpoint, tokenizer, stop_tokens(self.checkpoint, tokenizer))
            self.served = self._take(server, self._prompting(tokenizer, None))
        except RequestError as error:
            self.why_unserved = f"the server failed a request: {error}"
        except QconvertError as error:
            self.why_unserved = f"the server could not be asked: {error}"

    def run(self, context: "ForwardContext", run: "ReferenceRun | None") -> None:
        """Gives the report its `task`."""
        from qconvert.checks.accuracy.on_runtime import NotFinite, OnRuntime
        from qconvert.checks.forward import quality
        from qconvert.checks.forward.rig import rig_for

        if self.uses_server and (self.served is None or run is None):
            return
        report, prompting = context.report, self._prompting(context.tokenizer, context.processor)
        if context.contents.layout.is_mla:  # as in the comparison
            context = replace(context, serving=replace(context.serving, cache=None))
        with rig_for(context, run) as rig:

            def take(is_reference: bool) -> list[Sheet]:
                respondent = OnRuntime(rig, context.tokenizer, prompting.room, is_reference)
                return self._take(respondent, prompting)

            try:
                ours = self.served or take(is_reference=False)
            except NotFinite as error:
                report.findings.append(quality.non_finite(error.where, context.dtype))
                return
            self._note(report, ours, take(is_reference=True) if run else None)

    def finish(self, report: Report) -> bool:
        """However far the run came. False if something that was asked for was not measured."""
        if report.task is None and self.served:
            self._note(report, self.served, None)
        if report.task is None:
            why = self.why_unserved if self.uses_server else "it needs a whole forward pass"
            report.skipped.append(f"the accuracy: {why}")
            return False
        missing = ungated(report.task) if self.options.max_drop is not None else []
        report.skipped += missing
        return not missing

    def _note(self, report: Report, ours: Sequence[Sheet], theirs: Sequence[Sheet] | None) -> None:
        report.task = task_of(ours, theirs, "server" if self.uses_server else "runtime")
        report.findings += check_task(report.task)

    def _take(self, respondent: Respondent, prompting: Prompting) -> list[Sheet]:
        return [sheet for exam in self.exams for sheet in exam.take(respondent, prompting)]

    def _prompting(self, tokenizer: Tokenizer, processor: Processor | None) -> Prompting:
        # As transformers reads it, since GPT-2 and others have their own name for it.
        stacks = (x for x in any_naming(self.checkpoint).blueprint.stacks if x.modality == "text")
        stated = (x.settings.get("max_position_embeddings") for x in stacks)
        limits = (context_length(self.checkpoint), *stated, self.served_room)
        room = min(x for x in limits if isinstance(x, int) and x > 1)
        return Prompting(self.checkpoint, tokenizer, processor, room)


def examination_for(
    options: VerifyOptions, checkpoint: Checkpoint, read: Sequence[Exam] = ()
) -> Examination | None:
    """Reads all rows and tasks, so that a fault in the last does not surface hours later.

    Those that were `read` for another checkpoint are taken as they are.
    """
    if not options.scores:
        return None
    if is_pooling(checkpoint) or any_naming(checkpoint).blueprint.encoded:
        flag = "--score" if options.score else "--tasks"
        message = f"{flag} judges replies to text, which {checkpoint.name} does not give"
        raise QconvertError(message, f"drop {flag}")
    if read:
        return Examination(options, checkpoint, read)
    exams: list[Exam] = [own_rows(options)] if options.score else []
    if options.tasks is not None:
        from qconvert.checks.accuracy.harness import harness_tasks

        exams.append(harness_tasks(options))
    return Examination(options, checkpoint, exams)
