"""A model that runs from its files: transformers' modules around our linears and attention."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qconvert.calibration.sample import AudioSample, ImageSample, MediaSample, PairSample, Sample
from qconvert.errors import QconvertError
from qconvert.kernels import plain
from qconvert.kernels.interface import LinearKernel
from qconvert.models.derive.build import HiddenStates
from qconvert.models.names import block_of
from qconvert.runtime import attention
from qconvert.runtime.block import Block
from qconvert.runtime.experts import Visitor
from qconvert.runtime.linear import Observer, StreamedLinear, linears_in, unload_linears
from qconvert.runtime.loading import Loader, read_ahead
from qconvert.runtime.memory import batch_bytes, batched
from qconvert.runtime.meta_model import build_meta_model
from qconvert.runtime.pooling import Pooler
from qconvert.runtime.scheduler import Call
from qconvert.runtime.spread.workers import Workers
from qconvert.runtime.streaming import parts_and_gates, stream_embeddings, stream_linears
from qconvert.runtime.weights import Weights
from qconvert.servers.vllm.loader import read_layout

# Paused samples hold their activations. Past either limit they go through in several waves.
_CPU_WAVE_BYTES = 1 << 30
_WAVE_SAMPLES = 256
_TENSORS_PER_PAUSED_SAMPLE = 3
_IMAGE_BYTES_PER_PIXEL_BYTE = 8  # a tower's activations, some of them kept for the decoder
_ENCODED_NOISE = 64  # positions


@dataclass(frozen=True)
class Machine:
    """`room` scales what a GPU is asked to hold at once. `devices` are this process's."""

    devices: tuple[torch.device, ...]
    kernel: LinearKernel = plain.linear
    trust_remote_code: bool = False
    room: float = 1.0
    workers: Workers | None = None


class FixedNoise(TorchFunctionMode):
    """Some audio towers add noise to their output. In this job it is the same at each run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.randn, torch.randn_like):
            return func(*args, **kwargs or {})
        like = (torch.empty if func is torch.randn else torch.empty_like)(*args, **kwargs or {})
        return _noise(*like.shape).to(like)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class _Final(BaseException):
    """Ends a job's forward pass with the final hidden states, before the head."""


_job_stops = ContextVar("job_stops", default=False)


def _stop_a_job(module: nn.Module, given: Any, output: Any) -> None:
    if _job_stops.get():
        raise _Final(output[0][0])


