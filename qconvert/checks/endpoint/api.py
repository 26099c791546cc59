"""The questions that we put to a server, in vLLM's and SGLang's forms of OpenAI's API."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qconvert.checks.endpoint.address import Address
from qconvert.checks.endpoint.client import History, RequestError, request
from qconvert.models.tasks import SCORING

MAX_TOP = 20  # vLLM's default --max-logprobs
_FLOOR = -100.0  # vLLM writes minus infinity as -9999, which would swamp any mean
_MAX_CHARACTERS = 2000
_TOKEN_ID = re.compile(r"token_id:(\d{1,9})")
# Else the server fills these in from generation_config.json, and is no longer greedy.
_GREEDY = {"temperature": 0, "repetition_penalty": 1.0}

# Ways to ask for the logprobs of a prompt, best first: vLLM's, SGLang's, vLLM's with a cap of 0.
DIALECTS: dict[str, dict[str, Any]] = {
    "prompt_logprobs": {"prompt_logprobs": 1},
    "echo": {"echo": True, "logprobs": 1},
    "prompt_logprobs-0": {"prompt_logprobs": 0},
}


@dataclass(frozen=True)
class Endpoint:
    """`dialect` is a key of DIALECTS, or None for a server that scores no prompts."""

    address: Address
    model: str
    version: str | None = None
    engine: str | None = None
    weights: str | None = None  # the folder or Hub id that it says it loaded
    max_length: int | None = None
    dialect: str | None = None
    history: History = field(default_factory=History, compare=False)

    @property
    def top(self) -> int:
        return 0 if self.dialect == "prompt_logprobs-0" else MAX_TOP


@dataclass(frozen=True)
class Scores:
    """Of each token but the first. `top` is an id or a text; the lists are empty if not given."""

    logprobs: list[float]
    top: list[tuple[int | str, float]]
    spellings: list[str]


@dataclass(frozen=True)
class Reply:
    """The lists may include the end token, and are empty if not given.

    `seconds` is how long its request took, unless that had to be tried again.
    """

    text: str
    stopped: bool
    length: int
    ids: list[int]
    pieces: list[str]
    logprobs: list[float]
    seconds: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ImageReply:
    """A reply about an image, and the logprobs of the likeliest first tokens."""

    text: str
    stopped: bool
    first: dict[str, float]


def score(endpoint: Endpoint, texts: Sequence[list[int]]) -> list[Scores]:
    assert endpoint.dialect
    choices = _complete(endpoint, texts, {"max_tokens": 1, **DIALECTS[endpoint.dialect]})
    read = _echoed if endpoint.dialect == "echo" else _prompt_logprobs
    with _reading():
        return [read(choice, ids) for choice, ids in zip(choices, texts, strict=True)]


def generate(
    endpoint: Endpoint, prompts: Sequence[list[int]], length: int, logprobs: bool
) -> list[Reply]:
    settings: dict[str, Any] = {"max_tokens": length, "return_token_ids": True}
    if logprobs:
        settings |= {"logprobs": min(1, endpoint.top), "return_tokens_as_token_ids": True}
    started, retried = time.perf_counter(), len(endpoint.history.recovered)
    choices = _complete(endpoint, prompts, settings)
    seconds = time.perf_counter() - started if len(endpoint.history.recovered) == retried else None
    with _reading():
        return [replace(_reply(x, length, endpoint.address), seconds=seconds) for x in choices]


def answer(
    endpoint: Endpoint, prompts: Sequence[list[int]], length: int, until: Sequence[str]
) -> list[Reply]:
    """Replies that are to be scored, so their texts are whole."""
    settings = {"max_tokens": length, "return_token_ids": True, "skip_special_tokens": False}
    choices = _complete(endpoint, prompts, {**settings, **({"stop": list(until)} if until else {})})
    address = endpoint.address
    with _reading():
        texts = [address.hide(str(choice["text"] or "")) for choice in choices]
        replies = (_reply(choice, length, address) for choice in choices)
        return [replace(x, text=text) for x, text in zip(replies, texts, strict=True)]


def chat(
    endpoint: Endpoint, image: str, question: str, lead: str | None, length: int
) -> ImageReply:
    """`image` is a data: URI. The reply goes on from `lead`."""
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
    body: dict[str, Any] = {"messages": [{"role": "user", "content": parts}]}
    if lead:
        body["messages"].append({"role": "assistant", "content": lead})
        body |= {"continue_final_message": True, "add_generation_prompt": False}
        body |= {"logprobs": True, "top_logprobs": endpoint.top}
    body |= {"model": endpoint.model, "max_tokens": length, **_GREEDY}
    document = request(endpoint.address, endpoint.history, "/v1/chat/completions", body)
    with _reading():
        choice = document["choices"][0]
        steps = (choice.get("logprobs") or {}).get("content") or []
        for step in steps:
            _logprob(step["logprob"])
        first: dict[str, float] = {}
        for x in (steps[0].get("top_logprobs") or []) if steps else []:
            first.setdefault(str(x["token"]), _logprob(x["logprob"]))
        text = _text(choice["message"].get("content"), endpoint.address)
        return ImageReply(text, choice.get("finish_reason") != "length", first)


def pool(endpoint: Endpoint, task: str, inputs: Sequence[list[int]]) -> list[list[float]]:
    """All the numbers that a pooling model gives for each input."""
    body = {"model": endpoint.model, "input": inputs[0] if len(inputs) == 1 else list(inputs)}
    route = "/v1/embeddings"
    if task != "embed" and endpoint.engine != "sglang":
        route = "/pooling"  # vLLM's, for any task
    elif task in SCORING:
        route = "/v1/classify"
    document = request(endpoint.address, endpoint.history, route, body)
    with _reading():
        rows = sorted(document["data"], key=lambda row: row.get("index", 0))
        given = [row.get("embedding") or row.get("probs") or row["data"] for row in rows]
        outputs = [np.array(x, float).ravel() for x in given]  # null becomes NaN
    if len(outputs) != len(inputs):
        raise RequestError("broken", f"{len(inputs)} inputs got {len(outputs)} answers")
    if not all(np.isfinite(x).all() for x in outputs):
        raise RequestError("not-finite", "an output is NaN or null")
    return [x.tolist() for x in outputs]


def _complete(endpoint: Endpoint, prompts: Sequence[list[int]], settings: dict[str, Any]) -> Any:
    prompt = prompts[0] if len(prompts) == 1 else list(prompts)
    body = {"model": endpoint.model, "prompt": prompt, **_GREEDY, **settings}
    document = request(endpoint.address, endpoint.history, "/v1/completions", body)
    with _reading():
        choices = sorted(document["choices"], key=lambda choice: choice.get("index", 0))
    if len(choices) != len(prompts):
        raise RequestError("broken", f"{len(prompts)} prompts got {len(choices)} answers")
    return choices


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise RequestError("broken", "the answer is not in the form of OpenAI's API") from None


def _logprob(value: Any) -> float:
    # SGLang writes NaN as null.
    if value is None or math.isnan(number := float(value)) or number == math.inf:
        raise RequestError("not-finite", "a logprob is NaN or null")
    return min(max(number, _FLOOR), 0.0)


def _text(value: Any, address: Address) -> str:
    return address.hide(str(value or ""))[:_MAX_CHARACTERS]


def _prompt_logprobs(choice: dict[str, Any], ids: list[int]) -> Scores:
    places = choice.get("prompt_logprobs")
    if not places or len(places) != len(ids):
        raise RequestError("refused", "the answer lacks the prompt's logprobs")
    actual = [place[str(token)] for place, token in zip(places[1:], ids[1:], strict=True)]
    top: list[tuple[int | str, float]] = []
    for place in places[1:]:
        best, entry = max(place.items(), key=lambda item: _logprob(item[1]["logprob"]))
        if len(place) > 1 or entry.get("rank", 1) == 1:
            top.append((int(best), _logprob(entry["logprob"])))
    return Scores(
        [_logprob(x["logprob"]) for x in actual],
        top if len(top) == len(actual) else [],
        [str(x.get("decoded_token") or "") for x in actual],
    )


def _echoed(choice: dict[str, Any], ids: list[int]) -> Scores:
    given, prompt = choice.get("logprobs") or {}, slice(1, len(ids))
    if len(given.get("token_logprobs") or []) < len(ids):
        raise RequestError("refused", "the answer lacks the prompt's logprobs")
    logprobs = [_logprob(x) for x in given["token_logprobs"][prompt]]
    top: list[tuple[int | str, float]] = []
    for place in filter(None, (given.get("top_logprobs") or [])[prompt]):
        best = max(place, key=lambda token: _logprob(place[token]))
        top.append((best, _logprob(place[best])))
    spellings = [str(x or "") for x in (given.get("tokens") or [])[prompt]]
    has_spellings = len(spellings) == len(logprobs) and not _TOKEN_ID.fullmatch(spellings[0])
    return Scores(logprobs, top if len(top) == len(logprobs) else [], spellings * has_spellings)


def _reply(choice: dict[str, Any], length: int, address: Address) -> Reply:
    given = choice.get("logprobs") or {}
    pieces = [str(x) for x in (given.get("tokens") or [])[:length]]
    ids = [int(x) for x in (choice.get("token_ids") or [])[:length]]
    named = [int(found[1]) for piece in pieces if (found := _TOKEN_ID.fullmatch(piece))]
    ids = ids or (named if len(named) == len(pieces) else [])
    logprobs = [_logprob(x) for x in (given.get("token_logprobs") or [])[:length]]
    stopped = choice.get("finish_reason") != "length"
    return Reply(_text(choice["text"], address), stopped, length, ids, pieces, logprobs)
