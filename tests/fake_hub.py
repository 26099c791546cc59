"""A stand-in on this machine for the part of the Hub that takes uploads."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote

from huggingface_hub import HfApi

from qconvert.checkpoint import upload

TOKEN = "hf_" + "s3cret" * 6
COMMIT = "c0ffee" * 6 + "c0ff"


class Hub(BaseHTTPRequestHandler):
    """Keeps the files in `server.repos`, and the titles of their commits in `server.titles`."""

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        repo, is_file, file = path[1:].partition("/resolve/")
        repo = repo.removeprefix("api/models/").partition("/tree/")[0]
        if repo not in self.server.repos:
            return self.reply({"error": "Invalid credentials"}, 401)
        files = self.server.repos[repo]
        if not is_file:
            return self.reply([self.entry(repo, *x) for x in files.items()])
        name = file.partition("/")[2]
        assert not name.endswith(".safetensors"), "a push downloads no weights"
        etag = hashlib.sha256(files[name]).hexdigest()
        self.reply(files[name], headers={"X-Repo-Commit": COMMIT, "ETag": etag})

    do_HEAD = do_GET

    def entry(self, repo, file, content):
        title = self.server.titles.get((repo, file, content), "A person's commit")
        commit = {"id": title, "title": title, "date": "2026-01-01T00:00:00.000Z"}
        found = {"type": "file", "path": file, "size": len(content), "oid": "0"}
        if file.endswith(".safetensors"):
            oid = hashlib.sha256(content).hexdigest()
            found["lfs"] = {"size": len(content), "oid": oid, "pointerSize": 130}
        return found | {"lastCommit": commit}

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
        header, *lines = map(json.loads, body.splitlines())
        for line in lines:
            file = line["value"]["path"]
            if line["key"] == "file":
                content = self.server.repos[repo][file] = base64.b64decode(line["value"]["content"])
                self.server.titles[repo, file, content] = header["value"]["summary"]
            elif line["key"] == "deletedFile":
                del self.server.repos[repo][file]
        self.server.commits += 1
        return self.reply(
            {"commitUrl": f"{self.server.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT}
        )

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def taking_uploads():
    """Yields the server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.titles, server.commits, server.token = {}, {}, 0, TOKEN
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with patch.object(upload, "HfApi", lambda: HfApi(server.url, server.token)):
                yield server
        finally:
            server.shutdown()
