"""What a model is fed: token ids, and with images whatever else its processor gave."""

from collections.abc import Iterable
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


class ImageSample(list[int]):
    """Token ids that hold images. A slice or a sum of it is a plain list, without them."""

    def __init__(self, ids: Iterable[int], inputs: "dict[str, Tensor]", is_image: list[bool]):
        super().__init__(ids)
        # All go to the model's forward: without token types some models are silently wrong.
        self.inputs = inputs
        self.is_image = is_image
