"""Lets the checkpoint reply, beside the reference where that is cheap or there is a doubt."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from qconvert import rules
from qconvert.calibration.data.rows import Row
from qconvert.calibration.sample import Sample
from qconvert.calibration.tokens import Tokenizer
from qconvert.checkpoint.json_files import read_json
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks import thresholds
from qconvert.checks.expected_outputs import Prompted
from qconvert.checks.forward import quality
from qconvert.checks.forward.comparison import Reference
from qconvert.checks.forward.context import ForwardContext, Outcome
from qconvert.checks.replies import REPLY_TOKENS, check_reference, check_replies, degeneration
from qconvert.findings import Finding
from qconvert.models.families import text_section
from qconvert.runtime.generation import generate, is_resident
from qconvert.runtime.model import Model


def speak(
    trial: ForwardContext,
    subject: Model,
    reference: Reference | None,
    rows: Sequence[Row],
    prompts: Sequence[Sample],
    outcome: Outcome,
) -> list[Prompted]:
    """Adds the replies and their faults to `outcome`."""
    texts = [
        "".join(f"[{picture.name}] " for picture in row.images) + row.messages[-1]["content"]
        for row in rows
    ]
    stop = stop_tokens(subject.checkpoint, trial.tokenizer)
    label = "Generating from images" if rows[0].images else "Generating"
    if reference:
        reference.model.unload_head()
    replies = generate(subject, prompts, REPLY_TOKENS, stop, label)
    if replies.non_finite:
        outcome.findings.append(quality.non_finite(replies.non_finite, trial.dtype))
    sides = {"reply": replies.tokens}
    # Each token costs a pass over the weights, from the disk unless they stay loaded.
    is_cheap = reference and is_resident(reference.model) and not outcome.first_damaged
    if reference and (is_cheap or any(map(degeneration, replies.tokens))):
        sides["reference_reply"] = _ask(reference, prompts, trial.tokenizer)
    for number, text in enumerate(texts):
        said = {side: trial.tokenizer.decode(tokens[number]) for side, tokens in sides.items()}
        outcome.replies.append({"prompt": text, **said})
    metrics, vocabulary = outcome.metrics, subject.text_config.vocab_size
    degenerate = sum(degeneration(reply) is not None for reply in replies.tokens)
    metrics["degenerate_replies"] = metrics.get("degenerate_replies", 0) + degenerate
    skill = quality.skill(metrics, vocabulary)
    expected = sides.get("reference_reply")
    outcome.findings += check_replies(texts, replies.tokens, expected, outcome.first_damaged, skill)
    if reference and not rows[0].images:
        perplexity = metrics["reference_perplexity"]
        outcome.findings += check_reference(expected or [], perplexity, vocabulary, skill)
    return [Prompted(*each) for each in zip(texts, prompts, replies.tokens, strict=True)]


def _ask(reference: Reference, prompts: Sequence[Sample], tokenizer: Tokenizer) -> list[list[int]]:
    model, stop = reference.model, stop_tokens(reference.model.checkpoint, tokenizer)

    def replies() -> list[Tensor]:
        asked = generate(model, prompts, REPLY_TOKENS, stop, "Asking the reference")
        return [torch.tensor(reply, dtype=torch.long) for reply in asked.tokens]

    key = reference.recall.key(model, prompts, "replies", sorted(stop), REPLY_TOKENS)
    return [reply.tolist() for reply in reference.recall.remember(key, model.device, replies)]


def check_endings(
    endings: Sequence[tuple[Tensor, Tensor | None]], stop: Collection[int], where: str
) -> Iterator[Finding]:
    """`endings` are the checkpoint's and the reference's logits after replies that are complete."""
    chances = [
        [
            logits.softmax(0)[[x for x in stop if 0 <= x < len(logits)]].sum().item()
            for logits in (ours, theirs)
        ]
        for ours, theirs in endings
        if theirs is not None
    ]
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
    file, config = "generation_config.json", text_section(checkpoint.config) | checkpoint.config
    has_file = file in checkpoint.location.files
    listed = (read_json(checkpoint.location.path(file)) if has_file else config).get("eos_token_id")
    tokens = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return {token for token in tokens if isinstance(token, int)}
