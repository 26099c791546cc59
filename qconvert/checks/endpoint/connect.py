"""The first contact, made before the forward pass so that a wrong address costs seconds."""

from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from qconvert.checks.endpoint import api
from qconvert.checks.endpoint.address import KEY_VARIABLES, Address
from qconvert.checks.endpoint.api import DIALECTS, Endpoint
from qconvert.checks.endpoint.client import TIMEOUT_VARIABLE, History, RequestError, request
from qconvert.errors import QconvertError
from qconvert.servers.base import TITLES, Release
from qconvert.servers.versions import named_by_itself, parse_server

ANY_TOKENS = [11, 12, 13, 14]

# The routes at which each server gives its version. Older releases of SGLang have only the last.
_ABOUT = {"/version": "vllm", "/server_info": "sglang", "/get_server_info": "sglang"}
_NAMES_SHOWN = 5
_LONGEST_NAME = 300
_SHORTEST_CONTEXT = 8


def connect(address: Address, checkpoint: str, generates: bool = True) -> Endpoint:
    """Raises QconvertError unless an OpenAI-compatible server there lets us in."""
    history = History()
    try:
        card = _choose(address, request(address, history, "/v1/models").get("data"), checkpoint)
        length = card.get("max_model_len")
        endpoint = Endpoint(
            address,
            card["id"],
            None,
            _name(address, card.get("owned_by")),
            _name(address, card.get("root")),
            length if isinstance(length, int) and length >= _SHORTEST_CONTEXT else None,
            history=history,
        )
        endpoint = _identified(endpoint)
        if not generates:
            return endpoint
        _greet(endpoint)
    except RequestError as error:
        message = f"cannot use the endpoint {address.root}: {error}"
        raise QconvertError(message, _hint(address, error)) from None
    return replace(endpoint, dialect=_dialect(endpoint))


def release(endpoint: Endpoint, otherwise: Release) -> Release:
    """The one that the server names. If it gives only its name, `otherwise` may add the number."""
    name = endpoint.engine if endpoint.engine in TITLES else None
    if told := named_by_itself(name or "vllm", endpoint.version):
        return told
    return otherwise if name in (None, otherwise.name) else parse_server(name)


def _name(address: Address, value: Any) -> str | None:
    return address.hide(value)[:_LONGEST_NAME] if isinstance(value, str) else None


def _identified(endpoint: Endpoint) -> Endpoint:
    """SGLang's answer also holds its keys, so nothing else of it is kept."""
    address = endpoint.address
    routes = {x: name for x, name in _ABOUT.items() if name == endpoint.engine} or _ABOUT
    for route, name in routes.items():
        with suppress(RequestError):
            about = request(address, endpoint.history, route)
            if version := _name(address, about.get("version")):
                engine = name if name == "sglang" else endpoint.engine
                weights = _name(address, about.get("model_path")) or endpoint.weights
                return replace(endpoint, version=version, engine=engine, weights=weights)
    return endpoint


def _choose(address: Address, listed: Any, checkpoint: str) -> dict[str, Any]:
    cards = [
        card
        for card in (listed if isinstance(listed, list) else [])
        if isinstance(card, dict) and isinstance(card.get("id"), str) and card["id"].isprintable()
    ]
    if not cards:
        raise RequestError("refused", "/v1/models lists no model")
    if address.model:
        fitting = [card for card in cards if card["id"] == address.model]
    else:
        bases = [card for card in cards if not card.get("parent")] or cards  # not LoRA adapters
        fitting = [card for card in bases if _is_named(card, checkpoint)]
        if not fitting and len({str(card.get("root") or card["id"]) for card in bases}) == 1:
            fitting = bases
    if fitting:
        return fitting[0]
    names = ", ".join(repr(_name(address, card["id"])) for card in cards[:_NAMES_SHOWN])
    raise QconvertError(
        f"the endpoint {address.root} serves {names}{', ...' * (len(cards) > _NAMES_SHOWN)}",
        "name the one to test after a #, as in --endpoint http://localhost:8000#NAME",
    )


def _is_named(card: dict[str, Any], checkpoint: str) -> bool:
    names = (PurePosixPath(str(card.get(key))).name for key in ("id", "root"))
    return PurePosixPath(checkpoint.partition("@")[0]).name in names


def _greet(endpoint: Endpoint) -> None:
    """A server that fails at its work is for the probes to report, not a reason to stop."""
    try:
        api.generate(endpoint, [ANY_TOKENS], 1, logprobs=False)
    except RequestError as error:
        if error.kind not in ("not-finite", "broken"):
            raise


def _dialect(endpoint: Endpoint) -> str | None:
    for dialect in ["echo"] if endpoint.engine == "sglang" else DIALECTS:
        try:
            api.score(replace(endpoint, dialect=dialect), [ANY_TOKENS])
        except RequestError as error:
            if error.kind == "refused":
                continue
        return dialect
    return None


def _hint(address: Address, error: RequestError) -> str:
    if error.kind == "redirected":
        return "give the address that it redirects to"
    if error.kind == "denied":
        given = "the credentials were refused: " if address.authorization else ""
        return f"{given}put the server's API key in {KEY_VARIABLES[0]}"
    if error.kind in ("slow", "busy"):
        return f"wait until the server is ready, or raise {TIMEOUT_VARIABLE} (seconds)"
    if error.kind == "gone":
        return "check the address, and that the server has finished starting"
    return "give the address of an OpenAI-compatible server that takes token ids: vLLM or SGLang"
