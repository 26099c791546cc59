"""The part of `verify` that judges a running server, once the files have their verdict."""

from dataclasses import asdict
from typing import Any

from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import evaluation_rows, generation_prompts
from qconvert.calibration.data_summary import account
from qconvert.calibration.evaluation import misses_the_length
from qconvert.calibration.tokens import load_tokenizer, prompt_tokens, take_samples, tokenize
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.endpoint import scoring
from qconvert.checks.endpoint.api import Endpoint
from qconvert.checks.endpoint.judge import Case, judge
from qconvert.checks.endpoint.probes import (
    ALONE,
    BATCH,
    LONG_PROMPT,
    LONG_TOKENS,
    WITH_IMAGE,
    Observed,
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
from qconvert.reports.report import Report, conclude

_LARGEST_VOCABULARY = 1 << 18


def add_endpoint(
    report: Report,
    endpoint: Endpoint,
    checkpoint: Checkpoint,
    schemes: list[Scheme],
    expectation: ExpectedOutputs | None,
    options: VerifyOptions,
) -> Report:
    """`report` has been concluded for the files. It passes in the end only if both do."""
    files, config, strict = report.verdict, checkpoint.config, options.strict
    part: dict[str, Any] = {
        "url": endpoint.address.root,
        "model": endpoint.address.hide(endpoint.model),
        "version": endpoint.version,
        "verdict": "incomplete",
        "files_verdict": files,
        "engine": endpoint.engine,
        "weights": endpoint.weights,
        "max_model_len": endpoint.max_length,
        "compared": bool(expectation and any(text.logprobs for text in expectation.scored)),
        "metrics": {},
        "replies": [],
        "answers": [],
    }
    findings: list[Finding] = []
    try:
        if not (expectation and expectation.scored):
            expectation = _from_tokenizer(checkpoint, options)
    except QconvertError as error:
        report.skipped.append(f"the server's probes: {error.message}")
        complete = False
    else:
        seen = observe(endpoint, expectation)
        answers, zero = expectation.answers, expectation.decode([0])
        images = show_images(endpoint, seen, answers, zero) if has_vision(config) else []
        noise = scoring.rounding_noise(seen, expectation.kl, schemes)
        known = files if part["compared"] or files == "fail" else "incomplete"
        case = Case(endpoint, expectation, seen, images, known, noise, _vocabulary(config))
        findings = judge(case)
        part["metrics"] = scoring.measure(seen, noise, expectation.decode)
        part["replies"] = _replies(seen, expectation)
        part["answers"] = [asdict(answer) for answer in images]
        complete = _note_skips(report, case, part["compared"])
        complete &= _note_length(report, case, options.max_seq_len)
    part["verdict"] = conclude(Report(findings=findings), complete, strict).verdict
    report.endpoint = part
    report.findings += findings
    return conclude(report, complete and files != "incomplete", strict)


def _vocabulary(config: dict[str, Any]) -> int:
    places = (x for x in (config.get("text_config"), config) if isinstance(x, dict))
    sizes = (place.get("vocab_size") for place in places)
    return next((x for x in sizes if isinstance(x, int) and 0 < x < 1 << 24), _LARGEST_VOCABULARY)


def _from_tokenizer(checkpoint: Checkpoint, options: VerifyOptions) -> ExpectedOutputs:
    """Probes from the tokenizer alone, for when the forward pass has left none."""
    samples, seq_len = options.num_samples, options.max_seq_len
    tokenizer = load_tokenizer(checkpoint, options.trust_remote_code)
    rows = [x for x in evaluation_rows(options.data, samples, options.columns) if not x.has_media]
    rows = rows or evaluation_rows(None, samples)
    taken = take_samples(rows, tokenizer, checkpoint, samples, seq_len)
    say(account("The server's probes", taken))
    texts = [x.sample for x in taken]
    # Some kernels go wrong only on long prompts.
    joined = Row(text="\n\n".join(row.plain_text for row in rows))
    texts += tokenize([joined], tokenizer, checkpoint, 1, max(LONG_TOKENS, seq_len))
    prompts = [
        Prompted(row.messages[-1]["content"], prompt_tokens(row, tokenizer))
        for row in generation_prompts()
    ]
    return ExpectedOutputs([Scored(list(ids)) for ids in texts], prompts, [], tokenizer.decode)


def _note_skips(report: Report, case: Case, compared: bool) -> bool:
    """False if the server was not judged in full."""
    if not compared:
        report.skipped.append("comparing the server with the files: they were not run")
    if case.endpoint.dialect is None:
        report.skipped.append("the server's logprobs: it gives none for a prompt")
    # A server may be started without images on purpose.
    unanswered = [
        failure
        for failure in case.seen.failures
        if failure.error.kind != "not-finite"
        and (failure.mode, failure.error.kind) != (WITH_IMAGE, "refused")
    ]
    if unanswered:
        report.skipped.append(f"some of the server's probes: {unanswered[0].error}")
    return case.endpoint.dialect is not None and not unanswered


def _note_length(report: Report, case: Case, seq_len: int) -> bool:
    """False if the server was shown nothing near the length that the user asked for."""
    shown = max((len(text.ids) for text in case.seen.texts), default=0)
    is_missed = misses_the_length(shown, seq_len)
    if is_missed or any(len(text.ids) > shown for text in case.expectation.scored):
        report.skipped.append(f"the server beyond {shown:,} tokens: its probes end there")
    return not is_missed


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
