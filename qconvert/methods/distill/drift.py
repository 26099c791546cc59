"""How far the student's residual stream is from the original's, for each sample."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from qconvert.checkpoint.json_files import write_at_once
from qconvert.runtime.scheduler import Call


class Drift:
    """The difference is kept, not the state, since a model may change that between its blocks.

    It is saved in `folder` after the blocks that `end_shards`, so a resumed run gives equal bytes.
    """

    def __init__(self, folder: Path, end_shards: Collection[str]) -> None:
        self._folder, self._end_shards = folder, end_shards
        self._by_job: dict[int, Tensor] = {}
        self._reached = -1

    def before(self, calls: Sequence[Call]) -> list[Tensor]:
        """It starts from nothing, and so it does where the stream has another shape."""
        saved = self._saved(calls)
        if saved and max(saved) > self._reached:
            self._by_job = {int(job): x.clone() for job, x in load_file(saved[max(saved)]).items()}
        found = []
        for call in calls:
            own = self._by_job.pop(call.job, torch.empty(0))
            fits = own.shape == call.hidden.shape
            found.append(own.to(call.hidden) if fits else torch.zeros_like(call.hidden))
        return found

    def after(self, block: str, calls: Sequence[Call], drift: Sequence[Tensor]) -> None:
        self._by_job |= zip((call.job for call in calls), drift, strict=True)
        self._reached = calls[0].block
        if block in self._end_shards:
            tensors = {str(job): x.cpu().contiguous() for job, x in self._by_job.items()}
            write_at_once(self._path(self._reached, calls), save(tensors))
            # The shard that ends here is not on disk yet, so the one before stays.
            for stale in list(self._saved(calls).values())[:-1]:
                stale.unlink()

    def _path(self, block: int, calls: Sequence[Call]) -> Path:
        """A run with less memory takes fewer samples, to which another's jobs do not belong."""
        return self._folder / f"drift-{block}-of-{len(calls)}.safetensors"

    def _saved(self, calls: Sequence[Call]) -> dict[int, Path]:
        paths = {block: self._path(block, calls) for block in range(calls[0].block)}
        return {block: path for block, path in paths.items() if path.exists()}
