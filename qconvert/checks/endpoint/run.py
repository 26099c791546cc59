"""Hears a server out, and judges it beside the files. The one may come long before the other."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any

from qconvert import rules
from qconvert.calibration.data.questions import rows_to_measure
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import evaluation_rows, generation_prompts
from qconvert.calibration.data_summary import account
from qconvert.calibration.evaluation import evaluation_samples, misses_the_length
from qconvert.calibration.tokens import load_tokenizer, prompt_tokens, take_samples, tokenize
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.endpoint import pooling, scoring
from qconvert.checks.endpoint.api import Endpoint
from qconvert.checks.endpoint.judge import Case, judge
from qconvert.checks.endpoint.probes import (
    ALONE,
    BATCH,
    LONG_PROMPT,
    LONG_TOKENS,
    WITH_IMAGE,
    ImageAnswer,
    Observed,
    beside_answers,
    beside_expectation,
    observe,
    show_images,
)
from qconvert.checks.expected_outputs import ExpectedOutputs, Prompted, Scored
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.models.sections import has_vision
from qconvert.options import VerifyOptions
from qconvert.progress import say
from qconvert.reports.report import SERVER_CAN_SETTLE, Report, Verdict, conclude

_LARGEST_VOCABULARY = 1 << 18
_LEAST_TIMED_TOKENS = 16  # the time of a shorter reply is mostly that of its request
_LEAST_TIMED_REPLIES = 3


@dataclass(frozen=True)
class Heard:
    """What a server said when it was `asked`. `outputs` are those of a pooling model."""

    endpoint: Endpoint
    asked: ExpectedOutputs = field(default_factory=ExpectedOutputs)
    seen: Observed = field(default_factory=lambda: Observed([], []))
    images: Sequence[ImageAnswer] = ()
    outputs: pooling.Outputs | None = None
    why_unasked: str | None = None


@dataclass
class Judged:
    """`part` becomes a report's `endpoint`. `is_complete` is False if a probe went unanswered."""

    part: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    is_complete: bool = False
    has_our_files: bool = False  # since we started it on them

    def verdict(self, strict: bool) -> Verdict:
        return conclude(Report(findings=self.findings), self.is_complete, strict).verdict

    @property
    def confirms_the_files(self) -> bool:
        """A server that was only found running may hold other files, unless it computes ours."""
        is_ours = self.part["compared"] or self.has_our_files
        is_poor = any(finding.code == "server-collapse" for finding in self.findings)
        return is_ours and not is_poor and self.verdict(strict=False) == "pass"


def hear(
    endpoint: Endpoint,
    checkpoint: Checkpoint,
    expectation: ExpectedOutputs | None,
    options: VerifyOptions,
) -> Heard:
    """Of a model that generates text. Without an expectation, its tokenizer gives the probes."""
    try:
        asked = expectation if expectation and expectation.scored else None
        asked = asked or probes_from_tokenizer(checkpoint, options)
    except QconvertError as error:
        return Heard(endpoint, why_unasked=error.message)
    seen, zero = observe(endpoint, asked), asked.decode([0])
    images = show_images(endpoint, seen, zero) if has_vision(checkpoint.config) else []
    return Heard(endpoint, asked, seen, images)


def described(endpoint: Endpoint | None) -> dict[str, Any]:
    """A report's `endpoint`, before anything is judged."""
    return {
        "url": endpoint and endpoint.address.root,
        "model": endpoint and endpoint.address.hide(endpoint.model),
        "version": endpoint and endpoint.version,
        "verdict": "incomplete",
        "files_verdict": "incomplete",
        "engine": endpoint and endpoint.engine,
        "weights": endpoint and endpoint.weights,
        "max_model_len": endpoint and endpoint.max_length,
        "log": None,
        "compared": False,
        "metrics": {},
        "replies": [],
        "answers": [],
        "speed": None,
    }


def judge_heard(
    heard: Heard,
    files: Verdict,
    checkpoint: Checkpoint,
    schemes: list[Scheme],
    expectation: ExpectedOutputs | None,
    options: VerifyOptions,
) -> Judged:
    """`files` is their verdict, and `expectation` is what their run has left, if they were run."""
    judged = Judged(described(heard.endpoint))
    if heard.why_unasked:
        judged.skipped.append(f"the server's probes: {heard.why_unasked}")
        return judged
    was_run, part = expectation and (expectation.scored or expectation.vectors), judged.part
    expected = expectation if expectation and was_run else heard.asked
    seen = beside_expectation(heard.seen, expected)
    images = beside_answers(heard.images, expected.answers)
    apart = pooling.distance(heard.outputs[ALONE], expected.vectors) if heard.outputs else None
    part["compared"] = apart is not None or any(text.logprobs for text in seen.texts)
    noise = scoring.rounding_noise(seen, expected.kl, schemes)
    known = files if part["compared"] or files == "fail" else "incomplete"
    vocabulary = _vocabulary(checkpoint.config)
    case = Case(heard.endpoint, expected, seen, images, known, noise, vocabulary)
    judged.findings = judge(case)
    part["metrics"] = scoring.measure(seen, noise, expected.decode)
    part["replies"] = _replies(seen, expected)
    part["speed"] = _speed(seen)
    part["answers"] = [asdict(answer) for answer in images]
    if not part["compared"]:
        why = "only embeddings are compared" if heard.outputs and expectation else None
        judged.skipped.append(f"comparing the server with the files: {why or 'they were not run'}")
    judged.is_complete = _note_unanswered(judged.skipped, seen)
    if heard.outputs:
        judged.findings += pooling.check_outputs(heard.outputs, expected, part["url"])
        part["metrics"] |= {} if apart is None else {"cosine_mean": 1 - apart}
        judged.is_complete &= bool(heard.outputs[ALONE])
    elif seen.texts:
        judged.is_complete &= _note_scoring(judged.skipped, case, options.max_seq_len)
    return judged


