"""Puts a checkpoint's files on the Hugging Face Hub."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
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

from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.hub.errors import LOG_IN, HubFailure, remedy
from qconvert.checkpoint.hub.repository import COMMIT_TITLE, Repository, would_be_loaded
from qconvert.checkpoint.hub.session import RETRIES, Unconfirmed, explained
from qconvert.errors import QconvertError, failing_as
from qconvert.retries import TransientError, retry

_CONFLICTS = (409, 412)  # another commit is under way, or came first


def check_repo(repo: str) -> None:
    with failing_as(f"--push-to cannot be {repo!r}", "give OWNER/NAME", errors.HFValidationError):
        validate_repo_id(repo)
    if "/" not in repo:
        raise QconvertError(f"--push-to {repo} names no owner", "give OWNER/NAME")


@contextmanager
def looking_at(repo: str) -> Iterator[Repository]:
    """One that does not exist is empty. The Hub says the same of one that we may not read."""
    api, commit, tree = HfApi(), None, []
    with TemporaryDirectory() as folder:

        @cache
        def fetch(file: str) -> Path:
            with _explained(repo):
                return Path(api.hf_hub_download(repo, file, revision=commit, cache_dir=folder))

        try:
            with _explained(repo):
                commit = api.model_info(repo).sha
        except HubFailure as error:  # else the listing says what there is
            if isinstance(error.reason.error, TransientError):
                raise
        try:
            with _explained(repo):
                tree = list(api.list_repo_tree(repo, revision=commit, recursive=True, expand=True))
        except HubFailure as error:
            if error.reason.status not in (401, 403, 404):
                raise
        yield Repository(repo, {x.path: x for x in tree if isinstance(x, RepoFile)}, fetch, commit)


def upload(seen: Repository, files: Mapping[str, Path | bytes], stale: Collection[str]) -> str:
    """In one commit, so that nobody downloads half of it. A new repository is private.

    The commit names its parent, so the Hub refuses it if the repository has changed since we
    looked. One whose answer is lost may have been applied: we look again before each new try.
    """
    api, repo = HfApi(), seen.name
    with _explained(repo):
        url = api.create_repo(repo, private=True, exist_ok=True)
        added = [CommitOperationAdd(file, content) for file, content in files.items()]
    changes: list[CommitOperation] = [*map(CommitOperationDelete, stale), *added]
    must_look = seen.commit is None

    def is_applied(there: Repository) -> bool:
        is_all_there = files.keys() <= there.files.keys() and there.files.keys().isdisjoint(stale)
        return is_all_there and all(there.checksum(x) == checksum(files[x]) for x in files)

    def commit() -> None:
        nonlocal must_look
        parent = seen.commit
        if must_look:
            with looking_at(repo) as there:
                if is_applied(there):
                    return
            _refuse_changes(repo, there.changed_since(seen), {*files, *stale})
            parent = there.commit
        must_look = True
        try:
            with _explained(repo):
                api.create_commit(repo, changes, commit_message=COMMIT_TITLE, parent_commit=parent)
        except HubFailure as error:
            reason = error.reason
            if isinstance(reason.error, Unconfirmed):
                raise reason.error from None
            if reason.status in _CONFLICTS:
                raise TransientError(reason.text, reason.status) from None
            raise

    with _explained(repo):
        retry(commit, RETRIES, "The Hub")
    return str(url)


def _refuse_changes(repo: str, changed: set[str], touched: set[str]) -> None:
    """Others' commits are no obstacle unless they bear on the checkpoint."""
    if files := sorted(
        x for x in changed if x in touched or would_be_loaded(x) or x.endswith(".safetensors")
    ):
        named = ", ".join(files[:4]) + ", ..." * (len(files) > 4)
        raise QconvertError(
            f"another commit changed {named!r} in {repo} during the push, and stays as it is",
            "see what it changed",
        )


def _explained(repo: str) -> AbstractContextManager[None]:
    access = f"{LOG_IN}, with write access to {repo.partition('/')[0]}"
    return explained(lambda why: (f"the Hub did not take {repo}: {why.text}", remedy(why, access)))
