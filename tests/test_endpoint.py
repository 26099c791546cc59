import base64
import copy
import io
import json
import random
from dataclasses import replace

import pytest
import tiny
from fake_server import Engine, Fake, quantized_engine, serving
from PIL import Image

import qconvert
from qconvert import QconvertError, retries
from qconvert.checks.endpoint import client, run, scoring
from qconvert.checks.endpoint.address import KEY_VARIABLES, parse_address
from qconvert.checks.endpoint.api import Reply, Scores
from qconvert.checks.endpoint.connect import connect as connect_to
from qconvert.checks.endpoint.judge import Case, judge
from qconvert.checks.endpoint.probes import ALONE, Observed, beside_answers, show_images
from qconvert.checks.endpoint.run import add_server, hear, judge_heard
from qconvert.checks.expected_outputs import ExpectedOutputs, Prompted, Scored
from qconvert.servers.versions import parse_server

QUICK = {"samples": 2, "seq_len": 64}
KEY = "sk-very-secret"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for variable in (*KEY_VARIABLES, client.TIMEOUT_VARIABLE):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    monkeypatch.setattr(retries, "sleep", (waited := []).append)
    return waited


@pytest.fixture(scope="module")
def engine(model_of, checkpoint_of):
    return quantized_engine(model_of(), checkpoint_of())


@pytest.fixture(scope="module")
def damaged(model_of):
    return Engine(model_of(), lambda x: x["model.layers.0.mlp.down_proj.weight"].mul_(-4))


@pytest.fixture(scope="module")
def first_run(checkpoint_of, engine):
    """One whole run, and the state in which it came to the server."""
    kept = {}

    def keep_subject(heard, files, *rest):
        kept.update(endpoint=heard.endpoint, rest=rest)
        return judge_heard(heard, files, *rest)

    def keep_files(report, *rest):
        kept.update(files=copy.deepcopy(report))
        return add_server(report, *rest)

    with pytest.MonkeyPatch.context() as patch, serving(fake := Fake(engine)) as url:
        patch.setattr(run, "judge_heard", keep_subject)
        patch.setattr(run, "add_server", keep_files)
        report = qconvert.verify(checkpoint_of(), endpoint=f"{url}/v1/", **QUICK)
    return report, fake, kept["endpoint"], kept["files"], kept["rest"]


def connect(url, name):
    return connect_to(parse_address(url), name)


def add_endpoint(report, endpoint, checkpoint, schemes, expectation, options):
    heard = hear(endpoint, checkpoint, expectation, options)
    judged = judge_heard(heard, report.verdict, checkpoint, schemes, expectation, options)
    return add_server(report, judged, options.strict)


@pytest.fixture
def ask(first_run, engine):
    """The verdict on a server, without running the files again."""
    *_, files, (*subject, expectation, options) = first_run

    def run(blind=False, verdict="pass", **settings):
        with serving(Fake(**{"engine": engine} | settings)) as url:
            report = replace(copy.deepcopy(files), verdict=verdict)
            expected = None if blind else expectation
            return add_endpoint(report, connect(url, "any"), *subject, expected, options)

    return run


def errors(report):
    return {x.code: x for x in report.findings if x.severity == "error"}


def test_a_sound_server_passes_and_sets_the_version(first_run):
    report, fake, *_ = first_run
    part = report.endpoint
    assert (report.verdict, part["verdict"], part["files_verdict"]) == ("pass",) * 3
    assert (part["model"], part["version"], report.server) == ("served", "0.32.0", "vllm==0.32.0")
    assert part["metrics"]["gap"] < part["metrics"]["rounding_gap"] and report.serve_command
    assert any(body and len(body["prompt"]) > 200 for *_, body in fake.requests)
    assert {"prompt", "reply", "checkpoint_reply"} <= part["replies"][0].keys()
    assert any(body and isinstance(body["prompt"][0], list) for *_, body in fake.requests)
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    "settings", [{"style": "sglang"}, {"max_logprobs": 0}, {"max_length": 70}, {"blind": True}]
)
def test_other_sound_servers_pass(ask, settings):
    report = ask(**settings)
    assert (report.verdict, report.endpoint["metrics"]["batch_gap"]) == ("pass", 0)


