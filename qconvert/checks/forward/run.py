"""The checks that run the checkpoint: a comparison on evaluation text, then generation."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial

from qconvert.calibration.data.sources import generation_prompts
from qconvert.calibration.image_probes import image_probes
from qconvert.calibration.image_samples import image_sample
from qconvert.calibration.sample import ImageSample
from qconvert.calibration.tokens import prompt_tokens
from qconvert.checks.expected_outputs import ExpectedOutputs, Scored
from qconvert.checks.forward import layer_damage, metrics, quality
from qconvert.checks.forward.audio import check_transcripts, with_transcripts
from qconvert.checks.forward.cases import Case, make_cases
from qconvert.checks.forward.comparison import Comparison
from qconvert.checks.forward.context import ForwardContext
from qconvert.checks.forward.culprits.choice import Culprits
from qconvert.checks.forward.fp16_headroom import check_headroom, fp16_headroom
from qconvert.checks.forward.generation import (
    Asked,
    ask,
    check_endings,
    check_generation,
    stop_tokens,
)
from qconvert.checks.forward.image_answers import check_answers, read_answers
from qconvert.checks.forward.loss_breakdown import (
    Tracing,
    find_causes,
    loss_over_nearest,
    start_tracing,
)
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.checks.forward.rig import Rig, rig_for
from qconvert.checks.forward.shares import Measured, compare
from qconvert.checks.qweight import overflow_cure
from qconvert.checks.reference.same_model import another_model
from qconvert.checks.static.side_files import TOKENIZER
from qconvert.checks.static.vocabulary import check_ids
from qconvert.checks.weights import copied, unmerged_adapter, unquantized
from qconvert.findings import Finding, has_fault
from qconvert.reports.report import Report
from qconvert.servers.interface import server_of

_IMAGE_REPLIES = 2  # of the flat probes, which are alike in length


def run_checks(
    context: ForwardContext, run: ReferenceRun | None
) -> tuple[bool, ExpectedOutputs | None]:
    """Fills in the report. Gives False if part of the checkpoint was not run as a server would
    run it, and what a server of the checkpoint must say.
    """
    report, contents, layout = context.report, context.contents, context.contents.layout
    has_cache = context.serving.cache is not None
    if layout.is_mla:  # transformers shows attention the expanded heads, not the latent
        context = replace(context, serving=replace(context.serving, cache=None))
    # Without that file, only the loaded tokenizer knows its tokens.
    ids = {} if TOKENIZER in contents.checkpoint.location.files else context.tokenizer.get_vocab()
    if past := list(check_ids(ids, contents.checkpoint)):
        return stop_at(past, report, "the forward pass: the errors above come first")
    with rig_for(context, run) as rig:
        context, subject = with_transcripts(context, rig), rig.subject
        given = context.samples, context.tokenizer, context.processor, contents.checkpoint
        cases, asked = make_cases(*given), None
        if not layout.blueprint.encoded:  # such a model replies to nothing but audio
            rows = generation_prompts()
            asked = ask(context, rig, rows, [prompt_tokens(x, context.tokenizer) for x in rows])
        tracing = start_tracing(rig, cases)
        comparison, measured = compare(rig, Comparison, cases, list(tracing.passes.values()))
        headroom = fp16_headroom(rig.peaks)
        if not comparison.non_finite:
            _measure(context, comparison, headroom)
        if run:
            find_damage(context, rig, comparison, measured)
        if comparison.non_finite:
            fault = quality.non_finite(comparison.non_finite, context.dtype)
            if cure := overflow_cure(contents, context.serving.target, context.serving.server):
                fault = replace(fault, fix=cure)
            return stop_at([fault], report, "KL and generation: the outputs are not finite")

        refuses_fp16 = server_of(contents.server).refuses_float16(contents.checkpoint.config)
        report.findings += check_headroom(headroom, not refuses_fp16)
        is_reached = not layout.is_mla and all(x.reached for x in subject.attention_taps)
        if has_cache and not is_reached:
            report.skipped.append("the fp8 KV cache: this model's attention code hides it")
        if any(map(layout.is_speculative, layout.other_matrices)):
            report.skipped.append("running the MTP layers: only speculative decoding uses them")
        image_fix = _judge_loss(context, rig, comparison, tracing)
        expected = _judge_replies(context, rig, comparison, asked, image_fix)
        return is_reached or not has_cache, expected


def stop_at(errors: Iterable[Finding], report: Report, skipped: str) -> tuple[bool, None]:
    """With an error, the verdict is complete whatever is skipped."""
    report.findings += errors
    report.skipped.append(skipped)
    return True, None


def _measure(context: ForwardContext, comparison: Comparison, headroom: dict[str, float]) -> None:
    report = context.report
    evaluated = [comparison.scores[x] for x in comparison.cases if x.use == "evaluation"]
    report.metrics = metrics.metrics(evaluated) | {"samples": len(evaluated)}
    report.metrics |= {"fp16_headroom": min(headroom.values())} if headroom else {}
    if comparison.reference:
        report.breakdown = metrics.breakdown(evaluated, context.kinds)
        report.breakdown["samples"] = metrics.by_sample(evaluated, context.samples, "kl_mean")
    report.breakdown["perplexities"] = metrics.by_sample(evaluated, context.samples, "perplexity")


def find_damage(
    context: ForwardContext, rig: Rig, comparison: Comparison, measured: Callable[[], Measured]
) -> None:
    assert rig.run
    report, contents, stages = context.report, context.contents, comparison.stages
    run, original, weights = rig.run, rig.run.checkpoint, rig.weights
    faults, headroom = layer_damage.find_faults(stages, contents), fp16_headroom(comparison.peaks)
    if report.metrics and quality.is_another_model(
        contents.layout, stages, list(faults), report.metrics
    ):
        why = "the embeddings, the head and most blocks differ, yet the checkpoint predicts as well"
        raise another_model(original.name, why)
    report.layers, alike = layer_damage.list_layers(stages, faults, headroom), {}
    if rig.rotation is None:
        alike = measured()
        if not any(stage.kind == "embeddings" for stage in faults):
            # First, since a head that is tied to them is only their echo.
            report.findings += unquantized.check_embeddings(contents, original)
    culprits = Culprits(rig, comparison, alike, list(faults))
    report.findings += layer_damage.check_stages(faults, contents.layout.experts, culprits.of_stage)
    report.findings += copied.check_fixed(contents, original, rig.rotation is not None)
    if rig.rotation is not None:
        report.skipped.append("the comparison of single weights: the checkpoint is rotated")
        return
    report.findings += unquantized.check_projector(contents, weights, original)
    if smoothed := set(unquantized.smoothed_blocks(contents, original)):
        what = f"the weights of {len(smoothed)} blocks of the audio tower"
        report.skipped.append(f"{what}: they are smoothed, so only the loss on audio judges them")
    report.findings += unquantized.check_mtp(contents, original)
    report.findings += culprits.findings()
    if not has_fault(report.findings):
        report.findings += copied.check_lone_changes(contents, original, alike)
    if not has_fault(report.findings):
        spikes = unmerged_adapter.measure(run.inputs, contents, weights, original)
        loss = partial(loss_over_nearest, rig, comparison)
        prefix = contents.layout.decoder.prefix
        report.findings += unmerged_adapter.check_fine_tuning(spikes, prefix, loss)


def _judge_loss(context: ForwardContext, rig: Rig, comparison: Comparison, tracing: Tracing) -> str:
    """Returns the remedy for a loss on images."""
    report, contents, damaged = context.report, context.contents, context.first_damaged
    # Given noise in place of speech, a sound decoder is unsure, and small errors change its mind.
    is_telling = context.transcripts or not contents.layout.blueprint.encoded
    if comparison.reference is None:
        vocabulary = comparison.subject.text_config.vocab_size
        if is_telling or report.metrics["flat_share"]:
            report.findings += quality.check_alone(report.metrics, vocabulary)
        return ""
    causes: dict[str, float] = {}
    if not has_fault(report.findings):  # a fault would be the only cause
        causes, floor = find_causes(rig, comparison, tracing)
        if floor is not None:
            report.breakdown["causes"], report.metrics["noise_floor_kl"] = causes, floor
    fix = quality.remedy(contents, context.serving, causes, comparison.stages)
    report.findings += quality.check_loss(report.metrics, damaged, fix) if is_telling else []
    fix = quality.image_remedy(contents, context.serving, fix)
    if with_images := [
        comparison.scores[x] for x in comparison.cases if isinstance(x.sample, ImageSample)
    ]:
        seen = metrics.metrics(with_images)
        report.metrics |= {f"image_{key}": seen[key] for key in ("kl_mean", "top1_agreement")}
        report.findings += quality.check_collapse(seen, damaged, fix, "given images, ")
    return fix


def _judge_replies(
    context: ForwardContext, rig: Rig, comparison: Comparison, asked: Asked | None, image_fix: str
) -> ExpectedOutputs:
    """The probes' answers, and generation."""
    report, tokenizer, cases = context.report, context.tokenizer, comparison.cases
    checkpoint, reference = context.contents.checkpoint, comparison.reference
    check_transcripts(context, rig)
    if asked is None:
        return ExpectedOutputs([], [], [], tokenizer.decode, report.metrics.get("kl_mean"))
    last = {
        use: [comparison.last_logits[case] for case in cases if case.use == use]
        for use in ("ending", "image probe")
    }
    stop = stop_tokens(reference.run.checkpoint if reference else checkpoint, tokenizer)
    where = context.first_damaged or context.contents.layout.head
    report.findings += check_endings(last["ending"], stop, where)
    prompted = check_generation(context, rig, asked)
    if context.processor:
        probes = image_probes()
        answers = read_answers(probes, last["image probe"], tokenizer)
        report.answers = [asdict(answer) for answer in answers]
        report.findings += check_answers(answers, image_fix)
        rows = [probe.row for probe in probes[:_IMAGE_REPLIES]]
        shown = [image_sample(x, context.processor, checkpoint, 0, True) for x in rows]
        check_generation(context, rig, ask(context, rig, rows, shown))
    texts = [case for case in cases if case.use == "evaluation" and not case.has_media]
    scored = [_as_scored(case, comparison.scores[case]) for case in texts]
    kl = report.metrics.get("kl_mean")
    return ExpectedOutputs(scored, prompted, report.answers, tokenizer.decode, kl)


def _as_scored(case: Case, scores: metrics.Scores) -> Scored:
    theirs = scores.get("reference_loss")
    return Scored(
        ids=case.sample,
        logprobs=(-scores["loss"]).tolist(),
        reference_logprobs=None if theirs is None else (-theirs).tolist(),
        top=scores["top"].long().tolist(),
        confidence=scores["confidence"].tolist(),
    )
