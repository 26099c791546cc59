"""`--tokenizer`: a model's files, completed by another's tokenizer, chat template and processor.

What the model has itself always stays, since it was trained with that. For the same reason,
the files that were saved with an adapter replace those of its base.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from qconvert.checkpoint.json_files import json_bytes
from qconvert.checkpoint.loader_files import (
    AUDIO_PARTS,
    IMAGE_PROCESSOR,
    PROCESSOR,
    PROCESSOR_SETTINGS,
    TOKENIZER_SETTINGS,
    VIDEO_PROCESSOR,
    is_taken_unasked,
    is_vocabulary,
    needed_files,
    settings_of,
)
from qconvert.checkpoint.location import Location, is_hub_id, with_linked_files
from qconvert.errors import QconvertError
from qconvert.formats.schemes import TensorSpec

_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
# transformers 5 saves these inside the processor's file, and looks there first.
_NESTED = {"image_processor": IMAGE_PROCESSOR, "video_processor": VIDEO_PROCESSOR}
_PARTS = {"image_processor", *AUDIO_PARTS}
_TEMPLATES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]*\.jinja")


@dataclass(frozen=True, kw_only=True)
class OverlaidLocation(Location):
    """The files of `own`, and `borrowed` ones that lie elsewhere or are made up."""

    own: Location
    borrowed: dict[str, Path | bytes]
    _folder: TemporaryDirectory[str] = field(default_factory=TemporaryDirectory)

    def path(self, file: str) -> Path:
        if isinstance(content := self.borrowed.get(file), bytes):
            return self.gathered([file]) / file
        return content or self.own.path(file)

    def is_local(self, file: str) -> bool:
        return file in self.borrowed or self.own.is_local(file)

    def tensor_specs(self, file: str) -> dict[str, TensorSpec]:
        return self.own.tensor_specs(file)

    def gathered(self, files: Collection[str]) -> Path:
        folder = Path(self._folder.name)
        for file in (x for x in files if not (folder / x).is_symlink()):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content := self.borrowed.get(file), bytes):
                (folder / file).write_bytes(content)
            else:
                (folder / file).symlink_to(self.path(file))
        return folder


@dataclass(frozen=True, kw_only=True)
class CompletedLocation(OverlaidLocation):
    """`tokenizer` is where `--tokenizer` points. `borrowed` are its files, or made from them."""

    tokenizer: Location

    @property
    def tokenizer_name(self) -> str:
        """What finds it again."""
        name, revision = self.tokenizer.name, self.tokenizer.revision
        return f"{name}@{revision}" if revision else name

    @cached_property
    def digest(self) -> str:
        """Of what was borrowed. Records hold it, so it must not change."""
        found = xxhash.xxh3_128()
        for file in sorted(self.borrowed):
            found.update(file.encode() + xxhash.xxh3_128_digest(self.path(file).read_bytes()))
        return found.hexdigest()


def locate_tokenizer(name: str | Path) -> Location:
    """Unlike a model's folder, it need not have a config.json."""
    root = Path(name).expanduser().resolve()
    if isinstance(name, str) and is_hub_id(name):
        from qconvert.checkpoint.hub.download import locate_on_hub

        return locate_on_hub(name, _SETTINGS)
    if not str(name) or not root.is_dir():
        raise QconvertError(
            f"--tokenizer {name} " + ("is a file" if root.is_file() else "does not exist"),
            "give the folder that holds the tokenizer's files, or a Hub id such as org/name",
        )
    return Location(str(root), root, with_linked_files(root))


def complete(own: Location, tokenizer: Location, takes_media: bool) -> Location:
    """`own` itself if it lacks nothing that `tokenizer` has."""
    files = _tokenizer_files(own, tokenizer)
    if takes_media and _PARTS.isdisjoint(settings_of(own, PROCESSOR)):
        files |= {x for x in PROCESSOR_SETTINGS if x in tokenizer.files and x not in own.files}
    # With what they name, such as code, but no file that a loader would look for unasked.
    visible = tuple(
        x for x in tokenizer.files if x in files or not (x in own.files or is_taken_unasked(x))
    )
    files |= set(needed_files(replace(tokenizer, files=visible), {}))
    borrowed: dict[str, Path | bytes] = {file: tokenizer.path(file) for file in sorted(files)}
    borrowed |= _made_for(own, tokenizer, files)
    if not borrowed:
        return own
    everything = tuple(sorted({*own.files, *borrowed}))
    where = own.name, own.root, everything, own.revision
    return CompletedLocation(*where, own=own, tokenizer=tokenizer, borrowed=borrowed)


