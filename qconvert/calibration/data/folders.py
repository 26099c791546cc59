"""Which files of a folder are data: those of its training split, if it has splits."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from qconvert.calibration.data import file_types
from qconvert.calibration.data.tables import training_split
from qconvert.checkpoint.json_files import read_json
from qconvert.checkpoint.location import list_files
from qconvert.errors import QconvertError, failing_as

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)([_-][\w-]*|\.[a-z]{2}([_-]\w+)?)?(\.md|\.txt|\.rst)?"
    r"|(notice|citation|changelog|contributing|datasheet|data(set)?_?card)(\.md|\.txt|\.cff)?"
    r"|(dataset_infos?|dataset_dict|state|config|croissant)\.json|requirements\.txt",
    re.IGNORECASE,
)
_CARD = "README.md"


def data_files(folder: Path) -> tuple[list[Path], tuple[str, ...]]:
    """The files to read, in order, and the names of the others that may hold data."""
    names = [x for x in list_files(folder) if not re.search(r"(^|/)(\.|~\$|__MACOSX/)", x)]
    candidates = [x for x in names if not _ABOUT_THE_DATA.fullmatch(PurePosixPath(x).name)]
    readable = [x for x in candidates if file_types.kind_of(Path(x))]
    if not readable:
        raise QconvertError(
            f"{folder} holds no data file, only {', '.join(names[:5]) or 'hidden ones or none'}",
            f"give a folder with files of the kinds {', '.join(file_types.SUFFIXES)}",
        )
    chosen = _saved(folder) or _declared(folder, readable) or _by_split(readable)
    taken = set(chosen)
    return [folder / x for x in chosen], tuple(x for x in candidates if x not in taken)


def _saved(folder: Path) -> list[str]:
    """The shards that `save_to_disk` lists. Beside them may lie the cache of a later `map`."""
    split, message = ".", f"{folder} is not a whole saved data set"
    with failing_as(message, "run its save_to_disk again", LookupError, TypeError, AttributeError):
        if (folder / "dataset_dict.json").is_file():
            split = training_split(read_json(folder / "dataset_dict.json")["splits"])
        elif not all((folder / x).is_file() for x in ("state.json", "dataset_info.json")):
            return []
        shards = read_json(folder / split / "state.json")["_data_files"]
        return [str(PurePosixPath(split, shard["filename"])) for shard in shards]


def _declared(folder: Path, files: list[str]) -> list[str]:
    """By the `configs` of the data set's card: the default one, or the first."""
    if not (folder / _CARD).is_file():
        return []
    from datasets.data_files import sanitize_patterns
    from fsspec.utils import glob_translate
    from huggingface_hub import metadata_load

    message = f"the `configs` of {folder / _CARD} cannot be read"
    with failing_as(message, "correct them, or give the data file itself", Exception):  # any YAML
        configs = (metadata_load(folder / _CARD) or {}).get("configs") or []
        is_default = (x for x in configs if x.get("default") or x.get("config_name") == "default")
        config: Mapping[str, str] = next(is_default, configs[0]) if configs else {}
        if not (config.get("data_files") or config.get("data_dir")):
            return []
        splits = sanitize_patterns(config.get("data_files") or "**")
        patterns = [
            PurePosixPath(config.get("data_dir") or "", x) for x in splits[training_split(splits)]
        ]
    found = [x for pattern in patterns for x in files if re.match(glob_translate(str(pattern)), x)]
    if not found:
        raise QconvertError(
            f"{folder / _CARD} names {', '.join(map(str, patterns))}, which is not in the folder",
            "download that split, or give the data file itself",
        )
    return found if config.get("data_files") else _by_split(found)


def _by_split(files: list[str]) -> list[str]:
    """By the words that the Hub takes for splits, in the name of a folder or else of a file."""
    if len(files) == 1:
        return files
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

    def split_of(file: str) -> str | None:
        for part in file.lower().split("/"):
            words = re.split(f"[{NON_WORDS_CHARS}]", part)
            named = [str(x) for x, keys in SPLIT_KEYWORDS.items() if set(keys).intersection(words)]
            if len(named) == 1:
                return named[0]
        return None

    splits = {file: split_of(file) for file in files}
    tables = [file for file in files if file_types.kind_of(Path(file)) in file_types.RECORDS]
    found = {splits[file] for file in tables or files}
    # Among documents, `dev-guide.md` is one more.
    if found == {None} or (None in found and not tables):
        return files
    wanted = next(x for x in ("train", None, "validation", "test") if x in found)
    # Beside split tables, an image or a text that is in no split belongs to the card.
    return [x for x in (files if wanted else tables) if splits[x] == wanted]
