"""Hub ids, against a stand-in for the Hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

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
    server.folder, server.downloaded = model_of(), []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def quantize(hub, tmp_path, model, *options, offline="0"):
    """In a new process, since the Hub's client reads its settings when it is imported."""
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": offline,
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    line = [sys.executable, "-m", "qconvert", "quantize", model, "--target", "sm120", *options]
    line += ["--kv-cache", "none", "--no-verify"]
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
