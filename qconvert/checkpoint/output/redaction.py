"""What may be published: nothing that tells of the machine on which a checkpoint was made."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any

from qconvert.checkpoint import local_sources
from qconvert.checkpoint.json_files import SETTINGS_BYTES, json_bytes, read_json, write_at_once
from qconvert.checkpoint.location import is_spelled_as_hub_id
from qconvert.checkpoint.record import RECORD_FILE, Record, Source, record_bytes
from qconvert.errors import QconvertError

# The Hub's, GitHub's, AWS's, those of OpenAI and Anthropic, and keys in PEM form.
TOKEN = re.compile(
    r"hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{40,}|AKIA[0-9A-Z]{16}\b"
    r"|sk-(?:proj|ant)-[\w-]{40,}|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]{40,}"
)

_ABSOLUTE = re.compile(r"(?<![\w:/.*)\\<~-])(?:/[\w.+@~-]+){2,}/?")
# In text that others wrote, `/v1/chat/completions` and `/bin/bash` are no secret.
_BELOW = r"(?<![\w:/.])/(?:{})(?:/[\w.+@~-]+){{2,}}/?"
IN_HOME = re.compile(_BELOW.format("home|Users|root"))
_IN_WORK_FOLDER = re.compile(_BELOW.format("home|Users|root|tmp|mnt|data|scratch|workspace|srv"))
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")
# Where transformers and tokenizers note the folder that they were loaded from.
_PATH_KEYS = ("name_or_path", "_file")
# Those of the bundled texts, and of rows that have none. Any other is a value of the user's data.
_OWN_KINDS = (
    *("chat", "code", "explanation", "fact", "languages", "maths", "prose", "story", "technical"),
    *("tools", "long", "text", "images", "audio"),
)
_PRIVATE_FINDINGS = ("files-left-out", "server-died", "server-not-ready")

_PIECE_BYTES = 1 << 22
_OVERLAP_BYTES = 1 << 13  # more than the longest path
_LENGTH_BYTES = 8


def public_source(source: Source) -> Source:
    """A folder keeps only its name, unless it is in the Hub's cache and so tells its id."""
    if cached := _IN_HUB_CACHE.fullmatch(source.model):
        return replace(source, model=f"{cached[1]}/{cached[2]}", revision=cached[3])
    if is_spelled_as_hub_id(source.model):
        return source
    return replace(source, model=PurePath(source.model).name, revision=None)


def local_paths(record: Record | None, *others: str | None) -> list[str]:
    """Those that it is known to have used, longest first."""
    named = list(others)
    if record:
        repaired = (record.repair or {}).get("from")
        named += [record.source.model, record.options.calibration, record.options.method, repaired]
        named += [record.options.tokenizer, record.options.adapter]
    found = {x for x in named if isinstance(x, str) and x.startswith("/") and x.count("/") > 1}
    return sorted(found, key=len, reverse=True)


def without_paths(text: str, known: Iterable[str], others: re.Pattern[str] = _ABSOLUTE) -> str:
    """Each keeps its last part. A pattern alone would miss a path with a space in it."""
    below_known = (re.compile(rf"(?<!\w){re.escape(x)}(?![\w-])(?:/[\w.+@~-]+)*") for x in known)
    for pattern in (*below_known, others):
        text = pattern.sub(lambda found: PurePath(found[0]).name, text)
    return TOKEN.sub("...", text)


