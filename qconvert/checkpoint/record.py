"""qconvert.json: how a checkpoint was made, and what its verification found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from qconvert.checkpoint import local_sources
from qconvert.checkpoint.json_files import (
    Malformed,
    json_bytes,
    read_json,
    strings,
    typed,
    write_at_once,
)
from qconvert.checkpoint.location import Location
from qconvert.errors import QconvertError

RECORD_FILE = "qconvert.json"
RECORD_FORMAT = 1

_LARGEST_TP = 1 << 16
_BESIDE_SOURCE = ("fingerprint", "merged")  # in the file, `source` keeps its first two keys
_ONLY_CARRIED = ("calibration", "samples", "seq_len", "verdict", "report")  # taken as they are


@dataclass(frozen=True)
class Source:
    model: str  # a Hub id, or a folder: its path where this machine knows it, or else its name
    revision: str | None
    fingerprint: str | None = None  # of a folder's weights
    merged: str | None = None  # the digest of the adapter that was merged into it

    def __str__(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model

    def for_report(self) -> dict[str, str] | None:
        digest = self.revision or self.fingerprint
        digest = f"{digest}+{self.merged}" if digest and self.merged else digest
        return {"model": self.model, "digest": digest} if digest else None


@dataclass(frozen=True)
class RecordedOptions:
    """The options of `quantize`, with every `auto` resolved."""

    target: str
    tp: int
    scheme: str
    kv_cache: str
    method: str
    ignore: list[str]
    calibration: str | None = None  # None: the bundled set
    samples: int | None = None  # None: nothing needed calibration
    seq_len: int | None = None
    server: str | None = None
    quantize_vision: bool = False
    max_size: int | None = None  # in bytes; `scheme` is then the smallest of the mix
    columns: list[str] | None = None
    from_auto: bool = False  # `--method auto` gave what naming `method` does not
    tokenizer: str | None = None  # named as `Source.model` is; None if nothing was taken from it
    without_audio: bool = False  # its scales hold only if the server is sent no audio
    adapter: str | None = None  # named as `Source.model` is
    target_kl: float | None = None  # `scheme` is then the smallest that was tried
    distill: bool = False


@dataclass(frozen=True)
class Record:
    source: Source
    options: RecordedOptions
    versions: dict[str, str]
    verdict: str | None = None  # None until a verification has come to one
    report: dict[str, Any] | None = None
    repair: dict[str, Any] | None = None  # what it was repaired `from`, and how
    checksums: dict[str, str] | None = None  # the SHA-256 of each shard
    files: dict[str, str] | None = None  # that of every file written, but this and the card
    names_original: bool | None = None  # `has_original`, since two folders may have one name
    places: dict[str, str] | None = None  # the keys of the folders that it was made from
    borrowed: str | None = None  # the digest of what was taken from `options.tokenizer`
    channels: dict[str, Any] | None = None  # its `folds`, and the `widths` before padding
    search: dict[str, Any] | None = None  # the plan's `target_kl`, which holds without a report too

    @property
    def has_original(self) -> bool:
        """A repaired checkpoint whose original is not known names its input as its source."""
        if self.names_original is not None:
            return self.names_original
        return not self.repair or self.repair.get("from") != str(self.source)


def read_record(location: Location) -> Record | None:
    if RECORD_FILE not in location.files:
        return None
    path = location.path(RECORD_FILE)
    content = read_json(path)
    try:
        if (version := typed(content, "format", int)) > RECORD_FORMAT:
            message = f"{path} has format {version}; this qconvert reads up to {RECORD_FORMAT}"
            raise QconvertError(message, "upgrade qconvert")
        return _with_paths(_parse(content))
    except Malformed as error:
        hint = "restore it, or remove it and pass --reference and --target"
        raise QconvertError(f"{path} is damaged: {error}", hint) from error


def record_in(folder: Path) -> Record | None:
    """Of a folder that need not be a whole model."""
    files = (RECORD_FILE,) if (folder / RECORD_FILE).is_file() else ()
    return read_record(Location(str(folder), folder, files))


def _with_paths(record: Record) -> Record:
    """Those that this machine knows. The first release wrote them into the record itself."""
    keys, source = record.places or {}, record.source
    if record.repair and (repaired := local_sources.path_of(keys.get("from"))):
        record = replace(record, repair=record.repair | {"from": repaired})
    if (tokenizer := local_sources.path_of(keys.get("tokenizer"))) and Path(tokenizer).exists():
        record = replace(record, options=replace(record.options, tokenizer=tokenizer))
    if (adapter := local_sources.path_of(keys.get("adapter"))) and Path(adapter).exists():
        record = replace(record, options=replace(record.options, adapter=adapter))
    path = None if source.model.startswith("/") else local_sources.path_of(keys.get("source"))
    if path and (not source.revision or Path(path).exists()):  # else it was in the Hub's cache
        record = replace(record, source=replace(source, model=path, revision=None))
    return record


def _parse(content: Mapping[str, Any]) -> Record:
    source = typed(content, "source", dict) | {key: content.get(key) for key in _BESIDE_SOURCE}
    options = RecordedOptions(**_checked(RecordedOptions, typed(content, "options", dict)))
    if not 1 <= options.tp <= _LARGEST_TP:
        raise Malformed(f"tp is {options.tp!r:.60}")
    return Record(Source(**_checked(Source, source)), options, **_checked(Record, content))


def _checked(kind: type, content: Mapping[str, Any]) -> dict[str, Any]:
    """Each plain field of a dataclass, by its annotation. An optional one that is empty is None."""
    values = {}
    for name, annotation in get_type_hints(kind).items():
        is_optional = isinstance(annotation, UnionType)
        base = get_args(annotation)[0] if is_optional else annotation
        base = get_origin(base) or base
        if name in _ONLY_CARRIED or (is_optional and content.get(name) is None):
            values[name] = content.get(name)
        elif base is list:
            values[name] = strings(content, name, []) or (None if is_optional else [])
        elif not is_dataclass(base):
            value = typed(content, name, base, None if base in (str, int) else base())
            values[name] = (value or None) if is_optional and base is not bool else value
    return values


def record_bytes(record: Record) -> bytes:
    content: dict[str, Any] = {"format": RECORD_FORMAT, **asdict(record)}
    return json_bytes(content | {key: content["source"].pop(key) for key in _BESIDE_SOURCE})


def write_record(folder: Path, record: Record) -> None:
    """For work in progress, paths and all. A checkpoint gets it through `store_record`."""
    write_at_once(folder / RECORD_FILE, record_bytes(record))
