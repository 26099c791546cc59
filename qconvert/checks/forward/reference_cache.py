"""The reference's results, kept in the cache: every checkpoint of one model needs the same."""

from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar
from uuid import uuid4

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor

from qconvert import cache
from qconvert.calibration.sample import MediaSample, Sample, context_of
from qconvert.checkpoint.digests import digest
from qconvert.checkpoint.tensors import as_bytes
from qconvert.errors import first_line
from qconvert.progress import say

T = TypeVar("T")

_MOST_LOGIT_BYTES = 1 << 30  # 4,000 tokens of a large vocabulary


class ReferenceCache:
    """If it `is_shared`, it also keeps all in a temporary folder, however small the cache is.

    That only saves time, so a full disk ends the sharing, and not the run.
    """

    def __init__(self, is_shared: bool) -> None:
        self.is_shared, self._logit_bytes = is_shared, 0
        # At the latest, it goes with this object.
        self._folder = TemporaryDirectory(prefix="qconvert-") if is_shared else None

    def close(self) -> None:
        self.is_shared = False
        if self._folder:
            self._folder.cleanup()

    def read(self, key: str) -> bytes | None:
        if self.is_shared and self._path(key).exists():
            return self._path(key).read_bytes()
        return cache.read(key)

    def write(self, key: str, value: bytes) -> None:
        self._share(key, lambda path: path.write_bytes(value))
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
        """A function that reads it back, as long as this `is_shared`.

        It is a pickle, so it never goes to the lasting cache.
        """
        torch.save(value, content := BytesIO())  # to a file, a full disk would be no OSError
        self._share(name := uuid4().hex, lambda path: path.write_bytes(content.getbuffer()))
        return partial(torch.load, self._path(name), weights_only=False)

    def logits(self, final: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """`head(final)`. A CPU reads that back much faster than it computes it; a GPU does not."""
        if not (self.is_shared and final.is_cpu):
            return head(final)
        key = digest("logits", final.dtype, final.shape, _hashed(final))
        if self._path(key).exists():
            return load_file(self._path(key))["logits"]
        found = head(final)
        if self._logit_bytes < _MOST_LOGIT_BYTES:
            self._logit_bytes += found.nbytes
            self._share(key, partial(save_file, {"logits": found.contiguous()}))
        return found

    def _share(self, name: str, write: Callable[[Path], object]) -> None:
        try:
            if self.is_shared:
                write(self._path(name))
        except (OSError, SafetensorError) as error:
            say(f"  The reference will be run again for each: {first_line(error)}; see TMPDIR")
            self.is_shared = False  # the files stay, since the run at hand may be reading them

    def _path(self, name: str) -> Path:
        assert self._folder
        return Path(self._folder.name, name)


def _hashed(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(as_bytes(tensor).data)


def sample_digest(sample: Sample) -> str:
    inputs = sample.inputs if isinstance(sample, MediaSample) else {}
    pixels = {k: (x.shape, _hashed(x)) for k, x in inputs.items()}
    context = context_of(sample)
    return digest(sample, pixels, context) if context else digest(sample, pixels)
