"""Rows with images as samples, through the model's own processor."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qconvert.calibration.chat import render
from qconvert.calibration.data.images import LONGEST_SIDE
from qconvert.calibration.data.rows import Row
from qconvert.calibration.limits import CHARACTERS_PER_TOKEN, check_vocabulary, context_length
from qconvert.calibration.sample import ImageSample
from qconvert.checkpoint.loader_files import AUDIO_PARTS
from qconvert.checkpoint.read import PROCESSOR_FILES, Checkpoint, has_processor
from qconvert.errors import QconvertError, failing_as, first_line, load_failure
from qconvert.models.lookup import takes_audio
from qconvert.models.sections import has_vision

Processor = Any

COPY_IT = "copy the original model's processor and tokenizer files into its folder"
# Tiles multiply an image's cost and show the model nothing new. Each setting is passed to the
# image processors that have it.
_ONE_TILE = {
    "do_image_splitting": False,  # Idefics, SmolVLM
    "do_pan_and_scan": False,  # Gemma 3
    "crop_to_patches": False,  # InternVL, Aya Vision
    "split_image": False,  # Aria
}
_MEDIA_TOKEN_KEY = re.compile(r"(image|video|audio|vision|boi|eoi)\w*_token_(id|index)")


def processor_for(
    checkpoint: Checkpoint, rows: Sequence[Row], trust_remote_code: bool
) -> Processor | None:
    """A vision model's always, since it is always shown images. Another's only for audio."""
    if any(row.sounds for row in rows) and takes_audio(checkpoint):
        return load_processor(checkpoint, trust_remote_code, "audio")
    return load_processor(checkpoint, trust_remote_code) if has_vision(checkpoint.config) else None


def feature_extractor(processor: Processor) -> Any:
    """The part of it that takes audio, if it has one."""
    parts = (getattr(processor, x, None) for x in AUDIO_PARTS)
    return next(filter(None, parts), None)


def load_processor(
    checkpoint: Checkpoint, trust_remote_code: bool, medium: str = "image"
) -> Processor:
    if not has_processor(checkpoint):
        files = " or ".join(PROCESSOR_FILES)
        raise QconvertError(f"{checkpoint.name} has no {medium} processor: no {files}", COPY_IT)
    from transformers import AutoProcessor

    folder = checkpoint.fetch_side_files()
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ImportError as error:
        message = f"the processor of {checkpoint.name} needs a package: {first_line(error)}"
        extra = ", as `pip install qconvert[audio]` does" * takes_audio(checkpoint)
        raise QconvertError(message, f"install it beside qconvert{extra}") from error
    except Exception as error:  # as with tokenizers, any type can come
        message = f"the processor of {checkpoint.name} does not load: {first_line(error)}"
        raise load_failure(error, message, COPY_IT) from error
    # Where it knows no processor, AutoProcessor returns whichever half it can load.
    is_audio = medium == "audio"
    half = feature_extractor(processor) if is_audio else hasattr(processor, "image_processor")
    if not (half and hasattr(processor, "tokenizer")):
        raise QconvertError(
            f"the processor of {checkpoint.name} is a {type(processor).__name__}, which does not "
            f"take {'audio' if is_audio else 'images'} with text",
            COPY_IT,
        )
    return processor


def image_sample(
    row: Row,
    processor: Processor,
    checkpoint: Checkpoint,
    seq_len: int,
    open_reply: bool = False,
    lead: str = "",
) -> ImageSample:
    """The row up to `seq_len` tokens after its last image.

    With `open_reply` or a `lead` it ends where the assistant's reply begins, or after that start
    of the reply, and nothing is cut.
    """
    open_reply = open_reply or bool(lead)
    placeholder = _placeholder(processor, checkpoint)
    owner = processor if processor.chat_template else processor.tokenizer
    row = _without_media_tokens(row, processor, checkpoint)
    text, add_special_tokens, _ = render(row, owner, open_reply, placeholder)
    if lead:
        text += f" {lead}" if text.endswith(":") else lead
    elif not open_reply and placeholder and placeholder in text:
        text = text[: text.rindex(placeholder) + len(placeholder) + seq_len * CHARACTERS_PER_TOKEN]
    if getattr(processor, "num_query_tokens", None):  # BLIP's puts the image's tokens first itself
        text = text.replace(placeholder, "")
    inputs = _process(row, text, add_special_tokens, processor, checkpoint)
    ids = inputs.pop("input_ids")[0].tolist()
    inputs.pop("attention_mask", None)
    check_vocabulary(max(ids), checkpoint)

    image_id = _image_id(processor, checkpoint)
    is_image = [token == image_id for token in ids]
    if not any(is_image):
        raise QconvertError(
            f"the prompt for {row.images[0].name} lacks the image token ({image_id}) of "
            f"{checkpoint.name}",
            f"put the image in a user's message, or {COPY_IT}",
        )
    needed = len(ids) if open_reply else len(ids) - is_image[::-1].index(True)
    if needed > (context := context_length(checkpoint)):
        raise QconvertError(
            f"the row with {row.images[0].name} needs {needed} tokens, but {checkpoint.name} "
            f"takes only {context}",
            "give that row fewer images, or less text before them",
        )
    length = min(needed + seq_len, context)
    for key, value in inputs.items():
        is_per_token = getattr(value, "shape", ())[:2] == (1, len(ids))
        # Pixels can have as many patches as the row has tokens, by chance.
        if is_per_token and not key.startswith(("pixel", "image")):
            inputs[key] = value[:, :length]
    return ImageSample(ids[:length], inputs, is_image[:length])


def _process(
    row: Row, text: str, add_special_tokens: bool, processor: Processor, checkpoint: Checkpoint
) -> dict[str, Any]:
    image_processor = processor.image_processor
    # LLaVA-NeXT's model works out the tiles again from the image's size, so they cannot be
    # switched off. An image within one tile gets the smallest grid.
    grids = getattr(image_processor, "image_grid_pinpoints", None) or []
    longest_side = min([LONGEST_SIDE, *map(min, grids)])
    images = [picture.open(longest_side) for picture in row.images]
    settings = {key: value for key, value in _ONE_TILE.items() if hasattr(image_processor, key)}
    if hasattr(image_processor, "tile_size"):  # DeepSeek-OCR's then miscounts the image's tokens
        settings.pop("crop_to_patches", None)
    settings |= {"add_special_tokens": add_special_tokens}
    message = f"the processor of {checkpoint.name} refuses the row with {row.images[0].name}"
    hint = f"keep images in the user's messages; if every row fails, {COPY_IT}"
    with failing_as(message, hint, Exception):  # too many placeholders end in a StopIteration
        return dict(processor(text=[text], images=[images], return_tensors="pt", **settings))


def _image_id(processor: Processor, checkpoint: Checkpoint) -> int | None:
    """The token that the model replaces. Gemma 3's processor gives this name to another."""
    config = checkpoint.config
    found = [config.get(f"image_{key}") for key in ("token_id", "token_index", "patch_id")]
    found += [getattr(owner, "image_token_id", None) for owner in (processor.tokenizer, processor)]
    return next((token for token in found if isinstance(token, int)), None)


