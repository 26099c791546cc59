"""The part of a reply that is its answer."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from qconvert.calibration.chat import Tokenizer

# What opens a model's thoughts, and what ends them.
_THOUGHTS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final<|message|>"),
)
OPENING_TOKENS = 16  # a template that opens the thoughts does so within the prompt's last few


def after_thoughts(reply: str, prompt_end: str = "") -> str:
    """Empty if the thoughts never end, since an answer that they mention was never given."""
    for opening, closing in _THOUGHTS:
        is_open = prompt_end.rstrip().endswith(opening) and closing not in reply
        reply = reply.rpartition(closing)[2]
        reply = "" if is_open else reply.partition(opening)[0]
    return reply


def before(text: str, until: Sequence[str]) -> str:
    for end in filter(None, until):
        text = text.partition(end)[0]
    return text


def without_special_tokens(tokenizer: Tokenizer) -> Callable[[str], str]:
    added = (x.content for x in tokenizer.added_tokens_decoder.values() if x.special)
    special = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
    return partial(re.compile("|".join(map(re.escape, special))).sub, "")
