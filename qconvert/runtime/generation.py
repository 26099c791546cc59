"""Greedy generation: all prompts in one batch, so each token costs one pass over the weights."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteriaList

from qconvert.calibration.sample import Sample
from qconvert.progress import progress
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.memory import batch_bytes
from qconvert.runtime.model import Model
from qconvert.runtime.scheduler import schedule

T = TypeVar("T")

_RESIDENT_CPU_BYTES = 2 << 30
_RESIDENT_SHARE_OF_GPU = 0.7
_BATCH_CPU_BYTES = 2 << 30
_MOST_PROMPTS = 256
_PROMPT_BYTES_PER_CHANNEL = 64  # of the hidden size: an MLP holds some four wider tensors in fp32
_LOGIT_BYTES = 16  # a few copies in fp32


@dataclass(frozen=True)
class Replies:
    """Each reply stops before its end token. `non_finite` is where a NaN or infinity first was."""

    tokens: list[list[int]]
    non_finite: str | None


def generate(
    model: Model,
    prompts: Sequence[Sample],
    length: int,
    stop: Collection[int],
    label: str,
    is_done: Callable[[list[int]], bool] | None = None,
) -> Replies:
    """Prompts with images must all have them, and be of one length.

    A reply may also stop once `is_done` says so of its tokens.
    """
    inputs = model.inputs(prompts)
    if len(prompts) > 1 and "target_sizes" in inputs:  # its images lie side by side, not stacked
        alone = [generate(model, [prompt], length, stop, label, is_done) for prompt in prompts]
        non_finite_at = next((x.non_finite for x in alone if x.non_finite), None)
        return Replies([x.tokens[0] for x in alone], non_finite_at)
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor(
        [[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device
    )
    network = model.taking(inputs)
    # In place of the model's own, which would fill in whatever these leave unset.
    network.generation_config = GenerationConfig(
        max_new_tokens=length,
        do_sample=False,
        use_cache=True,
        eos_token_id=list(stop) or None,
        pad_token_id=min(stop, default=0),
        cache_implementation="dynamic",
    )
    non_finite: list[str] = []

    def watch_logits(_: Tensor, logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            non_finite.append(model.layout.head)
        return logits

    def have_ended(rows: Tensor, _: Tensor, **__: object) -> Tensor:
        assert is_done
        return torch.tensor(list(map(is_done, rows[:, width:].tolist())), device=rows.device)

    def cached() -> list[list[int]]:
        model.forget_positions()
        given = {"input_ids": ids, "attention_mask": mask, **inputs}
        given |= {"stopping_criteria": StoppingCriteriaList([have_ended])} if is_done else {}
        try:
            return network.generate(**given, logits_processor=[watch_logits])[:, width:].tolist()
        except AttributeError:  # a config may lack a key that only `generate` reads, as Omni's may
            if inputs:
                raise
            return uncached()

    def uncached() -> list[list[int]]:
        """Padded on the right, which no earlier token sees."""
        rows = [list(prompt) for prompt in prompts]
        for _ in range(length):
            padded = pad_sequence([torch.tensor(x) for x in rows], batch_first=True)
            logits = network(input_ids=padded.to(model.device), use_cache=False).logits
            for row, own in zip(rows, logits, strict=True):
                row.append(int(watch_logits(ids, own[len(row) - 1]).argmax()))
        return [row[-length:] for row in rows]

    # A model's own code is written for the cache of one release of transformers.
    job = uncached if model.layout.blueprint.has_own_code and not inputs else cached
    (rows,), in_blocks = run_generation(model, [job], length, label)
    replies = [list(takewhile(lambda token: token not in stop, row)) for row in rows]
    return Replies(replies, next(iter([*in_blocks, *non_finite]), None))


def prompts_at_once(model: Model, width: int, length: int) -> int:
    """How many prompts of `width` tokens, with replies of `length`, fit beside the weights.

    It depends on no scheme, so that every checkpoint of a model puts the same rows together.
    """
    layers = [model.layout.attention[x] for x in model.layout.attention_modules]
    cache = sum(2 * x.kv_heads * (x.key_size + x.value_size) for x in layers)
    heads = max((x.heads for x in layers), default=1)
    scores = 4 * width * (1 if model.network._supports_sdpa else 2 * heads)
    prompt = width * (_PROMPT_BYTES_PER_CHANNEL * model.layout.decoder.hidden + scores)
    each = (width + length) * cache + prompt + _LOGIT_BYTES * model.text_config.vocab_size
    room = batch_bytes(model.device, model.room, _BATCH_CPU_BYTES)
    return max(1, min(room // each, _MOST_PROMPTS))


def run_generation(
    model: Model, jobs: Sequence[Callable[[], T]], length: int, label: str
) -> tuple[list[T], list[str]]:
    """The results of jobs that generate `length` tokens, and the blocks that were not finite."""
    resident, non_finite = _blocks_that_fit(model), []
    for block in resident:
        block.keep_experts_loaded()
    with progress(label, length * len(model.decoder)) as advance, schedule(jobs) as passes:
        for calls in passes:
            block = model.run_block(calls)
            if not hidden_of(calls[0].output)[:, -1].isfinite().all():
                non_finite.append(block.name)
            if block not in resident:
                block.unload()
            advance(not block.in_tower)
    for block in resident:
        block.unload()
    model.unload_head()
    return passes.finish(), non_finite


def is_resident(model: Model) -> bool:
    """Whether all the decoder's blocks stay loaded while it generates."""
    return len(_blocks_that_fit(model)) == len(model.decoder)


def _blocks_that_fit(model: Model) -> set[Block]:
    """These stay loaded from token to token. The others are read again for each."""
    room = {device: model.room * _room(device) for device in {x.device for x in model.decoder}}
    resident = set()
    for block in model.decoder:
        room[block.device] -= block.nbytes
        if room[block.device] >= 0:
            resident.add(block)
    return resident


def _room(device: torch.device) -> int:
    if device.type == "cpu":
        return _RESIDENT_CPU_BYTES
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0] * _RESIDENT_SHARE_OF_GPU)
