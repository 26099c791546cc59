"""The checks that run the checkpoint: a comparison on evaluation text, then generation."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from qconvert.calibration.image_probes import image_probes, probe_sample
from qconvert.calibration.processing import Processor, image_sample
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.rows import Row
from qconvert.calibration.sample import Sample
from qconvert.calibration.sources import generation_prompts
from qconvert.calibration.tokens import Tokenizer, prompt_tokens
from qconvert.checkpoint.json_files import read_json
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks import outputs
from qconvert.checks.answers import check_answers, read_answers
from qconvert.checks.comparison import Comparison, Reference, compare
from qconvert.checks.contents import Contents
from qconvert.checks.fidelity import check_embeddings, check_projector
from qconvert.checks.replies import REPLY_TOKENS, check_replies, degeneration
from qconvert.checks.tensors import check_unplaced
from qconvert.checks.yardstick import yardstick_weights
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.runtime.generation import generate
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.weights import Serving, Weights, stored_weights
from qconvert.targets.dtypes import serving_dtype

_IMAGE_REPLIES = 2  # of the flat probes, which are alike in length


@dataclass(frozen=True)
class Trial:
    """Everything that a run needs. `dtype` is the server's. A vision model has a `processor`."""

    contents: Contents
    reference: Checkpoint | None
    serving: Serving
    dtype: str
    machine: Machine
    tokenizer: Tokenizer
    samples: Sequence[Sample]
    processor: Processor | None = None


@dataclass
class Outcome:
    """`complete` is False if part of the checkpoint was not run as a server would run it."""

    findings: list[Finding] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    layers: list[dict[str, Any]] = field(default_factory=list)
    replies: list[dict[str, str]] = field(default_factory=list)
    answers: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    complete: bool = True

    @property
    def first_damaged(self) -> str | None:
        return next((x.where for x in self.findings if x.code == "layer-damaged"), None)


def run_checks(trial: Trial) -> Outcome:
    contents, serving = trial.contents, trial.serving
    hides_cache = contents.layout.is_mla and serving.cache is not None
    if hides_cache:  # transformers shows attention the expanded heads, not the latent
        trial = replace(trial, serving=replace(serving, cache=None))
    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, trial.serving)
    subject = Model(weights, getattr(torch, trial.dtype), trial.machine)
    if subject.faults:
        return Outcome(subject.faults, skipped=["the forward pass: the model cannot be loaded"])
    reference = _load_reference(trial, trial.reference) if trial.reference else None
    probes = image_probes() if trial.processor else []
    shown = [probe_sample(probe, trial.processor, contents.checkpoint) for probe in probes]
    comparison = compare(subject, reference, contents.layout, trial.samples, shown)
    outcome = _judge(comparison, trial, subject, weights)
    outcome.findings += check_unplaced(subject.unplaced, contents)
    if not outcome.metrics:
        return outcome
    if hides_cache or (serving.cache and not all(tap.reached for tap in subject.attention_taps)):
        outcome.skipped.append("the fp8 KV cache: this model's attention code hides it")
        outcome.complete = False
    original = reference.model if reference else None
    rows = generation_prompts()
    prompts = [prompt_tokens(row, trial.tokenizer) for row in rows]
    _generate(trial, subject, original, rows, prompts, outcome)
    if probes:
        answers = read_answers(probes, comparison.answers, trial.tokenizer)
        outcome.answers = [asdict(answer) for answer in answers]
        outcome.findings += check_answers(answers, outputs.remedy(contents, serving))
        rows = [probe.row for probe in probes[:_IMAGE_REPLIES]]
        asked = [image_sample(x, trial.processor, contents.checkpoint, 0, True) for x in rows]
        _generate(trial, subject, original, rows, asked, outcome)
    return outcome


