"""The limits on what a forward pass shows: layers' errors, predictions, replies and answers."""

import math

import pytest
import tiny
import torch
from handmade import BLOCK, OUT, Q, contents_of, found

from qconvert.calibration.image_probes import choice_tokens, image_probes
from qconvert.calibration.ranges import Ranges
from qconvert.checks.forward.fp16_headroom import check_headroom, fp16_headroom
from qconvert.checks.forward.generation import check_endings
from qconvert.checks.forward.image_answers import check_answers, read_answers
from qconvert.checks.forward.layer_damage import check_stages, find_faults
from qconvert.checks.forward.layer_error import StageError, is_trade
from qconvert.checks.forward.metrics import metrics, score
from qconvert.checks.forward.quality import check_alone, check_loss, is_another_model, skill
from qconvert.checks.gates import Limits, check_gates
from qconvert.checks.replies import check_reference, check_replies
from qconvert.formats.schemes import INT8
from qconvert.reports.pooling import grade_of
from qconvert.reports.report import Report

DAMAGED, COLLAPSE = "error layer-damaged", "error output-collapse"
LARGE, FLIPPED = "warning loss-large", "warning answer-flipped"


@pytest.fixture(scope="module")
def judge_stages(tmp_path_factory):
    tensors = {f"{Q}.weight": torch.ones(4, 128), "lm_head.weight": torch.ones(4, 128)}
    plain, with_head = (
        contents_of(tmp_path_factory.mktemp("stages"), tensors, schemes)
        for schemes in ({}, {"lm_head": INT8})
    )

    def judge(*stages, quantized_head=False, experts=0):
        faults = find_faults(stages, with_head if quantized_head else plain)
        return list(check_stages(faults, experts, lambda _: None))

    return judge


@pytest.mark.parametrize(
    ("kind", "nearest", "sound", "damaged"),
    [
        ("block", 0.1, 0.2, 0.208),
        ("part", 0.1, 0.211, 0.22),
        ("block", 0, 0.0038, 0.004),
        *(
            (kind, 0, 0.0152, 0.016)
            for kind in ("part", "scores", "gate", "expert", "embeddings", "head")
        ),
    ],
)
def test_an_error_against_that_of_nearest_rounding(judge_stages, kind, nearest, sound, damaged):
    for error, expected in ((sound, None), (damaged, DAMAGED)):
        assert found(judge_stages(StageError(BLOCK, error, nearest, kind=kind))) == expected
        with_inputs = StageError(BLOCK, 0.9, nearest, kind=kind, error_of_weights=error)
        assert found(judge_stages(with_inputs)) == expected


@pytest.mark.parametrize(
    ("huge", "kept", "error", "expected"),
    [
        *((10.3, 0.78, 0.4, None), (10.3, 0.78, 0.43, DAMAGED)),
        *((9.7, 0.78, 0.4, DAMAGED), (10.3, 0.82, 0.4, DAMAGED)),
    ],
)
def test_a_solver_may_give_up_the_usual_token_for_a_huge_one(
    judge_stages, huge, kept, error, expected
):
    """As GPTQ does in SmolLM2's twelfth block, whose first token is 900 times the others."""
    outputs = torch.tensor([[huge], [1], [1]])
    is_traded = is_trade(outputs + kept, outputs + 1, outputs)
    stage = StageError(BLOCK, error, 0.1, kind="part", is_traded=is_traded)
    assert found(judge_stages(stage)) == expected


@pytest.mark.parametrize(("error", "expected"), [(0.245, None), (0.255, DAMAGED)])
def test_the_error_of_a_quantized_head(judge_stages, error, expected):
    head = StageError("lm_head", error, kind="head")
    assert found(judge_stages(head, quantized_head=True)) == expected


@pytest.mark.parametrize(
    ("kind", "nearest", "sound", "damaged"),
    [
        ("block", 0.02, 0.083, 0.087),
        ("part", 0.02, 0.103, 0.107),
        ("scores", 0.02, 0.103, 0.107),
        ("gate", 0.02, 0.103, 0.107),
        ("expert", 0.02, 0.122, 0.128),
        ("block", 0.4, 0.177, 0.183),
    ],
)
def test_an_output_that_is_too_strong_or_weak(judge_stages, kind, nearest, sound, damaged):
    for gain, expected in ((sound, None), (damaged, DAMAGED)):
        for signed in (gain, -gain):
            stage = StageError(BLOCK, nearest, nearest, signed, kind)
            assert found(judge_stages(stage)) == expected


@pytest.mark.parametrize(("error", "expected"), [(0.0152, None), (0.016, DAMAGED)])
def test_a_gain_counts_only_above_the_noise(judge_stages, error, expected):
    assert found(judge_stages(StageError(BLOCK, error, 0.02, 0.5, "part"))) == expected