def public_record(record: Record, folder: Path, repo: str) -> Record:
    """As of the checkpoint at `repo`, which was verified in `folder`."""
    report = dict(record.report or {})
    known = local_paths(record, str(folder), report.get("reference"), str(Path.home()))

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {cleaned(key): cleaned(x) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        return without_paths(value, known) if isinstance(value, str) else value

    if report:  # a server's address, and all that was said of it, is private
        findings = [
            x
            for x in report["findings"]
            if not (report.get("endpoint") and x["subject"] == "server")
            and x["code"] not in _PRIVATE_FINDINGS
        ]
        report |= {"checkpoint": repo, "endpoint": None, "findings": findings}
        report["refine"] = None  # its command repeats the user's own words
        report["serve_command"] = _served_from(report["serve_command"], repo)
        if members := report.get("fleet"):
            report["fleet"] = [_public_member(x, repo) for x in members]
        report |= _without_rows(report)
        report["breakdown"] = _without_kinds(report.get("breakdown") or {})
    data = record.options.calibration
    options = replace(record.options, **cleaned(asdict(record.options)) | {"columns": None})
    if data and (Path(data).exists() or not is_spelled_as_hub_id(data)):
        options = replace(options, calibration=PurePath(data).name)
    if tokenizer := record.options.tokenizer:
        options = replace(options, tokenizer=str(public_source(Source(tokenizer, None))))
    if adapter := record.options.adapter:
        options = replace(options, adapter=str(public_source(Source(adapter, None))))
    public = {"report": cleaned(report) or None, "repair": cleaned(record.repair)}
    source, is_known = public_source(record.source), record.has_original
    return replace(record, source=source, options=options, names_original=is_known, **public)


def store_record(folder: Path, record: Record, name: str) -> None:
    """So that any upload of the folder may hold it. The paths are noted on this machine alone."""
    named = {"source": record.source.model, "from": str((record.repair or {}).get("from"))}
    named |= {"tokenizer": str(record.options.tokenizer), "adapter": str(record.options.adapter)}
    keys = {role: local_sources.key_for(x) for role, x in named.items() if x.startswith("/")}
    record = replace(record, places=(record.places or {}) | keys or None)
    public, path = public_record(record, folder, name), folder / RECORD_FILE
    if not path.exists() or path.read_bytes() != record_bytes(public):
        write_at_once(path, record_bytes(public))


def public_content(path: Path, known: Iterable[str]) -> Path | bytes:
    """Changed only where that is harmless. A vocabulary, a template or code must stay as it is."""
    if path.suffix == ".md" and path.stat().st_size <= SETTINGS_BYTES:
        text = path.read_bytes().decode(errors="surrogateescape")
        return without_paths(text, known, _IN_WORK_FOLDER).encode(errors="surrogateescape")
    try:
        found = read_json(path) if path.name.endswith("config.json") else {}
    except QconvertError:  # `verify` says what is wrong with it
        return path
    return path if (public := without_noted_paths(found)) == found else json_bytes(public)


def without_noted_paths(value: Any, key: str = "") -> Any:
    """Libraries save the arguments that they were loaded with, an access token among them."""
    if isinstance(value, dict):
        return {inner: without_noted_paths(x, inner) for inner, x in value.items()}
    if not isinstance(value, str):
        return value
    if TOKEN.fullmatch(value):
        return None
    is_noted = key.endswith(_PATH_KEYS) and value.startswith(("/", "~", "."))
    return PurePath(value).name if is_noted or IN_HOME.match(value) else value


def _public_member(member: dict[str, Any], repo: str) -> dict[str, Any]:
    return member | {
        **_without_rows(member),
        "findings": [x for x in member["findings"] if x["code"] not in _PRIVATE_FINDINGS],
        "serve_command": _served_from(member["serve_command"], repo),
    }


def _without_rows(report: dict[str, Any]) -> dict[str, Any]:
    """The figures of its `task` stay. The prompts, answers and replies are the user's."""
    task = report.get("task")
    return {"task": task | {"changed": [], "missed": []}} if task else {}


def _without_kinds(breakdown: dict[str, Any]) -> dict[str, Any]:
    kinds = [
        x if x["name"] in _OWN_KINDS else x | {"name": f"kind {number}"}
        for number, x in enumerate(breakdown.get("kinds", ()), start=1)
    ]
    return breakdown | {"kinds": kinds} if kinds else breakdown


def _served_from(command: str | None, model: str) -> str | None:
    if not command:
        return None
    words = shlex.split(command)
    served = words.index("--model-path" if "--model-path" in words else "serve") + 1
    # What a draft's command serves is its target.
    target = words[served] if is_spelled_as_hub_id(words[served]) else "TARGET_MODEL"
    if "--speculative-config" in words:
        at = words.index("--speculative-config") + 1
        settings = {k: x for k, x in json.loads(words[at]).items() if k != "revision"}
        words[served], words[at] = target, json.dumps(settings | {"model": model})
    elif "--speculative-draft-model-path" in words:
        words[served], words[words.index("--speculative-draft-model-path") + 1] = target, model
    else:
        words[served] = model
    return shlex.join(words)


def find_secret(file: str, content: Path | bytes, known: Sequence[str]) -> str | None:
    """Says what the first one is. `known` are paths that must not be in it."""
    for text in _pieces(file, content):
        if TOKEN.search(text):
            return f"{file} holds an access token or a private key"
        for local in (*(x for x in known if x in text), *IN_HOME.findall(text)):
            return f"{file} holds {local}"
    return None


def _pieces(file: str, content: Path | bytes) -> Iterator[str]:
    """Of a safetensors file only the header is text."""
    with BytesIO(content) if isinstance(content, bytes) else content.open("rb") as opened:
        left = 1 << 62
        if file.endswith(".safetensors"):
            left = int.from_bytes(opened.read(_LENGTH_BYTES), "little")
        before = b""
        while piece := opened.read(min(_PIECE_BYTES, left)):
            yield (before + piece).decode(errors="replace")
            before, left = piece[-_OVERLAP_BYTES:], left - len(piece)
