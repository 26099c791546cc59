"""What a server's answers amount to: findings about the server, apart from those of the files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qconvert import rules, thresholds
from qconvert.checks.endpoint import scoring
from qconvert.checks.endpoint.api import Endpoint, Reply
from qconvert.checks.endpoint.probes import (
    ALONE,
    LONG_PROMPT,
    MODES,
    WITH_IMAGE,
    Failure,
    ImageAnswer,
    Observed,
)
from qconvert.checks.expected_outputs import ExpectedOutputs
from qconvert.checks.replies import REPLY_TOKENS, degeneration
from qconvert.findings import Finding, Severity
from qconvert.reports.report import Verdict

_ZERO = "reply-token-zero"
# How the fix of an error begins, by the verdict of the files.
_WHOSE_FAULT = {
    "pass": "the files are sound, so quantizing again will not help:",
    "fail": "the files fail too, so correct them first; then",
    "incomplete": "no fault was found in the files, though they were not checked in full; if they "
    "are sound, quantizing again will not help:",
}


@dataclass(frozen=True)
class Case:
    """`files` is their verdict, and "incomplete" too where they passed without being run."""

    endpoint: Endpoint
    expectation: ExpectedOutputs
    seen: Observed
    images: Sequence[ImageAnswer]
    files: Verdict
    noise: float
    vocabulary: int


def judge(case: Case) -> list[Finding]:
    if scoring.has_other_tokenizer(case.seen, case.expectation.decode):
        return [_other_model(case, "its tokens are not this checkpoint's")]
    checks = (_failures, _retries, _logprobs, _alone, _decoding, _replies, _stopping, _images)
    return [finding for check in checks for finding in check(case)]


def _finding(
    code: str, case: Case, message: str, severity: Severity = "error", fix: str | None = None
) -> Finding:
    if severity == "error":
        fix = f"{_WHOSE_FAULT[case.files]} {rules.table()[code].fix}"
    return rules.finding(code, case.endpoint.address.root, message, fix, severity=severity)


def _other_model(case: Case, why: str) -> Finding:
    name = case.endpoint.weights or case.endpoint.address.hide(case.endpoint.model)
    message = f"the server seems to serve another model, {name!r}: {why}"
    return _finding("server-other-model", case, message)


def _when(case: Case, faults: Sequence[tuple[str, int]]) -> str:
    """The circumstances, from the mode and prompt length of each request that went wrong."""
    modes = list(dict.fromkeys(mode for mode, _ in faults))
    if ALONE not in modes:
        return f", but only when asked {' or '.join(modes)}"
    shortest = min(tokens for mode, tokens in faults if mode == ALONE)
    answered = [len(case.seen.prompts[x].ids) for x in case.seen.replies.get(ALONE, {})]
    if answered and shortest > 2 * min(answered):
        return f", but only with long prompts (seen from {shortest:,} tokens)"
    return ""


def _failures(case: Case) -> Iterator[Finding]:
    def of(*kinds: str) -> list[Failure]:
        return [x for x in case.seen.failures if x.error.kind in kinds]

    def when(failures: Sequence[Failure]) -> str:
        return _when(case, [(x.mode, x.tokens) for x in failures])

    if failures := of("not-finite"):
        message = f"the server computes NaN{when(failures)} ({failures[0].error})"
        yield _finding("server-not-finite", case, message)
    if failures := of("broken", "gone"):
        message = f"the server fails on {len(failures)} of the requests: {failures[0].error}"
        message += f" (asked {failures[0].mode})"
        yield _finding("server-request-failed", case, message)
    if failures := of("slow", "busy", "denied", "redirected", "refused"):
        message = f"not every probe was answered: {failures[0].error} (asked {failures[0].mode})"
        is_late = failures[0].error.kind in ("slow", "busy")
        allow = "allow such requests on the server; if they are too long, lower --seq-len"
        yield _finding("server-unanswered", case, message, "warning", None if is_late else allow)


def _retries(case: Case) -> Iterator[Finding]:
    """Retries must not hide a kernel that fails now and then. One fault can be anything's."""
    history = case.endpoint.history
    if not history.recovered:
        return
    broken = [x for x in history.recovered if x.kind == "broken"]
    message = (
        f"{len(history.recovered)} of {history.requests} requests were answered only when sent "
        f"again: {(broken or history.recovered)[0]}"
    )
    fix = None if broken else "none is needed, unless the server should have been idle"
    yield _finding("server-retried", case, message, "warning" if broken[1:] else "note", fix)


def _logprobs(case: Case) -> Iterator[Finding]:
    seen, kl = case.seen, case.expectation.kl
    found = {x: fault for x in MODES if (fault := scoring.difference(seen, x, case.noise, kl))}
    if ALONE in found and found[ALONE].is_other:
        why = f"it predicts text as well, but its logprobs differ {found[ALONE].text}"
        yield _other_model(case, why)
    elif ALONE in found:
        message = f"the server's logprobs differ from the checkpoint's {found[ALONE].text}"
        yield _finding("server-differs", case, message)
    elif found:
        first, modes = next(iter(found.values())), " or ".join(found)
        message = f"asked {modes}, but not alone, the server's logprobs are off {first.text}"
        yield _finding("server-batch-differs", case, message)
    elif scoring.is_the_original(seen, case.noise):
        message = "the server is far closer to the reference than the checkpoint is"
        fix = "check that it serves the checkpoint, and not the original model"
        yield _finding("server-other-model", case, message, "warning", fix)


