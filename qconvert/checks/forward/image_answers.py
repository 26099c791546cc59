"""The image probes: does the checkpoint name what it sees as the reference does?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from qconvert import rules, thresholds
from qconvert.calibration.image_probes import ImageProbe, choice_tokens
from qconvert.calibration.tokens import Tokenizer
from qconvert.findings import Finding


@dataclass(frozen=True)
class Answer:
    """`kept` is the checkpoint's probability of the reference's answer."""

    probe: str
    answer: str
    probability: float
    reference_answer: str | None = None
    reference_probability: float | None = None
    kept: float | None = None
    is_confident: bool = False


def read_answers(
    probes: Sequence[ImageProbe],
    logits: Sequence[tuple[Tensor, Tensor | None]],
    tokenizer: Tokenizer,
) -> list[Answer]:
    answers = []
    for probe, (ours, theirs) in zip(probes, logits, strict=True):
        tokens = choice_tokens(probe, tokenizer)
        shares = ours[tokens].softmax(0)
        own = probe.name, probe.choices[shares.argmax()], shares.max().item()
        if theirs is None:
            answers.append(Answer(*own))
            continue
        best, choice = theirs[tokens].softmax(0).max(0)
        mass = theirs.softmax(0)[tokens].sum()
        is_confident = bool(best >= thresholds.CONFIDENT_ANSWER and mass >= thresholds.CHOICES_MASS)
        kept = shares[choice].item()
        answers.append(Answer(*own, probe.choices[choice], best.item(), kept, is_confident))
    return answers


def check_answers(answers: Sequence[Answer], fix: str) -> Iterator[Finding]:
    for x in answers:
        is_lost = x.kept is not None and x.kept < thresholds.FLIPPED_ANSWER
        if x.is_confident and is_lost and x.answer != x.reference_answer:
            message = (
                f"shown the image {x.probe!r}, the reference says {x.reference_answer!r} "
                f"({x.reference_probability:.0%}), and the checkpoint {x.answer!r} "
                f"({x.probability:.0%})"
            )
            yield rules.finding("answer-flipped", x.probe, message, fix)