def _placeholder(processor: Processor, checkpoint: Checkpoint) -> str:
    """What stands for an image in a prompt. Qwen's processors leave its brackets to the caller."""
    brackets = (checkpoint.config.get(f"vision_{side}_token_id") for side in ("start", "end"))
    start, end = (_spelling(token, processor) for token in brackets)
    return f"{start}{getattr(processor, 'image_token', '')}{end}"


def _spelling(token: object, processor: Processor) -> str:
    """Empty for any but an added token."""
    return str(processor.tokenizer.added_tokens_decoder.get(token, ""))


def _without_media_tokens(row: Row, processor: Processor, checkpoint: Checkpoint) -> Row:
    """Text that spells an image's token would be taken for one more image."""
    ids = [value for key, value in checkpoint.config.items() if _MEDIA_TOKEN_KEY.fullmatch(key)]
    tokens = {_spelling(token, processor) for token in ids if isinstance(token, int)}
    for owner in (processor, processor.tokenizer):
        tokens |= {str(getattr(owner, f"{kind}_token", None) or "") for kind in ("image", "video")}

    def clean(text: str) -> str:
        for token in sorted(tokens - {""}):
            text = text.replace(token, " ")
        return text

    images = [
        replace(picture, offset=len(clean(row.messages[picture.turn]["content"][: picture.offset])))
        for picture in row.images
    ]
    messages = [{**turn, "content": clean(turn["content"])} for turn in row.messages]
    return replace(row, messages=tuple(messages), images=tuple(images))
