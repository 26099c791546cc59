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
from safetensors.torch import load, load_file, save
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
        if is_shared:
            self._folder = TemporaryDirectory(prefix="qconvert-")  # it goes with this object

    def close(self) -> None:
        if self.is_shared:
            self.is_shared = False
            self._folder.cleanup()

    def read(self, key: str) -> bytes | None:
        if self.is_shared and self._path(key).exists():
            return self._path(key).read_bytes()
        return cache.read(key)

    def write(self, key: str, value: bytes) -> None:
        self._share(key, value)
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
        torch.save(value, content := BytesIO())
        self._share(name := uuid4().hex, content.getvalue())
        return partial(torch.load, self._path(name), weights_only=False)

    def logits(self, final: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """`head(final)`. A CPU reads that back much faster than it computes it; a GPU does not."""
        if not (self.is_shared and final.is_cpu):
            return head(final)
        key = digest("logits", final.dtype, final.shape, _hashed(final))
        if self._path(key).exists():
            return load_file(self._path(key))["logits"].float()
        found = head(final)
        if self._logit_bytes < _MOST_LOGIT_BYTES:
            narrow = found.to(final.dtype)
            content = save({"logits": (narrow if narrow.equal(found) else found).contiguous()})
            self._logit_bytes += len(content)
            self._share(key, content)
        return found

    def _share(self, name: str, content: bytes) -> None:
        try:
            if self.is_shared:
                self._path(name).write_bytes(content)
        except OSError as error:
            say(f"  The reference will be run again for each: {first_line(error)}; see TMPDIR")
            self.close()

    def _path(self, name: str) -> Path:
        return Path(self._folder.name, name)


def _hashed(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(as_bytes(tensor).data)


def sample_digest(sample: Sample) -> str:
    inputs = sample.inputs if isinstance(sample, MediaSample) else {}
    pixels = {k: (x.shape, _hashed(x)) for k, x in inputs.items()}
    context = context_of(sample)
    return digest(sample, pixels, context) if context else digest(sample, pixels)
