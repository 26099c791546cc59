"""A model that runs from its files: transformers' modules around our linears and attention."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from qconvert.calibration.sample import ImageSample, Sample
from qconvert.checkpoint.tensors import read_rows
from qconvert.findings import Finding
from qconvert.formats.weight import decode
from qconvert.kernels import plain
from qconvert.kernels.interface import LinearKernel
from qconvert.models.completeness import missing_tensor, wrong_shape
from qconvert.models.names import DECODER_PREFIXES, split_block_name, tower_root
from qconvert.runtime import attention
from qconvert.runtime.block import Block
from qconvert.runtime.experts import Visitor, replace_experts
from qconvert.runtime.linear import Observer, StreamedLinear, unload_linears
from qconvert.runtime.meta_model import build_meta_model, disk_names, held_type
from qconvert.runtime.scheduler import Call, pause
from qconvert.runtime.weights import Weights

T = TypeVar("T")

# Paused samples hold their activations. Past either limit they go through in several waves.
_CPU_WAVE_BYTES = 1 << 30
_WAVE_SHARE_OF_GPU = 0.25
_WAVE_SAMPLES = 256
_TENSORS_PER_PAUSED_SAMPLE = 3
_IMAGE_BYTES_PER_PIXEL_BYTE = 8  # a tower's activations, some of them kept for the decoder


@dataclass(frozen=True)
class Machine:
    """`room` scales what a GPU is asked to hold at once."""

    devices: tuple[torch.device, ...]
    kernel: LinearKernel = plain.linear
    trust_remote_code: bool = False
    room: float = 1.0


def batched(
    items: Sequence[T], size: Callable[[T], int], room: int, most: int = 0
) -> list[list[T]]:
    """In order, as many to a batch as fit `room`, but at least one and at most any `most`."""
    batches: list[list[T]] = []
    held = 0
    for item in items:
        held += size(item)
        if not batches or held > room or len(batches[-1]) == most:
            batches.append([])
            held = size(item)
        batches[-1].append(item)
    return batches


class _FinalStates(BaseModelOutputWithPast):
    """Each family's head passes on other fields of its base model's output."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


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
        self.device, self.room = machine.devices[0], machine.room
        self.network = build_meta_model(self.checkpoint, dtype, machine.trust_remote_code)
        self.text_config = self.network.config.get_text_config()
        self._weights = weights
        self._on_disk = disk_names(self.network, self.checkpoint.specs)
        replace_experts(self.network, self._on_disk)
        built = self.network.state_dict()
        self.unplaced = [disk for name, disk in self._on_disk.items() if name not in built]
        self.faults = list(self._compare_with_files())
        if self.faults:
            return
        self._replace_linears(machine.kernel, observe)
        self.blocks = self._make_blocks(machine.devices)
        self.decoder = [block for block in self.blocks if not block.in_tower]
        self.attention_taps = attention.install(self.network, self.decoder, weights, observe)
        self._load_rest()

    def inputs(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """What goes with the tokens of samples that are alike in shape: pixels, token types."""
        given = [sample.inputs for sample in samples if isinstance(sample, ImageSample)]
        joined = {key: torch.cat([x[key] for x in given]) for key in (given[0] if given else ())}
        return {
            key: value.to(self.device, self.dtype if value.is_floating_point() else value.dtype)
            for key, value in joined.items()
        }

    def job(self, sample: Sample) -> Callable[[], Tensor]:
        """Work for a scheduler. It gives the final hidden states `[tokens, hidden]`."""

        def work() -> Tensor:
            ids, inputs = torch.tensor([sample], device=self.device), self.inputs([sample])
            self.forget_positions()
            return self.network.base_model(input_ids=ids, use_cache=False, **inputs)[0][0]

        return work

    def run_block(self, calls: Sequence[Call]) -> Block:
        """Gives the calls their outputs, and returns the block at which they wait, still loaded."""
        block = self.blocks[calls[0].block]
        for call, output in zip(calls, block.run(calls), strict=True):
            call.output = output
        return block

    def forget_positions(self) -> None:
        """Qwen-VL keeps the last image's offset of positions, and would apply it to any text."""
        if hasattr(self.network.base_model, "rope_deltas"):
            self.network.base_model.rope_deltas = None

    def visit_experts(self, visitor: Visitor | None) -> None:
        for block in self.blocks:
            for experts in block.experts:
                experts.visitor = visitor

    def logits(self, final: Tensor) -> Tensor:
        """fp32 logits for a few rows of final hidden states, soft-capped or scaled as usual."""
        output = _FinalStates(last_hidden_state=final.unsqueeze(0))
        self.network.base_model.forward = lambda *args, **kwargs: output
        try:
            return self.network().logits[0].float()
        finally:
            del self.network.base_model.forward

    def unload_head(self) -> None:
        """It is as large as several blocks, and loads again when it is needed."""
        unload_linears(self.network.get_output_embeddings())

    def waves(
        self, samples: Sequence[Sample], room: int | None = None, most: int = _WAVE_SAMPLES
    ) -> list[list[Sample]]:
        """`samples` in order, in groups that can be paused together. `room` is for a CPU."""
        if self.device.type != "cpu":  # of all its memory, so that runs are alike
            room = int(torch.cuda.mem_get_info(self.device)[1] * _WAVE_SHARE_OF_GPU)
        room = int((room or _CPU_WAVE_BYTES) * self.room)
        return batched(samples, self._paused_bytes, room, most)

    def _paused_bytes(self, sample: Sample) -> int:
        config = self.text_config
        # A square mask is built for eager attention, and for samples longer than a window.
        window = getattr(config, "sliding_window", None) if self.network._supports_sdpa else 1
        mask = len(sample) if window and len(sample) >= window else 0
        # Waiting at the experts, a sample holds as much again.
        tensors = _TENSORS_PER_PAUSED_SAMPLE * (1 + any(block.experts for block in self.blocks))
        pixels = sample.inputs.values() if isinstance(sample, ImageSample) else ()
        images = _IMAGE_BYTES_PER_PIXEL_BYTE * sum(tensor.nbytes for tensor in pixels)
        return len(sample) * (config.hidden_size * tensors + mask) * self.dtype.itemsize + images

    def _stored_as(self, name: str) -> str | None:
        return self._on_disk.get(f"{name}_packed") or self._on_disk.get(name)

    def _compare_with_files(self) -> Iterator[Finding]:
        for name, parameter in self.network.named_parameters(remove_duplicate=False):
            stored = self._stored_as(name)
            if stored is None:
                yield missing_tensor(name, "the model cannot run without it")
                continue
            shape = self.checkpoint.specs[stored].shape
            shape = (*shape[:-1], shape[-1] * 2) if stored.endswith("_packed") else shape
            if shape != parameter.shape:
                yield wrong_shape(stored, shape, tuple(parameter.shape))

    def _replace_linears(self, kernel: LinearKernel, observe: Observer | None) -> None:
        for name, module in list(self.network.named_modules()):
            # torch's own attention, in SigLIP's pooling head, reads its projection's weight.
            is_plain = type(module).forward is nn.Linear.forward  # Phi-MoE's router is not
            if is_plain and not name.endswith("head.attention.out_proj"):
                disk_name = str(self._stored_as(f"{name}.weight")).rpartition(".")[0]
                linear = StreamedLinear(disk_name, module, self._weights, kernel, observe)
                self.network.set_submodule(name, linear)

    def _make_blocks(self, devices: Sequence[torch.device]) -> list[Block]:
        """In the order in which a sample meets them: a tower's come first."""
        stored = defaultdict(list)
        for key, disk in self._on_disk.items():
            if place := split_block_name(key):
                stored[f"{place.prefix}.{place.layer}"].append(disk)
        found = [
            (name, x)
            for name, x in self.network.named_modules()
            if name in stored
            if isinstance(x, GradientCheckpointingLayer) or name.startswith(DECODER_PREFIXES)
        ]
        found.sort(key=lambda item: tower_root(item[0]) is None)
        blocks = []
        for index, (name, module) in enumerate(found):
            device = devices[index * len(devices) // len(found)]
            nbytes = sum(self.checkpoint.specs[disk].nbytes for disk in stored[name])
            read_state = partial(self._read_state, f"{name}.", module.state_dict(), device)
            place = split_block_name(stored[name][0])
            disk_name = f"{place.prefix}.{place.layer}" if place else name
            blocks.append(Block(disk_name, module, device, nbytes, read_state))
            module.forward = partial(pause, index)
        self._block_prefixes = tuple(f"{name}." for name, _ in found)
        return blocks

    def _read_state(
        self, prefix: str, empty: dict[str, Tensor], device: torch.device
    ) -> dict[str, Tensor]:
        return {
            key: self._read(stored).to(device, held_type(stored, like.dtype))
            for key, like in empty.items()
            if (stored := self._stored_as(prefix + key))
        }

    def _read(self, stored: str) -> Tensor:
        """A router is no `nn.Linear` in transformers, though a checkpoint may quantize it."""
        module, _, suffix = stored.rpartition(".")
        if suffix in ("weight", "weight_packed") and (served := self._weights.linear(module)):
            return torch.cat([decode(share) for share in served.shares], dim=1)
        return self._weights.read(self.checkpoint, stored)

    def _load_rest(self) -> None:
        """What lies outside the blocks. Of the embeddings, only the rows in use are ever read."""
        embeddings = self.network.get_input_embeddings()
        name = next(key for key, module in self.network.named_modules() if module is embeddings)
        skipped = (f"{name}.", *self._block_prefixes)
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
