"""Lets the checkpoint reply, beside the reference where that is cheap or there is a doubt."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert import rules, thresholds
from qconvert.calibration.data.rows import Row
from qconvert.calibration.sample import Sample
from qconvert.calibration.tokens import Tokenizer
from qconvert.checkpoint.json_files import read_json
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.expected_outputs import Prompted
from qconvert.checks.forward import quality
from qconvert.checks.forward.context import ForwardContext
from qconvert.checks.forward.rig import Pending, Rig, Steps
from qconvert.checks.replies import REPLY_TOKENS, check_reference, check_replies, degeneration
from qconvert.checks.static.generation_settings import listed_ends
from qconvert.checks.static.side_files import GENERATION
from qconvert.findings import Finding
from qconvert.models.sections import text_section
from qconvert.runtime.generation import Replies, generate, is_resident


@dataclass(frozen=True)
class Asked:
    """`expected` gives None if the reference would have to be read again for each token."""

    rows: Sequence[Row]
    prompts: Sequence[Sample]
    replies: Pending[Replies]
    expected: Pending[list[list[int]] | None]


def ask(context: ForwardContext, rig: Rig, rows: Sequence[Row], prompts: Sequence[Sample]) -> Asked:
    stop = stop_tokens(rig.contents.checkpoint, context.tokenizer)
    label = "Generating from images" if rows[0].images else "Generating"
    replies = rig.start(_reply, prompts, stop, label)
    return Asked(rows, prompts, replies, _ask_reference(context, rig, prompts, at_any_cost=False))


def check_generation(context: ForwardContext, rig: Rig, asked: Asked) -> list[Prompted]:
    """Adds the replies and their faults to the report."""
    report, tokenizer, damaged = context.report, context.tokenizer, context.first_damaged
    rows, prompts, replies = asked.rows, asked.prompts, asked.replies.result()
    texts = [
        "".join(f"[{picture.name}] " for picture in row.images) + row.messages[-1]["content"]
        for row in rows
    ]
    if replies.non_finite:
        report.findings.append(quality.non_finite(replies.non_finite, context.dtype))
    degenerate = sum(degeneration(reply) is not None for reply in replies.tokens)
    expected = None if damaged else asked.expected.result()
    if degenerate and expected is None:
        expected = _ask_reference(context, rig, prompts, at_any_cost=True).result()
    sides = {"reply": replies.tokens} | ({} if expected is None else {"reference_reply": expected})
    for number, text in enumerate(texts):
        said = {side: tokenizer.decode(tokens[number]) for side, tokens in sides.items()}
        report.replies.append({"prompt": text, **said})
    metrics, vocabulary = report.metrics, rig.subject.text_config.vocab_size
    metrics["degenerate_replies"] = metrics.get("degenerate_replies", 0) + degenerate
    skill = quality.skill(metrics, vocabulary)
    kl = metrics.get("image_kl_mean" if rows[0].images else "kl_mean")
    stop = stop_tokens(rig.contents.checkpoint, tokenizer)
    if rig.run and not stop <= stop_tokens(rig.run.checkpoint, tokenizer):
        kl = None  # it does not show that another token ends a reply
    report.findings += check_replies(texts, replies.tokens, expected, damaged, skill, kl)
    if rig.run and not rows[0].images:
        perplexity = metrics["reference_perplexity"]
        report.findings += check_reference(expected or [], perplexity, vocabulary, skill)
    return [Prompted(*each) for each in zip(texts, prompts, replies.tokens, strict=True)]


def _reply(rig: Rig, prompts: Sequence[Sample], stop: set[int], label: str) -> Steps[Replies]:
    if rig.run:
        rig.run.model.unload_head()
    with rig.unobserved() as subject:
        replies = generate(subject, prompts, REPLY_TOKENS, stop, label)
    yield replies


def _ask_reference(
    context: ForwardContext, rig: Rig, prompts: Sequence[Sample], at_any_cost: bool
) -> Pending[list[list[int]] | None]:
    stop = stop_tokens(rig.run.checkpoint, context.tokenizer) if rig.run else set()
    return rig.start(_reference_reply, prompts, stop, at_any_cost)


def _reference_reply(
    rig: Rig, prompts: Sequence[Sample], stop: set[int], at_any_cost: bool
) -> Steps[list[list[int]] | None]:
    # Each token costs a pass over the weights, from the disk unless they stay loaded.
    if (run := rig.run) is None or not (at_any_cost or is_resident(run.model)):
        yield None
        return
    what = "replies", sorted(stop), REPLY_TOKENS
    if (found := run.recall(prompts, *what)) is None:
        asked = generate(run.model, prompts, REPLY_TOKENS, stop, "Asking the reference")
        found = [torch.tensor(reply, dtype=torch.long) for reply in asked.tokens]
        run.keep(found, prompts, *what)
    yield [reply.tolist() for reply in found]


def check_endings(
    endings: Sequence[tuple[Tensor, Tensor | None]], stop: Collection[int], where: str
) -> Iterator[Finding]:
    """`endings` are the checkpoint's and the reference's logits after replies that are complete."""

    def chance(logits: Tensor) -> float:
        return logits.softmax(0)[[x for x in stop if 0 <= x < len(logits)]].sum().item()

    chances = [(chance(ours), chance(theirs)) for ours, theirs in endings if theirs is not None]
    counted = [(ours, theirs) for ours, theirs in chances if theirs >= thresholds.WOULD_STOP]
    lost = [(ours, theirs) for ours, theirs in counted if ours < thresholds.LOST_STOP * theirs]
    if len(counted) > 1 and 2 * len(lost) > len(counted):
        message = (
            f"after {len(lost)} of {len(counted)} finished replies the checkpoint does not stop: "
            f"it gives the end token {lost[0][0]:.2g}, and the reference {lost[0][1]:.2g}"
        )
        yield rules.finding("reply-endless", where, message)


def stop_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> set[int]:
    """vLLM stops at the tokenizer's end token, and at those of the generation config."""
    settings = text_section(checkpoint.config) | checkpoint.config
    if GENERATION in checkpoint.location.files:
        settings = read_json(checkpoint.location.path(GENERATION))
    tokens = [tokenizer.eos_token_id, *listed_ends(settings)]
    return {token for token in tokens if isinstance(token, int)}
