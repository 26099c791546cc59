"""A stand-in on this machine for the Hub: it serves files, takes uploads, and has faults."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote

from huggingface_hub import HfApi, constants

from qconvert.checkpoint.hub import upload

TOKEN = "hf_" + "s3cret" * 6
COMMIT = "c0ffee" * 6 + "c0ff"

_READ = re.compile(r"/(?:api/models/|api/datasets/|datasets/)?([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)")


def head_of(files):
    """A commit's id follows from its files."""
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Keeps the files in `server.repos`, and the titles of their commits in `server.titles`.

    `server.intercept(handler)` may answer a request itself, and then returns True.
    """

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.line = f"{self.command} {self.path}" + " ranged" * ("range" in self.headers)
        if self.path == "/api/agent-harnesses":  # the library asks for it now and then
            return self.reply({}, 404)
        self.server.requests.append(self.line)
        with suppress(ConnectionError):  # the client may have stopped listening
            if not self.server.intercept(self):
                self.answer()

    do_HEAD = do_POST = do_GET

    def answer(self):
        path = unquote(self.path.partition("?")[0])
        is_write = self.command == "POST" and "/paths-info/" not in path
        return self.write(path) if is_write else self.read(*_READ.fullmatch(path).groups())

    def read(self, repo, action, name):
        if repo not in self.server.repos:
            return self.reply({"error": "Invalid credentials"}, 401)
        files = self.server.repos[repo]
        headers = {"X-Repo-Commit": head_of(files)}
        if action in ("", "revision"):
            return self.reply({"id": repo, "sha": head_of(files)})
        if name and name not in files:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        if action != "resolve":
            return self.reply([self.entry(repo, *x) for x in files.items()])
        assert self.server.has_weights or not name.endswith(".safetensors"), "a push needs none"
        headers["ETag"] = hashlib.sha256(files[name]).hexdigest()
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("range", "")):
            part = slice(int(span[1]), int(span[2]) + 1 if span[2] else None)
            return self.reply(files[name][part], 206, headers)
        return self.reply(files[name], headers=headers)

    def entry(self, repo, file, content):
        title = self.server.titles.get((repo, file, content), "A person's commit")
        commit = {"id": title, "title": title, "date": "2026-01-01T00:00:00.000Z"}
        oid = hashlib.sha256(content).hexdigest()
        found = {"type": "file", "path": file, "size": len(content), "oid": oid[:40]}
        if file.endswith(".safetensors"):
            found["lfs"] = {"size": len(content), "oid": oid, "pointerSize": 130}
        return found | {"lastCommit": commit}

    def write(self, path):
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(self.body)
            repo = f"{asked['organization']}/{asked['name']}"
            self.server.repos.setdefault(repo, {})
            return self.reply({"url": f"{self.server.url}/{repo}"})
        repo, action, _ = path.removeprefix("/api/models/").rsplit("/", 2)
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(
                {"files": [{"path": x["path"], **modes} for x in json.loads(self.body)["files"]]}
            )
        if not self.commit(repo):
            return self.reply({"error": "A commit has happened since"}, 412)
        head = head_of(self.server.repos[repo])
        return self.reply(
            {"commitUrl": f"{self.server.url}/{repo}/commit/{head}", "commitOid": head}
        )

    def commit(self, repo):
        files = self.server.repos[repo]
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") not in (None, head_of(files)):
            return False
        for line in lines:
            file = line["value"]["path"]
            if line["key"] == "file":
                content = files[file] = base64.b64decode(line["value"]["content"])
                self.server.titles[repo, file, content] = header["value"]["summary"]
            elif line["key"] == "deletedFile":
                del files[file]
        self.server.commits += 1
        return True

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        return True

    def log_message(self, *_):
        pass


@contextmanager
def taking_uploads():
    """Yields the server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.titles, server.commits, server.token = {}, {}, 0, TOKEN
        server.requests, server.intercept, server.has_weights = [], lambda handler: False, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with patch.object(upload, "HfApi", lambda: HfApi(server.url, server.token)):
                yield server
        finally:
            server.shutdown()


@contextmanager
def serving_models(cache):
    """Downloads come from it too, into `cache`, also those of a process that this one starts."""
    with taking_uploads() as server:
        server.has_weights = True
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        variables = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
        with patch.multiple(constants, **settings), patch.dict(os.environ, variables):
            yield server
