"""What a run has finished so far. docs/architecture.md describes the folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qconvert.checkpoint.json_files import read_table, write_json

WORK_FORMAT = 1


class Work:
    def __init__(self, folder: Path, whole: "Work | None" = None) -> None:
        self.folder = folder
        self.checkpoint = folder / "checkpoint"  # becomes the output
        # Results that a resumed run takes over. Each file is written in one step.
        self.notes = folder / "notes"
        # Emptied at each start. The system's temporary folder may be small, or in memory.
        self.scratch: Path = whole.scratch if whole else folder / "scratch"
        self.shared_notes: Path = whole.notes if whole else self.notes  # those of all its parts

    def part(self, name: str) -> "Work":
        """For a further set of shards, which is kept as the notes are."""
        part = Work(self.notes / name, self)
        for folder in (part.checkpoint, part.notes):
            folder.mkdir(parents=True, exist_ok=True)
        return part

    @property
    def has_results(self) -> bool:
        return any(x.is_file() and x.suffix != ".unfinished" for x in self.notes.rglob("*"))

    def conditions(self, now: str) -> list[str]:
        """Adds those of this run, and returns the others. They are no result, so no note."""
        path = self.folder / "conditions.json"
        seen = read_table(path) if path.exists() else {}
        write_json(path, seen | {now: True})
        return [x for x in seen if x != now]

    def read_note(self, name: str) -> dict[str, Any] | None:
        path = self.notes / f"{name}.json"
        return read_table(path) if path.exists() else None

    def note(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.notes / f"{name}.json", content)

    def forget(self, name: str) -> None:
        (self.notes / f"{name}.json").unlink(missing_ok=True)

    def remember(self, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What an earlier run computed, or else this one; either way as JSON gives it back."""
        if (known := self.read_note(name)) is None:
            known = json.loads(json.dumps(compute()))
            self.note(name, known)
        return known
