"""A source's files beside its weights: what it lacks, takes from other folders, and loses."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qconvert import rules
from qconvert.adapters.base_model import check_base
from qconvert.adapters.changes import another_base
from qconvert.adapters.merge import merged
from qconvert.adapters.read import Adapter, tokenizer_files
from qconvert.checkpoint.borrowed_files import (
    CompletedLocation,
    can_be_borrowed,
    complete,
    has_vocabulary,
    locate_tokenizer,
)
from qconvert.checkpoint.card import parent_model
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.loader_files import IMAGE_PROCESSOR
from qconvert.checkpoint.location import Location, is_hub_id
from qconvert.checkpoint.output.write import note_left_out
from qconvert.checkpoint.read import Checkpoint, has_processor
from qconvert.checkpoint.record import Record
from qconvert.checks.pooling.files import check_steps
from qconvert.checks.static.files import check_processor_files
from qconvert.checks.static.side_files import TOKENIZER, read_side_files
from qconvert.checks.static.vocabulary import check_ids, token_ids
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.models.drafts import draft_method
from qconvert.models.lookup import takes_audio
from qconvert.models.sections import has_vision
from qconvert.progress import say
from qconvert.servers.vllm.architectures.runner import is_pooling

_TRAINED_WITH = "give --tokenizer the model that this one was trained from"


def with_adapter(base: Checkpoint, adapter: Adapter, is_known: bool = False) -> Checkpoint:
    """Refuses one for another base. If it `is_known`, it has been merged into this one before."""
    view = merged(base, adapter)
    assert view.merge
    if is_known:
        return view
    if tokenizer_files(adapter.location):
        ours, theirs = (token_ids(read_side_files(x)) for x in (view, base))
        if 2 * sum(theirs.get(text) != at for text, at in ours.items()) > len(ours) and theirs:
            raise another_base(
                adapter, base.name, "the tokenizer that was saved with it is another"
            )
        for fault in (x for x in check_ids(ours, view) if x.severity == "error"):
            hint = "resize the embeddings, and save the adapter with save_embedding_layers=True"
            raise QconvertError(f"with the files of {adapter.name}, {fault.message}", hint)
    notes = (*check_base(adapter, base), *view.merge.notes)
    return replace(view, merge=replace(view.merge, notes=notes))


def with_tokenizer(source: Checkpoint, name: str | Path) -> Checkpoint:
    """Refuses one that leaves the source incomplete, or is another model's."""
    from qconvert.checks.reference.borrowed_tokenizer import why_unfit  # it loads slowly

    tokenizer = locate_tokenizer(name)
    completed = completed_by(source, tokenizer)
    if not has_vocabulary(completed.location):
        raise QconvertError(f"--tokenizer {name} holds no tokenizer", _TRAINED_WITH)
    if has_vision(source.config) and not has_processor(completed):
        message = f"--tokenizer {name} holds no image processor, which {source.name} needs"
        raise QconvertError(message, _TRAINED_WITH)
    if not isinstance(completed.location, CompletedLocation):
        say(f"--tokenizer is not used: {source.name} lacks nothing that {name} has")
    elif why := why_unfit(completed, tokenizer):
        raise QconvertError(f"--tokenizer {name} does not fit {source.name}: {why}", _TRAINED_WITH)
    return completed


def as_recorded(reference: Checkpoint, record: Record | None) -> Checkpoint | None:
    """With the files that the source borrowed. None if those are gone, or others now."""
    if not (record and record.options.tokenizer):
        return reference
    with suppress(QconvertError, OSError, ValueError):  # the name comes from a file
        found = completed_by(reference, locate_tokenizer(record.options.tokenizer))
        place = found.location
        if not isinstance(place, CompletedLocation) or place.digest == record.borrowed:
            return found
    return None


def changed_since(checkpoint: Checkpoint, record: Record, reference: Checkpoint) -> list[str]:
    """The borrowed files that are no longer as they were written."""
    place, written = checkpoint.location, record.files or {}
    files = set(filter(can_be_borrowed, {*written, *place.files} - {*reference.location.files}))
    now = {file: checksum(place.path(file)) for file in files if file in place.files}
    return sorted(file for file in files if now.get(file) != written.get(file))


def file_notes(source: Checkpoint, may_fetch: bool = True) -> list[Finding]:
    notes = [*check_lacking(source), *check_steps(source.location)]
    notes += source.merge.notes if source.merge else ()
    notes += note_left_out(source, may_fetch)
    notes += check_processor_files(source) if takes_audio(source) else []
    if not isinstance(place := source.location, CompletedLocation):
        return notes
    from qconvert.checks.reference.borrowed_tokenizer import check_spare_rows

    message = f"taken from {place.tokenizer.name}: {', '.join(place.borrowed)}"
    borrowed = rules.finding("files-borrowed", "--tokenizer", message)
    is_own = has_vocabulary(place.own)
    return [borrowed, *([] if is_own else check_spare_rows(read_side_files(source))), *notes]


def check_lacking(source: Checkpoint) -> Iterator[Finding]:
    """A warning, since the rest of a plan holds without them."""
    lacks = {
        "tokenizer": not has_vocabulary(source.location),
        "image processor": has_vision(source.config)
        and not (has_processor(source) or takes_audio(source) or is_pooling(source)),
    }
    if (parts := [part for part in lacks if lacks[part]]) and not draft_method(source.stored):
        message = f"{source.name} has no {' and no '.join(parts)}, so quantize needs --tokenizer"
        fix = rules.table()["tokenizer-needed"].fix
        if likely := _likely_tokenizer(source):
            fix += f", probably --tokenizer {shlex.quote(likely)}"
        where = TOKENIZER if lacks["tokenizer"] else IMAGE_PROCESSOR
        yield rules.finding("tokenizer-needed", where, message, fix)


def completed_by(source: Checkpoint, tokenizer: Location) -> Checkpoint:
    takes_media = has_vision(source.config) or takes_audio(source)
    return replace(source, location=complete(source.location, tokenizer, takes_media))


def _likely_tokenizer(source: Checkpoint) -> str | None:
    """A Trainer's own folder holds its checkpoints, and often the tokenizer and the card."""
    place = source.location
    places = [place]
    if place.root.name.startswith("checkpoint-") and not place.revision:
        above = place.root.parent
        with suppress(OSError):
            places.append(Location(str(above), above, tuple(x.name for x in above.iterdir())))
    if not has_vision(source.config) and has_vocabulary(places[-1]):
        return places[-1].name
    stated = source.config.get("_name_or_path")
    if isinstance(stated, str) and stated.isprintable() and stated != place.name:
        with suppress(OSError):
            if is_hub_id(stated) or (Path(stated) / "tokenizer_config.json").is_file():
                return stated
    return next(filter(None, (parent_model(x)[0] for x in places)), None)
