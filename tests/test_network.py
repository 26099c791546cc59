"""Faults and refusals of the Hub, against a stand-in on this machine. Nothing really waits."""

import json
import re
import shutil
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from fake_hub import TOKEN, head_of, serving_models
from huggingface_hub import HfApi, constants, errors, file_download, hf_hub_download

import qconvert
from qconvert import QconvertError, retries
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import read_rows
from qconvert.checkpoint.hub import download as hub_module
from qconvert.checkpoint.hub import session
from qconvert.checkpoint.hub.push import check_ahead, push
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.read import open_checkpoint

MODEL = "org/tiny"
DATA_FREE = ("--target", "sm120", "--kv-cache", "none")


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    monkeypatch.setattr(retries, "sleep", (waited := []).append)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=waited.append))
    return waited


@pytest.fixture(autouse=True)
def hub(model_of, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with serving_models(tmp_path / "cache") as server:
        files = {x.name: x.read_bytes() for x in model_of().iterdir()}
        server.repos[MODEL] = files | {"LICENSE": b"terms", "model.gguf": b"not needed"}
        server.head = head_of(server.repos[MODEL])
        yield server


def status(number, said=None, **headers):
    headers = {key.replace("_", "-"): x for key, x in headers.items()}
    return lambda handler: handler.reply({"error": said} if said else b"<html>", number, headers)


def drop(handler):
    return True


def cut(handler):
    if handler.command != "HEAD":
        handler.reply(b"[", headers={"Content-Length": 9999})
    return True


def first_of_each(fault):
    """Strikes each request the first time that it comes."""
    seen = set()

    def intercept(handler):
        is_new = handler.line not in seen
        seen.add(handler.line)
        return is_new and fault(handler)

    return intercept


def once(pattern, *faults):
    left = list(faults)
    return lambda handler: left and re.search(pattern, handler.line) and left.pop(0)(handler)


def fetch_all():
    source = open_checkpoint(MODEL)
    source.fetch_side_files()
    return source.location.path("model.safetensors")


FAULTS = [status(429), status(500), status(503), drop, cut]


@pytest.mark.parametrize("fault", FAULTS)
def test_every_read_survives_a_passing_fault(hub, waits, capsys, fault):
    hub.intercept = first_of_each(fault)
    assert fetch_all().read_bytes() == hub.repos[MODEL]["model.safetensors"]
    assert len(waits) == len(set(hub.requests)) and "; waiting 1." in capsys.readouterr().err
    for kind in ("HEAD ", "/tree/", " ranged"):
        assert any(kind in line for line in hub.requests)


def test_a_file_that_ends_early_is_fetched_again(hub):
    hub.intercept = once("GET .*safetensors$", lambda handler: handler.reply(b"half"))
    assert fetch_all().read_bytes() == hub.repos[MODEL]["model.safetensors"]


def test_a_listing_that_stalls_is_asked_for_again(hub, monkeypatch):
    monkeypatch.setattr(session, "_READ_SECONDS", 0.3)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    over = threading.Event()
    hub.intercept = once("/tree/", lambda handler: over.wait(20))
    assert "LICENSE" in locate(MODEL).files
    over.set()
    assert sum("/tree/" in line for line in hub.requests) > 1


def test_the_hub_is_given_the_time_it_asks_for(hub, waits):
    hub.intercept = once(
        "/tree/",
        status(429, RateLimit='"api";r=0;t=55'),
        status(503, Retry_After=30, RateLimit='"api";r=400;t=200'),
        status(503, Retry_After=formatdate(time.time() + 300, usegmt=True)),
        status(503, Retry_After="inf"),
    )
    locate(MODEL)
    assert waits[:2] == [56, 30] and 200 < waits[2] <= 300 and 8 <= waits[3] < 9


@pytest.mark.parametrize("pattern", ["HEAD .*config", "GET .*config", "/tree/", "ranged"])
@pytest.mark.parametrize(
    ("fault", "tries", "words"),
    [
        (status(503), 6, "HTTP 503.*the fault is the Hub's"),
        (drop, 6, "no answer.*check the network"),
        (status(429, Retry_After=300), 3, "HTTP 429.*try again in 300 s"),
        (status(429, Retry_After=86400), 1, "HTTP 429"),
        (status(401), 1, "hf auth login"),
        (status(403), 1, "hf auth login"),
        (status(404), 1, "check the spelling"),
    ],
)
def test_retries_are_bounded_and_a_refusal_gets_none(hub, waits, pattern, fault, tries, words):
    hub.intercept = once(pattern, *[fault] * 99)
    with pytest.raises(QconvertError, match=words):
        open_checkpoint(MODEL)
    assert sum(bool(re.search(pattern, x)) for x in hub.requests) == tries == len(waits) + 1


def test_the_programs_own_requests_are_left_alone(hub, waits):
    locate(MODEL)
    hub.intercept = status(503)
    with pytest.raises(errors.HfHubHTTPError):
        HfApi().model_info(MODEL)
    assert not waits


def test_a_data_set_survives_passing_faults_and_shows_a_refusal(hub, monkeypatch, tmp_path):
    from datasets import config

    monkeypatch.setattr(config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(config, "USE_PARQUET_EXPORT", False)
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    hub.repos["org/rows"] = {"README.md": b"Rows.", "train.jsonl": b'{"text": "wanted"}\n'}
    hub.intercept = status(403, X_Error_Code="GatedRepo", X_Error_Message="Ask Ann first")
    with pytest.raises(QconvertError, match="Ask Ann first"):
        read_rows("org/rows@v1", 9)
    hub.intercept = first_of_each(status(502))
    assert read_rows("org/rows@v1", 9) == [Row("wanted")]


def go_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def go_down(hub, monkeypatch):
    hub.intercept = drop


def limit_rate(hub, monkeypatch):
    hub.intercept = status(429, RateLimit='"resolvers";r=0;t=200')


def fail_listings(hub, monkeypatch):
    hub.intercept = once("/tree/", *[status(500)] * 99)


@pytest.mark.parametrize("outage", [go_offline, go_down, limit_rate, fail_listings])
def test_what_quantize_cached_serves_without_the_hub(hub, command, monkeypatch, waits, outage):
    assert command("quantize", MODEL, *DATA_FREE, "--no-verify", "-o", "first").status == 0
    outage(hub, monkeypatch)
    for line in (
        ["plan", MODEL, *DATA_FREE],
        ["quantize", MODEL, *DATA_FREE, "--no-verify", "-o", "again"],
        *[["verify", "again", "--samples", 2, "--seq-len", 32]] * (outage is go_down),
    ):
        waits.clear()
        hub_module._taken.clear()  # as in a new process
        result = command(*line)
        assert (result.status, sum(waits) < 3) == (0, True)
        assert result.err.count(f"Using {MODEL}@{hub.head} from the cache") == 1
    assert open_checkpoint("again").location.files == open_checkpoint("first").location.files


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_failed_download_does_not_change_the_method(hub, file, tmp_path):
    """`auto` rounds to nearest a model that cannot be run, but this one could be in a minute."""
    hub.intercept = once(f"GET .*{file}$", *[status(503)] * session.RETRIES.tries)
    options = {"target": "a100", "kv_cache": "none", "no_verify": True}
    with pytest.raises(QconvertError, match=f"could not fetch {file}"):
        qconvert.quantize(MODEL, output=tmp_path / "out", **options)


def test_a_run_works_from_the_cache(hub, tmp_path, monkeypatch):
    fetch_all()
    limit_rate(hub, monkeypatch)
    hub.requests.clear()
    recipe = {"model": MODEL, "target": "sm120", "kv_cache": "none", "verify": {"static": True}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    (job,) = qconvert.run(tmp_path / "recipe.yaml", output=tmp_path / "runs").jobs
    assert job.report.verdict == "pass", job.report.findings
    assert len(hub.requests) == 2  # one from each process


@pytest.mark.parametrize("outage", [go_offline, go_down])
@pytest.mark.parametrize(
    ("file", "is_listed"),
    [("LICENSE", True), ("model.safetensors", True), ("tokenizer.json", False)],
)
def test_a_partly_cached_model_is_an_error(
    hub, command, monkeypatch, tmp_path, outage, file, is_listed
):
    snapshot = fetch_all().parent
    (snapshot / file).unlink()
    if not is_listed:
        shutil.rmtree(snapshot.parent.parent / "qconvert")
    outage(hub, monkeypatch)
    result = command("quantize", MODEL, *DATA_FREE, "--no-verify", "-o", "out")
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert re.search(f"error: .*({file}.*not cached|cache lacks some weights)", result.err)


def test_another_tools_cache_serves_with_a_warning(hub, command):
    for file in hub.repos[MODEL].keys() - {"LICENSE"}:
        hf_hub_download(MODEL, file)
    hub.intercept = drop
    result = command("quantize", MODEL, *DATA_FREE, "--no-verify")
    assert (result.status, "no list of that commit's files" in result.err) == (0, True)


def test_a_cached_tokenizer_needs_no_config_or_weights(hub, waits):
    hub.repos["org/words"] = {"tokenizer_config.json": b"{}", "tokenizer.json": b"{}"}
    online = hub_module.locate_on_hub("org/words", "tokenizer_config.json")
    hub.intercept = drop
    assert hub_module.locate_on_hub("org/words", "tokenizer_config.json") == online
    assert sum(waits) < 3


def test_one_fault_does_not_bring_back_an_old_commit(hub):
    fetch_all()
    hub.repos[MODEL]["NOTICE"] = b"new"
    hub.intercept = once("", status(503))
    assert locate(MODEL).revision == head_of(hub.repos[MODEL]) != hub.head


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (status(403, X_Error_Code="GatedRepo", X_Error_Message="Under review"), "Under review"),
        (status(401, X_Error_Message="The token has expired"), "The token has expired"),
        (status(404, X_Error_Code="RepoNotFound"), "nor a Hub model"),
        (status(404, X_Error_Code="RevisionNotFound"), "no such revision"),
    ],
)
def test_the_cache_does_not_hide_a_refusal(hub, refusal, words):
    fetch_all()
    hub.intercept = refusal
    with pytest.raises(QconvertError, match=f"{words}.*HF_HUB_OFFLINE=1 .*{hub.head}"):
        locate(MODEL)


OURS = {"README.md": b"A card.", "config.json": b"{}", "model.safetensors": b"weights"}


def push_ours(tmp_path):
    def listing(sums):
        return {"qconvert-pushed.json": json.dumps({"format": 1, "files": sums}).encode()}

    return push("me/out", tmp_path, dict(OURS), listing)


@pytest.mark.parametrize("fault", FAULTS)
def test_every_step_of_a_push_survives_a_passing_fault(hub, tmp_path, fault):
    hub.intercept = first_of_each(fault)
    push_ours(tmp_path)
    assert hub.commits == 1 and hub.repos["me/out"].items() > OURS.items()
    hub.repos["me/other"] = {"config.json": b"[]"}
    with pytest.raises(QconvertError, match="did not push"):
        check_ahead("me/other", [])


@pytest.mark.parametrize("fault", [drop, status(504)])
def test_a_commit_whose_answer_is_lost_is_not_sent_again(hub, tmp_path, fault):
    hub.intercept = once("/commit/", lambda x: x.commit("me/out") and fault(x))
    push_ours(tmp_path)
    assert hub.commits == sum("/commit/" in line for line in hub.requests) == 1


def test_a_commit_that_lands_late_is_not_applied_twice(hub, tmp_path):
    hub.intercept = once("/commit/", status(504), lambda x: not x.commit("me/out"))
    push_ours(tmp_path)
    assert hub.commits == 1


@pytest.mark.parametrize("is_applied", [False, True])
@pytest.mark.parametrize("file", ["config.json", "params.json", "results.txt"])
def test_a_push_never_overwrites_a_commit_made_meanwhile(hub, tmp_path, file, is_applied):
    def meanwhile(handler):
        is_lost = is_applied and handler.commit("me/out")
        there[file] = b"theirs"
        return is_lost

    there = hub.repos["me/out"] = {".gitattributes": b""}
    hub.intercept = once("/commit/", meanwhile)
    if file == "results.txt" or (is_applied and file not in OURS):
        push_ours(tmp_path)
        assert hub.commits == 1
    else:
        with pytest.raises(QconvertError, match=f"another commit changed .*{file}"):
            push_ours(tmp_path)
        assert hub.commits == is_applied
    assert there[file] == b"theirs"


@pytest.mark.parametrize(
    ("step", "number", "said", "hint", "tries"),
    [
        ("/preupload/", 403, "Private repository storage limit reached", "free some storage", 1),
        ("/commit/", 403, "You have exceeded your storage quota", "free some storage", 1),
        ("/commit/", 403, "You have read access only", "write access to me", 1),
        ("/commit/", 400, "Your push was rejected: too many files", "objects to", 1),
        ("/create", 429, "You have exceeded your quota of new repositories", "limits your use", 6),
        ("/commit/", 500, "Internal Error", "the fault is the Hub's", 6),
    ],
)
def test_a_refused_push_gives_the_hubs_reason(hub, tmp_path, step, number, said, hint, tries):
    hub.intercept = once(step, *[status(number, said, X_Request_Id="Root=1-abc")] * 99)
    with pytest.raises(QconvertError) as refusal:
        push_ours(tmp_path)
    assert refusal.value.message.endswith(f"HTTP {number}: {said}") and hint in refusal.value.hint
    assert sum(step in line for line in hub.requests) == tries


def test_the_hubs_words_stay_text_and_hold_no_token(hub, command, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "mirror-key")
    said = f"\x1b[2Jbad\n::error::mirror-key {TOKEN} " + "x" * 9999
    hub.intercept = once("/tree/", status(503, said), status(403, said))
    result = command("plan", MODEL, *DATA_FREE)
    assert (result.status, result.err.count("?[2Jbad ::error::... ... xxx")) == (2, 2)
    assert len(result.err) < 2000 and TOKEN not in result.err
