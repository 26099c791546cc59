"""The samples on which `--target-kl` is confirmed, and which calibration must not see."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qconvert import rules
from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import calibration_rows, default_evaluation_rows
from qconvert.calibration.image_samples import processor_for
from qconvert.calibration.sample import MediaSample, Sample
from qconvert.calibration.tokens import Taken, load_tokenizer, take_samples
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.models.lookup import any_naming
from qconvert.options import DEFAULT_SEQ_LEN, HELD_OUT_SAMPLES

_FEWEST = 4  # below that, their spread says too little of the mean's error
_ONE_IN = 4  # of data that has no rows to spare
_BUNDLED_ROWS, _BUNDLED_TOKENS = 12, 256  # two of each kind


@dataclass(frozen=True)
class HeldOut:
    """The first `probes` samples are those of a plain `verify`. Any `own` of the user's follow."""

    samples: list[Sample]
    probes: int
    own: int
    tokenizer: Tokenizer


@dataclass(frozen=True)
class Split:
    """Calibration may take so many `samples` from `rows`."""

    rows: Sequence[Row]
    samples: int
    held: HeldOut
    findings: list[Finding]


def hold_out(
    source: Checkpoint, rows: Sequence[Row], count: int, seq_len: int, trusted: bool
) -> Split:
    """A user's `rows` go on past the `count` that calibration asks for, if there are that many."""
    tokenizer, findings = load_tokenizer(source, trusted), []
    takes_text = not any_naming(source).blueprint.encoded

    def bundled(some: Sequence[Row]) -> list[Sample]:
        taken = take_samples(some, tokenizer, source, len(some), DEFAULT_SEQ_LEN) if some else []
        return [x.sample for x in taken]

    probes = bundled(default_evaluation_rows()) if takes_text else []
    if not rows[0].is_bundled:
        processor = processor_for(source, rows, trusted)
        taken = take_samples(rows, tokenizer, source, count + HELD_OUT_SAMPLES, seq_len, processor)
        cut = len(taken) - min(HELD_OUT_SAMPLES, max(len(taken) - count, len(taken) // _ONE_IN))
        if len(own := _unseen(taken[:cut], taken[cut:])) >= _FEWEST:
            end = next(at for at, row in enumerate(rows) if row is taken[cut - 1].row) + 1
            return Split(
                rows[:end], cut, HeldOut(probes + own, len(probes), len(own), tokenizer), []
            )
        message = f"the calibration data gives {len(taken)} samples, of which fewer than {_FEWEST} "
        message += "distinct ones can be held out"
        fix = f"give {_FEWEST * _ONE_IN} distinct rows or more, and best {count + HELD_OUT_SAMPLES}"
        if not takes_text:
            raise QconvertError(f"--target-kl: {message}", fix)
        message += ", so the KL was confirmed on bundled text alone"
        findings.append(rules.finding("kl-rows-few", "--calibration", message, fix))
    unused = calibration_rows(None, None)[count if rows[0].is_bundled else 0 :]
    others = bundled([replace(x, seq_len=_BUNDLED_TOKENS) for x in unused[-_BUNDLED_ROWS:]])
    return Split(rows, count, HeldOut(probes + others, len(probes), 0, tokenizer), findings)


def _unseen(calibrated: Sequence[Taken], rest: Sequence[Taken]) -> list[Sample]:
    """Without repeats, and without the later pieces of a recording that calibration hears."""

    def key(x: Taken) -> object:
        is_media = isinstance(x.sample, MediaSample)
        return (x.row.images, x.row.sounds) if is_media else x.sample

    seen, found = list(map(key, calibrated)), []
    for x in rest:
        if key(x) not in seen:
            seen.append(key(x))
            found.append(x.sample)
    return found
