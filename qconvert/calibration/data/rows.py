"""One row of a data set: a text or a conversation, and where it came from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from qconvert.calibration.data.images import Picture
from qconvert.calibration.data.sounds import (
    Sound,
)
from qconvert.checkpoint.digests import digest

DESCRIBE = "Describe this image."
TRANSCRIBE = "Transcribe this audio."


@dataclass(frozen=True)
class Origin:
    """`place` is a line or a row of `file`. `left_out` is what else its folder holds."""

    file: str = "the data"
    place: str = ""
    columns: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.file}, {self.place}" if self.place else self.file


BUNDLED = Origin("the bundled rows")


@dataclass(frozen=True)
class Row:
    """Either `text` or `messages`. A `continuous` text is cut into many samples, not just one.

    A row with `images` or `sounds` is always a conversation, whose contents are still plain text.
    """

    text: str = ""
    messages: tuple[dict[str, Any], ...] = ()
    tools: list[Any] | None = None
    continuous: bool = False
    images: tuple[Picture, ...] = ()
    kind: str = ""  # a report gives its figures for each
    seq_len: int | None = None  # in place of the run's own limit
    sounds: tuple[Sound, ...] = ()
    documents: tuple[str, ...] = ()  # with these, `text` is their query
    origin: Origin = field(default=Origin(), compare=False, repr=False)

    @property
    def is_bundled(self) -> bool:
        return self.origin == BUNDLED

    @property
    def has_media(self) -> bool:
        return bool(self.images or self.sounds)

    @property
    def is_transcription(self) -> bool:
        """Whether it is one recording with no request of its own, and perhaps its transcript."""
        is_asked = len(self.sounds) == 1 and self.messages[0]["content"] == TRANSCRIBE
        return is_asked and len(self.messages) <= 2

    @property
    def plain_text(self) -> str:
        """A conversation's words, without roles."""
        return self.text or "\n".join(turn["content"] for turn in self.messages)


def rows_digest(rows: Iterable[Row]) -> str:
    """Of what they hold, wherever it came from."""
    return digest([_content(row) for row in rows])


def _content(row: Row) -> dict[str, Any]:
    fields = {key: value for key, value in vars(row).items() if key not in ("origin", "sounds")}
    # Stored digests of rows without audio, or without documents, have no such key.
    fields |= {"sounds": [sound.content() for sound in row.sounds]} if row.sounds else {}
    if not row.documents:
        del fields["documents"]
    return fields | {"images": list(map(_pixels, row.images))}


def _pixels(picture: Picture) -> tuple[object, ...]:
    image = picture.open()
    return picture.turn, picture.offset, image.size, hashlib.sha256(image.tobytes()).hexdigest()


def transcription(transcript: str) -> list[dict[str, Any]]:
    turns = [{"role": "user", "content": TRANSCRIBE}, {"role": "assistant", "content": transcript}]
    return turns if transcript else turns[:1]


def image_row(picture: Picture, question: str = DESCRIBE, answer: str = "") -> Row:
    turns = ({"role": "user", "content": question}, {"role": "assistant", "content": answer})
    return Row(messages=turns if answer else turns[:1], images=(picture,))