@pytest.mark.parametrize(("damaged", "places"), [(16, 16), (17, 1)])
def test_the_block_is_named_when_most_of_its_experts_are_off(judge_stages, damaged, places):
    stages = [StageError(f"{BLOCK}.mlp.experts.{x}", 1, kind="expert") for x in range(damaged)]
    assert len(judge_stages(*stages, experts=32)) == places


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"kl_mean": 0.146}, None),
        ({"kl_mean": 0.154}, LARGE),
        ({"kl_mean": 1.95}, LARGE),
        ({"kl_mean": 2.05}, COLLAPSE),
        ({"confident_agreement": 0.51}, None),
        ({"confident_agreement": 0.49}, COLLAPSE),
        ({"confident_agreement": 0, "confident_tokens": 19}, None),
        ({"confident_agreement": 0, "confident_tokens": 20}, COLLAPSE),
        ({"flipped_tokens": 49}, None),
        ({"flipped_tokens": 51}, FLIPPED),
        ({"flipped_tokens": 19, "sure_tokens": 19}, None),
        ({"flipped_tokens": 19, "sure_tokens": 20}, FLIPPED),
    ],
)
def test_the_loss_against_the_reference(changes, expected):
    sound = {"kl_mean": 0.01, "top1_agreement": 1, "confident_agreement": 1, "flipped_tokens": 0}
    counts = {"confident_tokens": 1000, "sure_tokens": 1000}
    assert found(check_loss(sound | counts | changes, None, "")) == expected


@pytest.mark.parametrize(
    ("theirs", "ours", "changed", "expected"),
    [
        ([0.49, 0.3, 0.21], [0.4, 0.45, 0.15], 100, None),
        ([0.51, 0.3, 0.19], [0.4, 0.45, 0.15], 100, COLLAPSE),
        ([0.89, 0.11], [0.09, 0.91], 7, None),
        ([0.91, 0.09], [0.097, 0.903], 7, FLIPPED),
        ([0.91, 0.09], [0.103, 0.897], 7, None),
    ],
)
def test_which_tokens_count_as_confident_sure_and_lost(theirs, ours, changed, expected):
    reference = torch.tensor([theirs] * 100).log()
    logits = torch.tensor([ours] * changed + [theirs] * (100 - changed)).log()
    scores = score(logits, reference, torch.zeros(100, dtype=torch.long))
    assert found(check_loss(metrics([scores]), None, "")) == expected


@pytest.mark.parametrize(
    ("blocks", "ratio", "expected"), [(30, 1.46, True), (29, 1.46, False), (30, 1.54, False)]
)
def test_another_model_differs_nearly_everywhere_and_predicts_as_well(
    tmp_path, blocks, ratio, expected
):
    ends = [StageError(kind, 1, kind=kind) for kind in ("embeddings", "head")]
    stages = [StageError(f"model.layers.{x}", 1) for x in range(40)]
    damaged = ends + stages[:blocks]
    layout = contents_of(tmp_path).layout
    assert is_another_model(layout, ends + stages, damaged, {"perplexity_ratio": ratio}) is expected


@pytest.mark.parametrize(
    ("perplexity", "implied", "expected"),
    [
        (97, 100, None),
        (103, 100, LARGE),
        (970, 100, LARGE),
        (1030, 100, COLLAPSE),
        (19_500, 10_000, LARGE),
        (20_500, 10_000, COLLAPSE),
    ],
)
def test_perplexity_without_a_reference(perplexity, implied, expected):
    seen = {"perplexity": perplexity, "entropy": math.log(implied), "flat_share": 0}
    assert found(check_alone(seen, 10_000)) == expected


@pytest.mark.parametrize(
    ("perplexity", "expected"), [(97_000, None), (103_000, "warning reference-degenerate")]
)
def test_an_original_that_is_worse_than_guessing(perplexity, expected):
    assert found(check_reference([], perplexity, 10_000, "chance")) == expected


SOUND = list(range(1, 41))


def looping(period, tokens, length=40):
    return [*range(100, 100 + length - tokens), *(1 + x % period for x in range(tokens))]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ([5, 0, 0, 0, 5], None),
        ([5, 0, 0, 0, 0], "error reply-token-zero"),
        (looping(2, 23), None),
        (looping(2, 24), "error reply-loop"),
        (looping(6, 40), "error reply-loop"),
        (looping(7, 40), None),
        (looping(2, 39, length=39), None),
    ],
)
def test_what_makes_a_reply_degenerate(reply, expected):
    assert found(check_replies(["a"], [reply], [SOUND], None, "good")) == expected


@pytest.mark.parametrize(("loops", "severity"), [(10, "warning"), (11, "error")])
def test_loops_fail_on_most_prompts(loops, severity):
    replies = [looping(1, 40)] * loops + [SOUND] * (20 - loops)
    findings = check_replies([str(x) for x in range(20)], replies, [SOUND] * 20, None, "good")
    assert found(findings) == f"{severity} reply-loop"


