"""From rows to samples: what a template would drop, long openings, and the sizes asked for."""

import json
from datetime import datetime
from types import SimpleNamespace

import pytest
import tiny
from transformers import AutoProcessor
from transformers.utils import chat_template_utils

import qconvert
from qconvert import QconvertError
from qconvert.calibration.chat import render
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import evaluation_rows
from qconvert.calibration.evaluation import evaluation_samples
from qconvert.calibration.sample import context_of
from qconvert.calibration.shared_prefix import for_calibration, repeated_tokens
from qconvert.calibration.tokens import tokenize
from qconvert.checkpoint.read import open_checkpoint
from qconvert.methods.refine.backward_pass import _backward_samples
from qconvert.planning.method import PRICED_TOKENS


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments, content=""):
    call = {"type": "function", "function": {"name": "sky", "arguments": arguments}}
    return turn("assistant", content, tool_calls=[call])


def with_calls(arguments):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}({{ %s }}){% endfor %}"
    return tiny.TEMPLATE.replace("{{ eos", calls.replace("%s", arguments) + "{{ eos")


@pytest.fixture
def samples_of(model_of):
    def make(rows, template=tiny.TEMPLATE, seq_len=512, room=4096):
        tokenizer = tiny.make_tokenizer(template)
        checkpoint = open_checkpoint(model_of())
        checkpoint.config["max_position_embeddings"] = room
        samples = tokenize(rows, tokenizer, checkpoint, 99, seq_len)
        return samples, [tokenizer.decode(x[context_of(x) :]) for x in samples]

    return make


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', {"city": "Oslo"}])
@pytest.mark.parametrize("printed", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_arguments_are_encoded_once(samples_of, arguments, printed):
    _, texts = samples_of([Row(messages=(calling(arguments),))], with_calls(printed))
    assert texts == ['<s>[assistant]sky({"city": "Oslo"})</s>']


ONLY_TWO_ROLES = tiny.TEMPLATE.replace(
    "in messages", "in messages if m.role in ('user', 'assistant')"
)
CALL_OR_CONTENT = with_calls("c.function.arguments | tojson").replace(
    "m.content", "m.content if not m.tool_calls"
)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, ONLY_TWO_ROLES, CALL_OR_CONTENT, None])
def test_no_template_drops_a_part_of_a_row(samples_of, template):
    messages = (
        turn("developer", "Be brief"),
        turn("user", "Weather?"),
        calling('{"city": "Oslo"}', "Looking"),
        turn("tool", "Rain"),
        turn("assistant", "Wet", reasoning_content="Rain is water"),
    )
    tools = [{"type": "function", "function": {"name": "sky", "description": "Forecasts"}}]
    _, (text,) = samples_of([Row(messages=messages, tools=tools)], template)
    parts = "Be brief", "Weather?", "Looking", '{"city": "Oslo"}', "Rain", "Rain is water", "Wet"
    places = [text.index(part) for part in parts]
    assert places == sorted(places) and "Forecasts" in text


def test_a_template_s_own_form_of_a_call_is_preferred(samples_of):
    _, texts = samples_of([Row(messages=(calling('{"city": "Oslo"}', "Wait"),))], CALL_OR_CONTENT)
    assert texts == ['<s>[assistant]Wait</s>[assistant]sky({"city": "Oslo"})</s>']


def test_a_template_that_cannot_show_a_row_is_refused(samples_of):
    only_replies = tiny.TEMPLATE.replace("in messages", "in messages if m.role == 'assistant'")
    with pytest.raises(QconvertError, match=r"leaves out message 1 \(user\)"):
        samples_of([Row(messages=(turn("user", "Q"), turn("assistant", "A")))], only_replies)


RULES = " ".join(f"Rule {n}: be kind." for n in range(99))[:950]
TOPICS = ["apples", "boats", "clocks", "drums", "eagles", "ferns", "gloves", "hills"]


def chats(system=RULES, topics=TOPICS):
    return [
        Row(messages=(turn("system", system.format(x)), turn("user", x), turn("assistant", x * 3)))
        for x in topics
    ]


@pytest.mark.parametrize(
    ("system", "seq_len", "room", "context"),
    [
        (RULES, 512, 4096, 965),
        (RULES, 2048, 4096, 965),
        (RULES, 512, 512, None),
        ("Today is {0[0]}. " + RULES, 512, 4096, 977),
    ],
    ids=["cut", "whole", "short model", "dated"],
)
def test_a_sample_is_what_follows_a_long_opening(samples_of, system, seq_len, room, context):
    samples, texts = samples_of(chats(system), seq_len=seq_len, room=room)
    assert texts == [f"]{x}</s>[assistant]{x * 3}</s>" for x in TOPICS]
    for sample in samples:
        assert context_of(sample) == context if context else len(sample) == room
    assert (
        samples_of(chats(system, [*TOPICS, "apricots"]), seq_len=seq_len, room=room)[0][:8]
        == samples
    )


def test_texts_with_a_long_opening_and_chats_with_a_short_one(samples_of):
    assert samples_of([Row(f"{RULES} {x}") for x in TOPICS])[1] == [f" {x}" for x in TOPICS]
    samples, _ = samples_of(chats(RULES[:200]))
    assert not any(map(context_of, samples))