class Model:
    """The checkpoint must be complete, and its experts split."""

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
        self.layout = layout = read_layout(self.checkpoint)
        if why := layout.blueprint.why_guessed:
            raise QconvertError(
                f"{self.checkpoint.name} cannot be run: {why}", layout.blueprint.remedy
            )
        self.network = network = build_meta_model(self.checkpoint, dtype)
        self.text_config = network.config.get_text_config()
        names = layout.blueprint.modules
        self.entry, self._body, self._head_owner = map(network.get_submodule, names[2:])
        self._body.register_forward_hook(_stop_a_job)
        self._loader = Loader(network, layout, weights)
        make = partial(StreamedLinear, weights=weights, kernel=machine.kernel, observe=observe)
        stream_linears(network, layout, self._loader, make, machine.room)
        for linear in linears_in(network):
            linear.device = self.device
        built = [
            x for x in layout.blueprint.blocks if layout.blueprint.blocks[x][0].modality != "text"
        ]
        built += [x for x in layout.blueprint.blocks if x not in built]
        devices = {
            x: machine.devices[at * len(machine.devices) // len(built)]
            for at, x in enumerate(built)
        }
        stream_embeddings(network, self._loader, lambda x: devices.get(block_of(x), self.device))
        self.blocks = self._make_blocks(devices)
        self.decoder = [block for block in self.blocks if not block.in_tower]
        self.attention_taps = attention.install(network, layout, weights, observe)
        location = self.checkpoint.location
        self.pooler = None if layout.generates else Pooler(network, layout.blueprint, location)
        self._load_rest()

    def inputs(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """What goes with the tokens of samples that are alike in shape: pixels, audio features."""
        given = [sample.inputs for sample in samples if isinstance(sample, MediaSample)]
        joined = {key: torch.cat([x[key] for x in given]) for key in (given[0] if given else ())}
        asked = inspect.signature(self.network.forward).parameters
        if given and "mm_token_type_ids" in asked:  # some processors give it only on request
            kinds = [x.is_image for x in samples if isinstance(x, ImageSample)]
            joined.setdefault("mm_token_type_ids", torch.tensor(kinds).long())
        return {
            key: value.to(self.device, self.dtype if value.is_floating_point() else value.dtype)
            for key, value in joined.items()
        }

    def arguments(self, ids: Tensor, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """Without audio, an encoder-decoder attends to noise in place of its encoder's output."""
        if not (width := self.layout.blueprint.encoded):
            return {"input_ids": ids, **inputs}
        if inputs:
            return {"decoder_input_ids": ids, **inputs}
        noise = _noise(1, _ENCODED_NOISE, width).to(self.device, self.dtype)
        return {"decoder_input_ids": ids, "encoder_outputs": HiddenStates(last_hidden_state=noise)}

    def job(self, sample: Sample) -> Callable[[], Tensor]:
        """Work for a scheduler. It gives the final hidden states `[tokens, hidden]`.

        For a pooling model, it gives the rows of `Pooler`.
        """

        def work() -> Tensor:
            ids, inputs = torch.tensor([sample], device=self.device), self.inputs([sample])
            self.forget_positions()
            if self.pooler:
                if isinstance(sample, PairSample) and sample.types and self._has_token_types:
                    inputs["token_type_ids"] = torch.tensor([sample.types], device=self.device)
                return self.pooler(self.taking(inputs), input_ids=ids, **inputs)
            _job_stops.set(True)
            try:
                with FixedNoise() if isinstance(sample, AudioSample) else nullcontext():
                    self.taking(inputs)(**self.arguments(ids, inputs), use_cache=False)
            except _Final as final:
                return final.args[0]
            finally:
                _job_stops.set(False)
            raise AssertionError("the model never called its body")

        return work

    @property
    def _has_token_types(self) -> bool:
        return getattr(self.text_config, "type_vocab_size", 0) > 1

    def taking(self, inputs: Mapping[str, Tensor]) -> Any:
        """The part of the model to call. One that insists on an image has another for text."""
        takes_images = any("pixel" in x for x in inspect.signature(self.entry.forward).parameters)
        is_text = inputs.keys() <= {"token_type_ids"}
        return self.entry if takes_images or is_text else self.network

    def run_block(self, calls: Sequence[Call]) -> Block:
        """Gives the calls their outputs, and returns the block at which they wait, still loaded."""
        block = self.blocks[calls[0].block]
        self.read_ahead(calls[0].block + 1)
        for call, output in zip(calls, block.run(calls), strict=True):
            call.output = output
        return block

    def read_ahead(self, index: int) -> None:
        """A block's files, if there is such a block. A CPU has no time to spare for that."""
        if 0 <= index < len(self.blocks) and self.device.type != "cpu":
            block = self.blocks[index]
            if not block.is_loaded:
                read_ahead(self.checkpoint, self._tensors_of[block.name])

    def forget_positions(self) -> None:
        """Qwen-VL keeps the last image's offset of positions, and would apply it to any text."""
        if hasattr(self._body, "rope_deltas"):
            self._body.rope_deltas = None

    def visit_experts(self, visitor: Visitor | None) -> None:
        for block in self.blocks:
            for experts in block.experts:
                experts.visitor = visitor

    def logits(self, final: Tensor) -> Tensor:
        """fp32 logits for a few rows of final hidden states, soft-capped or scaled as usual."""
        return self.head_output(final).float()

    def head_output(self, final: Tensor) -> Tensor:
        """The same, in the type that the model gives them."""
        output = HiddenStates(last_hidden_state=final.unsqueeze(0).to(self.dtype))
        self._body.forward = lambda *args, **kwargs: output
        try:
            ids = torch.zeros((1, len(final)), dtype=torch.long, device=self.device)
            return self._head_owner(**self.arguments(ids, {})).logits[0]
        finally:
            del self._body.forward

    def unload_head(self) -> None:
        """It is as large as several blocks, and loads again when it is needed."""
        if head := self.layout.blueprint.modules.head:
            unload_linears(self.network.get_submodule(head))

    def waves(
        self,
        samples: Sequence[Sample],
        room: int | None = None,
        most: int = _WAVE_SAMPLES,
        share: float = 1,
    ) -> list[list[Sample]]:
        """`samples` in order, in groups that can be paused together. `room` is for a CPU."""
        room = batch_bytes(self.device, self.room * share, room or _CPU_WAVE_BYTES)
        return batched(samples, self._paused_bytes, room, most)

    def _paused_bytes(self, sample: Sample) -> int:
        # A square mask is built for eager attention, and for samples longer than a window.
        window = (
            self.layout.decoder.settings.get("sliding_window") if self.network._supports_sdpa else 1
        )
        mask = len(sample) if window and len(sample) >= window else 0
        # Waiting at the experts, a sample holds as much again.
        tensors = _TENSORS_PER_PAUSED_SAMPLE * (1 + any(block.experts for block in self.blocks))
        pixels = sample.inputs.values() if isinstance(sample, MediaSample) else ()
        images = _IMAGE_BYTES_PER_PIXEL_BYTE * sum(tensor.nbytes for tensor in pixels)
        return (
            len(sample) * (self.layout.decoder.hidden * tensors + mask) * self.dtype.itemsize
            + images
        )

    def _make_blocks(self, devices: Mapping[str, torch.device]) -> list[Block]:
        """In the order in which a sample meets them: a tower's come first."""
        specs, self._tensors_of = self.checkpoint.specs, defaultdict[str, list[str]](list)
        for name in specs:
            self._tensors_of[block_of(name)].append(name)
        blocks = []
        for index, (built, device) in enumerate(devices.items()):
            name, module = self.layout.block_name(built), self.network.get_submodule(built)
            read_state = partial(self._loader.state, f"{built}.", module.state_dict(), device)
            in_tower = self.layout.blueprint.blocks[built][0].modality != "text"
            inside = parts_and_gates(self.layout, built, module)
            size = sum(specs[x].nbytes for x in self._tensors_of[name])
            blocks.append(Block(name, module, device, size, read_state, in_tower, *inside))
            blocks[-1].pause_at(index)
        return blocks

    def _load_rest(self) -> None:
        """What lies outside the blocks."""
        blocks = self.layout.blueprint.blocks
        empty = {k: v for k, v in self.network.state_dict().items() if block_of(k) not in blocks}
        state = self._loader.state("", empty, self.device)
        self.network.load_state_dict(state, strict=False, assign=True)
        for key, buffer in list(self.network.named_buffers()):
            if not buffer.is_meta:
                owner, _, leaf = key.rpartition(".")
                setattr(self.network.get_submodule(owner), leaf, buffer.to(self.device))