@pytest.mark.parametrize(
    ("kl", "damaged", "severity"),
    [(0.049, None, "warning"), (0.051, None, "error"), (0.001, "model.layers.0", "error")],
)
@pytest.mark.parametrize(("reply", "code"), [(looping(1, 40), "reply-loop"), ([], "reply-empty")])
def test_a_near_tie_may_spoil_the_only_reply(reply, code, kl, damaged, severity):
    findings = check_replies(["a recording"], [reply], [SOUND], damaged, "good", kl)
    assert found(findings) == f"{severity} {code}"


@pytest.mark.parametrize(
    ("count", "skill", "severity"),
    [(2, "good", "warning"), (3, "good", "error"), (6, "chance", "warning")],
)
def test_a_small_kl_does_not_excuse_many_empty_replies(count, skill, severity):
    findings = check_replies("abcdef"[:count], [[]] * count, [SOUND] * count, None, skill, 0.001)
    assert [x.severity for x in findings] == [severity] * count


@pytest.mark.parametrize(("repeating", "severity"), [(10, "error"), (11, "warning")])
def test_loops_are_no_fault_where_the_reference_repeats_sentences(repeating, severity):
    theirs = [[*range(1, 11)] * 4] * repeating + [SOUND] * (20 - repeating)
    prompts = [str(x) for x in range(20)]
    findings = check_replies(prompts, [looping(1, 40)] * 20, theirs, None, "good")
    assert found(findings) == f"{severity} reply-loop"


@pytest.mark.parametrize(
    ("perplexity", "severity"),
    [(97, "warning"), (103, "error"), (4900, "error"), (5100, "warning")],
)
def test_loops_without_a_reference_fail_between_skill_and_chance(perplexity, severity):
    level = skill({"perplexity": perplexity}, 10_000)
    findings = check_replies(["a"], [looping(1, 40)], None, None, level)
    assert found(findings) == f"{severity} reply-loop"


@pytest.mark.parametrize(
    ("chances", "is_endless"),
    [
        ([(1e-6, 0.195)] * 2, False),
        ([(1e-6, 0.205)] * 2, True),
        ([(0.0103, 0.5)] * 2, False),
        ([(0.0097, 0.5)] * 2, True),
        ([(1e-6, 0.5)], False),
        ([(1e-6, 0.5)] * 10 + [(0.5, 0.5)] * 10, False),
        ([(1e-6, 0.5)] * 11 + [(0.5, 0.5)] * 10, True),
    ],
)
def test_the_chance_of_stopping_against_the_references(chances, is_endless):
    endings = [[torch.tensor([x, 1 - x]).log() for x in pair] for pair in chances]
    expected = "error reply-endless" if is_endless else None
    assert found(check_endings(endings, {0}, "lm_head")) == expected


@pytest.mark.parametrize(
    ("share", "mass", "kept", "is_flipped"),
    [
        (0.82, 0.205, 0.245, True),
        (0.78, 0.205, 0.245, False),
        (0.82, 0.195, 0.245, False),
        (0.82, 0.205, 0.255, False),
    ],
)
def test_an_answer_about_an_image(share, mass, kept, is_flipped):
    probe, tokenizer = image_probes()[0], tiny.make_tokenizer()
    right, wrong, *_ = choice_tokens(probe, tokenizer)
    ours, theirs = torch.zeros(2, len(tokenizer))
    ours[[right, wrong]] = torch.tensor([kept, 1 - kept])
    theirs[[right, wrong, 0]] = torch.tensor([share * mass, (1 - share) * mass, 1 - mass])
    answers = read_answers([probe], [(ours.log(), theirs.log())], tokenizer)
    assert found(check_answers(answers, "")) == ("error answer-flipped" if is_flipped else None)


@pytest.mark.parametrize(("peak", "expected"), [(65_400, None), (65_600, "warning fp16-overflow")])
def test_the_largest_value_against_float16s(peak, expected):
    peaks = Ranges()
    peaks(OUT, "input", torch.full((1, 1, 4), float(peak)))
    assert found(check_headroom(fp16_headroom(peaks), True)) == expected


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (Limits(max_kl=0.1, min_top1=0.9, max_bytes=1000), None),
        (Limits(max_kl=0.099), "error kl-above-limit"),
        (Limits(min_top1=0.901), "error top1-below-limit"),
        (Limits(max_bytes=999), "error size-above-limit"),
    ],
)
def test_the_users_own_limits_may_be_met_exactly(limits, expected):
    seen = {"kl_mean": 0.1, "top1_agreement": 0.9}
    report = Report("pass", metrics=seen, sizes={"checkpoint": 1000})
    assert found(check_gates(report, limits)) == expected


def test_the_grades_of_a_loss():
    def grade(kl):
        return grade_of({"kl_mean": kl})

    spans = [(0, 0.0098), (0.0102, 0.049), (0.051, 0.147), (0.153, 9)]
    assert [grade(least) for least, _ in spans] == [grade(most) for _, most in spans]
    assert len({grade(least) for least, _ in spans}) == 4
