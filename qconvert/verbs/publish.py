"""A checkpoint's model card, and `--push-to`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.card import (
    CARD_FILE,
    ORIGINAL_CARD_FILE,
    is_marked,
    is_unedited,
    read_metadata,
    sealed,
)
from qconvert.checkpoint.json_files import SETTINGS_BYTES, json_bytes, write_at_once
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.needed import left_out
from qconvert.checkpoint.public import (
    IN_WORK_FOLDER,
    local_paths,
    public_record,
    public_settings,
    without_paths,
)
from qconvert.checkpoint.read import INDEX_FILE, open_checkpoint
from qconvert.checkpoint.record import RECORD_FILE, Record, read_record, record_bytes
from qconvert.checkpoint.replacing import set_aside
from qconvert.checkpoint.secrets import refuse_secrets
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
    card = folder / CARD_FILE
    if _is_ours(card) and (text := _card(folder, record, folder.name)) != card.read_bytes():
        if record.files and not is_unedited(card.read_bytes()):
            set_aside(card, card)
        write_at_once(card, text)


def _is_ours(card: Path) -> bool:
    return card.is_file() and is_marked(card.read_bytes())


def _card(folder: Path, record: Record, name: str) -> bytes:
    original = folder / ORIGINAL_CARD_FILE
    metadata = read_metadata(original) if original.exists() else None
    public = public_record(record, folder, name)
    return sealed(model_card(public, name.rpartition("/")[2], metadata).encode())


def check_push(repo: str, *models: str | Path | None) -> None:
    """Before the work. `models` are those that it reads."""
    from qconvert.checkpoint.push import check_ahead

    _check_name(repo, *models)
    check_ahead(repo, [Path(model).expanduser() for model in models if model])


def _check_name(repo: str, *models: str | Path | None) -> None:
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
    from qconvert.checkpoint.push import push
    from qconvert.checkpoint.repository import MANIFEST_FILE, MANIFEST_FORMAT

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
    files |= {file: _cleaned(folder / file, known) for file in checkpoint.side_files()}
    if record and _is_ours(folder / CARD_FILE):
        files[CARD_FILE] = _card(folder, record, repo)
    for file, content in files.items():
        refuse_secrets(file, content, known)
    if others := left_out(checkpoint.location, {*files, RECORD_FILE}):
        say(f"Not pushed, since no loader needs them: {others}")
    return files


def _cleaned(path: Path, known: Sequence[str]) -> Path | bytes:
    """Only where a change is harmless. A vocabulary or a template must stay as it was verified."""
    if path.suffix == ".md" and path.stat().st_size <= SETTINGS_BYTES:
        text = path.read_bytes().decode(errors="replace")
        return without_paths(text, known, IN_WORK_FOLDER).encode()
    return public_settings(path) or path
