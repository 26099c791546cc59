"""The kinds of data file, by their suffixes."""

from pathlib import Path

from qconvert.calibration.data.images import IMAGE_SUFFIXES
from qconvert.calibration.data.sounds import (
    AUDIO_SUFFIXES,
)

JSON = (".jsonl", ".ndjson", ".json")
CSV = (".csv", ".tsv")
ARROW = (".parquet", ".arrow", ".feather")
PLAIN = (".txt", ".md")
MEDIA = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES)
RECORDS = (*JSON, *CSV, *ARROW)
# By the names that fsspec knows.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
SUFFIXES = (*RECORDS, *PLAIN, *MEDIA, *_COMPRESSIONS)


def compression_of(path: Path) -> str | None:
    return _COMPRESSIONS.get(path.suffix.lower())


def kind_of(path: Path) -> str | None:
    """`.jsonl` for `a.JSONL.gz`, and None for what is not read."""
    if compression_of(path):
        inner = Path(path.stem).suffix.lower()
        return inner if inner in (*JSON, *CSV, *PLAIN) else None
    return suffix if (suffix := path.suffix.lower()) in SUFFIXES else None