def with_trained_files(
    base: Location, adapter: Location, files: Collection[str], made: Mapping[str, bytes]
) -> Location:
    """An adapter's own `files`, and those `made` for the merged model, go before its base's."""
    if not (files or made):
        return base
    trained = replace(adapter, files=tuple(files))
    gone = set(filter(is_vocabulary, base.files)) if any(map(is_vocabulary, files)) else set()
    gone |= set(TOKENIZER_SETTINGS) if _SETTINGS in files else set()
    gone |= set(filter(_TEMPLATES.fullmatch, base.files)) if _has_template(trained) else set()
    gone |= set(PROCESSOR_SETTINGS) if _PARTS & settings_of(trained, PROCESSOR).keys() else set()
    borrowed: dict[str, Path | bytes] = {**made, **{x: adapter.path(x) for x in files}}
    is_hidden = _SETTINGS in files and not any(map(_TEMPLATES.fullmatch, base.files))
    if is_hidden:  # the base's template may be in the file that is replaced
        inside = _made_for(trained, base, ())
        borrowed |= {file: x for file, x in inside.items() if _TEMPLATES.fullmatch(file)}
    everything = tuple(sorted({*base.files} - gone | {*borrowed}))
    where = base.name, base.root, everything, base.revision
    return OverlaidLocation(*where, own=base, borrowed=borrowed)


def can_be_borrowed(file: str) -> bool:
    is_setting = file in (*TOKENIZER_SETTINGS, *PROCESSOR_SETTINGS)
    return is_setting or is_vocabulary(file) or bool(_TEMPLATES.fullmatch(file))


def has_vocabulary(location: Location) -> bool:
    """A tokenizer with its own code may keep it anywhere."""
    return any(map(is_vocabulary, location.files)) or "auto_map" in settings_of(location, _SETTINGS)


def _tokenizer_files(own: Location, tokenizer: Location) -> set[str]:
    """Each part is taken whole or not at all, since one file of it overrides another."""
    files: set[str] = set()
    if not has_vocabulary(own):
        files |= set(filter(is_vocabulary, tokenizer.files))
    if _SETTINGS not in own.files:
        files |= set(TOKENIZER_SETTINGS).intersection(tokenizer.files)
    if not _has_template(own):
        files |= set(filter(_TEMPLATES.fullmatch, tokenizer.files))
    return files - set(own.files)


def _made_for(own: Location, tokenizer: Location, taken: Collection[str]) -> dict[str, bytes]:
    """Where one file of `tokenizer` holds a part that is wanted, and a part that is not."""
    made = {}
    if not (_has_template(own) or _SETTINGS in taken or _TEMPLATE in taken):
        given = settings_of(tokenizer, _SETTINGS).get("chat_template")
        for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
            name, text = map(entry.get, ("name", "template")) if type(entry) is dict else (0, 0)
            if isinstance(text, str) and re.fullmatch(r"\w+", str(name)):
                file = _TEMPLATE if name == "default" else f"additional_chat_templates/{name}.jinja"
                made[file] = text.encode(errors="replace")
    settings = settings_of(tokenizer, PROCESSOR) if PROCESSOR in taken else {}
    overriding = {key for key, file in _NESTED.items() if file in own.files}
    overriding |= {"chat_template"} if _has_template(own) else set()
    if overriding & settings.keys():
        made[PROCESSOR] = json_bytes({k: x for k, x in settings.items() if k not in overriding})
    return made


def _has_template(location: Location) -> bool:
    inside = (settings_of(location, file).get("chat_template") for file in (_SETTINGS, PROCESSOR))
    return any(map(_TEMPLATES.fullmatch, location.files)) or any(inside)
