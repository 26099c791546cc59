"""A stand-in on this machine for the part of the Hub that takes uploads."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

from huggingface_hub import HfApi

from qconvert.checkpoint import upload

TOKEN = "hf_" + "s3cret" * 6
COMMIT = "c0ffee" * 6 + "c0ff"


class Hub(BaseHTTPRequestHandler):
    """Keeps the files of each commit in `server.repos`."""

    def do_GET(self):
        repo = self.path.removeprefix("/api/models/").partition("/tree/")[0]
        if repo not in self.server.repos:
            return self.reply({"error": "Invalid credentials"}, 401)
        self.reply(
            [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in self.server.repos[repo]]
        )

    def do_POST(self):
        body, path = (
            self.rfile.read(int(self.headers["Content-Length"])),
            self.path.partition("?")[0],
        )
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            self.server.repos.setdefault(repo, {})
            return self.reply({"url": f"{self.server.url}/{repo}"})
        repo, action, _ = path.removeprefix("/api/models/").rsplit("/", 2)
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(
                {"files": [{"path": x["path"], **modes} for x in json.loads(body)["files"]]}
            )
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.repos[repo][line["value"]["path"]] = base64.b64decode(
                    line["value"]["content"]
                )
            elif line["key"] == "deletedFile":
                del self.server.repos[repo][line["value"]["path"]]
        self.server.commits += 1
        return self.reply(
            {"commitUrl": f"{self.server.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT}
        )

    def reply(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def taking_uploads():
    """Yields the server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.commits, server.token = {}, 0, TOKEN
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with patch.object(upload, "HfApi", lambda: HfApi(server.url, server.token)):
                yield server
        finally:
            server.shutdown()
