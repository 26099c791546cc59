"""Hub ids, against a stand-in for the Hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tiny import altered, make_model

COMMIT = "c0ffee" * 6 + "c0ff"


class Hub(BaseHTTPRequestHandler):
    """Serves org/tiny, and refuses as the Hub does."""

    def do_GET(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        if "/org/gated/" in path:
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if "/org/tiny" not in path:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if "/nowhere/" in path:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            files = [
                {"type": "file", "path": x.name, "size": 1, "oid": "0"} for x in folder.iterdir()
            ]
            return self.reply(200, json.dumps(files).encode(), {})
        name = path.rpartition("/")[2]
        content = (folder / name).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
        if "range" in self.headers:
            return self.reply(206, content[:100_001], headers)
        if self.command == "GET":
            self.server.downloaded.append(name)
            self.server.before_download(name)
        return self.reply(200, content, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model_of):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.downloaded, server.before_download = model_of(), [], lambda name: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def quantize(hub, tmp_path, model, *options, offline="0"):
    line = ["-m", "qconvert", "quantize", model, "--target", "sm120", *options]
    return python(hub, tmp_path, [*line, "--kv-cache", "none", "--no-verify"], offline)


def python(hub, tmp_path, arguments, offline="0"):
    """In a new process, since the Hub's client reads its settings when it is imported."""
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": offline,
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    line = [sys.executable, *arguments]
    return subprocess.run(
        line, capture_output=True, text=True, env=os.environ | settings, cwd=tmp_path
    )


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("org/gated", "accept its terms"),
        ("org/unknown", "check the spelling"),
        ("org/tiny@nowhere", "no such revision"),
    ],
)
def test_a_refusal_is_a_short_error_and_status_2(hub, tmp_path, model, cause):
    result = quantize(hub, tmp_path, model)
    assert (result.returncode, cause in result.stderr) == (2, True)
    assert len(result.stderr.splitlines()) == 2


def test_a_plan_that_cannot_be_served_downloads_no_weights(hub, tmp_path):
    assert quantize(hub, tmp_path, "org/tiny", "--tp", "3").returncode == 1
    assert hub.downloaded == ["config.json"]


def test_the_commit_is_recorded_and_the_cache_serves_offline(hub, tmp_path):
    assert quantize(hub, tmp_path, "org/tiny").returncode == 0
    record = json.loads((tmp_path / "tiny-fp8-dynamic-sm120/qconvert.json").read_text())
    assert record["source"] == {"model": "org/tiny", "revision": COMMIT}
    assert sorted(hub.downloaded) == sorted(path.name for path in hub.folder.iterdir())
    assert quantize(hub, tmp_path, "org/tiny", "-o", "again", offline="1").returncode == 0
    assert (tmp_path / "again/tokenizer.json").is_file()


def test_work_goes_on_while_shards_come_and_no_other_weights_do(hub, tmp_path):
    hub.folder = make_model(tmp_path / "model", shard_size="100KB", tie_word_embeddings=True)
    needed = sorted(x.name for x in hub.folder.iterdir())
    last = max(x for x in needed if x.endswith(".safetensors"))
    for unwanted in ("pytorch_model.bin", "consolidated.safetensors", "model.gguf"):
        (hub.folder / unwanted).write_bytes(b"other weights")
    begun = []

    def hold_the_last(name):
        for _ in range(600 * (name == last)):
            begun[:] = [
                x for x in tmp_path.glob("*.partial/*/*/*.unfinished") if x.stat().st_size > 50_000
            ]
            if begun:
                return
            time.sleep(0.05)

    hub.before_download = hold_the_last
    assert quantize(hub, tmp_path, "org/tiny").returncode == 0
    assert begun and sorted(hub.downloaded) == needed


FIND = """
import sys
from qconvert.checkpoint.read import open_checkpoint
from qconvert.commands import reference

for folder, limit in zip(sys.argv[1::2], sys.argv[2::2]):
    reference._UNASKED_DOWNLOAD_BYTES = int(limit)
    try:
        print("found", reference.find_reference(None, None, open_checkpoint(folder)).name)
    except reference.NoReference as error:
        print(error)
"""


def test_the_cards_base_model_is_taken_only_if_small_on_the_hub_and_the_same(hub, tmp_path):
    def tuned(tensors):
        tensors["model.embed_tokens.weight"] *= 1.1

    altered(hub.folder, tmp_path / "org/local")
    cases = [
        ("base_model: org/tiny", None, 1000, "a download of 0.7 MB; pass --reference org/tiny"),
        ("base_model: [org/tiny]", None, 10**9, "found org/tiny"),
        ("base_model: org/tiny", tuned, 10**9, "seems to be another model"),
        ("base_model: org/local", None, 10**9, "nor a Hub model"),
        (f"base_model: {hub.folder}", None, 10**9, "pass --reference with the original"),
        ("base_model: org/tiny\nbase_model_relation: finetune", None, 10**9, "pass --reference"),
        ("base_model: [", None, 10**9, "pass --reference"),
    ]
    arguments = []
    for number, (card, change, limit, _) in enumerate(cases):
        folder = altered(hub.folder, tmp_path / str(number), change)
        (folder / "README.md").write_text(f"---\n{card}\n---\nA model.\n")
        arguments += [folder, str(limit)]
    said = python(hub, tmp_path, ["-c", FIND, *arguments]).stdout.splitlines()
    for line, (*_, expected) in zip(said, cases, strict=True):
        assert expected in line
    assert hub.downloaded == ["config.json", "model.safetensors"]
