"""The samples that `verify` measures, and where they fall short of what was asked for."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.data.rows import BUNDLED, Row
from qconvert.calibration.data.sources import calibration_rows, evaluation_rows
from qconvert.calibration.image_samples import Processor
from qconvert.calibration.limits import context_length
from qconvert.calibration.tokens import Taken, take_samples
from qconvert.checkpoint.read import Checkpoint

_CALIBRATED_BY_DEFAULT = 48
# For a user's rows, a --seq-len up to the first is as good as the default. Up to the second it says
# "do not cut them"; beyond that it asks how the checkpoint fares at that length.
_USUAL_LENGTH, _GENEROUS_LENGTH = 512, 4096


@dataclass(frozen=True)
class Shortfall:
    """A line for the report's `skipped`. If it `matters`, the verdict is at best `incomplete`."""

    what: str
    matters: bool


def evaluation_samples(
    rows: Sequence[Row],
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    count: int,
    seq_len: int,
    asked: Collection[str],
    processor: Processor | None,
) -> tuple[list[Taken], list[Shortfall]]:
    """`asked` names those of `samples` and `seq_len` that the user gave."""
    is_bundled, room = rows[0].is_bundled, context_length(checkpoint)
    if is_bundled and "samples" in asked and count > len(rows):
        rows = [*rows, *calibration_rows(None, None)[_CALIBRATED_BY_DEFAULT:]]
    taken = take_samples(rows, tokenizer, checkpoint, count, seq_len, processor)
    shortfalls = []
    if "samples" in asked and len(taken) < count:
        source = "the bundled rows give" if is_bundled else "the data gives"
        what = f"{count - len(taken):,} of the {count:,} --samples: {source} only {len(taken):,}"
        shortfalls.append(Shortfall(what + "; give more with --data" * is_bundled, is_bundled))
    if "seq_len" in asked:
        if is_bundled and _longest(taken) < min(seq_len, room):
            taken += take_samples([_all_bundled_text()], tokenizer, checkpoint, 1, seq_len)
        shortfalls += _unreached(taken, seq_len, room, is_bundled)
    return taken, shortfalls


def bundled_rows_seen(calibrated: int, measured: int, is_joined: bool) -> bool:
    """Whether so many bundled samples of each may share text. One that `is_joined` has any row."""
    is_topped_up = measured > len(evaluation_rows(None, None))
    return calibrated > _CALIBRATED_BY_DEFAULT and (is_joined or is_topped_up)


def misses_the_length(longest: int, seq_len: int) -> bool:
    """Whether the user asked how it fares at a length that no sample comes near."""
    return seq_len > _GENEROUS_LENGTH and 2 * longest < seq_len


def _longest(taken: Sequence[Taken]) -> int:
    return max(len(x.sample) for x in taken)


def _all_bundled_text() -> Row:
    """What a default run has calibrated on comes last."""
    rows = [*evaluation_rows(None, None), *reversed(calibration_rows(None, None))]
    return Row(text="\n\n".join(row.plain_text for row in rows), kind="long", origin=BUNDLED)


def _unreached(
    taken: Sequence[Taken], seq_len: int, room: int, is_bundled: bool
) -> Iterator[Shortfall]:
    longest = _longest(taken)
    if longest >= seq_len or (longest < room and seq_len <= _USUAL_LENGTH):
        return
    if longest >= room:
        why, matters = "the model's context ends there", is_bundled or any(x.is_cut for x in taken)
    elif is_bundled:
        why, matters = "the bundled text ends there; give a longer one with --data", True
    else:
        why = "no row is longer; give longer ones, or drop --data to measure bundled text"
        matters = False
    matters |= misses_the_length(longest, seq_len)
    yield Shortfall(f"lengths from {longest:,} tokens to --seq-len {seq_len}: {why}", matters)
