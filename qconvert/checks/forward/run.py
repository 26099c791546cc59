"""The checks that run the checkpoint: a comparison on evaluation text, then generation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import torch

from qconvert.calibration.data.sources import generation_prompts
from qconvert.calibration.image_probes import image_probes
from qconvert.calibration.image_samples import image_sample
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.tokens import prompt_tokens
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.expected_outputs import ExpectedOutputs, Scored
from qconvert.checks.forward import layer_damage, metrics, quality
from qconvert.checks.forward.cases import Case, make_cases
from qconvert.checks.forward.comparison import Comparison, Reference, compare
from qconvert.checks.forward.context import ForwardContext, Outcome
from qconvert.checks.forward.fp16_headroom import check_headroom, fp16_headroom
from qconvert.checks.forward.generation import check_endings, speak, stop_tokens
from qconvert.checks.forward.image_answers import check_answers, read_answers
from qconvert.checks.forward.loss_breakdown import find_causes, loss_over_nearest
from qconvert.checks.forward.reference_cache import ReferenceCache, sample_digest
from qconvert.checks.forward.rtn_baseline import yardstick_weights
from qconvert.checks.static.side_files import TOKENIZER
from qconvert.checks.static.unexpected_tensors import check_unplaced
from qconvert.checks.static.vocabulary import check_ids
from qconvert.checks.weights import against_reference, unmerged_adapter, unquantized
from qconvert.checks.weights.embeddings import check_embeddings
from qconvert.checks.weights.rotation import find_rotation
from qconvert.errors import QconvertError
from qconvert.findings import has_error
from qconvert.models.names import neutral_name
from qconvert.runtime.model import Model
from qconvert.runtime.weights import Weights, stored_weights
from qconvert.servers.vllm.dtypes import check_dtype, serving_dtype

_IMAGE_REPLIES = 2  # of the flat probes, which are alike in length


class AnotherModel(Exception):
    """The reference is not the model that the checkpoint was made from. Says how that shows."""


def run_checks(trial: ForwardContext) -> Outcome:
    contents, has_cache = trial.contents, trial.serving.cache is not None
    if contents.layout.is_mla:  # transformers shows attention the expanded heads, not the latent
        trial = replace(trial, serving=replace(trial.serving, cache=None))
    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, trial.serving)
    # Without that file, only the loaded tokenizer knows its tokens.
    ids = {} if TOKENIZER in contents.checkpoint.location.files else trial.tokenizer.get_vocab()
    if past := list(check_ids(ids, contents.checkpoint)):
        return Outcome(past, skipped=["the forward pass: the errors above come first"])
    peaks = Ranges()
    subject = Model(weights, getattr(torch, trial.dtype), trial.machine, peaks)
    if subject.faults:
        return Outcome(subject.faults, skipped=["the forward pass: the model cannot be loaded"])
    inputs = unmerged_adapter.Inputs(contents)
    reference = _load_reference(trial, trial.reference, inputs) if trial.reference else None
    cases = make_cases(
        trial.samples, trial.kinds, trial.tokenizer, trial.processor, contents.checkpoint
    )
    comparison = compare(subject, reference, contents.layout, cases, peaks)

    outcome, headroom = Outcome(), fp16_headroom(peaks)
    if not comparison.non_finite:
        evaluated = [comparison.scores[case] for case in cases if case.use == "evaluation"]
        outcome.metrics = metrics.metrics(evaluated) | {"samples": len(evaluated)}
        outcome.metrics |= {"fp16_headroom": min(headroom.values())} if headroom else {}
        if reference:
            outcome.breakdown = metrics.breakdown(evaluated, trial.kinds)
            outcome.breakdown["samples"] = metrics.by_sample(evaluated, trial.samples)
        outcome.breakdown["perplexities"] = list(_perplexities(trial, evaluated))
    if reference:
        _find_damage(trial, comparison, reference, weights, headroom, outcome)
        if reference.rotation is None and not has_error(outcome.findings):
            spikes = unmerged_adapter.measure(inputs, contents, weights, reference.model.checkpoint)
            loss = partial(loss_over_nearest, comparison, reference)
            prefix = contents.layout.decoder.prefix
            outcome.findings += unmerged_adapter.check_fine_tuning(spikes, prefix, loss)
    outcome.findings += check_unplaced(subject.unplaced, contents)
    if comparison.non_finite:
        outcome.findings.append(quality.non_finite(comparison.non_finite, trial.dtype))
        outcome.skipped.append("KL and generation: the outputs are not finite")
        return outcome

    refuses_fp16 = any(check_dtype(contents.checkpoint.config, None, "float16", False))
    outcome.findings += check_headroom(headroom, not refuses_fp16)
    if has_cache and (contents.layout.is_mla or not all(x.reached for x in subject.attention_taps)):
        outcome.skipped.append("the fp8 KV cache: this model's attention code hides it")
        outcome.complete = False
    if any(map(contents.layout.is_speculative, contents.layout.other_matrices)):
        outcome.skipped.append("running the MTP layers: only speculative decoding uses them")
    fix = _judge_loss(trial, cases, comparison, subject, reference, outcome)
    _listen(trial, cases, comparison, subject, reference, fix, outcome)
    return outcome


def _perplexities(
    trial: ForwardContext, evaluated: Sequence[metrics.Scores]
) -> Iterator[dict[str, Any]]:
    """For a later run to pair its own with. A sample of one token has none."""
    for sample, scores in zip(trial.samples, evaluated, strict=True):
        own = metrics.metrics([scores])
        if math.isfinite(own["perplexity"]):
            figures = {key: own[key] for key in ("tokens", "perplexity")}
            yield {"digest": sample_digest(sample)[:16], **figures}


def _load_reference(
    trial: ForwardContext, reference: Checkpoint, inputs: unmerged_adapter.Inputs
) -> Reference:
    # The reference keeps its own type, so that an overflow in float16 is not shared.
    dtype = "float32" if trial.dtype == "float32" else serving_dtype(reference.config)
    ranges = Ranges()

    def observe(module: str, point: str, values: torch.Tensor) -> None:
        ranges(module, point, values)
        inputs(module, point, values)

    model = Model(Weights(reference), getattr(torch, dtype), trial.machine, observe)
    for fault in model.faults:
        raise QconvertError(f"the reference is damaged: {fault.message}", "download it again")
    rounded = yardstick_weights(reference, trial.contents, trial.serving, ranges, model.device)
    name = f"{trial.contents.layout.embeddings}.weight"
    twin = next(x for x in reference.specs if neutral_name(x) == neutral_name(name))
    rotation = find_rotation(trial.contents.checkpoint, name, reference, twin)
    yardstick = Model(rounded, getattr(torch, trial.dtype), trial.machine)
    made = Reference(model, ranges, ReferenceCache(reference, trial.machine), yardstick, rotation)
    schemes = set(trial.contents.schemes.values())
    is_dynamic = not any(scheme.has_input_scale or scheme.static_inputs for scheme in schemes)
    if not (is_dynamic and any(scheme.integer_inputs for scheme in schemes)):
        return made
    return replace(made, unrounded=cache(partial(_with_unrounded_inputs, trial)))


def _with_unrounded_inputs(trial: ForwardContext) -> Model:
    contents, serving = trial.contents, replace(trial.serving, round_inputs=False)
    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, serving)
    return Model(weights, getattr(torch, trial.dtype), trial.machine)


def _find_damage(
    trial: ForwardContext,
    comparison: Comparison,
    reference: Reference,
    weights: Weights,
    headroom: dict[str, float],
    outcome: Outcome,
) -> None:
    contents, stages, original = trial.contents, comparison.stages, reference.model.checkpoint
    faults = layer_damage.find_faults(stages, contents)
    if outcome.metrics and quality.is_another_model(stages, list(faults), outcome.metrics):
        raise AnotherModel(
            "the embeddings, the head and most blocks differ, yet the checkpoint predicts as well"
        )
    outcome.layers = layer_damage.list_layers(stages, faults, headroom)
    is_turned = reference.rotation is not None
    alike = (
        {}
        if is_turned
        else against_reference.measure(contents, weights, original, reference.model.device)
    )
    suspect_in = partial(against_reference.suspect_in, alike)
    outcome.findings += layer_damage.check_stages(faults, contents.layout.experts, suspect_in)
    outcome.findings += unquantized.check_steering(contents, original)
    if is_turned:
        outcome.skipped.append("the comparison of single weights: the checkpoint is rotated")
        return
    outcome.findings += unquantized.check_projector(contents, weights, original)
    outcome.findings += unquantized.check_mtp(contents, original)
    if not any(stage.kind == "embeddings" for stage in faults):
        # First, since a head that is tied to them is only their echo.
        outcome.findings[:0] = check_embeddings(contents, original)
    outcome.findings += against_reference.check_weights(alike)


def _judge_loss(
    trial: ForwardContext,
    cases: Sequence[Case],
    comparison: Comparison,
    subject: Model,
    reference: Reference | None,
    outcome: Outcome,
) -> str:
    """Returns the remedy for a loss on images."""
    if reference is None:
        outcome.findings += quality.check_alone(outcome.metrics, subject.text_config.vocab_size)
        return ""
    contents, damaged = trial.contents, outcome.first_damaged
    causes: dict[str, float] = {}
    if not has_error(outcome.findings):  # a fault would be the only cause
        models = subject, reference
        causes, floor = find_causes(comparison, contents, trial.serving, models, trial.machine)
        if floor is not None:
            outcome.breakdown["causes"], outcome.metrics["noise_floor_kl"] = causes, floor
    fix = quality.remedy(contents, trial.serving, causes, comparison.stages)
    outcome.findings += quality.check_loss(outcome.metrics, damaged, fix)
    fix = quality.image_remedy(contents, trial.serving, fix)
    if with_images := [comparison.scores[case] for case in cases if case.has_images]:
        seen = metrics.metrics(with_images)
        outcome.metrics |= {f"image_{key}": seen[key] for key in ("kl_mean", "top1_agreement")}
        outcome.findings += quality.check_collapse(seen, damaged, fix, "given images, ")
    return fix


def _listen(
    trial: ForwardContext,
    cases: Sequence[Case],
    comparison: Comparison,
    subject: Model,
    reference: Reference | None,
    image_fix: str,
    outcome: Outcome,
) -> None:
    """The probes' answers, and generation."""
    last = {
        use: [comparison.last_logits[case] for case in cases if case.use == use]
        for use in ("ending", "image probe")
    }
    stop = stop_tokens((reference.model if reference else subject).checkpoint, trial.tokenizer)
    where = outcome.first_damaged or trial.contents.layout.head
    outcome.findings += check_endings(last["ending"], stop, where)
    rows = generation_prompts()
    prompts = [prompt_tokens(row, trial.tokenizer) for row in rows]
    prompted = speak(trial, subject, reference, rows, prompts, outcome)
    if trial.processor:
        probes = image_probes()
        answers = read_answers(probes, last["image probe"], trial.tokenizer)
        outcome.answers = [asdict(answer) for answer in answers]
        outcome.findings += check_answers(answers, image_fix)
        rows = [probe.row for probe in probes[:_IMAGE_REPLIES]]
        shown = [image_sample(x, trial.processor, subject.checkpoint, 0, True) for x in rows]
        speak(trial, subject, reference, rows, shown, outcome)
    texts = [case for case in cases if case.use == "evaluation" and not case.has_images]
    scored = [_as_scored(case, comparison.scores[case]) for case in texts]
    kl = outcome.metrics.get("kl_mean")
    outcome.expectation = ExpectedOutputs(
        scored, prompted, outcome.answers, trial.tokenizer.decode, kl
    )


def _as_scored(case: Case, scores: metrics.Scores) -> Scored:
    theirs = scores.get("reference_loss")
    return Scored(
        ids=case.sample,
        logprobs=(-scores["loss"]).tolist(),
        reference_logprobs=None if theirs is None else (-theirs).tolist(),
        top=scores["top"].long().tolist(),
        confidence=scores["confidence"].tolist(),
    )
