"""A model on the Hugging Face Hub: pinned to one commit, each file fetched when first needed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    HfApi,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.utils import build_hf_headers

from qconvert.checkpoint.hub import cache
from qconvert.checkpoint.hub.errors import LOG_IN, HubFailure, Reason, failure, reason_for, remedy
from qconvert.checkpoint.hub.session import FEW_RETRIES, RETRIES, explained, retrying
from qconvert.checkpoint.location import ADAPTER_CONFIG, Location
from qconvert.checkpoint.read import open_checkpoint
from qconvert.errors import QconvertError
from qconvert.formats.schemes import TensorSpec
from qconvert.progress import say
from qconvert.retries import RetryPolicy, TransientError, retry

_CONFIG = "config.json"
_LENGTH_BYTES = 8
_ACCESS = f"check the spelling; if it is private or gated, {LOG_IN}"

# Snapshots that stood in for the Hub. A run asks for its commit many times, and waits only once.
_taken: set[Path] = set()


@dataclass(frozen=True)
class HubLocation(Location):
    def path(self, file: str) -> Path:
        return _download(self.name, file, self.revision)

    def tensor_specs(self, file: str) -> dict[str, TensorSpec]:
        with _explained(self.name, file):
            header = HfApi().parse_safetensors_file_metadata(
                self.name, file, revision=self.revision
            )
        return {name: TensorSpec(t.dtype, tuple(t.shape)) for name, t in header.tensors.items()}


def locate_model(model: str) -> HubLocation:
    """Or an adapter that was taken for one, so that the user can be told."""
    try:
        return locate_on_hub(model)
    except HubFailure as error:
        if isinstance(error.reason.error, errors.RemoteEntryNotFoundError):
            with suppress(HubFailure):
                return locate_on_hub(model, ADAPTER_CONFIG)
        raise


def is_readable(model: str) -> bool:
    """For a model that nobody has asked for, so that a Hub which is down costs little time."""
    repo, _, revision = model.partition("@")
    with suppress(HubFailure), _explained(model, _CONFIG, FEW_RETRIES):
        if not cache.cached_snapshot(repo, revision or None, _CONFIG):
            get_hf_file_metadata(hf_hub_url(repo, _CONFIG, revision=revision or None))
        return True
    return False


def start_of_tensor(model: Location, shard: str, name: str, size: int) -> bytes:
    """Without the rest of its shard."""
    offsets = _offsets(model.name, model.revision, shard)
    return _bytes_of(model.name, model.revision, shard, offsets[name], size)


@lru_cache(16)
def _offsets(repo: str, revision: str | None, shard: str) -> dict[str, int]:
    length = int.from_bytes(_bytes_of(repo, revision, shard, 0, _LENGTH_BYTES), "little")
    with _explained(repo, shard, FEW_RETRIES):
        header = HfApi().parse_safetensors_file_metadata(repo, shard, revision=revision)
    return {k: _LENGTH_BYTES + length + x.data_offsets[0] for k, x in header.tensors.items()}


def _bytes_of(repo: str, revision: str | None, file: str, start: int, size: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
    url = hf_hub_url(repo, file, revision=revision)
    with (
        _explained(repo, file, FEW_RETRIES),
        get_session().stream("GET", url, headers=headers, follow_redirects=True) as response,
    ):
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # the whole may be gigabytes
            raise OSError(f"it sent no part of the file, but status {response.status_code}")
        if len(content := response.read()) != size:
            raise OSError("the part came incomplete")
        return content


def locate_on_hub(model: str, first: str = _CONFIG) -> HubLocation:
    """From the cache, if the Hub does not answer and the weights are there.

    `first` is fetched to learn the commit. If it is not the config, no weights are wanted.
    """
    repo, _, revision = model.partition("@")
    with _explained(model, first):
        snapshot = cache.cached_snapshot(repo, revision or None, first)
    if snapshot is None:
        return _pinned(model, first)
    listing = cache.kept_listing(repo, snapshot)
    files = listing or cache.presumed_listing(repo, snapshot)
    cached = HubLocation(repo, snapshot, files, revision=snapshot.name)
    if listing and revision == snapshot.name and snapshot in _taken:
        return cached
    is_usable = first != _CONFIG or _has_weights(cached)
    try:
        with _explained(model, first, FEW_RETRIES if is_usable else RETRIES):
            # A download would answer a refusal with the cached file, and say nothing.
            url = hf_hub_url(repo, first, revision=revision or None)
            if get_hf_file_metadata(url).commit_hash in (snapshot.name, None):
                return _listed(repo, snapshot)
    except HubFailure as error:
        reason = error.reason
        if reason.is_refusal:
            other = f"; or set HF_HUB_OFFLINE=1 to use the cached commit {snapshot.name}"
            raise failure(reason, error.message, error.hint + other * is_usable) from error
        if not is_usable and not isinstance(reason.error, errors.OfflineModeIsEnabled):
            message = f"the cache lacks some weights of {model}, and the Hub failed: {reason.text}"
            raise failure(reason, message, error.hint) from error
        _taken.add(snapshot)
        say(f"Using {repo}@{snapshot.name} from the cache, not the Hub: {reason.text}")
        if not listing:
            say(
                "  warning: the cache has no list of that commit's files, so any that was never "
                "downloaded, such as a licence or a chat template, is left out"
            )
        return cached
    return _pinned(model, first)


def _pinned(model: str, first: str) -> HubLocation:
    repo, _, revision = model.partition("@")
    snapshot = _download(model, first, revision or None).parent
    with _explained(model, "the list of files"):
        return _listed(repo, snapshot)


def _download(model: str, file: str, revision: str | None) -> Path:
    def attempt() -> Path:
        try:
            with _explained(model, file):
                return Path(hf_hub_download(model.partition("@")[0], file, revision=revision))
        except HubFailure as error:
            # The library's error for a file that ended early, though the connection closed well.
            if type(cause := error.reason.error) is OSError and cause.errno is None:
                raise TransientError("the file came incomplete") from None
            raise

    with _explained(model, file):
        return retry(attempt, RETRIES, "The Hub")


def _listed(repo: str, snapshot: Path) -> HubLocation:
    files = tuple(sorted(HfApi().list_repo_files(repo, revision=snapshot.name)))
    cache.keep_listing(snapshot, files)
    return HubLocation(repo, snapshot, files, revision=snapshot.name)


def _has_weights(cached: HubLocation) -> bool:
    try:
        open_checkpoint(Location(cached.name, cached.root, cached.files))  # which fetches nothing
    except (QconvertError, OSError):
        return False
    return True


@contextmanager
def reading_data_set(name: str) -> Iterator[None]:
    """Around the reading of its rows, which are streamed."""
    try:
        with retrying():
            yield
    except QconvertError as error:
        is_refused = type(error.__cause__).__name__ == "DatasetNotFoundError"
        reason = reason_for((is_refused and _refusal_of_data_set(name)) or error)
        # `datasets` looks for files that need not exist.
        is_search = isinstance(reason.error, errors.RemoteEntryNotFoundError)
        if is_search or not isinstance(reason.error, TransientError | errors.HfHubHTTPError):
            raise
        message = f"{name} is not a file here, and failed as a Hub data set: {reason.text}"
        hint = f"{remedy(reason, _ACCESS)}; or export the rows to a .jsonl file"
        raise failure(reason, message, hint) from error


def _refusal_of_data_set(name: str) -> Exception | None:
    """`datasets` drops the Hub's answer, so we ask its first question again."""
    repo, _, revision = name.partition("@")
    url = hf_hub_url(repo, "README.md", repo_type="dataset", revision=revision or None)
    try:
        with retrying(FEW_RETRIES):
            get_hf_file_metadata(url)
    except Exception as error:
        return error
    return None


def _explained(name: str, file: str, policy: RetryPolicy = RETRIES) -> AbstractContextManager[None]:
    return explained(partial(_explain, name, file), policy)


def _explain(model: str, file: str, reason: Reason) -> tuple[str, str]:
    error, hint = reason.error, remedy(reason, _ACCESS)
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{model.partition('@')[0]}"
        return f"{model} is gated ({reason.text})", f"accept its terms at {page}, then {LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model}: no such revision", "give a branch, tag or commit after @"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{model} has no {file}", "give a model in transformers' format"
    if reason.status in (401, 404) or isinstance(error, errors.HFValidationError):
        message = f"{model} is not a folder here, nor a Hub model that you can read"
        return f"{message} ({reason.text})", _ACCESS
    if reason.is_refusal:
        return f"the Hub refuses {file} of {model}: {reason.text}", hint
    return f"could not fetch {file} of {model}, which is not cached: {reason.text}", hint
