"""Opens the candidates, and settles what they are all judged for and against, before any work."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.adapters.base_model import are_same
from qconvert.checkpoint.borrowed_files import CompletedLocation
from qconvert.checkpoint.fingerprint import source_of
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record, RecordedOptions, read_record
from qconvert.commands.reference import NoReference, is_source
from qconvert.commands.verify import find_original
from qconvert.errors import QconvertError, explain
from qconvert.options import CompareOptions, VerifyOptions, flag
from qconvert.servers.versions import parse_server
from qconvert.targets.fleet import target_name


@dataclass(eq=False)
class Candidate:
    """`trouble` is why it cannot be judged, and `why_alone` why it has no `original`."""

    given: str | Path
    opened: Checkpoint | None = None
    record: Record | None = None
    trouble: QconvertError | None = None
    original: Checkpoint | None = None
    why_alone: str = "--no-reference"

    @property
    def path(self) -> str:
        return str(self.given)

    @property
    def identity(self) -> object:
        """The same however a folder or a commit is spelled."""
        return (self.opened.name, self.opened.location.revision) if self.opened else self.path


def open_candidate(given: str | Path, is_trusted: bool) -> Candidate:
    try:
        opened = open_checkpoint(given, as_served=True).trusting(is_trusted)
        return Candidate(given, opened, read_record(opened.location))
    except Exception as error:  # whatever it is, it concerns no other candidate
        return Candidate(given, trouble=explain(error))


def settings_for(candidates: Sequence[Candidate], options: CompareOptions) -> list[VerifyOptions]:
    """Each one's. A candidate with no record is judged for the GPU and server of the others."""
    agreed: dict[str, Any] = {
        "target": options.target or _recorded(candidates, "target", _gpus),
        "server": options.server or _recorded(candidates, "server", _product),
    }
    if options.serves:  # a server that is named would rule out the others
        del agreed["server"]
    shared = options.shared_with(VerifyOptions)
    return [VerifyOptions(x.given, **shared | ({} if x.record else agreed)) for x in candidates]


def _gpus(recorded: RecordedOptions) -> str:
    return target_name(recorded.target)


def _product(recorded: RecordedOptions) -> str:
    return parse_server(recorded.server).name if recorded.server else ""


def _recorded(
    candidates: Sequence[Candidate], name: str, kind_of: Callable[[RecordedOptions], str]
) -> str | None:
    """The first record's value of an option, if all the records' values are of one kind."""
    known = []
    for candidate in candidates:
        with suppress(QconvertError):  # this release does not know it, so that one fails alone
            if candidate.record and kind_of(candidate.record.options):
                known.append((candidate.path, candidate.record.options))
    for path, other in known:
        if kind_of(other) != kind_of(known[0][1]):
            raise QconvertError(
                f"{known[0][0]} was made for {kind_of(known[0][1])}, and {path} for "
                f"{kind_of(other)}",
                f"pass the {flag(name)} that all of them are to be judged for",
            )
    return getattr(known[0][1], name) if known else None


def share_original(
    candidates: Sequence[Candidate], settings: Sequence[VerifyOptions]
) -> Checkpoint | None:
    """Finds the one original, and gives it to each candidate that may be of it.

    The records decide. Without any, the options or the model cards do, as in `verify`.
    """
    sound = [(x, own) for x, own in zip(candidates, settings, strict=True) if x.opened]
    recorded = [(x, own) for x, own in sound if x.record and x.record.has_original]
    found = _with_originals(recorded) or _with_originals([x for x in sound if x not in recorded])
    waiting = [x for x, _ in sound if not x.trouble]
    if not found:
        if waiting:
            why, _, _ = waiting[0].why_alone.partition("; pass ")
            raise QconvertError(
                "the candidates' original is not known"
                + f": {why}" * (not why.startswith("pass ")),
                "pass --reference with the original model, and any --adapter that was merged",
            )
        return None
    original = found[0].original
    assert original
    for other in found[1:]:
        assert other.original
        if how := _difference(original, other.original):
            raise QconvertError(
                f"{found[0].path} and {other.path} are of different originals: {how}",
                "compare checkpoints of one model; to hold all against one, pass --reference, "
                "and any --adapter",
            )
    for candidate in waiting:
        record = candidate.record
        if candidate.original or not (record and record.has_original) or _made(record, original):
            candidate.original = original
    return original


def _with_originals(some: Sequence[tuple[Candidate, VerifyOptions]]) -> list[Candidate]:
    for candidate, options in some:
        assert candidate.opened
        try:
            candidate.original = find_original(options, candidate.record, candidate.opened)
        except NoReference as error:
            candidate.why_alone = str(error)
        except Exception as error:
            candidate.trouble = explain(error)
    return [x for x, _ in some if x.original]


def _made(record: Record, original: Checkpoint) -> bool:
    """Whether it is the source that a record names, though the record could not find it."""
    is_merged_alike = source_of(original).merged == record.source.merged
    return is_merged_alike and is_source(original.unmerged, record.source)


def _difference(one: Checkpoint, other: Checkpoint) -> str | None:
    """None for a copy, and for a Hub model that is also in a folder."""
    ours, theirs = source_of(one), source_of(other)
    if ours.merged != theirs.merged:
        names = (x.merge.adapter_name if x.merge else "none" for x in (one, other))
        return f"the adapters that were merged are {' and '.join(names)}"
    if _borrowed(one) != _borrowed(other):
        return "they took different files from --tokenizer"
    if ours.fingerprint and theirs.fingerprint:
        is_same = ours.fingerprint == theirs.fingerprint
    else:
        is_same = ours.revision == theirs.revision or bool(are_same(one, other))
    return None if is_same else f"{ours} and {theirs}"


def _borrowed(original: Checkpoint) -> str | None:
    return original.location.digest if isinstance(original.location, CompletedLocation) else None
