"""A tiny Llama behind vLLM's or SGLang's form of OpenAI's API, on 127.0.0.1, with faults."""

import json
import math
import threading
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAN = "Out of range float values are not JSON compliant"
_ONE_AT_A_TIME = threading.Lock()


class Engine:
    """transformers' own model. Its answers are kept, as the tests ask the same again and again."""

    def __init__(self, folder, change=None):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        if change:
            change(self.model.state_dict())
        self.read, self.write = cache(self._read), cache(self._write)
        self.spell = cache(lambda token: self.tokenizer.decode([token]))

    @torch.inference_mode()
    def _read(self, ids):
        """For each token but the first: its logprob, and the likeliest token with its own."""
        logprobs = self.model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        actual = logprobs[range(len(ids) - 1), ids[1:]].tolist()
        best, top = logprobs.max(-1)
        return list(zip(actual, top.tolist(), best.tolist(), strict=True))

    @torch.inference_mode()
    def _write(self, ids, length):
        steps, past = [], None
        while len(steps) < length and (not steps or ids[0] != self.tokenizer.eos_token_id):
            output = self.model(torch.tensor([ids]), past_key_values=past)
            best, token = output.logits[0, -1].log_softmax(-1).max(-1)
            steps.append((token.item(), best.item()))
            ids, past = [token.item()], output.past_key_values
        return steps


@cache
def quantized_engine(model, checkpoint):
    """With the checkpoint's weights, and as on a GPU without fp8, inputs that are not rounded."""
    stored = tiny.read_tensors(checkpoint)

    def quantize(weights):
        for name in weights:
            if f"{name}_scale" in stored:
                weights[name].copy_(stored[name].float() * stored[f"{name}_scale"])

    return Engine(model, quantize)


@dataclass
class Fake:
    """`fault` strikes the prompts for which `when(ids, batch size)` holds.

    It is "zero" (token 0), "nan", or another Engine, which with `only_writing` still reads well.
    `intercept(handler, body)` may answer a request itself, and then returns True.
    """

    engine: Engine
    style: str = "vllm"
    fault: str | Engine | None = None
    when: Callable = lambda ids, batch: True
    only_writing: bool = False
    key: str | None = None
    vllm_version: str = "0.32.0"
    version: str = "1.0.1"  # SGLang's, which it gives at the route `about`
    about: str = "/server_info"
    max_length: int = 256
    max_logprobs: int = 20
    models: tuple = ("served",)
    sees: Callable | None = None
    intercept: Callable = lambda handler, body: False
    requests: list = field(default_factory=list)
    closing: threading.Event = field(default_factory=threading.Event)

    def answer(self, route, body):
        if route == "/v1/models":
            card = {"owned_by": self.style, "max_model_len": self.max_length}
            return 200, {"data": [{"id": name, "root": name, **card} for name in self.models]}
        if route == "/version" and self.style == "vllm":
            return 200, {"version": self.vllm_version}
        if route == self.about and self.style == "sglang":
            return 200, {"version": self.version, "model_path": "/m", "api_key": "its-own-key"}
        if route == "/v1/chat/completions" and self.sees:
            message = {"content": self.sees(body["messages"][0]["content"][0]["image_url"]["url"])}
            return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}
        if route != "/v1/completions" or body["model"] not in self.models:
            return 404, {"detail": "Not Found"}
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        spare = max(body["max_tokens"], 6 if self.style == "sglang" else 0)
        if max(map(len, prompts)) + spare >= self.max_length:
            return 400, {"error": {"message": "the prompt is too long"}}
        if max(body.get("logprobs", 0), body.get("prompt_logprobs", 0)) > self.max_logprobs:
            return 400, {"error": {"message": "logprobs is greater than max allowed"}}
        with _ONE_AT_A_TIME:
            choices = [self._choice(tuple(ids), body, len(prompts)) for ids in prompts]
        document = {"choices": [x | {"index": index} for index, x in enumerate(choices)]}
        if "NaN" not in (text := json.dumps(document)):
            return 200, document
        if self.style == "sglang":
            return 200, json.loads(text.replace("NaN", "null"))
        return 400, {"error": {"message": NAN, "type": "BadRequestError", "code": 400}}

    def _choice(self, ids, body, batch):
        fault = self.fault if self.when(ids, batch) else None
        writer = fault if isinstance(fault, Engine) else self.engine
        reader, spell = self.engine if self.only_writing else writer, self.engine.spell
        is_vllm, length = self.style == "vllm", body["max_tokens"]
        wants_prompt = "prompt_logprobs" in body if is_vllm else body.get("echo")
        places = reader.read(ids) if wants_prompt else []
        steps = writer.write(ids, length) if length > 1 else [(5, -1.0)]
        if fault in ("zero", "nan"):
            steps = [(0, math.nan if fault == "nan" else -0.1)] * length
        if fault == "nan":
            places = [(math.nan, 0, math.nan)] * len(places)
        tokens = [token for token, _ in steps]
        choice = {
            "text": self.engine.tokenizer.decode(tokens, skip_special_tokens=True),
            "finish_reason": "length" if len(tokens) == length else "stop",
        }
        if body.get("return_token_ids") and (is_vllm or self.about == "/server_info"):
            choice["token_ids"] = tokens
        if is_vllm and wants_prompt:
            choice["prompt_logprobs"] = [None] + [
                ({top: {"logprob": best, "rank": 1}} if body["prompt_logprobs"] else {})
                | {token: {"logprob": x, "rank": 1 + (token != top), "decoded_token": spell(token)}}
                for token, (x, top, best) in zip(ids[1:], places, strict=True)
            ]
        if "logprobs" in body:
            echoed = [None, *(x for x, _, _ in places)] if places else []
            choice["logprobs"] = {
                "tokens": [spell(token) for token in [*ids[: len(echoed)], *tokens]],
                "token_logprobs": echoed + [logprob for _, logprob in steps],
                "top_logprobs": [None] * bool(places) + [{spell(t): x} for _, t, x in places],
            }
        return choice


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond(None)

    def do_POST(self):
        self.respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def respond(self, body):
        fake, given = self.server.fake, self.headers.get("Authorization")
        fake.requests.append((self.path, given, body))
        with suppress(ConnectionError):  # the client may have stopped listening
            if fake.key and given != f"Bearer {fake.key}":
                self.send(401, {"error": f"{given} is not the key"})
            elif not fake.intercept(self, body):
                self.send(*fake.answer(self.path.partition("?")[0], body))

    def send(self, status, content, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
        return True

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 32


@contextmanager
def serving(fake):
    """Yields the URL."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.fake = fake
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            fake.closing.set()
            server.shutdown()
            thread.join()
