"""The checkpoint's replies to the user's recordings, and what goes unchecked without any.

A reply to a recording tells what is said in it, so none of them enters the report.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from qconvert import rules
from qconvert.calibration.sample import AudioSample
from qconvert.checks.forward import quality
from qconvert.checks.forward.context import ForwardContext
from qconvert.checks.forward.rig import Rig, Steps
from qconvert.checks.replies import REPLY_TOKENS, check_replies
from qconvert.runtime.model import Model
from qconvert.runtime.transcription import transcribe
from qconvert.runtime.weights import Weights
from qconvert.servers.vllm.dtypes import serving_dtype


def with_transcripts(context: ForwardContext, rig: Rig) -> ForwardContext:
    """The reference replies to each recording, or else the checkpoint does."""
    if not (prompts := [x for x in context.samples if isinstance(x, AudioSample)]):
        return context
    said = rig.compute(_first_replies, prompts)
    answered = map(AudioSample.answered, prompts, said)
    samples = [next(answered) if isinstance(x, AudioSample) else x for x in context.samples]
    replies = [tokens[len(x.reply.choices) :] for x, tokens in zip(prompts, said, strict=True)]
    return replace(context, samples=samples, transcripts=replies)


def _first_replies(rig: Rig, prompts: Sequence[AudioSample]) -> Steps[list[list[int]]]:
    if rig.run:
        reference, is_wide = rig.run.checkpoint, rig.dtype == torch.float32
        dtype = rig.dtype if is_wide else getattr(torch, serving_dtype(reference.config))
        model = Model(Weights(reference), dtype, rig.machine)
    else:
        model = rig.served_with()
    yield transcribe(model, prompts, [x.reply.length for x in prompts])


def _own_replies(rig: Rig, prompts: Sequence[AudioSample]) -> Steps[list[list[int]]]:
    lengths = [x.reply.length for x in prompts]
    yield transcribe(rig.subject, prompts, lengths, "Generating from audio")


def check_transcripts(context: ForwardContext, rig: Rig) -> None:
    """Adds to the report."""
    report, has_reference = context.report, rig.run is not None
    if not (prompts := [x.asked() for x in context.samples if isinstance(x, AudioSample)]):
        return _note_unchecked(context, has_reference)
    if not has_reference:  # an empty reply may be a fault, or the truth about silence
        return report.skipped.append("judging the replies to audio: that takes a reference")
    said = rig.compute(_own_replies, prompts)
    stop, sides = prompts[0].reply.stop, (said, context.transcripts)
    ours, theirs = ([[token for token in x if token not in stop] for x in side] for side in sides)
    names = [f"recording {number}" for number in range(1, len(prompts) + 1)]
    starts, expected = ([x[:REPLY_TOKENS] for x in side] for side in (ours, theirs))
    skill = quality.skill(report.metrics, rig.subject.text_config.vocab_size)
    kl = report.metrics.get("kl_mean")
    report.findings += check_replies(names, starts, expected, context.first_damaged, skill, kl)
    found, wanted = ([context.tokenizer.decode(x).split() for x in side] for side in (ours, theirs))
    edits = sum(map(edit_distance, found, wanted))
    report.metrics["transcript_wer"] = edits / max(1, sum(map(len, wanted)))


def edit_distance(one: Sequence[str], other: Sequence[str]) -> int:
    row = list(range(len(other) + 1))
    for number, word in enumerate(one, 1):
        above, row = row, [number]
        for at, wanted in enumerate(other):
            row.append(min(row[-1] + 1, above[at + 1] + 1, above[at] + (word != wanted)))
    return row[-1]


def _note_unchecked(context: ForwardContext, has_reference: bool) -> None:
    blueprint, report = context.contents.layout.blueprint, context.report
    if not blueprint.takes_audio:
        return
    what = "the loss on audio, running the audio tower, and transcripts"
    report.skipped.append(f"{what}: no audio was given with --data")
    fed = "text, with noise in place of the encoder's output" if blueprint.encoded else "no audio"
    message = f"{what} went unchecked: the decoder was run on {fed}"
    message += ", and the tower's weights were compared with the reference's" * has_reference
    report.findings.append(rules.finding("audio-unchecked", "--data", message))