@pytest.mark.parametrize(
    ("settings", "named", "expected"),
    [
        ({}, None, "sglang==1.0.1"),
        ({"about": "/get_server_info", "version": "0.5.9"}, "vllm", "sglang==0.5.9"),
        ({"about": "/none"}, None, str(parse_server("sglang"))),
        ({}, "sglang==0.5.9", "sglang==0.5.9"),
    ],
)
def test_the_rules_are_those_of_the_server_that_answers(
    checkpoint_of, engine, settings, named, expected
):
    with serving(Fake(engine, "sglang", max_length=70, **settings)) as url:
        report = qconvert.verify(checkpoint_of(), endpoint=url, server=named, static=True, **QUICK)
    assert (report.server, report.endpoint["verdict"]) == (expected, "pass")
    assert "its-own-key" not in json.dumps(report.to_dict())


@pytest.mark.parametrize(("named", "verdict"), [("0.32", "pass"), ("0.31", "incomplete")])
def test_a_server_settles_nothing_for_another_release(
    checkpoint_of, engine, tmp_path, named, verdict
):
    def rename(config):
        config["architectures"] = ["NewForCausalLM"]

    folder = tiny.altered(checkpoint_of(kv_cache="none"), tmp_path / "unlisted", config=rename)
    with serving(Fake(engine, max_length=96)) as url:
        report = qconvert.verify(folder, endpoint=url, server=named, no_reference=True, **QUICK)
    assert (report.verdict, report.endpoint["verdict"]) == (verdict, "pass")


def is_long(ids, batch):
    return len(ids) > 200


def is_batched(ids, batch):
    return batch > 1


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"fault": "zero"}, "server-token-zero", '("!!!!")'),
        ({"fault": "zero", "style": "sglang"}, "server-token-zero", ""),
        ({"fault": "zero", "when": is_long}, "server-token-zero", "only with long prompts"),
        ({"fault": "zero", "when": is_batched}, "server-token-zero", "only when asked in a batch"),
        ({"fault": "nan"}, "server-not-finite", "HTTP 400"),
        ({"fault": "nan", "style": "sglang"}, "server-not-finite", "null"),
        ({"fault": "nan", "when": is_long}, "server-not-finite", "only with long prompts"),
        ({"fault": "damaged"}, "server-differs", "rounding explains"),
        ({"fault": "damaged", "style": "sglang"}, "server-differs", ""),
        ({"fault": "damaged", "when": is_batched}, "server-batch-differs", "not alone"),
        ({"fault": "damaged", "only_writing": True}, "server-decoding-differs", ""),
    ],
)
def test_a_faulty_server_fails_and_the_files_do_not(ask, damaged, settings, code, words):
    report = ask(**{key: damaged if x == "damaged" else x for key, x in settings.items()})
    part, finding = report.endpoint, errors(report)[code]
    assert (report.verdict, part["verdict"], part["files_verdict"]) == ("fail", "fail", "pass")
    assert words in finding.message and ("but only" in finding.message) <= ("only" in words)
    assert finding.subject == "server" and "quantizing again will not help" in finding.fix
    json.dumps(report.to_dict(), allow_nan=False)


def test_with_no_forward_pass_the_server_is_judged_against_itself(ask, damaged):
    report = ask(blind=True, fault=damaged, when=is_batched)
    assert "not checked in full" in errors(report)["server-batch-differs"].fix
    assert not report.endpoint["compared"]


