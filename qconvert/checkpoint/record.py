"""qconvert.json: how a checkpoint was made, and what its verification found."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from qconvert.checkpoint.json_files import read_json, write_json
from qconvert.checkpoint.location import Location
from qconvert.errors import QconvertError

RECORD_FILE = "qconvert.json"
RECORD_FORMAT = 1


class Source(BaseModel):
    model: str  # a Hub id, or an absolute path
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model


class Options(BaseModel):
    """The options of `quantize`, with every `auto` resolved."""

    target: str
    tp: int = Field(ge=1)
    scheme: str
    kv_cache: str
    method: str
    ignore: list[str] = []
    calibration: str | None = None  # None: the bundled set
    samples: int | None = None  # None: nothing needed calibration
    seq_len: int | None = None


class Record(BaseModel):
    format: Literal[1] = 1
    source: Source
    options: Options
    versions: dict[str, str]
    verdict: str | None = None  # None until a verification has run to its end
    report: dict[str, Any] | None = None


def read_record(location: Location) -> Record | None:
    if RECORD_FILE not in location.files:
        return None
    path = location.path(RECORD_FILE)
    content = read_json(path)
    version = content.get("format")
    if isinstance(version, int) and version > RECORD_FORMAT:
        raise QconvertError(
            f"{path} has format {version}; this qconvert reads up to {RECORD_FORMAT}",
            "upgrade qconvert",
        )
    try:
        return Record.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise QconvertError(
            f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}",
            "restore it, or remove it and pass --reference and --target",
        ) from error


def write_record(folder: Path, record: Record) -> None:
    write_json(folder / RECORD_FILE, record.model_dump())
