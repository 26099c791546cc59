"""transformers' model for a checkpoint, with real buffers and no parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, UntrustedCode, is_out_of_memory, load_failure
from qconvert.models.blueprint import Blueprint
from qconvert.models.derive.build import build, cause_of, is_the_configs_fault, read_config
from qconvert.models.lookup import find_blueprint


class Unbuildable(QconvertError):
    """transformers knows the family, and refuses this config of it."""

    def __init__(self, message: str, checkpoint: Checkpoint) -> None:
        super().__init__(message, "correct its config.json")
        self.root = checkpoint.location.root


def load_config(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.fetch_side_files()
    with _explained(checkpoint):
        return read_config(folder, _has_own_code(checkpoint))


def build_meta_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    config = load_config(checkpoint)
    with _explained(checkpoint):
        return build(config, dtype, _has_own_code(checkpoint))


def _has_own_code(checkpoint: Checkpoint) -> bool:
    """Never so without the user's consent."""
    found = find_blueprint(checkpoint)
    return isinstance(found, Blueprint) and found.has_own_code


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each family validates its config in its own way
        if is_out_of_memory(error):
            raise
        message = f"transformers cannot build {checkpoint.name}: {cause_of(error)}"
        hint = "check its config.json, and that the installed transformers knows its model_type"
        failure = load_failure(error, message, hint)
        is_refused = is_the_configs_fault(checkpoint.config, error)
        if is_refused and not isinstance(failure, UntrustedCode):
            raise Unbuildable(message, checkpoint) from error
        raise failure from error
