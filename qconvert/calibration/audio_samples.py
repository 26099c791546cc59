"""Rows with audio as samples, through the model's own processor."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from qconvert.calibration.chat import render
from qconvert.calibration.data.rows import Row
from qconvert.calibration.image_samples import COPY_IT, Processor, feature_extractor
from qconvert.calibration.limits import CHARACTERS_PER_TOKEN, context_length
from qconvert.calibration.sample import AudioSample, Reply
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.loader_files import settings_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, failing_as
from qconvert.models.lookup import any_naming

_LONGEST_SECONDS = 30  # Whisper's window, to which most other encoders keep too
_TOKENS_PER_SECOND = 10  # fast speech, in a script that takes many tokens


def audio_samples(
    row: Row, processor: Processor, checkpoint: Checkpoint, seq_len: int, count: int
) -> Iterator[tuple[AudioSample, bool]]:
    """The prompts of a row, and whether each left audio unheard. The runtime adds the replies.

    A long recording to transcribe gives up to `count`. Its transcript fits none of those pieces.
    """
    if row.images:
        message = f"{row.origin} holds both images and audio"
        raise QconvertError(message, "give them in separate rows, or choose with --columns")
    extractor = feature_extractor(processor)
    rate = getattr(extractor, "sampling_rate", 16_000)
    seconds = min(getattr(extractor, "chunk_length", None) or _LONGEST_SECONDS, _LONGEST_SECONDS)
    *asked, last = row.messages
    said = last["content"] if last["role"] == "assistant" else None
    prompt = row if said is None else replace(row, messages=tuple(asked))
    is_encoded = any_naming(checkpoint).blueprint.encoded > 0

    def sample(audio: list[Any], text: str | None) -> AudioSample:
        message = f"the processor of {checkpoint.name} refuses {row.sounds[0].name}"
        hint = f"keep audio in the user's messages; if every row fails, {COPY_IT}"
        with failing_as(message, hint, Exception):  # each family checks in its own way
            inputs = _process(prompt, audio, rate, processor, checkpoint, is_encoded)
        length = _TOKENS_PER_SECOND * sum(map(len, audio)) // rate
        return _sample(row, inputs, text, processor, checkpoint, seq_len, length)

    if not (row.is_transcription or is_encoded):
        firsts = [next(sound.pieces(rate, seconds)) for sound in row.sounds]
        yield sample([x for x, _ in firsts], said), any(has_more for _, has_more in firsts)
        return
    for sound in row.sounds:
        for at, (piece, has_more) in enumerate(islice(sound.pieces(rate, seconds), count)):
            is_whole = row.is_transcription and not (at or has_more)
            yield sample([piece], said if is_whole else None), has_more and at == count - 1


def _process(
    row: Row,
    audio: list[Any],
    rate: int,
    processor: Processor,
    checkpoint: Checkpoint,
    is_encoded: bool,
) -> dict[str, Any]:
    """With the tokens of the prompt, if the processor makes one, as `input_ids`."""
    request = getattr(processor, "apply_transcription_request", None)
    needs_template = request and "model_id" not in inspect.signature(request).parameters
    has_request = request and (processor.chat_template or not needs_template)
    if request and has_request and (is_encoded or row.is_transcription):
        known = {"model_id": checkpoint.name, "sampling_rate": rate, "format": ["wav"]}
        inputs = dict(request(audio, return_tensors="pt", **_asked_by(request, row, known)))
    elif is_encoded:
        asked = _asked_by(processor.__call__, row, {})
        inputs = dict(processor(audio=audio, sampling_rate=rate, return_tensors="pt", **asked))
    else:
        owner = processor if processor.chat_template else processor.tokenizer
        text, special, _ = render(row, owner, True, getattr(processor, "audio_token", ""))
        settings = {"sampling_rate": rate, "add_special_tokens": special, "return_tensors": "pt"}
        inputs = dict(processor(text=[text], audio=audio, **settings))
    if "decoder_input_ids" in inputs:
        inputs["input_ids"] = inputs.pop("decoder_input_ids")
    if not is_encoded:  # there it is the encoder's
        inputs.pop("attention_mask", None)
    return {key: value for key, value in inputs.items() if hasattr(value, "is_floating_point")}


def _asked_by(function: Callable[..., Any], row: Row, known: dict[str, Any]) -> dict[str, Any]:
    """A model that must be told the language is told the row's, or else English."""
    parameters = inspect.signature(function).parameters
    given = {key: value for key, value in known.items() if key in parameters}
    language = next((x for key, x in parameters.items() if key.endswith("language")), None)
    if language and language.default is not None:
        given[language.name] = row.sounds[0].language or "en"
    return given


def _sample(
    row: Row,
    inputs: dict[str, Any],
    text: str | None,
    processor: Processor,
    checkpoint: Checkpoint,
    seq_len: int,
    length: int,
) -> AudioSample:
    tokenizer = processor.tokenizer
    settings = checkpoint.config | settings_of(checkpoint.location, "generation_config.json")
    choices: list[list[int]] = []
    if "input_ids" in inputs:
        ids = inputs.pop("input_ids")[0].tolist()
    else:
        ids, choices = _start(settings, tokenizer)
    if (room := context_length(checkpoint) - len(ids) - len(choices)) < 1:
        raise QconvertError(
            f"the row with {row.sounds[0].name} needs {len(ids)} tokens, but {checkpoint.name} "
            f"takes only {context_length(checkpoint)}",
            "give that row fewer or shorter recordings, or less text before them",
        )
    ends = settings.get("eos_token_id")
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    stop, room = [x for x in ends if isinstance(x, int)], min(room, seq_len)
    given = None
    if text is not None:
        # Whisper writes a space before its first word, and the others' tokenizers add their own.
        text = " " * bool(choices) + text.strip()[: room * CHARACTERS_PER_TOKEN]
        given = [*tokenizer.encode(text, add_special_tokens=False), *stop[:1]][:room]
    return AudioSample(ids, inputs, len(ids), Reply(given, min(room, length), stop, choices))


def _start(settings: dict[str, Any], tokenizer: Any) -> tuple[list[int], list[list[int]]]:
    """A decoder's first token, and the rest of vLLM's prompt: Whisper names the language itself."""
    first = settings.get("decoder_start_token_id")
    places = (
        loosely(settings, "lang_to_id", dict).values(),
        [loosely(settings, "task_to_id", dict).get("transcribe")],
        [settings.get("no_timestamps_token_id")],
    )
    choices = [[x for x in tokens if isinstance(x, int)] for tokens in places]
    return [first if isinstance(first, int) else tokenizer.bos_token_id], [x for x in choices if x]
