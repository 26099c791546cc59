"""A program in place of `vllm serve`. It passes requests on to a fake server, and imports no torch.

The JSON in $STAND_IN says how it behaves. It notes each start as a line of the file `starts`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

HOW = json.loads(os.environ["STAND_IN"])


def die():
    print(HOW.get("log", ""), file=sys.stderr)
    if HOW.get("status") == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(HOW.get("status", 1))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.forward(None)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if HOW.get("dies") == "on a probe" and len(json.loads(body)["prompt"]) > 4:
            die()
        self.forward(body)

    def forward(self, body):
        try:
            request = Request(HOW["fake"] + self.path, body, dict(self.headers))
            answer = build_opener(ProxyHandler({})).open(request)
        except HTTPError as error:
            answer = error
        content = answer.read()
        self.send_response(answer.status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def workers():
    """Both ignore SIGTERM. One has a session of its own, and the other has lost its parent too."""
    own = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
    orphan = "trap '' TERM; sleep 600 > /dev/null & echo $!"
    return [own.pid, int(subprocess.check_output(["sh", "-c", orphan], start_new_session=True))]


def main():
    words = sys.argv[1:]
    pids = [os.getpid(), *(workers() if HOW.get("stubborn") else [])]
    if HOW.get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with Path(HOW["starts"]).open("a") as file:
        print(json.dumps({"words": words, "pids": pids, "mark": os.getenv("MARK")}), file=file)
    print("loading\n" * HOW.get("lines", 1))
    if HOW.get("dies") == "at once":
        die()
    if HOW.get("hangs"):
        time.sleep(600)
    ThreadingHTTPServer.request_queue_size = 32
    port = int(words[words.index("--port") + 1])
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    main()
