"""The limits on what a live server answers. The answers are written here; nothing is served."""

import math

import pytest
from handmade import found

from qconvert.checks.endpoint import api
from qconvert.checks.endpoint.address import Address
from qconvert.checks.endpoint.api import Endpoint, ImageReply, Reply, Scores
from qconvert.checks.endpoint.client import RequestError
from qconvert.checks.endpoint.judge import Case, judge
from qconvert.checks.endpoint.pooling import check_outputs
from qconvert.checks.endpoint.probes import (
    ALONE,
    BATCH,
    LONG_PROMPT,
    ImageAnswer,
    Observed,
    beside_answers,
    show_images,
)
from qconvert.checks.endpoint.scoring import measure, rounding_noise
from qconvert.checks.expected_outputs import ExpectedOutputs, Prompted, Scored
from qconvert.formats.base import Arguments
from qconvert.formats.schemes import scheme_for

ENDPOINT = Endpoint(Address("http://127.0.0.1"), "served")
DIFFERS, OTHER = "error server-differs", "error server-other-model"
SOUND, LOOP = list(range(1, 41)), [7] * 40


def decode(ids):
    return "".join(chr(ord("a") + x % 26) for x in ids)


def verdict(seen, noise=0.0, kl=None, images=(), endpoint=ENDPOINT):
    expectation = ExpectedOutputs(seen.texts, seen.prompts, [], decode, kl)
    return found(judge(Case(endpoint, expectation, seen, images, "pass", noise, 10_000)))


def around(level, gap=0.0, tokens=100):
    return [level + gap * (-1) ** at for at in range(tokens)]


def read(*served, level=-6.0, reference=None, top=(), spellings=()):
    """The server's logprobs of some texts. The checkpoint's are all `level`, or were not taken."""
    texts = [Scored([1] * (len(x) + 1), level and [level] * len(x), reference) for x in served]
    scores = {at: Scores(x, list(top), list(spellings)) for at, x in enumerate(served)}
    return Observed(texts, [], scores={ALONE: scores})


@pytest.mark.parametrize(("noise", "sound", "differs"), [(0, 0.0485, 0.0515), (0.5, 1.03, 1.07)])
def test_the_mean_gap(noise, sound, differs):
    assert [verdict(read(around(-6, x)), noise) for x in (sound, differs)] == [None, DIFFERS]


@pytest.mark.parametrize(
    ("kl", "bits", "sound", "differs"),
    [
        (None, [8], 0.44, 0.46),
        (None, [8, 4], 1.03, 1.07),
        (None, [], 1.03, 1.07),
        (0.08, [8], 0.83, 0.87),
    ],
)
def test_the_noise_that_is_assumed_without_a_reference(kl, bits, sound, differs):
    schemes = [scheme_for(Arguments("int", x, "group", 64), None) for x in bits]
    for gap, expected in ((sound, None), (differs, DIFFERS)):
        seen = read(around(-6, gap))
        assert verdict(seen, rounding_noise(seen, kl, schemes), kl) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(23, None), (24, DIFFERS)])
def test_the_fewest_tokens_that_are_judged(tokens, expected):
    served = around(-6, 1, tokens)
    assert verdict(read(served)) == expected
    assert verdict(read(served, around(-6, tokens=2000))) == expected


@pytest.mark.parametrize(("noise", "sound", "differs"), [(0, 0.39, 0.41), (0.4, 4.3, 4.5)])
def test_the_gap_in_one_window(noise, sound, differs):
    """A quarter of the window's tokens are off."""
    served = (around(-6, x, 32) + around(-6, tokens=992) for x in (sound, differs))
    assert [verdict(read(x), noise) for x in served] == [None, DIFFERS]


@pytest.mark.parametrize(
    ("kl", "spread", "sound", "differs"),
    [
        (0, 0, 0.0195, 0.0205),
        (0.1, 0, 0.118, 0.122),
        (None, 0, 0.098, 0.102),
        (0, 0.25, 0.118, 0.122),
    ],
)
def test_logprobs_that_are_worse_throughout(kl, spread, sound, differs):
    served = (around(-6 - loss, spread) for loss in (sound, differs))
    assert [verdict(read(x), 0.4, kl) for x in served] == [None, DIFFERS]


