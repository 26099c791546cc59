"""What huggingface_hub's cache holds of a model, for when the Hub cannot be asked.

A snapshot has only the files that were downloaded. To tell a file that the model lacks from one
that the cache lacks, each commit's listing is kept beside the snapshots.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import try_to_load_from_cache

from qconvert.checkpoint.json_files import write_at_once
from qconvert.checkpoint.location import list_files

_VOCABULARIES = (".model", ".tiktoken", "tokenizer.json", "tekken.json", "vocab.json", "vocab.txt")


def cached_snapshot(repo: str, revision: str | None, file: str) -> Path | None:
    """If it holds `file`."""
    path = try_to_load_from_cache(repo, file, revision=revision)
    return Path(path).parent.resolve() if isinstance(path, str) else None


def keep_listing(snapshot: Path, files: Sequence[str]) -> None:
    path = _listing_path(snapshot)
    with suppress(OSError):  # a shared cache may be read-only
        path.parent.mkdir(exist_ok=True)
        write_at_once(path, json.dumps(files).encode(), is_shared=True)


def kept_listing(repo: str, snapshot: Path) -> tuple[str, ...] | None:
    """Ours, or the one that `hf download` keeps in later releases of the library."""
    with suppress(OSError, ValueError):
        files = json.loads(_listing_path(snapshot).read_bytes())
        if isinstance(files, list) and all(isinstance(x, str) for x in files):
            return tuple(files)
    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            tree = huggingface_hub.get_cached_repo_tree(repo, revision=snapshot.name)
            return tuple(sorted(x.path for x in tree))
    return None


def presumed_listing(repo: str, snapshot: Path) -> tuple[str, ...]:
    """What is there, and a tokenizer unless the Hub has said that there is none."""
    files = set(list_files(snapshot))
    usual = ["tokenizer_config.json"]
    if not any(file.endswith(_VOCABULARIES) or ".model." in file for file in files):
        usual.append("tokenizer.json")
    files |= {x for x in usual if try_to_load_from_cache(repo, x, revision=snapshot.name) is None}
    return tuple(sorted(files))


def _listing_path(snapshot: Path) -> Path:
    return snapshot.parent.parent / "qconvert" / f"{snapshot.name}.json"
