"""Greedy replies to audio. The prompts differ in shape, so each is a job of its own."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from qconvert.calibration.sample import AudioSample, Sample
from qconvert.runtime.generation import run_generation
from qconvert.runtime.model import FixedNoise, Model


def with_replies(model: Model, samples: Sequence[Sample]) -> list[Sample]:
    """Each prompt with audio is followed by its row's reply, or else by this model's own."""
    prompts = [x for x in samples if isinstance(x, AudioSample)]
    lengths = [x.reply.length * (x.reply.given is None) for x in prompts]
    answered = map(AudioSample.answered, prompts, transcribe(model, prompts, lengths))
    return [next(answered) if isinstance(x, AudioSample) else x for x in samples]


def transcribe(
    model: Model,
    prompts: Sequence[AudioSample],
    lengths: Sequence[int],
    label: str = "Transcribing",
) -> list[list[int]]:
    """What the model chooses for the rest of each prompt, and so many tokens of its reply."""
    steps = [len(x.reply.choices) + length for x, length in zip(prompts, lengths, strict=True)]
    said: list[list[int]] = []
    for wave in model.waves(prompts):
        own = range(len(said), len(said) + len(wave))
        jobs = [partial(_say, model, prompts[at], steps[at]) for at in own]
        said += run_generation(model, jobs, max(steps[at] for at in own), label)[0]
    return said


def _say(model: Model, prompt: AudioSample, steps: int) -> list[int]:
    if not steps:
        return []
    ids, inputs = torch.tensor([prompt], device=model.device), model.inputs([prompt])
    network, reply = model.taking(inputs), prompt.reply
    # In place of the model's own, which would fill in whatever these leave unset.
    network.generation_config = GenerationConfig(do_sample=False, cache_implementation="dynamic")
    settings = {
        "max_new_tokens": steps,
        "eos_token_id": reply.stop or None,
        "pad_token_id": min(reply.stop, default=0),
        "use_cache": True,
    }
    if model.layout.blueprint.encoded:
        settings["decoder_start_token_id"] = prompt[0]
    else:
        inputs["attention_mask"] = torch.ones_like(ids)

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        if (at := tokens.shape[1] - len(prompt)) >= len(reply.choices):
            return logits
        allowed = torch.tensor([reply.choices[at]], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter(1, allowed, logits.gather(1, allowed))

    model.forget_positions()
    given = model.arguments(ids, inputs) | settings | {"logits_processor": [choose]}
    with FixedNoise():  # not Whisper's own `generate`, which builds and strips a prompt itself
        return GenerationMixin.generate(network, **given)[0, len(prompt) :].tolist()