@pytest.mark.parametrize(
    ("level", "gap", "loss", "expected"),
    [
        *((-2, 0.49, 0, DIFFERS), (-2, 0.51, 0, OTHER)),
        *((-2, 1, 0.103, DIFFERS), (-2, 1, 0.097, OTHER)),
        *((-4.6, 1, 0, DIFFERS), (-4.4, 1, 0, OTHER)),
    ],
)
def test_another_model_is_far_off_and_predicts_as_well(level, gap, loss, expected):
    assert verdict(read(around(level - loss, gap), level=level)) == expected


@pytest.mark.parametrize(
    ("noise", "gap", "tokens", "is_original"),
    [
        *((0.2, 0.0515, 100, False), (0.2, 0.0485, 100, True)),
        *((0.0485, 0, 100, False), (0.0515, 0, 100, True)),
        *((0.2, 0, 23, False), (0.2, 0, 24, True)),
    ],
)
def test_a_server_that_is_closer_to_the_reference(noise, gap, tokens, is_original):
    seen = read(around(-6, noise - gap, tokens), reference=around(-6, noise, tokens))
    assert verdict(seen, noise) == ("warning server-other-model" if is_original else None)


@pytest.mark.parametrize(
    ("same", "other", "expected"), [(50, 50, None), (49, 51, OTHER), (0, 23, None), (0, 24, OTHER)]
)
def test_tokens_that_are_spelled_otherwise(same, other, expected):
    assert verdict(read(around(-6), spellings="b" * same + "z" * other)) == expected


@pytest.mark.parametrize(
    ("perplexity", "severity"),
    [(97, None), (103, "warning"), (19_500, "warning"), (20_500, "error")],
)
def test_perplexity_where_the_files_were_not_run(perplexity, severity):
    seen = read(around(-math.log(perplexity)), level=None)
    assert verdict(seen) == (severity and f"{severity} server-collapse")


@pytest.mark.parametrize(
    ("confidence", "hits", "tokens", "severity"),
    [
        *((0.097, 0, 100, "warning"), (0.103, 0, 100, "error")),
        *((0.49, 10, 100, "warning"), (0.51, 10, 100, "error")),
        *((0.9, 0, 23, "warning"), (0.9, 0, 24, "error")),
    ],
)
def test_a_poor_server_fails_if_it_is_sure_of_itself(confidence, hits, tokens, severity):
    top = [(1 if at < hits else 2, math.log(confidence)) for at in range(tokens)]
    assert (
        verdict(read(around(-6, 0, tokens), level=None, top=top)) == f"{severity} server-collapse"
    )


def test_which_tokens_count_in_the_confident_agreement():
    seen = read([-1, -1], top=[(1, -1), (2, -1)])
    seen.texts = [Scored([1, 1, 1], top=[1, 1], confidence=[0.91, 0.89])]
    assert measure(seen, 0, decode)["confident_agreement"] == 1


def written(replies, ours=SOUND, text="a question", logprobs=(), seen=None, mode=ALONE):
    """The server's replies, none of which has stopped, to prompts that we answer with `ours`."""
    seen = seen or Observed([], [])
    seen.prompts = [Prompted(text, [1, 2], ours)] * len(replies)
    seen.replies[mode] = {
        at: Reply(decode(x), False, len(x), x, [], list(logprobs)) for at, x in enumerate(replies)
    }
    return seen


@pytest.mark.parametrize(
    ("noise", "gap", "tokens", "differs"),
    [
        *((0, 0.097, 40, False), (0, 0.103, 40, True)),
        *((0.4, 1.08, 40, False), (0.4, 1.12, 40, True)),
        *((0, 1, 23, False), (0, 1, 24, True)),
    ],
)
def test_writing_against_reading(noise, gap, tokens, differs):
    seen = written([SOUND[:tokens]], logprobs=around(-2, gap, tokens))
    seen.rescored[ALONE] = {0: around(-2, 0, tokens)}
    assert verdict(seen, noise) == ("error server-decoding-differs" if differs else None)


