"""A checkpoint's model card, and `--push-to`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from qconvert.checkpoint.card import CARD_FILE, ORIGINAL_CARD_FILE, is_marked, read_metadata, sealed
from qconvert.checkpoint.json_files import SETTINGS_BYTES, json_bytes, read_json, write_at_once
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.read import INDEX_FILE, open_checkpoint
from qconvert.checkpoint.record import RECORD_FILE, Record, read_record, record_bytes
from qconvert.errors import QconvertError
from qconvert.progress import say
from qconvert.reports.card import model_card
from qconvert.reports.public import (
    IN_HOME,
    IN_WORK_FOLDER,
    TOKEN,
    local_paths,
    public_record,
    without_paths,
)
from qconvert.reports.report import Report

# Where transformers and tokenizers note the folder that they were loaded from.
_PATH_KEYS = ("name_or_path", "_file")
_TRAINING_LOG = "trainer_state.json"
_TAKE_IT_OUT = "take that out, or remove the file"


def begin_card(folder: Path, record: Record, name: str) -> None:
    """In a new checkpoint. The source's card would describe it as the original."""
    card = folder / CARD_FILE
    if card.exists() and not _is_ours(card):
        card.replace(folder / ORIGINAL_CARD_FILE)
    write_at_once(card, _card(folder, record, name))


def update_card(folder: Path, record: Record) -> None:
    if _is_ours(folder / CARD_FILE):
        write_at_once(folder / CARD_FILE, _card(folder, record, folder.name))


def _is_ours(card: Path) -> bool:
    return card.is_file() and is_marked(card.read_bytes())


def _card(folder: Path, record: Record, name: str) -> bytes:
    original = folder / ORIGINAL_CARD_FILE
    metadata = read_metadata(original) if original.exists() else None
    public = public_record(record, folder, name)
    return sealed(model_card(public, name.rpartition("/")[2], metadata).encode())


def check_push(repo: str, *models: str | Path | None) -> None:
    """Before the work. `models` are those that it reads."""
    from qconvert.checkpoint.upload import check_repo

    check_repo(repo)
    if repo.lower() in (str(model).partition("@")[0].lower() for model in models):
        message = f"--push-to {repo} would replace the model that this run reads"
        raise QconvertError(message, "choose another repository")


def push_if_passed(folder: Path, repo: str | None, report: Report) -> Report:
    if repo is not None and report.verdict == "pass":
        report.published = publish(folder, repo, report)
    elif repo is not None:
        report.skipped.append(f"the push to {repo}: the checkpoint did not pass")
    return report


def publish(folder: Path, repo: str, report: Report) -> str:
    """Uploads a checkpoint that has passed, and returns its address. `folder` is only read."""
    from qconvert.checkpoint.upload import upload

    try:
        record = read_record(locate(folder))
        check_push(repo, report.reference, record.source.model if record else None)
        files = dict(_public_files(folder, record, repo, report))
        say(f"Uploading {len(files)} files to {repo}")
        return upload(repo, files)
    except QconvertError as error:
        again = f"then run `qconvert verify {folder} --push-to {repo}`"
        message = f"{folder} passed, but was not pushed: {error.message}"
        raise QconvertError(message, f"{error.hint}; {again}") from error


def _public_files(
    folder: Path, record: Record | None, repo: str, report: Report
) -> Iterator[tuple[str, Path | bytes]]:
    checkpoint = open_checkpoint(folder, as_served=True)
    known = local_paths(record, str(folder), report.reference)
    weights = {*checkpoint.shard_of.values(), *({INDEX_FILE} & set(checkpoint.location.files))}
    yield from ((file, folder / file) for file in sorted(weights))
    rewritten = {}
    if record:
        measured = report.to_dict()
        if record.report:  # `verify` alone knows neither
            measured["plan"] = measured["plan"] or record.report.get("plan")
            measured["sizes"] = record.report.get("sizes", {}) | measured["sizes"]
        record = replace(record, verdict=report.verdict, report=measured)
        rewritten[RECORD_FILE] = record_bytes(public_record(record, folder, repo))
        if _is_ours(folder / CARD_FILE):
            rewritten[CARD_FILE] = _card(folder, record, repo)
    yield from rewritten.items()
    for file in (x for x in checkpoint.side_files() if x not in (*rewritten, _TRAINING_LOG)):
        yield file, _cleaned(folder / file, known)


def _cleaned(path: Path, known: Sequence[str]) -> Path | bytes:
    """Only where a change is harmless. A vocabulary or a template must stay as it was verified."""
    if path.stat().st_size > SETTINGS_BYTES:
        return path
    content = path.read_bytes()
    if path.suffix == ".md":
        content = without_paths(content.decode(errors="replace"), known, IN_WORK_FOLDER).encode()
    elif path.name.endswith("config.json") and (found := read_json(path)) != (
        public := _named(found)
    ):
        content = json_bytes(public)
    text = content.decode(errors="replace")
    if TOKEN.search(text):
        raise QconvertError(f"{path.name} holds an access token", _TAKE_IT_OUT)
    for local in chain((x for x in known if x in text), IN_HOME.findall(text)):
        raise QconvertError(f"{path.name} holds {local}", _TAKE_IT_OUT)
    return content


def _named(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {inner: _named(x, inner) for inner, x in value.items()}
    is_path = (
        isinstance(value, str) and key.endswith(_PATH_KEYS) and value.startswith(("/", "~", "."))
    )
    return PurePath(value).name if is_path else value
