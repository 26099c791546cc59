"""What a model is fed: token ids, and with images or audio whatever else its processor gave."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Sample = list[int]


class ContinuedSample(list[int]):
    """Token ids whose first `context` are only there for the others to follow, and do not count."""

    def __init__(self, ids: Iterable[int], context: int):
        super().__init__(ids)
        self.context = context


def context_of(sample: Sample) -> int:
    return sample.context if isinstance(sample, ContinuedSample) else 0


class PairSample(list[int]):
    """A query and a document as one input. `types` tell their tokens apart, if the model does."""

    def __init__(self, ids: Iterable[int], types: list[int], query: str):
        super().__init__(ids)
        self.types = types
        self.query = query


class MediaSample(list[int]):
    """Token ids with images or audio. A slice or a sum of it is a plain list, without them."""

    def __init__(self, ids: Iterable[int], inputs: "dict[str, Tensor]"):
        super().__init__(ids)
        # All go to the model's forward: without token types some models are silently wrong.
        self.inputs = inputs


class ImageSample(MediaSample):
    def __init__(self, ids: Iterable[int], inputs: "dict[str, Tensor]", is_image: list[bool]):
        super().__init__(ids, inputs)
        self.is_image = is_image


@dataclass(frozen=True)
class Reply:
    """The row's own tokens, if it has any. A model's reply has at most `length`.

    Before it, the model ends the prompt with one token from each of `choices`.
    """

    given: Sample | None
    length: int
    stop: list[int]
    choices: list[list[int]]


class AudioSample(MediaSample):
    """The first `prompt` tokens ask about a recording. Only what follows them is scored."""

    def __init__(self, ids: Iterable[int], inputs: "dict[str, Tensor]", prompt: int, reply: Reply):
        super().__init__(ids, inputs)
        self.prompt, self.reply = prompt, reply

    def answered(self, said: Sample) -> "AudioSample":
        """`said` is what a model went on with: its choices, and then its own reply."""
        count, given = len(self.reply.choices), self.reply.given
        ids = self + (said if given is None else said[:count] + given)
        return self._with(ids, len(self) + count)

    def asked(self) -> "AudioSample":
        return self._with(self[: self.prompt], self.prompt)

    def _with(self, ids: Sample, prompt: int) -> "AudioSample":
        from torch.nn.functional import pad

        types = (key for key in self.inputs if key.endswith("token_type_ids"))  # 0 is for text
        inputs = {key: pad(self.inputs[key], (0, len(ids) - len(self))) for key in types}
        return AudioSample(ids, self.inputs | inputs, prompt, replace(self.reply, choices=[]))