@pytest.mark.parametrize(("zeros", "expected"), [(19, None), (20, "error server-token-zero")])
def test_raw_text_may_end_in_a_few_zeros(zeros, expected):
    assert verdict(written([SOUND[zeros:] + [0] * zeros], text=LONG_PROMPT)) == expected


@pytest.mark.parametrize(("loops", "expected"), [(10, None), (11, "error server-reply-degenerate")])
def test_loops_count_on_most_prompts(loops, expected):
    assert verdict(written([LOOP] * loops + [SOUND] * 10)) == expected


@pytest.mark.parametrize(
    ("perplexity", "ours", "mode", "severity"),
    [
        *((97, None, ALONE, "warning"), (103, None, ALONE, "error")),
        *((4900, SOUND, ALONE, "error"), (5100, SOUND, ALONE, "warning")),
        *((19_500, None, BATCH, "warning"), (20_500, None, BATCH, "error")),
    ],
)
def test_loops_only_warn_at_chance_or_with_nothing_to_compare(perplexity, ours, mode, severity):
    level = -math.log(perplexity)
    seen = written([LOOP], ours, seen=read(around(level), level=level), mode=mode)
    assert verdict(seen) == f"{severity} server-reply-degenerate"


@pytest.mark.parametrize(
    ("length", "replies", "expected"),
    [(20, 2, "error server-never-stops"), (21, 2, None), (20, 1, None)],
)
def test_going_on_past_the_end_of_short_replies(length, replies, expected):
    assert verdict(written([SOUND] * replies, SOUND[:length])) == expected


@pytest.mark.parametrize(("flipped", "severity"), [(1, "warning"), (2, "error")])
def test_how_many_misread_images_fail(flipped, severity):
    images = [ImageAnswer("flat red", "blue", "blue", "red", True, False)] * flipped
    assert verdict(Observed([], []), images=images) == f"{severity} server-answer-flipped"


@pytest.mark.parametrize(
    ("ours", "token", "chance", "is_flipped"),
    [
        (0.82, "bl", 0.0515, True),
        (0.78, "bl", 0.0515, False),
        (0.82, "bl", 0.0485, False),
        (0.82, "b", 0.0515, False),
    ],
)
def test_what_counts_as_a_misread_image(monkeypatch, ours, token, chance, is_flipped):
    """The reply is right, so only the likeliest choice for its first token can be wrong."""
    monkeypatch.setattr(api, "chat", lambda *_: ImageReply("red", True, {token: math.log(chance)}))
    seen, answer = Observed([], []), {"probe": "flat red", "answer": "red", "probability": ours}
    images = beside_answers(show_images(ENDPOINT, seen, "!"), [answer])
    assert verdict(seen, images=images) == ("warning server-answer-flipped" if is_flipped else None)


@pytest.mark.parametrize(("faults", "severity"), [(1, "note"), (2, "warning")])
def test_how_many_faults_that_a_retry_hid_are_a_warning(faults, severity):
    endpoint = Endpoint(Address("http://127.0.0.1"), "served")
    endpoint.history.recovered += [RequestError("broken", "it failed")] * faults
    assert verdict(Observed([], []), endpoint=endpoint) == f"{severity} server-retried"


@pytest.mark.parametrize(
    ("rounding", "apart", "expected"),
    [
        (0.0, 0.0049, None),
        (0.0, 0.0051, DIFFERS),
        (0.02, 0.083, None),
        (0.02, 0.087, DIFFERS),
    ],
)
def test_the_gap_between_vectors(rounding, apart, expected):
    turned = [1 - apart, math.sqrt(1 - (1 - apart) ** 2)]
    ours = ExpectedOutputs(vectors={(1, 2): [3.0, 0.0]}, cosine=1 - rounding)
    outputs = {ALONE: {(1, 2): turned}, BATCH: {}}
    assert found(check_outputs(outputs, ours, "here")) == expected
