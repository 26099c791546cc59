"""What a model's config allows of a sample: its length and its token ids."""

import sys

from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.models.sections import text_section

# No token of real text is longer on average, so the rest of a long row need not be tokenized.
CHARACTERS_PER_TOKEN = 32


def context_length(checkpoint: Checkpoint) -> int:
    keys = "max_position_embeddings", "max_target_positions", "n_positions"  # Whisper's, GPT-2's
    return min(_decoder_size(checkpoint, key) for key in keys)


def check_vocabulary(largest_token: int, checkpoint: Checkpoint) -> None:
    if largest_token >= (vocabulary := _decoder_size(checkpoint, "vocab_size")):
        raise QconvertError(
            f"the tokenizer of {checkpoint.name} gives token {largest_token}, but the model has "
            f"only {vocabulary}",
            "use the tokenizer that belongs to this model",
        )


def _decoder_size(checkpoint: Checkpoint, key: str) -> int:
    """Where a vision model gives both, its decoder is built from `text_config`."""
    for config in (text_section(checkpoint.config), checkpoint.config):
        if isinstance(size := config.get(key), int) and size > 1:
            return size
    return sys.maxsize
