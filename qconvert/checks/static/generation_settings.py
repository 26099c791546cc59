"""Where a server ends a reply, and how it samples when a request does not say."""

from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules, thresholds
from qconvert.checks.static.side_files import GENERATION, SideFiles
from qconvert.findings import Finding, Severity
from qconvert.servers.base import Release
from qconvert.servers.interface import server_of
from qconvert.servers.vllm.config_keys import SAMPLING_DEFAULTS, SAMPLING_RANGES
from qconvert.servers.vllm.versions import NEWEST

_TRANSFORMERS_4_TOP_K = 50  # its default, which it leaves out when it saves
_EOS = "eos_token_id"


def check_generation_file(files: SideFiles, server: Release = NEWEST) -> Iterator[Finding]:
    """Values with which a server refuses each request that does not override them."""
    settings = files.json(GENERATION)
    wrong = [
        key
        for key, (least, most) in SAMPLING_RANGES.items()
        if key not in server_of(server).unread_sampling
        and (value := settings.get(key)) is not None
        and not (isinstance(value, int | float) and least <= value <= most)
    ]
    wrong += [_EOS] * any(type(token) is not int for token in listed_ends(settings))
    for key in wrong:
        message = f"{key} in {GENERATION} is {settings[key]!r:.60}, which a server cannot use"
        yield rules.finding("config-invalid", f"{GENERATION}: {key}", message)


def check_generation(
    ours: SideFiles, theirs: SideFiles, server: Release = NEWEST
) -> Iterator[Finding]:
    if GENERATION in ours.unreadable or GENERATION in theirs.unreadable:
        return
    changes = [*_check_stops(ours, theirs, server), *_check_sampling(ours, theirs, server)]
    yield from changes
    if theirs.has(GENERATION) and not ours.has(GENERATION):
        effect = "" if changes else ", but a server finds the same settings in the other files"
        message = f"the reference's {GENERATION} is absent{effect}"
        severity: Severity = "warning" if changes else "note"
        yield rules.finding("file-missing", GENERATION, message, severity=severity)


def _changed(key: str, severity: Severity, message: str) -> Finding:
    return rules.finding("generation-changed", f"{GENERATION}: {key}", message, severity=severity)


def listed_ends(settings: Mapping[str, Any]) -> list[Any]:
    given = settings.get(_EOS)
    return given if isinstance(given, list) else [] if given is None else [given]


def _ids(settings: Mapping[str, Any]) -> set[int]:
    return {token for token in listed_ends(settings) if type(token) is int}


def _check_stops(ours: SideFiles, theirs: SideFiles, server: Release) -> Iterator[Finding]:
    """A server stops at the tokenizer's end token, and at those that the settings list."""
    known = {text: token["id"] for text, token in theirs.added_tokens.items()} | theirs.vocabulary
    end, their_end = (x.special_token("eos_token") for x in (ours, theirs))
    # A tokenizer that names none may have one by default: loading it tells.
    own, their_own = ({known[x]} if x in known else set() for x in (end or their_end, their_end))
    listed, their_listed = _ids(ours.generation), _ids(theirs.generation)
    texts = {token: text for text, token in known.items() if token in listed | their_listed}
    template = "".join(theirs.templates.values())
    for token in sorted(their_listed - listed):
        shown = f"{token} ({texts[token]!r:.40})" if token in texts else str(token)
        lost = f"{_EOS} no longer lists {shown}"
        ends_a_turn = template and texts.get(token, "\0") in template
        if token in own:
            effect = f"{server.product} stops at it as the tokenizer's end token, but transformers"
            effect += " does not"
            yield _changed(_EOS, "warning", f"{lost}: {effect}")
        elif ends_a_turn or not (own or listed & their_listed):
            yield _changed(_EOS, "error", f"{lost}, which ends a turn: replies run on to the limit")
        else:
            yield _changed(_EOS, "warning", f"{lost}: a reply that ends with it runs on")
    special = {token["id"] for token in theirs.added_tokens.values()}
    for token in sorted(listed - their_listed - their_own - special):
        if token in texts:
            effect = f"replies are cut at every {texts[token]!r:.40}"
            yield _changed(_EOS, "error", f"{_EOS} lists {token}, an ordinary token: {effect}")


def _check_sampling(ours: SideFiles, theirs: SideFiles, server: Release) -> Iterator[Finding]:
    for key, neutral in SAMPLING_DEFAULTS.items():
        given = [x.generation.get(key) for x in (ours, theirs)]
        unset = (None, neutral, *([_TRANSFORMERS_4_TOP_K, -1] if key == "top_k" else []))
        if given[0] != given[1] and not all(value in unset for value in given):
            now, before = ("not set" if value is None else f"{value!r:.40}" for value in given)
            harm = None if key in server_of(server).unread_sampling else _harm(key, *given)
            effect = harm or "requests that omit it differ"
            message = f"{key} is {now}, and {before} in the reference: {effect}"
            yield _changed(key, "error" if harm else "warning", message)


def _harm(key: str, now: object, before: object) -> str | None:
    """What a new default does to replies, if that is more than a matter of taste."""
    if not isinstance(now, int | float):
        return None
    if key == "max_new_tokens":
        is_cut = not isinstance(before, int | float) or now < before
        return "the server cuts every reply off there" if is_cut else None
    penalties = thresholds.LEAST_REPETITION_PENALTY, thresholds.MOST_REPETITION_PENALTY
    usable = {"temperature": (0, thresholds.MOST_TEMPERATURE), "repetition_penalty": penalties}
    least, most = usable.get(key, (now, now))
    return None if least <= now <= most else "requests that omit it get incoherent replies"
