"""An image of a row: found when the row is read, and decoded only when it is needed."""

import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qconvert.calibration.data.media import forms_hint, locate
from qconvert.errors import QconvertError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
LONGEST_SIDE = 512
# Processors refuse an image thinner than a patch, or 200 times as long as it is wide.
_SHORTEST_SIDE = 32
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF")


@dataclass(frozen=True)
class Picture:
    """It stands before character `offset` of message `turn`. `name` is for errors."""

    name: str
    source: "Path | bytes | Callable[[], Image]" = field(repr=False)
    turn: int = 0
    offset: int = 0

    def open(self, longest_side: int = LONGEST_SIDE) -> "Image":
        """Upright, in RGB, and of a size that every processor takes."""
        from PIL import Image

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", Image.DecompressionBombWarning)
                if callable(self.source):
                    return _prepared(self.source(), longest_side)
                file = io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source
                with Image.open(file, formats=_FORMATS) as image:
                    return _prepared(image, longest_side)
        except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
            raise QconvertError(
                f"{self.name} has more than {Image.MAX_IMAGE_PIXELS:,} pixels",
                f"scale it down: only {LONGEST_SIDE} pixels a side are used",
            ) from error
        except Exception as error:  # each of Pillow's decoders fails in its own way
            is_unknown = isinstance(error, Image.UnidentifiedImageError)
            cause = "it is damaged, or of another format" if is_unknown else first_line(error)
            raise QconvertError(
                f"{self.name} cannot be read as an image: {cause}",
                f"remove it, or save it again as one of {', '.join(_FORMATS)}",
            ) from error


def to_picture(value: Any, folder: Path | None, where: str) -> Picture:
    """From a cell or a message's part. `folder` is the data file's; a Hub data set has none."""
    name = f"the image in {where}"
    if isinstance(value, Mapping):  # as Parquet stores an image, or as OpenAI's API names one
        inner = value.get("bytes") or value.get("path") or value.get("url")
        return to_picture(inner, folder, where)
    if isinstance(value, bytes):
        return Picture(name, value)
    if hasattr(value, "getbands"):  # decoded by datasets: keep only a small copy
        return Picture(name, Picture(name, lambda: value).open().copy)
    if not isinstance(value, str):
        raise QconvertError(f"{name} is neither a path nor image data", forms_hint("image"))
    return Picture(*locate(value, folder, where, "image"))


def _prepared(image: "Image", longest_side: int) -> "Image":
    from PIL import Image, ImageOps

    image.draft(None, (longest_side, longest_side))  # a JPEG can be decoded small
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    scale = min(1, longest_side / max(image.size))
    width, height = (max(_SHORTEST_SIDE, round(side * scale)) for side in image.size)
    return image.convert("RGB").resize((width, height), reducing_gap=3)


def _in_eight_bits(image: "Image") -> "Image":
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = image.convert("F")
    brightest: Any = values.getextrema()[1]
    # Only a 16-bit image says what white is.
    white = 65535 if image.mode.startswith("I;16") else max(brightest, 1)
    return values.point(lambda value: value * (255 / white)).convert("L")
