"""What may be published: nothing that tells of the machine on which a checkpoint was made."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path, PurePath
from typing import Any

from qconvert.checkpoint.location import is_spelled_as_hub_id
from qconvert.checkpoint.record import Record, Source

TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")

_ABSOLUTE = re.compile(r"(?<![\w:/.*)\\<~-])(?:/[\w.+@~-]+){2,}/?")
# In text that others wrote, `/v1/chat/completions` and `/bin/bash` are no secret.
_BELOW = r"(?<![\w:/.])/(?:{})(?:/[\w.+@~-]+){{2,}}/?"
IN_HOME = re.compile(_BELOW.format("home|Users|root"))
IN_WORK_FOLDER = re.compile(_BELOW.format("home|Users|root|tmp|mnt|data|scratch|workspace|srv"))
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")


def public_source(source: Source) -> Source:
    """A folder keeps only its name, unless it is in the Hub's cache and so tells its id."""
    if cached := _IN_HUB_CACHE.fullmatch(source.model):
        return Source(f"{cached[1]}/{cached[2]}", cached[3])
    return (
        source if is_spelled_as_hub_id(source.model) else Source(PurePath(source.model).name, None)
    )


def local_paths(record: Record | None, *others: str | None) -> list[str]:
    """Those that it is known to have used, longest first."""
    named = list(others)
    if record:
        mended = (record.repair or {}).get("from")
        named += [record.source.model, record.options.calibration, record.options.method, mended]
    found = {x for x in named if isinstance(x, str) and x.startswith("/") and x.count("/") > 1}
    return sorted(found, key=len, reverse=True)


def without_paths(text: str, known: Iterable[str], others: re.Pattern[str] = _ABSOLUTE) -> str:
    """Each keeps its last part. A pattern alone would miss a path with a space in it."""
    below_known = (re.compile(rf"{re.escape(x)}(?![\w-])(?:/[\w.+@~-]+)*") for x in known)
    for pattern in (*below_known, others):
        text = pattern.sub(lambda found: PurePath(found[0]).name, text)
    return TOKEN.sub("hf_...", text)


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
        ]
        report |= {"checkpoint": repo, "endpoint": None, "findings": findings}
        report["serve_command"] = served_from(report["serve_command"], repo)
    data = record.options.calibration
    options = replace(record.options, **cleaned(asdict(record.options)))
    if data and (Path(data).exists() or not is_spelled_as_hub_id(data)):
        options = replace(options, calibration=PurePath(data).name)
    public = {"report": cleaned(report) or None, "repair": cleaned(record.repair)}
    return replace(record, source=public_source(record.source), options=options, **public)


def served_from(command: str | None, model: str) -> str | None:
    if not command:
        return None
    words = shlex.split(command)
    words[words.index("serve") + 1] = model
    return shlex.join(words)