def test_calibration_counts_an_opening_once(samples_of):
    samples, _ = samples_of(chats(RULES * 3, ["a", "bb", "ccc"]))
    samples = for_calibration(samples, 512)
    assert list(map(context_of, samples)) == [2865, 1024, 1024]
    assert [repeated_tokens(samples)[len(x)] for x in samples] == [0, 1024, 1024]


def test_calibration_counts_an_opening_once_where_all_rows_are_cut(samples_of):
    samples = for_calibration(samples_of(chats(topics=[x * 200 for x in TOPICS]))[0], 512)
    assert [repeated_tokens(samples)[len(x)] for x in samples] == [0, *[965] * 7]


@pytest.mark.parametrize("repeats", [1, 200])
def test_the_backward_pass_sees_the_users_turns(samples_of, repeats):
    samples, _ = samples_of(chats(topics=[x * repeats for x in TOPICS]))
    pieces = _backward_samples(for_calibration(samples, 512), False, PRICED_TOKENS)
    texts = tiny.make_tokenizer().batch_decode(pieces)
    seen = {topic for topic in TOPICS for text in texts if f"[user]{topic}" in text}
    assert len(seen) == len(pieces) == (8 if repeats == 1 else 4)


def saved(path, rows):
    path.write_text("".join(json.dumps({"messages": x.messages, "id": 1}) + "\n" for x in rows))
    return path


def test_verify_judges_what_differs_and_says_what_it_read(checkpoint_of, command, tmp_path):
    data = saved(tmp_path / "chats.jsonl", chats())
    result = command("verify", checkpoint_of(), "--data", data, "--json")
    report = json.loads(result.out)
    tokens = sum(4 * len(x) + len("][assistant]") + 2 for x in TOPICS)
    assert (result.status, report["metrics"]["tokens"]) == (0, tokens)
    assert len({x["digest"] for x in report["breakdown"]["samples"]}) == 8
    assert report["metrics"]["kl_stderr"] > report["metrics"]["kl_mean"] / 1000
    assert (
        f"8 rows, {tokens} tokens, from {data}\n  columns   messages\n  not read  id" in result.err
    )


def test_the_loss_is_traced_on_what_differs(checkpoint_of, tmp_path):
    data = saved(tmp_path / "chats.jsonl", chats(topics=TOPICS[:2]))
    report = qconvert.verify(checkpoint_of(), data=data)
    causes = report.breakdown["causes"]
    assert sum(causes.values()) == pytest.approx(report.metrics["kl_mean"], rel=1e-3)


def test_identical_samples_give_no_standard_error(checkpoint_of, tmp_path):
    data = saved(tmp_path / "same.jsonl", chats("Hi", ["apples"] * 3))
    report = qconvert.verify(checkpoint_of(), data=data, samples=5, seq_len=1024)
    assert "kl_mean" in report.metrics and "kl_stderr" not in report.metrics
    assert report.verdict == "pass"  # all that the user has was measured
    assert [x.partition(":")[0] for x in report.skipped] == [
        "2 of the 5 --samples",
        "lengths from 55 tokens to --seq-len 1024",
    ]
    assert qconvert.verify(checkpoint_of(), data=data, seq_len=32768).verdict == "incomplete"


def test_the_length_asked_for_is_measured_or_skipped(model_of):
    model = model_of(max_position_embeddings=2048)
    report = qconvert.verify(model, reference=model, target="sm90", samples=1, seq_len=32768)
    assert report.breakdown["samples"][-1]["tokens"] == 2048
    assert report.verdict == "incomplete" and "--seq-len 32768" in report.skipped[0]


@pytest.mark.parametrize(
    ("count", "seq_len", "samples", "longest", "matters"),
    [
        (2, 256, 2, 256, []),
        (2, 32768, 3, 32768, []),
        (20, 16, 20, 16, []),
        (99, 16, 52, 16, [True]),
    ],
)
def test_the_bundled_text_fills_what_it_can(model_of, count, seq_len, samples, longest, matters):
    checkpoint = open_checkpoint(model_of())
    checkpoint.config["max_position_embeddings"] = 1 << 20
    given = evaluation_rows(None, count), tiny.make_tokenizer(), checkpoint, count, seq_len
    taken, shortfalls = evaluation_samples(*given, {"samples", "seq_len"}, None)
    assert (len(taken), max(len(x.sample) for x in taken)) == (samples, longest)
    assert [x.matters for x in shortfalls] == matters


@pytest.mark.parametrize("has_processor", [False, True])
def test_a_dated_template_gives_the_same_text_every_night(has_processor, family_of, monkeypatch):
    """Or a baseline would share no sample with the next night's run."""
    owner = AutoProcessor.from_pretrained(family_of("gemma3"))
    owner = owner if has_processor else owner.tokenizer
    date = "{% if strftime_now is defined %}Today is {{ strftime_now('%d %b') }}.{% endif %}"
    owner.chat_template = date + owner.chat_template
    row, texts = Row(messages=(turn("user", "Is it far?"),)), set()
    for day in (1, 2):
        clock = SimpleNamespace(now=lambda day=day: datetime(2030, 1, day))
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        texts.add(render(row, owner, False).text)
    (text,) = texts
    assert text.startswith("Today is 02 Jun.") and "Is it far?" in text