def test_a_length_that_the_server_was_not_shown_is_no_pass(first_run, engine):
    *_, files, (*subject, options) = first_run
    with serving(Fake(engine)) as url:
        report, options = copy.deepcopy(files), replace(options, seq_len=32768)
        add_endpoint(report, connect(url, "any"), *subject, options)
    assert (report.verdict, report.endpoint["verdict"]) == ("incomplete", "incomplete")
    assert report.skipped[-1].startswith("the server beyond")


def test_faulty_files_are_not_excused_by_the_server(command, checkpoint_of, engine, tmp_path):
    def spoil(tensors):
        tensors["model.layers.0.mlp.down_proj.weight_scale"][0] = float("nan")

    bad = tiny.altered(checkpoint_of(), tmp_path / "bad", spoil)
    for fault, server in [(None, "pass"), ("nan", "fail")]:
        with serving(Fake(engine, fault=fault)) as url:
            result = command("verify", bad, "--endpoint", url, "--samples", 2, "--seq-len", 64)
        assert (result.status, f"files fail, server {server}" in result.out) == (1, True)
        assert "will not help" not in result.out


def on_probes(action):
    """Spares the first contact."""
    return lambda handler, body: body and len(str(body["prompt"])) > 40 and action(handler)


def stall(handler):
    return handler.server.fake.closing.wait(20)


@pytest.mark.parametrize(
    ("action", "verdict", "code"),
    [
        (stall, "incomplete", "server-unanswered"),
        (lambda x: x.send(429, {}), "incomplete", "server-unanswered"),
        (lambda x: x.send(500, b"Internal Server Error"), "fail", "server-request-failed"),
        (lambda x: True, "fail", "server-request-failed"),
        (lambda x: x.send(200, {"choices": [7]}), "fail", "server-request-failed"),
        (lambda x: x.send(200, b"[" * 100_000), "fail", "server-request-failed"),
        (lambda x: x.send(400, {"message": "out of vocabulary"}), "fail", "server-other-model"),
    ],
)
def test_a_server_that_stops_answering_never_passes(ask, monkeypatch, waits, action, verdict, code):
    if action is stall:
        monkeypatch.setenv(client.TIMEOUT_VARIABLE, "1")
    report = ask(intercept=on_probes(action))
    assert (report.verdict, code in tiny.by_code(report)) == (verdict, True)
    assert len(waits) <= 3  # for the first request alone


def in_turn(*actions):
    """One for each request; None, and any request after the last, is answered."""
    left = iter(actions)
    return lambda handler, *_: (action := next(left, None)) and action(handler)


def status(number, content=b"", **headers):
    return lambda handler: handler.send(number, content, **headers)


def drop(handler):
    return True


def cut(handler):
    return handler.send(200, b"{", **{"Content-Length": 99})


@pytest.mark.parametrize("fault", [*map(status, (429, 500, 502, 503, 504)), drop, cut])
def test_a_passing_fault_is_retried_at_the_first_contact(engine, waits, capsys, fault):
    with serving(Fake(engine, intercept=in_turn(fault, fault, None, fault))) as url:
        endpoint = connect(url, "any")
    assert (endpoint.version, endpoint.dialect) == ("0.32.0", "prompt_logprobs")
    assert len(waits) == capsys.readouterr().err.count("; waiting ") == 3 and waits[1] > waits[0]


def test_the_server_is_given_the_time_it_asks_for_within_limits(engine, waits):
    asks = status(429, **{"Retry-After": 7}), status(503, **{"retry-after-ms": 9000})
    with serving(Fake(engine, intercept=in_turn(*asks))) as url:
        connect(url, "any")
    for final in (
        status(429, **{"Retry-After": 3600}),
        status(500, **{"x-should-retry": "false"}),
        status(500, {"message": "the logits hold NaN"}),
        *map(status, (401, 403, 404)),
    ):
        with serving(Fake(engine, intercept=in_turn(final))) as url, pytest.raises(QconvertError):
            connect(url, "any")
    assert waits == [7, 9]