def add_server(report: Report, judged: Judged, strict: bool) -> Report:
    """`report` has been concluded for the files. It passes in the end only if both do."""
    files = report.verdict
    report.endpoint = judged.part | {"verdict": judged.verdict(strict), "files_verdict": files}
    report.findings += judged.findings
    report.skipped += judged.skipped
    return conclude(report, judged.is_complete and files != "incomplete", strict)


def settled(findings: Sequence[Finding]) -> list[Finding]:
    """The findings of files that a real server serves rightly."""

    def note(finding: Finding) -> Finding:
        message = f"a real server serves the files rightly, which settles this: {finding.message}"
        return replace(
            rules.finding("server-confirms", finding.where, message), count=finding.count
        )

    return [
        note(x) if x.code in SERVER_CAN_SETTLE and x.severity != "error" else x for x in findings
    ]


def _vocabulary(config: dict[str, Any]) -> int:
    places = (x for x in (config.get("text_config"), config) if isinstance(x, dict))
    sizes = (place.get("vocab_size") for place in places)
    return next((x for x in sizes if isinstance(x, int) and 0 < x < 1 << 24), _LARGEST_VOCABULARY)


def text_rows(options: VerifyOptions, is_pooling: bool = False) -> list[Row]:
    rows = rows_to_measure(options, is_pooling)
    return [x for x in rows if not x.has_media] or evaluation_rows(None, options.num_samples)


def probes_from_tokenizer(
    checkpoint: Checkpoint, options: VerifyOptions, is_run_later: bool = False
) -> ExpectedOutputs:
    """If a forward pass `is_run_later`, the texts are the ones that it will take."""
    samples, seq_len, rows = options.num_samples, options.max_seq_len, text_rows(options)
    tokenizer = load_tokenizer(checkpoint, options.trust_remote_code)
    if is_run_later:
        asked = options.changed().keys() & {"samples", "seq_len"}
        taken, _ = evaluation_samples(rows, tokenizer, checkpoint, samples, seq_len, asked, None)
        texts = [x.sample for x in taken]
    else:
        taken = take_samples(rows, tokenizer, checkpoint, samples, seq_len)
        say(account("The server's probes", taken))
        # Some kernels go wrong only on long prompts.
        joined = Row(text="\n\n".join(row.plain_text for row in rows))
        texts = [x.sample for x in taken]
        texts += tokenize([joined], tokenizer, checkpoint, 1, max(LONG_TOKENS, seq_len))
    prompts = [
        Prompted(row.messages[-1]["content"], prompt_tokens(row, tokenizer))
        for row in generation_prompts()
    ]
    return ExpectedOutputs([Scored(list(ids)) for ids in texts], prompts, [], tokenizer.decode)


def _note_unanswered(skipped: list[str], seen: Observed) -> bool:
    """False if there is any."""
    # A server may be started without images on purpose.
    unanswered = [
        failure
        for failure in seen.failures
        if failure.error.kind != "not-finite"
        and (failure.mode, failure.error.kind) != (WITH_IMAGE, "refused")
    ]
    if unanswered:
        skipped.append(f"some of the server's probes: {unanswered[0].error}")
    return not unanswered


def _note_scoring(skipped: list[str], case: Case, seq_len: int) -> bool:
    """False if the server scores no text, or was shown none near the length that was asked for."""
    if case.endpoint.dialect is None:
        skipped.append("the server's logprobs: it gives none for a prompt")
    shown = max(len(text.ids) for text in case.seen.texts)
    is_missed = misses_the_length(shown, seq_len)
    if is_missed or any(len(text.ids) > shown for text in case.expectation.scored):
        skipped.append(f"the server beyond {shown:,} tokens: its probes end there")
    return case.endpoint.dialect is not None and not is_missed


def _speed(seen: Observed) -> dict[str, float] | None:
    """Of the replies that were asked for alone, with the time of the prompt and the network."""
    rates = [
        tokens / reply.seconds
        for number, reply in seen.replies.get(ALONE, {}).items()
        if seen.prompts[number].text != LONG_PROMPT and reply.seconds
        if (tokens := len(reply.ids or reply.pieces)) >= _LEAST_TIMED_TOKENS
    ]
    if len(rates) < _LEAST_TIMED_REPLIES:
        return None
    return {"tokens_per_second": median(rates), "replies": len(rates)}


def _replies(seen: Observed, expectation: ExpectedOutputs) -> list[dict[str, str]]:
    rows = []
    for number, reply in seen.replies.get(ALONE, {}).items():
        prompt = seen.prompts[number]
        if prompt.text == LONG_PROMPT:
            continue
        # Token 0 is often a special token, which the server's text leaves out.
        shown = reply.text or expectation.decode([token for token in reply.ids if token == 0])
        row = {"prompt": prompt.text, "reply": shown}
        if prompt.reply is not None:
            row["checkpoint_reply"] = expectation.decode(prompt.reply)
        if (batched := seen.replies.get(BATCH, {}).get(number)) and batched.text != reply.text:
            row["batched_reply"] = batched.text
        rows.append(row)
    return rows