def _alone(case: Case) -> Iterator[Finding]:
    """With nothing to compare it to."""
    perplexity = scoring.perplexity_alone(case.seen)
    if perplexity is None or any(text.logprobs for text in case.seen.texts):
        return
    if perplexity > math.sqrt(case.vocabulary):
        guessing = f"where blind guessing gives {case.vocabulary}"
        message = f"the server's perplexity is {perplexity:.4g}, {guessing}"
        is_wrong = perplexity > thresholds.CHANCE_FACTOR * case.vocabulary
        is_wrong |= scoring.is_overconfident(case.seen, case.expectation.decode)
        yield _finding("server-collapse", case, message, "error" if is_wrong else "warning")


def _decoding(case: Case) -> Iterator[Finding]:
    limit = scoring.window_limit(case.noise)
    gaps = {mode: scoring.decoding_gap(case.seen, mode) or 0 for mode in MODES}
    if faults := [(mode, 0) for mode, gap in gaps.items() if gap > limit]:
        message = (
            f"the server writes tokens that it would not predict when reading{_when(case, faults)}"
            f": their logprobs differ by {max(gaps.values()):.3g} nats, where rounding explains "
            f"{limit:.3g}"
        )
        yield _finding("server-decoding-differs", case, message)


def _tokens(reply: Reply, zero: str) -> list[int]:
    """The reply without its end token. Where the server gives no ids, stand-ins for them."""
    if reply.ids:
        return reply.ids[:-1] if reply.stopped else reply.ids
    if reply.pieces:
        ids = [0 if x == zero else 1 + reply.pieces.index(x) for x in reply.pieces]
        return ids[:-1] if reply.stopped else ids
    if not reply.stopped and not reply.text.replace(zero, ""):  # special tokens leave no text
        return [0] * reply.length
    letters = [1 + ord(letter) for letter in reply.text]
    return letters[-(reply.length - reply.stopped) :]


def _replies(case: Case) -> Iterator[Finding]:
    """As with the files, a fault counts only where the checkpoint's own reply is sound."""
    seen, zero = case.seen, case.expectation.decode([0])
    zeros: list[tuple[str, int]] = []
    widespread: dict[str, str] = {}
    for mode, replies in seen.replies.items():
        others = []
        for number, reply in replies.items():
            prompt, tokens = seen.prompts[number], _tokens(reply, zero)
            code = degeneration(tokens)
            ours = None if prompt.reply is None else degeneration(prompt.reply)
            # Raw text may well go on with a loop, an end, or a few "!".
            is_raw = prompt.text == LONG_PROMPT
            if code == _ZERO and ours != _ZERO and not (is_raw and any(tokens[len(tokens) // 2 :])):
                zeros.append((mode, len(prompt.ids)))
            elif code and not ours and not is_raw:
                others.append(prompt.text)
        asked = sum(seen.prompts[number].text != LONG_PROMPT for number in replies)
        if 2 * len(others) > asked:
            widespread[mode] = f"{len(others)} of {asked}"
    if zeros:
        message = f'the server replies with a run of token 0 ("!!!!"){_when(case, zeros)}'
        yield _finding("server-token-zero", case, message)
    if widespread:
        when = _when(case, [(mode, 0) for mode in widespread])
        message = f"{next(iter(widespread.values()))} replies of the server loop or are empty{when}"
        has_control = ALONE not in widespread or any(x.reply is not None for x in seen.prompts)
        # A model at chance loops or not as rounding has it.
        perplexity, factor = scoring.perplexity_alone(case.seen) or 0, thresholds.CHANCE_FACTOR
        is_chance = case.vocabulary / factor < perplexity < factor * case.vocabulary
        is_poor = perplexity > math.sqrt(case.vocabulary)
        fails = (has_control or is_poor) and not is_chance
        yield _finding("server-reply-degenerate", case, message, "error" if fails else "warning")


def _stopping(case: Case) -> Iterator[Finding]:
    short = [
        reply
        for number, reply in case.seen.replies.get(ALONE, {}).items()
        if (ours := case.seen.prompts[number].reply)
        and len(ours) <= REPLY_TOKENS // 2
        and (reply.ids[: len(ours)] == ours or not reply.ids)
        and reply.text.strip().startswith(case.expectation.decode(ours).strip())
    ]
    if len(short) > 1 and not any(reply.stopped for reply in short):
        message = f"the server goes on past the end of all {len(short)} of the short replies"
        yield _finding("server-never-stops", case, message)


def _images(case: Case) -> Iterator[Finding]:
    if blank := [x for x in case.images if x.is_blank]:
        message = f"asked {WITH_IMAGE} ({blank[0].probe}), the server replies with token 0 alone"
        yield _finding("server-token-zero", case, message)
    elif flipped := [x for x in case.images if x.is_flipped]:
        first = flipped[0]
        message = (
            f"the server misreads {len(flipped)} of {len(case.images)} images: shown "
            f"{first.probe!r}, the checkpoint says {first.checkpoint_answer!r}, and the server "
            f"{first.reply!r}"
        )
        # The server may cut an image into other tiles than we do, which can tip one answer.
        severity: Severity = "error" if len(flipped) > 1 else "warning"
        yield _finding("server-answer-flipped", case, message, severity)
