"""A model that runs from its files: transformers' modules around our linears and attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from qconvert.checkpoint.tensors import read_rows
from qconvert.findings import Finding
from qconvert.kernels import plain
from qconvert.kernels.interface import LinearKernel
from qconvert.layout.completeness import missing_tensor, wrong_shape
from qconvert.layout.model import LAYERS
from qconvert.runtime import attention
from qconvert.runtime.block import Block
from qconvert.runtime.linear import Observer, StreamedLinear
from qconvert.runtime.names import disk_names
from qconvert.runtime.skeleton import build_skeleton
from qconvert.runtime.walk import pause
from qconvert.runtime.weights import Weights

# Paused samples hold their activations. Past either limit they go through in several waves.
_CPU_WAVE_BYTES = 1 << 30
_WAVE_SHARE_OF_GPU = 0.25
_WAVE_SAMPLES = 256
_TENSORS_PER_PAUSED_SAMPLE = 3


@dataclass(frozen=True)
class Machine:
    devices: tuple[torch.device, ...]
    kernel: LinearKernel = plain.linear
    trust_remote_code: bool = False


class Model:
    """Use it only if `faults` is empty: they are the tensors that are missing or misshapen.

    `unplaced` are the stored tensors that the unquantized model has no place for.
    """

    def __init__(
        self,
        weights: Weights,
        dtype: torch.dtype,
        machine: Machine,
        observe: Observer | None = None,
    ) -> None:
        self.checkpoint = weights.checkpoint
        self.dtype = dtype
        self.device = machine.devices[0]
        self.network = build_skeleton(self.checkpoint, dtype, machine.trust_remote_code)
        self._weights = weights
        self._on_disk = disk_names(self.network, self.checkpoint.specs)
        built = self.network.state_dict()
        self.unplaced = [disk for name, disk in self._on_disk.items() if name not in built]
        self.faults = list(self._compare_with_files())
        if self.faults:
            return
        self._replace_linears(machine.kernel, observe)
        self.attention_taps = attention.install(self.network, weights, observe)
        self.blocks = self._make_blocks(machine.devices)
        self._load_rest()

    def job(self, sample: Sequence[int]) -> Callable[[], Tensor]:
        """Work for a walk. It gives the final hidden states `[tokens, hidden]`."""
        ids = torch.tensor([sample], device=self.device)
        return lambda: self.network.base_model(input_ids=ids, use_cache=False)[0][0]

    @torch.no_grad()
    def logits(self, final: Tensor) -> Tensor:
        """fp32 logits for a few rows of final hidden states, soft-capped or scaled as usual."""
        output = BaseModelOutputWithPast(last_hidden_state=final.unsqueeze(0))
        self.network.base_model.forward = lambda *args, **kwargs: output
        try:
            return self.network().logits[0].float()
        finally:
            del self.network.base_model.forward

    def waves(self, samples: Sequence[list[int]]) -> list[list[list[int]]]:
        """`samples` in order, in groups that can be paused together."""
        config = self.network.config
        per_token = config.hidden_size * self.dtype.itemsize * _TENSORS_PER_PAUSED_SAMPLE
        # A square mask is built for eager attention, and for samples longer than a window.
        window = getattr(config, "sliding_window", None) if self.network._supports_sdpa else 1
        room = _CPU_WAVE_BYTES
        if self.device.type != "cpu":
            room = int(torch.cuda.mem_get_info(self.device)[0] * _WAVE_SHARE_OF_GPU)
        waves: list[list[list[int]]] = []
        held = 0
        for sample in samples:
            mask = len(sample) * self.dtype.itemsize if window and len(sample) >= window else 0
            size = len(sample) * (per_token + mask)
            if not waves or held + size > room or len(waves[-1]) == _WAVE_SAMPLES:
                waves.append([])
                held = 0
            waves[-1].append(sample)
            held += size
        return waves

    def _compare_with_files(self) -> Iterator[Finding]:
        for name, parameter in self.network.named_parameters(remove_duplicate=False):
            packed = self._on_disk.get(f"{name}_packed")
            stored = packed or self._on_disk.get(name)
            if stored is None:
                yield missing_tensor(name, "the model cannot run without it")
                continue
            shape = self.checkpoint.specs[stored].shape
            shape = (*shape[:-1], shape[-1] * 2) if packed else shape
            if shape != parameter.shape:
                yield wrong_shape(stored, shape, tuple(parameter.shape))

    def _replace_linears(self, kernel: LinearKernel, observe: Observer | None) -> None:
        for name, module in list(self.network.named_modules()):
            if isinstance(module, nn.Linear):
                stored = (
                    self._on_disk.get(f"{name}.weight_packed") or self._on_disk[f"{name}.weight"]
                )
                disk_name = stored.rpartition(".")[0]
                linear = StreamedLinear(disk_name, module, self._weights, kernel, observe)
                self.network.set_submodule(name, linear)

    def _make_blocks(self, devices: Sequence[torch.device]) -> list[Block]:
        found = [
            (name, module)
            for name, module in self.network.named_modules()
            if isinstance(module, GradientCheckpointingLayer) or name.rpartition(".")[0] == LAYERS
        ]
        blocks = []
        for index, (name, module) in enumerate(found):
            device = devices[index * len(devices) // len(found)]
            stored = [disk for key, disk in self._on_disk.items() if key.startswith(f"{name}.")]
            nbytes = sum(self.checkpoint.specs[disk].nbytes for disk in stored)
            read_state = partial(self._read_state, f"{name}.", module.state_dict(), device)
            blocks.append(Block(name, module, device, nbytes, read_state))
            module.forward = partial(pause, index)
        return blocks

    def _read_state(
        self, prefix: str, empty: dict[str, Tensor], device: torch.device
    ) -> dict[str, Tensor]:
        return {
            key: self._weights.read(self.checkpoint, stored).to(device, like.dtype)
            for key, like in empty.items()
            if (stored := self._on_disk.get(prefix + key))
        }

    def _load_rest(self) -> None:
        """What lies outside the blocks. Of the embeddings, only the rows in use are ever read."""
        embeddings = self.network.get_input_embeddings()
        name = next(key for key, module in self.network.named_modules() if module is embeddings)
        skipped = (f"{name}.", *(f"{block.name}." for block in self.blocks))
        empty = {k: v for k, v in self.network.state_dict().items() if not k.startswith(skipped)}
        state = self._read_state("", empty, self.device)
        self.network.load_state_dict(state, strict=False, assign=True)
        for key, buffer in list(self.network.named_buffers()):
            owner, _, leaf = key.rpartition(".")
            setattr(self.network.get_submodule(owner), leaf, buffer.to(self.device))

        def load_rows(module: Any, args: tuple[Tensor]) -> tuple[Tensor]:
            ids, positions = args[0].unique(return_inverse=True)
            rows = read_rows(self.checkpoint, self._on_disk[f"{name}.weight"], ids)
            module.weight = nn.Parameter(rows.to(self.device, self.dtype), requires_grad=False)
            return (positions,)

        embeddings.padding_idx = None
        embeddings.register_forward_pre_hook(load_rows)
        load_rows(embeddings, (torch.zeros(1, dtype=torch.long),))  # `generate` asks for its device
