"""Tell a server's own refusal from a failure of the stand-ins, and shorten its text."""

import re

# A stand-in that falls short gives a TypeError, an AttributeError or a KeyError instead.
REFUSALS = (ValueError, NotImplementedError, RuntimeError, AssertionError)
_DETAILS = re.compile(r"\.(\s|$)|\n| for (cuda|rocm) with |\. ?Reason| \(compute capability")


def first_words(error: object, head_size: int = 0) -> str:
    """What a user can search a log for, without the details that differ from layer to layer."""
    text = str(error)
    if isinstance(error, BaseException) and not text:
        text = type(error).__name__
    text = _DETAILS.split(text)[0].strip()
    return re.sub(rf"\b{head_size}\b", "N", text) if head_size else text