@pytest.mark.parametrize(
    ("faults", "severity", "words"),
    [
        ([status(500)], "note", "1 of "),
        ([status(429), None, status(503)], "note", "2 of "),
        ([status(429), None, status(500), status(503), None, drop], "warning", "HTTP 500"),
    ],
)
def test_probes_that_needed_a_retry_pass_and_are_reported(ask, faults, severity, words):
    report = ask(intercept=on_probes(in_turn(*faults)))
    (finding,) = [x for x in report.findings if x.subject == "server"]
    assert (report.verdict, finding.code, finding.severity) == ("pass", "server-retried", severity)
    assert words in finding.message


def test_a_server_that_dies_behind_a_proxy_has_failed_and_is_not_busy(ask):
    report = ask(intercept=on_probes(in_turn(status(500), *[status(503)] * 999)))
    assert "HTTP 500" in errors(report)["server-request-failed"].message


def drip(handler, body):
    handler.send(200, b"", **{"Content-Length": 10_000})
    while not handler.server.fake.closing.wait(0.05):
        handler.wfile.write(b" ")
    return True


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"key": "another"}, "HTTP 401"),
        ({"intercept": lambda x, _: x.send(200, b"<html>")}, "not a JSON object"),
        ({"intercept": lambda x, _: x.send(200, {"data": [1]})}, "lists no model"),
        ({"intercept": lambda x, body: body and x.send(404, {})}, "/v1/completions gave HTTP 404"),
        ({"intercept": lambda x, _: x.send(307, b"", Location="/elsewhere")}, "redirects"),
        ({"intercept": lambda x, _: x.send(200, b" " * 20_000)}, "is over 10,000 bytes"),
        ({"intercept": drip}, "no answer within 1 s"),
        ({"models": ("a", "b")}, "serves 'a', 'b'"),
    ],
)
def test_a_server_that_cannot_be_used_is_status_2_before_the_model_runs(
    command, checkpoint_of, engine, monkeypatch, settings, cause
):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setenv(client.TIMEOUT_VARIABLE, "1")
    monkeypatch.setenv("QCONVERT_DEBUG", "1")
    monkeypatch.setattr(client, "MAX_BYTES", 10_000)
    monkeypatch.setattr("qconvert.commands.verify_forward.run_checks", None)
    with serving(fake := Fake(engine, **settings)) as url:
        result = command("verify", checkpoint_of(), "--endpoint", url, "--json")
    assert (result.status, cause in json.loads(result.out)["error"]["message"]) == (2, True)
    assert KEY not in result.out + result.err
    assert all(path != "/elsewhere" for path, *_ in fake.requests)


def test_a_closed_port_is_refused_without_showing_the_password(engine):
    with serving(Fake(engine)) as url:
        pass
    with pytest.raises(QconvertError, match="no connection") as refusal:
        connect(url.replace("//", f"//me:{KEY}@") + f"?key={KEY}", "any")
    assert KEY not in str(refusal.value)


def test_a_recipe_names_the_endpoint_and_no_file_holds_the_key(
    command, checkpoint_of, engine, monkeypatch, tmp_path
):
    monkeypatch.setenv("QCONVERT_API_KEY", KEY)
    with serving(Fake(engine, key=KEY, models=("a", "b"), fault="zero")) as url:
        checks = {"static": True, "endpoint": f"{url}#b", **QUICK}
        recipe = {"checkpoint": str(checkpoint_of()), "server": "0.35", "verify": checks}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        result = command("run", "recipe.yaml", "--json", "--html", "page.html")
    report = json.loads(result.out)["jobs"][0]["report"]
    assert (result.status, report["endpoint"]["model"]) == (1, "b")
    assert (report["endpoint"]["verdict"], report["server"]) == ("fail", "vllm==0.35.0")
    assert KEY.encode() not in b"".join(tiny.snapshot(tmp_path).values())


