"""A built model's tensors, read from the stored ones as `from_pretrained` would convert them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows
from qconvert.errors import QconvertError
from qconvert.formats.weight import decode
from qconvert.models.layout import Layout
from qconvert.runtime.weights import Weights

_PIECE_BYTES = 1 << 24

_reading = threading.Lock()


class Loader:
    """Its methods take transformers' names. `network` must still be as it was built."""

    def __init__(self, network: Any, layout: Layout, weights: Weights) -> None:
        self._network, self._layout, self._weights = network, layout, weights
        self._rules: list[Any] = get_model_conversion_mapping(network)

    def sources(self, name: str) -> list[str]:
        """The stored tensors that fill it. A stored copy of a tied weight wins, as in vLLM."""
        stored, original = self._layout.stored, self._layout.blueprint.tied.get(name, name)
        return stored.get(name) or stored.get(original) or self._copies.get(original, [])

    @cached_property
    def _copies(self) -> dict[str, list[str]]:
        stored, tied = self._layout.stored, self._layout.blueprint.tied
        return {original: stored[copy] for copy, original in tied.items() if copy in stored}

    def is_converted(self, name: str) -> bool:
        place = self._layout.naming.place(self.sources(name)[0])
        return place is not None and place.rule is not None

    def read(self, name: str, read_stored: Callable[[str], Tensor] | None = None) -> Tensor:
        read_stored, sources = read_stored or self._read_stored, self.sources(name)
        if not self.is_converted(name):
            return read_stored(sources[0])
        places = [place for x in sources if (place := self._layout.naming.place(x))]
        rule, targets = self._rules[places[0].rule or 0], places[0].targets
        tensors: Any = defaultdict(list)
        for source, place in zip(sources, places, strict=True):
            tensors[rule.source_patterns[place.branch]].append(read_stored(source))
        patterns = {
            "source_patterns": rule.source_patterns,
            "target_patterns": rule.target_patterns,
        }
        model = {"full_layer_name": targets[0], "model": self, "config": self._network.config}
        for operation in rule.operations:
            tensors = operation.convert(tensors, **patterns, **model)
        return list(tensors.values())[targets.index(name) if name in targets else 0]

    def get_parameter(self, name: str) -> Tensor:
        """transformers' conversions ask a model for its shapes so."""
        return torch.empty(self._layout.blueprint.tensors[name], device="meta")

    def rows(self, name: str, rows: Tensor | None) -> Tensor:
        """Of a table of embeddings, which may be stored in several parts, one below the other."""
        checkpoint, sources = self._weights.checkpoint, self.sources(name)
        if rows is None:
            return self.read(name)
        parts, start = [], 0
        for source in sources:  # the rows are in order
            stop = start + checkpoint.specs[source].shape[0]
            own = rows if len(sources) == 1 else rows[(rows >= start) & (rows < stop)]
            parts += [read_rows(checkpoint, source, own - start)] if len(own) else []
            start = stop
        return torch.cat(parts)

    def state(
        self, prefix: str, empty: Mapping[str, Tensor], device: torch.device
    ) -> dict[str, Tensor]:
        """A tensor that a model can do without, and that is not stored, is all zeros."""
        return {
            key: self.read(name).to(device, held_type(name, like.dtype))
            if self.sources(name := prefix + key)
            else torch.zeros_like(like, device=device)
            for key, like in empty.items()
            if like.is_meta or self.sources(prefix + key)
        }

    def _read_stored(self, stored: str) -> Tensor:
        """A router is no `nn.Linear` in transformers, though a checkpoint may quantize it."""
        module, _, suffix = stored.rpartition(".")
        if suffix in ("weight", "weight_packed") and (served := self._weights.linear(module)):
            return torch.cat([decode(share) for share in served.shares], dim=1)
        return self._weights.fold(stored, self._weights.read(self._weights.checkpoint, stored))


def held_type(name: str, usual: torch.dtype) -> torch.dtype:
    """A router's correction and linear attention's decay are served in fp32."""
    return torch.float32 if name.endswith(("correction_bias", "A_log")) else usual


def read_ahead(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Brings them into the system's file cache, while the caller computes.

    While an earlier call is still at work, the disk is busy enough.
    """
    files = checkpoint.unmerged
    stored = dict.fromkeys(checkpoint.stacked_name(x) or checkpoint.name_before(x) for x in names)

    def read() -> None:
        try:
            with suppress(QconvertError, OSError):  # the real reader reports it
                for name in filter(files.specs.__contains__, stored):
                    for start in range(0, files.specs[name].nbytes, _PIECE_BYTES):
                        files.read(name, start, _PIECE_BYTES)
        finally:
            _reading.release()

    if _reading.acquire(blocking=False):
        threading.Thread(target=read, daemon=True).start()
