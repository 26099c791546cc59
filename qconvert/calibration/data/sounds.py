"""A recording of a row: found when the row is read, and decoded only when it is needed."""

import hashlib
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qconvert.calibration.data.media import forms_hint, locate
from qconvert.errors import QconvertError, failing_as

if TYPE_CHECKING:
    from numpy import ndarray

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif")
# Audio too, though libsndfile cannot decode it. A row that names such a file is refused.
_OTHER_SUFFIXES = (".m4a", ".aac", ".webm", ".wma", ".amr")
_KEYS = ("bytes", "path", "url")
_SHORTEST_SECONDS = 1  # an encoder's convolutions need some frames
_SAVE_AGAIN = "remove it, or save it again as WAV, FLAC, MP3 or OGG"


@dataclass(frozen=True)
class Sound:
    """It stands before character `offset` of message `turn`. `name` is for errors.

    It is the `seconds` of its source from `start` on, or else all the rest.
    """

    name: str
    source: Path | bytes = field(repr=False)
    turn: int = 0
    offset: int = 0
    language: str = ""
    start: float = 0
    seconds: float | None = None

    def pieces(self, rate: int, seconds: float) -> "Iterator[tuple[ndarray, bool]]":
        """In mono at `rate`, each with whether there is more. Only one at a time is decoded."""
        import numpy as np
        import soundfile
        import soxr

        try:
            with self._opened() as raw, soundfile.SoundFile(raw) as file:
                own = file.samplerate
                file.seek(round(self.start * own))
                stop = file.frames if self.seconds is None else (self.start + self.seconds) * own
                stop, has_more = min(round(stop), file.frames), True
                while has_more:
                    wanted = min(round(seconds * own), stop - file.tell())
                    values = file.read(max(wanted, 0), "float32", always_2d=True).mean(1)
                    if not (len(values) and np.isfinite(values).all()):
                        raise QconvertError(f"{self.name} is empty, or not finite", _SAVE_AGAIN)
                    # An MP3's length is an estimate.
                    left = stop - file.tell() if len(values) == wanted else 0
                    has_more = left >= _SHORTEST_SECONDS * own
                    values = values if own == rate else soxr.resample(values, own, rate)
                    lacking = max(0, _SHORTEST_SECONDS * rate - len(values))
                    yield np.pad(values, (0, lacking)), has_more
        except (soundfile.SoundFileError, OSError) as error:
            cause = getattr(error, "strerror", None) or "it is damaged, or of another format"
            message = f"{self.name} cannot be read as audio: {cause}"
            raise QconvertError(message, _SAVE_AGAIN) from error

    def content(self) -> tuple[object, ...]:
        """All of it but where it came from."""
        with failing_as(f"{self.name} cannot be read", _SAVE_AGAIN, OSError), self._opened() as raw:
            digest = hashlib.file_digest(raw, "sha256").hexdigest()
        return self.turn, self.offset, self.language, self.start, self.seconds, digest

    def _opened(self) -> io.BytesIO | io.BufferedReader:
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb")


def is_sound(value: Any) -> bool:
    """Whether a cell holds audio. Under the same names, logs keep settings and other paths."""
    if isinstance(value, list):
        return bool(value) and all(map(is_sound, value))
    if isinstance(value, Mapping):
        return any(value.get(key) for key in (*_KEYS, "array"))
    text = value.strip().lower() if isinstance(value, str) else ""
    is_named = text.partition("?")[0].endswith((*AUDIO_SUFFIXES, *_OTHER_SUFFIXES))
    return is_named or text.startswith("data:audio") or isinstance(value, bytes)


def to_sound(value: Any, folder: Path | None, where: str) -> Sound:
    """From a cell or a message's part. `folder` is the data file's; a Hub data set has none."""
    name = f"the audio in {where}"
    if isinstance(value, Mapping):  # as Parquet stores it, or as OpenAI's API takes it
        if value.get("array"):
            return Sound(name, _as_wav(value, name))
        inner = next(filter(None, map(value.get, _KEYS)), None)
        if isinstance(data := value.get("data"), str):
            inner = data if data.startswith("data:") else f"data:,{data}"
        return to_sound(inner, folder, where)
    if isinstance(value, bytes):
        return Sound(name, value)
    if not isinstance(value, str):
        raise QconvertError(f"{name} is neither a path nor audio data", forms_hint("audio"))
    return Sound(*locate(value, folder, where, "audio"))


def language_code(value: object) -> str:
    """`en` for `en` or `en-US`. Nothing for a name, which each data set spells in its own way."""
    found = re.fullmatch(r"([a-z]{2})([_-]\w+)*", str(value).strip().lower())
    return found[1] if found else ""


def _as_wav(value: Mapping[str, Any], name: str) -> bytes:
    """Of samples that `datasets` had decoded before the rows were saved."""
    import soundfile

    file, hint = io.BytesIO(), "give it a list of numbers as `array`, and its `sampling_rate`"
    with failing_as(f"{name} is no valid array", hint, Exception):
        soundfile.write(file, value["array"], value["sampling_rate"], "FLOAT", format="W64")
    return file.getvalue()
