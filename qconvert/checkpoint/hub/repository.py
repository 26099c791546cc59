"""What a Hub repository holds before a push: which files are ours, and which stand in the way."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.hf_api import RepoFile

from qconvert.checkpoint.card import CARD_FILE, ORIGINAL_CARD_FILE, is_marked, is_unedited
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.json_files import loosely, read_table
from qconvert.checkpoint.loader_files import PROCESSOR_SETTINGS, TOKENIZER_SETTINGS, is_read_by_name
from qconvert.checkpoint.output.conflicting_weights import is_conflicting
from qconvert.checkpoint.read import INDEX_FILE
from qconvert.checkpoint.record import RECORD_FILE
from qconvert.errors import QconvertError

COMMIT_TITLE = "Upload a checkpoint that qconvert verified"
# Lists the files of a push, where the checkpoint is another tool's and so has no record.
MANIFEST_FILE = "qconvert-pushed.json"
MANIFEST_FORMAT = 1

_SETTINGS = (
    *(*TOKENIZER_SETTINGS, *PROCESSOR_SETTINGS, "config.json", "generation_config.json"),
    *("tokenizer.json", "chat_template.jinja", "chat_template.json"),
    # transformers picks these templates unasked, and vLLM 0.12 to 0.15 prefer Mistral's config.
    *("additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
    "params.json",
)


def would_be_loaded(file: str) -> bool:
    """In place of a checkpoint's own files, or on top of them."""
    return file in _SETTINGS or is_conflicting(file, ())


@dataclass(frozen=True)
class Repository:
    name: str
    files: Mapping[str, RepoFile]
    fetch: Callable[[str], Path]
    commit: str | None = None

    def checksum(self, file: str) -> str:
        large = self.files[file].lfs
        return large.sha256 if large else checksum(self.fetch(file))

    @cached_property
    def ours(self) -> set[str]:
        """What a push of ours put there, and nobody has changed since."""
        lists = {x: self._read(x) for x in (RECORD_FILE, MANIFEST_FILE) if x in self.files}
        lists = {file: x for file, x in lists.items() if "format" in x}
        listed: dict[str, Any] = {}
        for content in lists.values():
            listed |= loosely(content, "files", dict) or loosely(content, "checksums", dict)
        ours = {x for x in listed if x in self.files and self.checksum(x) == listed[x]}
        is_all_listed = any(x.get("files") for x in lists.values())
        if not is_all_listed:
            ours |= {x for x in self.files if self._is_of_first_release(x, RECORD_FILE in lists)}
        elif CARD_FILE in self.files and is_unedited(self.fetch(CARD_FILE).read_bytes()):
            ours.add(CARD_FILE)
        return ours | set(lists)

    @cached_property
    def has_our_card(self) -> bool:
        """Not one that the user wrote, and a push only carried."""
        return CARD_FILE in self.ours and is_marked(self.fetch(CARD_FILE).read_bytes())

    def changed_since(self, earlier: "Repository") -> set[str]:
        def contents(there: Repository) -> set[tuple[str, str, int]]:
            return {(file, x.blob_id, x.size) for file, x in there.files.items()}

        return {file for file, *_ in contents(self) ^ contents(earlier)}

    def refuse(self, files: Collection[str]) -> None:
        if files:
            named = ", ".join(sorted(files)[:4]) + ", ..." * (len(files) > 4)
            raise QconvertError(
                f"{self.name} holds files that qconvert did not push, or that were edited since, "
                f"and that the checkpoint would replace or be loaded with: {named!r}",
                "choose another repository, or delete or move them there",
            )

    def _read(self, file: str) -> dict[str, Any]:
        path = self.fetch(file)
        with suppress(QconvertError):
            return read_table(path)
        return {}

    def _is_of_first_release(self, file: str, has_record: bool) -> bool:
        """It listed only the shards, so the others are told by their last commit."""
        commit = self.files[file].last_commit
        if commit and commit.title == COMMIT_TITLE:
            return True
        if not has_record:
            return False
        record = self.files[RECORD_FILE].last_commit
        if commit and record and commit.oid != record.oid:
            return False
        # It came with the record, by `hf upload` or in a history that was squashed.
        if file == CARD_FILE:
            return is_marked(self.fetch(file).read_bytes())
        return is_read_by_name(file) or file in (INDEX_FILE, ORIGINAL_CARD_FILE)
