"""Where the text of a cell says that an image or a recording is."""

import base64
from pathlib import Path
from urllib.parse import unquote, urlsplit

from qconvert.errors import QconvertError, failing_as


def forms_hint(noun: str) -> str:
    return f"give the path of an {noun} file, relative to the data file, or a data: URI"


def locate(value: str, folder: Path | None, where: str, noun: str) -> tuple[str, Path | bytes]:
    """Its name for errors, and its file or data. A Hub data set has no `folder`."""
    name, value = f"the {noun} in {where}", value.strip()
    plural = "images" if noun == "image" else noun
    scheme = value.partition(":")[0].lower()
    if scheme == "data":
        with failing_as(f"{name} is not valid base64", "encode it again", ValueError):
            return name, base64.b64decode(value.partition(",")[2])
    if scheme == "file":
        value = unquote(urlsplit(value).path)
    elif "://" in value:
        raise QconvertError(
            f"{name} is at {value[:100]}, and qconvert does not fetch {plural}",
            f"download it, then {forms_hint(noun)}; or name only the text in --columns",
        )
    if folder is None:
        raise QconvertError(
            f"{where} names the {noun} {value[:100]} but does not hold it",
            f"download the data set and its {plural}, and give its data file",
        )
    try:
        path = folder / Path(value).expanduser()
        if path.is_file():
            return str(path), path
    except (OSError, RuntimeError):  # too long for a path, as bare base64 is, or an unknown ~user
        pass
    message = f"{where} names the {noun} {value[:200]}, which does not exist"
    raise QconvertError(message, forms_hint(noun))
