"""Puts a checkpoint's files on the Hugging Face Hub."""

from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
)
from huggingface_hub.utils import validate_repo_id

from qconvert.checkpoint.read import is_loaders_file, is_weight_file
from qconvert.errors import QconvertError, first_line


def check_repo(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except errors.HFValidationError as error:
        raise QconvertError(
            f"--push-to cannot be {repo!r}: {first_line(error)}", "give OWNER/NAME"
        ) from error
    if "/" not in repo:
        raise QconvertError(f"--push-to {repo} names no owner", "give OWNER/NAME")


def _would_be_served(file: str) -> bool:
    """An earlier checkpoint's shard or template. Code runs only if the config names it."""
    is_shard = "/" not in file and is_weight_file(file)
    return is_shard or (is_loaders_file(file) and not file.endswith(".py"))


def upload(repo: str, files: Mapping[str, Path | bytes]) -> str:
    """In one commit, so that nobody downloads half of it. A new repository is private."""
    api = HfApi()
    try:
        url = api.create_repo(repo, private=True, exist_ok=True)
        stale = [x for x in api.list_repo_files(repo) if x not in files and _would_be_served(x)]
        added = [CommitOperationAdd(file, content) for file, content in files.items()]
        changes: list[CommitOperation] = [*map(CommitOperationDelete, stale), *added]
        api.create_commit(
            repo, changes, commit_message="Upload a checkpoint that qconvert verified"
        )
    except Exception as error:  # the Hub's client lets its HTTP library's errors through too
        is_refusal = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (
            401,
            403,
        )
        hint = (
            "run `hf auth login` or set HF_TOKEN, with write access"
            if is_refusal
            else "check the network"
        )
        raise QconvertError(f"the Hub did not take {repo}: {first_line(error)}", hint) from error
    return str(url)