@pytest.mark.parametrize(
    ("url", "root"),
    [
        ("host:8000", "http://host:8000"),
        ("https://host/team/v1/", "https://host/team"),
        ("http://me:word@[::1]:8000/v1/chat/completions?key=word#m", "http://[::1]:8000"),
    ],
)
def test_forms_of_url(monkeypatch, url, root):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    address = parse_address(url)
    assert (address.root, "word" in repr(address)) == (root, False)
    assert KEY not in (address.authorization or "")


@pytest.mark.parametrize("url", ["", "ftp://me:word@h", "http://me:word", "http://me:1/word@h"])
def test_bad_urls_are_not_quoted(url):
    with pytest.raises(QconvertError) as refusal:
        parse_address(url)
    assert "me:" not in str(refusal.value)


def difference(spread, loss, noise, tokens=1000):
    """For a server whose logprobs are ours with this much added."""
    draw = random.Random(0).gauss
    ours = [-3.0] * tokens
    seen = Observed([Scored([1] * (tokens + 1), ours)], [])
    seen.scores[ALONE] = {0: Scores([x + draw(-loss, spread) for x in ours], [], [])}
    return scoring.difference(seen, ALONE, noise, noise**2)


def test_limits_scale_with_the_checkpoints_own_rounding():
    assert difference(0.7, 0.1, noise=0.5) is None
    assert not difference(0.7, 0.2, noise=0.1).is_other
    assert "worse" in difference(0.15, 0.1, noise=0.1).text
    assert difference(1.0, -0.3, noise=0.1).is_other


def test_a_fault_late_in_a_long_text_is_not_lost_in_the_mean():
    seen = Observed([Scored([1] * 1537, [-3.0] * 1536)], [])
    seen.scores[ALONE] = {0: Scores([-3.0] * 1408 + [-2.0, -4.0] * 64, [], [])}
    assert "from token 1,408" in scoring.difference(seen, ALONE, 0.1, 0.01).text


def codes(endpoint, seen, images=()):
    expectation = ExpectedOutputs([], [], [], lambda ids: "".join(chr(97 + x) for x in ids))
    findings = judge(Case(endpoint, expectation, seen, images, "pass", 0.1, 1000))
    return [(finding.code, finding.severity) for finding in findings]


def test_loops_lost_ends_and_other_tokenizers(first_run):
    endpoint, prompts = first_run[2], [Prompted("?", [1], [2, 3])] * 3

    def replying(ids):
        reply = Reply("cd", False, len(ids), ids, [], [])
        return Observed([], prompts, replies={ALONE: dict.fromkeys(range(3), reply)})

    assert codes(endpoint, replying([4, 5] * 20)) == [("server-reply-degenerate", "error")]
    assert codes(endpoint, replying(list(range(2, 42)))) == [("server-never-stops", "error")]
    seen = Observed([Scored([1] * 31)], [], {ALONE: {0: Scores([-1.0] * 30, [], ["z"] * 30)}})
    assert codes(endpoint, seen) == [("server-other-model", "error")]


def colour_of(uri):
    image = Image.open(io.BytesIO(base64.b64decode(uri.removeprefix("data:image/png;base64,"))))
    red, green, _ = image.getpixel((0, 0))
    return " red." if red > green else " green."


@pytest.mark.parametrize(
    ("sees", "expected"),
    [
        (colour_of, []),
        (lambda _: " white.", [("server-answer-flipped", "error")]),
        (None, [("server-unanswered", "warning")]),
    ],
)
def test_images_go_through_chat(engine, sees, expected):
    ours = [{"probe": f"flat {x}", "answer": x, "probability": 0.99} for x in ("red", "green")]
    seen = Observed([], [])
    with serving(Fake(engine, sees=sees)) as url:
        endpoint = connect(url, "any")
        images = beside_answers(show_images(endpoint, seen, "!"), ours)
    assert codes(endpoint, seen, images) == expected
