"""A checkpoint's model card, and `--push-to`."""

from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.card import (
    CARD_FILE,
    ORIGINAL_CARD_FILE,
    is_marked,
    is_unedited,
    read_metadata,
    seal_of,
    sealed,
)
from qconvert.checkpoint.json_files import json_bytes, write_at_once
from qconvert.checkpoint.loader_files import left_out
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.output.overwrite import set_aside
from qconvert.checkpoint.output.permissions import restrict
from qconvert.checkpoint.output.redaction import (
    find_secret,
    local_paths,
    public_content,
    public_record,
)
from qconvert.checkpoint.read import INDEX_FILE, open_checkpoint
from qconvert.checkpoint.record import RECORD_FILE, Record, read_record, record_bytes
from qconvert.errors import QconvertError
from qconvert.progress import say
from qconvert.reports.card import model_card
from qconvert.reports.report import Report


def begin_card(folder: Path, record: Record, name: str) -> None:
    """In a new checkpoint. The source's card would describe it as the original."""
    card = folder / CARD_FILE
    if card.exists() and not _is_ours(card):
        card.replace(folder / ORIGINAL_CARD_FILE)
    write_at_once(card, _card(folder, record, name))


def update_card(folder: Path, record: Record) -> None:
    """The user's edits stay in place for as long as we have nothing else to say."""
    card = folder / CARD_FILE
    if not _is_ours(card):
        return
    earlier, text = card.read_bytes(), _card(folder, record, folder.name)
    if seal_of(earlier) != seal_of(text):
        if record.files and not is_unedited(earlier):
            set_aside(card, card)
        write_at_once(card, text)
        restrict(card, [folder / RECORD_FILE])


def _is_ours(card: Path) -> bool:
    return card.is_file() and is_marked(card.read_bytes())


def _card(folder: Path, record: Record, name: str) -> bytes:
    original = folder / ORIGINAL_CARD_FILE
    metadata = read_metadata(original) if original.exists() else None
    public = public_record(record, folder, name)
    return sealed(model_card(public, name.rpartition("/")[2], metadata).encode())


def check_push(repo: str, *models: str | Path | None) -> None:
    """Before the work. `models` are those that it reads."""
    from qconvert.checkpoint.hub.push import check_ahead

    _check_name(repo, *models)
    check_ahead(repo, [Path(model).expanduser() for model in models if model])


def _check_name(repo: str, *models: str | Path | None) -> None:
    from qconvert.checkpoint.hub.upload import check_repo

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
    from qconvert.checkpoint.hub.push import push
    from qconvert.checkpoint.hub.repository import MANIFEST_FILE, MANIFEST_FORMAT

    def listing(sums: dict[str, str]) -> dict[str, bytes]:
        if record is None:
            return {MANIFEST_FILE: json_bytes({"format": MANIFEST_FORMAT, "files": sums})}
        return {RECORD_FILE: record_bytes(replace(public_record(record, folder, repo), files=sums))}

    try:
        record = read_record(locate(folder))
        _check_name(repo, report.reference, record.source.model if record else None)
        record = record and _with_report(record, report)
        return push(repo, folder, _public_files(folder, record, repo, report), listing)
    except QconvertError as error:
        again = f"then run `qconvert verify {folder} --push-to {repo}`"
        message = f"{folder} passed, but was not pushed: {error.message}"
        raise QconvertError(message, f"{error.hint}; {again}") from error


def _with_report(record: Record, report: Report) -> Record:
    measured = report.to_dict()
    if record.report:  # `verify` alone knows neither
        measured["plan"] = measured["plan"] or record.report.get("plan")
        measured["sizes"] = record.report.get("sizes", {}) | measured["sizes"]
    return replace(record, verdict=report.verdict, report=measured)


def _public_files(
    folder: Path, record: Record | None, repo: str, report: Report
) -> dict[str, Path | bytes]:
    """All but the record."""
    checkpoint = open_checkpoint(folder, as_served=True)
    known = local_paths(record, str(folder), report.reference)
    weights = {*checkpoint.shard_of.values(), *({INDEX_FILE} & set(checkpoint.location.files))}
    files: dict[str, Path | bytes] = {file: folder / file for file in sorted(weights)}
    files |= {file: public_content(folder / file, known) for file in checkpoint.side_files()}
    if record and _is_ours(folder / CARD_FILE):
        files[CARD_FILE] = _card(folder, record, repo)
    for file, content in files.items():
        if secret := find_secret(file, content, known):
            raise QconvertError(secret, "take that out, or remove the file")
    if others := left_out(checkpoint.location, {*files, RECORD_FILE}):
        say(f"Not pushed, since no loader needs them: {others}")
    return files
