"""The reference's results, kept in the cache: every checkpoint of one model needs the same."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
import xxhash
from safetensors.torch import load, save
from torch import Tensor

from qconvert import cache
from qconvert.calibration.sample import ImageSample, Sample, context_of
from qconvert.checkpoint.digests import content, digest
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import as_bytes
from qconvert.kernels.devices import device_name
from qconvert.runtime.model import Machine, Model
from qconvert.version import versions


class ReferenceCache:
    """A result belongs to the reference's content, the arithmetic, and the very tokens."""

    def __init__(self, reference: Checkpoint, machine: Machine) -> None:
        self._reference, self._machine = reference, machine

    @cached_property
    def _source(self) -> str:
        hardware = [device_name(device) for device in self._machine.devices]
        code = versions(), self._machine.trust_remote_code
        return digest(content(self._reference), hardware, code) if cache.most_bytes() else ""

    def key(self, model: Model, samples: Sequence[Sample], *what: object) -> str:
        return digest(self._source, model.dtype, list(map(sample_digest, samples)), what)

    def get(self, key: str, device: torch.device) -> list[Tensor] | None:
        if (stored := cache.read(key)) is None:
            return None
        tensors = load(stored)
        return [tensors[str(at)].to(device, copy=True) for at in range(len(tensors))]

    def put(self, key: str, tensors: Sequence[Tensor]) -> None:
        if sum(x.nbytes for x in tensors) < cache.most_bytes():
            own = {str(at): x.cpu().contiguous().clone() for at, x in enumerate(tensors)}
            cache.write(key, save(own))

    def remember(
        self, key: str, device: torch.device, compute: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        if (found := self.get(key, device)) is None:
            self.put(key, found := compute())
        return found


def sample_digest(sample: Sample) -> str:
    inputs = sample.inputs if isinstance(sample, ImageSample) else {}
    pixels = {k: (x.shape, xxhash.xxh3_128_hexdigest(as_bytes(x).data)) for k, x in inputs.items()}
    context = context_of(sample)
    return digest(sample, pixels, context) if context else digest(sample, pixels)
