"""A model on the Hugging Face Hub: pinned to one commit, each file fetched when first needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download

from qconvert.checkpoint.location import Location, list_files
from qconvert.errors import QconvertError, first_line
from qconvert.formats.schemes import TensorSpec

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class HubLocation(Location):
    def path(self, file: str) -> Path:
        with _explained(self.name, file):
            return Path(hf_hub_download(self.name, file, revision=self.revision))

    def tensor_specs(self, file: str) -> dict[str, TensorSpec]:
        if self.is_local(file):
            return super().tensor_specs(file)
        with _explained(self.name, file):
            header = HfApi().parse_safetensors_file_metadata(
                self.name, file, revision=self.revision
            )
        return {name: TensorSpec(t.dtype, tuple(t.shape)) for name, t in header.tensors.items()}


def locate_on_hub(model: str) -> HubLocation:
    repo, _, revision = model.partition("@")
    with _explained(model, "config.json"):
        snapshot = Path(hf_hub_download(repo, "config.json", revision=revision or None)).parent
        try:
            files = tuple(sorted(HfApi().list_repo_files(repo, revision=snapshot.name)))
        except errors.OfflineModeIsEnabled:
            files = list_files(snapshot)
    return HubLocation(repo, snapshot, files, revision=snapshot.name)


@contextmanager
def _explained(model: str, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client lets its HTTP library's errors through too
        # A refusal can arrive wrapped in "not found in the local cache".
        wrapped = isinstance(error.__cause__, errors.HfHubHTTPError)
        raise _explain(model, file, error.__cause__ or error if wrapped else error) from error


def _explain(model: str, file: str, error: BaseException) -> QconvertError:
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{model.partition('@')[0]}"
        return QconvertError(f"{model} is gated", f"accept its terms at {page}, then {_LOG_IN}")
    if isinstance(error, errors.RevisionNotFoundError):
        return QconvertError(f"{model}: no such revision", "give a branch, tag or commit after @")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return QconvertError(f"{model} has no {file}", "give a model in transformers' format")
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return QconvertError(
            f"{model} is not a folder here, nor a Hub model that you can read",
            f"check the spelling; if it is private or gated, {_LOG_IN}",
        )
    return QconvertError(
        f"could not fetch {file} of {model}: {first_line(error)}",
        "check the network and the disk; to use only what is cached, set HF_HUB_OFFLINE=1",
    )