def _load_reference(trial: Trial, reference: Checkpoint) -> Reference:
    # The reference keeps its own type, so that an overflow in float16 is not shared.
    dtype = "float32" if trial.dtype == "float32" else serving_dtype(reference.config)
    ranges = Ranges()
    model = Model(Weights(reference), getattr(torch, dtype), trial.machine, ranges)
    for fault in model.faults:
        raise QconvertError(f"the reference is damaged: {fault.message}", "download it again")
    rounded = yardstick_weights(reference, trial.contents, trial.serving, ranges, model.device)
    return Reference(model, Model(rounded, getattr(torch, trial.dtype), trial.machine))


def _judge(comparison: Comparison, trial: Trial, subject: Model, weights: Weights) -> Outcome:
    contents, stages = trial.contents, comparison.stages
    outcome = Outcome(layers=[asdict(stage) for stage in outputs.worth_listing(stages)])
    if comparison.non_finite:
        outcome.findings += outputs.check_stages(stages, contents)
        outcome.findings.append(outputs.non_finite(comparison.non_finite, trial.dtype))
        outcome.skipped.append("KL and generation: the outputs are not finite")
        return outcome
    counts = {"tokens": comparison.divergence.positions, "samples": len(trial.samples)}
    outcome.metrics = comparison.divergence.metrics() | counts
    if trial.reference is None:
        outcome.findings += outputs.check_alone(outcome.metrics, subject.text_config.vocab_size)
        return outcome
    if outputs.is_rotated(stages, outcome.metrics):
        outcome.skipped.append("each layer's error: the residual stream is not the reference's")
    else:
        outcome.findings += outputs.check_stages(stages, contents)
        outcome.findings += check_projector(contents, weights, trial.reference)
        if outcome.first_damaged is None:
            outcome.findings += check_embeddings(contents, trial.reference)
    fix, damaged = outputs.remedy(contents, trial.serving), outcome.first_damaged
    outcome.findings += outputs.check_loss(outcome.metrics, damaged, fix)
    if comparison.images.positions:
        seen = comparison.images.metrics()
        outcome.metrics |= {f"image_{key}": seen[key] for key in ("kl_mean", "top1_agreement")}
        outcome.findings += outputs.check_collapse(seen, damaged, fix, "given images, ")
    return outcome


def _generate(
    trial: Trial,
    subject: Model,
    reference: Model | None,
    rows: Sequence[Row],
    prompts: Sequence[Sample],
    outcome: Outcome,
) -> None:
    texts = [
        "".join(f"[{picture.name}] " for picture in row.images) + row.messages[-1]["content"]
        for row in rows
    ]
    stop = _stop_tokens(subject.checkpoint, trial.tokenizer)
    label = "Generating from images" if rows[0].images else "Generating"
    replies = generate(subject, prompts, REPLY_TOKENS, stop, label)
    outcome.replies += [
        {"prompt": text, "reply": trial.tokenizer.decode(reply)}
        for text, reply in zip(texts, replies.tokens, strict=True)
    ]
    if replies.non_finite:
        outcome.findings.append(outputs.non_finite(replies.non_finite, trial.dtype))
    expected = None
    # Each token costs a pass over the weights, so the reference speaks only if there is a doubt.
    if reference and any(map(degeneration, replies.tokens)):
        stop = _stop_tokens(reference.checkpoint, trial.tokenizer)
        expected = generate(reference, prompts, REPLY_TOKENS, stop, "Asking the reference").tokens
    skill = outputs.skill(outcome.metrics, subject.text_config.vocab_size)
    outcome.findings += check_replies(texts, replies.tokens, expected, outcome.first_damaged, skill)


def _stop_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> set[int]:
    """vLLM stops at the tokenizer's end token, and at those of the generation config."""
    file = "generation_config.json"
    has_file = file in checkpoint.location.files
    listed = (read_json(checkpoint.location.path(file)) if has_file else checkpoint.config).get(
        "eos_token_id"
    )
    tokens = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return {token for token in tokens if isinstance(token, int)}
