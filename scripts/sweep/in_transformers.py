"""Loading and running a folder in transformers alone, with no code of qconvert's."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from .configs import value_of
from .entries import Entry
from .processors import processor_facts
from .sounds import sound

_TEXT = "The river rises in the hills, and reaches the sea after a long and slow journey south."
# Wrappers whose own forward pass needs an image, and the part of each that runs on text.
_TEXT_PARTS = {"blip-2": "language_model", "shieldgemma2": "model"}


def load(entry: Entry, folder: Path) -> Any:
    model, found = entry.model_class.from_pretrained(folder, output_loading_info=True)
    if found["missing_keys"]:
        raise ValueError(f"transformers finds no {min(found['missing_keys'])}")
    return model


def run_on_text(model: Any, folder: Path) -> None:
    ids = AutoTokenizer.from_pretrained(folder)(_TEXT, return_tensors="pt").input_ids
    config = model.config
    if config.is_encoder_decoder:
        bins, positions = (value_of(config, x) for x in ("num_mel_bins", "max_source_positions"))
        shape = (1, bins, 2 * positions) if positions else (1, 64, bins)
        _run(model, {"input_features": torch.ones(shape).to(model.dtype), "decoder_input_ids": ids})
    else:
        part = getattr(model, _TEXT_PARTS.get(config.model_type, "get_text_features"), model)
        _run(part, {"input_ids": ids})


def run_on_image(entry: Entry, model: Any, folder: Path) -> int:
    """Returns the length of the prompt in tokens."""
    processor = AutoProcessor.from_pretrained(folder)
    images = [Image.radial_gradient("L").convert("RGB").resize((224, 168))]
    if hasattr(processor, "process_images"):  # a retriever takes an image or a query, never both
        inputs = processor.process_images(images, return_tensors="pt")
    else:
        text = _prompt(processor, "image")
        options = processor_facts(entry).get("call", {})
        inputs = processor(text=[text], images=[images], return_tensors="pt", **options)
    _run(model, inputs.to(model.dtype))
    return inputs["input_ids"].shape[1]


def run_on_audio(entry: Entry, model: Any, folder: Path) -> None:
    processor = AutoProcessor.from_pretrained(folder)
    rate = (
        getattr(processor, "feature_extractor", None) or processor.audio_processor
    ).sampling_rate
    options = {"sampling_rate": rate, "return_tensors": "pt"} | processor_facts(entry).get(
        "call", {}
    )
    if model.config.is_encoder_decoder:
        inputs = processor(audio=[sound(0, rate)], **options)
        inputs["decoder_input_ids"] = processor.tokenizer(_TEXT, return_tensors="pt").input_ids
    else:
        inputs = processor(text=[_prompt(processor, "audio")], audio=[sound(0, rate)], **options)
    _run(model, inputs.to(model.dtype))


def _prompt(processor: Any, medium: str) -> str:
    if not processor.tokenizer.chat_template:
        token = getattr(processor, f"{medium}_token", "")
        return f"{token}What is this?"
    content = [{"type": medium}, {"type": "text", "text": "What is this?"}]
    chat = [{"role": "user", "content": content}]
    return processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


def _run(forward: Any, inputs: Any) -> None:
    with torch.no_grad():
        output = forward(**inputs)
    first = next(x for key, x in output.items() if torch.is_tensor(x) and key != "loss")
    if not first.isfinite().all():
        raise ValueError("the output in transformers is not finite")
