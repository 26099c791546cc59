"""The reference's results, kept in the cache: every checkpoint of one model needs the same."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar
from uuid import uuid4

import torch
import xxhash
from safetensors.torch import load, save
from torch import Tensor

from qconvert import cache
from qconvert.calibration.sample import MediaSample, Sample, context_of
from qconvert.checkpoint.digests import digest
from qconvert.checkpoint.tensors import as_bytes

T = TypeVar("T")


class ReferenceCache:
    """If it `is_shared`, it also keeps all in a temporary folder, however small the cache is."""

    def __init__(self, is_shared: bool) -> None:
        self.is_shared = is_shared
        if is_shared:
            self._folder = TemporaryDirectory(prefix="qconvert-")  # it goes with this object

    def read(self, key: str) -> bytes | None:
        if self.is_shared and self._path(key).exists():
            return self._path(key).read_bytes()
        return cache.read(key)

    def write(self, key: str, value: bytes) -> None:
        if self.is_shared:
            self._path(key).write_bytes(value)
        cache.write(key, value)

    def get(self, key: str, device: torch.device) -> list[Tensor] | None:
        if (stored := self.read(key)) is None:
            return None
        tensors = load(stored)
        return [tensors[str(at)].to(device, copy=True) for at in range(len(tensors))]

    def put(self, key: str, tensors: Sequence[Tensor]) -> None:
        if self.is_shared or sum(x.nbytes for x in tensors) < cache.most_bytes():
            own = {str(at): x.cpu().contiguous().clone() for at, x in enumerate(tensors)}
            self.write(key, save(own))

    def spill(self, value: T) -> Callable[[], T]:
        """A function that reads it back. It is a pickle, so it never goes to the lasting cache."""
        torch.save(value, path := self._path(uuid4().hex))
        return partial(torch.load, path, weights_only=False)

    def _path(self, name: str) -> Path:
        return Path(self._folder.name, name)


def sample_digest(sample: Sample) -> str:
    inputs = sample.inputs if isinstance(sample, MediaSample) else {}
    pixels = {k: (x.shape, xxhash.xxh3_128_hexdigest(as_bytes(x).data)) for k, x in inputs.items()}
    context = context_of(sample)
    return digest(sample, pixels, context) if context else digest(sample, pixels)
