"""What an exam asks of a model, in tokens, so that our runtime and a server are asked alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.image_samples import Processor
from qconvert.calibration.sample import Sample
from qconvert.checkpoint.read import Checkpoint


class Prompting(NamedTuple):
    """`room` is the most tokens of a prompt with its reply."""

    checkpoint: Checkpoint
    tokenizer: Tokenizer
    processor: Processor | None
    room: int


class Completion(NamedTuple):
    """A greedy reply of up to `length` tokens, which need not go on past one of `until`.

    With `after_text`, those do not count before its first word.
    """

    prompt: Sample
    length: int
    until: tuple[str, ...] = ()
    after_text: bool = False


class Reply(NamedTuple):
    """`text` has the special tokens, but not the end token. `is_cut` is by the `length`."""

    text: str
    is_cut: bool


class Continuation(NamedTuple):
    """How likely are the last `length` of these tokens?"""

    ids: Sample
    length: int


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool


class Respondent(Protocol):
    def complete(self, requests: Sequence[Completion]) -> list[Reply]: ...

    def weigh(self, requests: Sequence[Continuation]) -> list[Likelihood]: ...


class Marked(NamedTuple):
    """One row. `place` says where it is in the data."""

    place: str
    prompt: str
    answer: str
    reply: str
    is_right: bool
    is_cut: bool = False


@dataclass(frozen=True)
class Sheet:
    """One model's result on one part. It has no `rows` if its metric is not right or wrong.

    `metrics` are all that the harness gives.
    """

    name: str
    metric: str | None
    rows: Sequence[Marked]
    metrics: dict[str, float] = field(default_factory=dict)
    prompts_cut: int = 0


class Exam(Protocol):
    def check(self, prompting: Prompting) -> None:
        """Raises QconvertError if this model cannot be asked, before any model runs."""

    def take(self, respondent: Respondent, prompting: Prompting) -> list[Sheet]: ...
