"""Puts a checkpoint's files on the Hugging Face Hub."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id

from qconvert.checkpoint.repository import COMMIT_TITLE, Repository
from qconvert.errors import QconvertError, first_line

_REFUSALS = (401, 403)


def check_repo(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except errors.HFValidationError as error:
        raise QconvertError(
            f"--push-to cannot be {repo!r}: {first_line(error)}", "give OWNER/NAME"
        ) from error
    if "/" not in repo:
        raise QconvertError(f"--push-to {repo} names no owner", "give OWNER/NAME")


@contextmanager
def looking_at(repo: str) -> Iterator[Repository]:
    """One that does not exist is empty. The Hub says the same of one that we may not read."""
    api = HfApi()
    with TemporaryDirectory() as folder:

        @cache
        def fetch(file: str) -> Path:
            with _explained(repo):
                return Path(api.hf_hub_download(repo, file, cache_dir=folder))

        with _explained(repo):
            try:
                tree = list(api.list_repo_tree(repo, recursive=True, expand=True))
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in (*_REFUSALS, 404):
                    raise
                tree = []
        yield Repository(repo, {x.path: x for x in tree if isinstance(x, RepoFile)}, fetch)


def upload(repo: str, files: Mapping[str, Path | bytes], stale: Collection[str]) -> str:
    """In one commit, so that nobody downloads half of it. A new repository is private."""
    api = HfApi()
    with _explained(repo):
        url = api.create_repo(repo, private=True, exist_ok=True)
        added = [CommitOperationAdd(file, content) for file, content in files.items()]
        changes: list[CommitOperation] = [*map(CommitOperationDelete, stale), *added]
        api.create_commit(repo, changes, commit_message=COMMIT_TITLE)
    return str(url)


class HubFailure(QconvertError):
    """The Hub could not be asked, or refused."""


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client lets its HTTP library's errors through too
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        log_in = "run `hf auth login` or set HF_TOKEN, with write access"
        hint = log_in if status in _REFUSALS else "check the network"
        raise HubFailure(f"the Hub did not take {repo}: {first_line(error)}", hint) from error
