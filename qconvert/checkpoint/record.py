"""qconvert.json: how a checkpoint was made, and what its verification found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True)
class Source:
    model: str  # a Hub id, or an absolute path
    revision: str | None

    def __str__(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model


@dataclass(frozen=True)
class Options:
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


@dataclass(frozen=True)
class Record:
    source: Source
    options: Options
    versions: dict[str, str]
    verdict: str | None = None  # None until a verification has come to one
    report: dict[str, Any] | None = None
    repair: dict[str, Any] | None = None  # what it was mended `from`, and how
    checksums: dict[str, str] | None = None  # the SHA-256 of each shard
    files: dict[str, str] | None = None  # that of every file written, but this and the card

    @property
    def has_original(self) -> bool:
        """A repaired checkpoint whose original is not known names the mended one as its source."""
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
        return _parse(content)
    except Malformed as error:
        hint = "restore it, or remove it and pass --reference and --target"
        raise QconvertError(f"{path} is damaged: {error}", hint) from error


def record_in(folder: Path) -> Record | None:
    """Of a folder that need not be a whole model."""
    files = (RECORD_FILE,) if (folder / RECORD_FILE).is_file() else ()
    return read_record(Location(str(folder), folder, files))


def _parse(content: Mapping[str, Any]) -> Record:
    source, options = typed(content, "source", dict), typed(content, "options", dict)
    if not 1 <= (tp := typed(options, "tp", int)) <= _LARGEST_TP:
        raise Malformed(f"tp is {tp!r:.60}")
    return Record(
        Source(typed(source, "model", str), typed(source, "revision", str, "") or None),
        Options(
            target=typed(options, "target", str),
            tp=tp,
            ignore=strings(options, "ignore", []),
            scheme=typed(options, "scheme", str),
            kv_cache=typed(options, "kv_cache", str),
            method=typed(options, "method", str),
            calibration=options.get("calibration"),
            samples=options.get("samples"),
            seq_len=options.get("seq_len"),
            server=typed(options, "server", str, "") or None,
            quantize_vision=typed(options, "quantize_vision", bool, False),
            max_size=typed(options, "max_size", int, 0) or None,
            columns=strings(options, "columns", []) or None,
            from_auto=typed(options, "from_auto", bool, False),
        ),
        typed(content, "versions", dict, {}),
        content.get("verdict"),
        content.get("report"),
        typed(content, "repair", dict, {}) or None,
        typed(content, "checksums", dict, {}) or None,
        typed(content, "files", dict, {}) or None,
    )


def record_bytes(record: Record) -> bytes:
    return json_bytes({"format": RECORD_FORMAT, **asdict(record)})


def write_record(folder: Path, record: Record) -> None:
    write_at_once(folder / RECORD_FILE, record_bytes(record))
