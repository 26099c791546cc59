"""What `verify` does otherwise for an embedder, a reranker or a classifier."""

from collections.abc import Sequence

from qconvert.calibration.bundled_images import calibration_image_rows
from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.data.rows import Row
from qconvert.calibration.evaluation import Shortfall, misses_the_length
from qconvert.calibration.pooling_samples import longest_input, pooling_processor, pooling_samples
from qconvert.calibration.tokens import Taken
from qconvert.checks.contents import Contents
from qconvert.options import VerifyOptions

_IMAGES = 2


def pooling_evaluation(
    rows: Sequence[Row], tokenizer: Tokenizer, contents: Contents, options: VerifyOptions
) -> tuple[list[Taken], list[Shortfall]]:
    checkpoint, layout = contents.checkpoint, contents.layout
    processor = pooling_processor(checkpoint, layout, options.trust_remote_code)
    given = tokenizer, checkpoint, layout, options.num_samples, options.max_seq_len, processor
    taken = pooling_samples(rows, *given, in_passages=True)
    shortfalls, is_bundled = [], rows[0].is_bundled
    if options.samples and (count := len({id(x.row) for x in taken})) < options.samples:
        what = f"{options.samples - count:,} of the {options.samples:,} --samples: "
        what += f"there are only {count:,} rows" + "; give more with --data" * is_bundled
        shortfalls.append(Shortfall(what, is_bundled))
    longest, room = max(len(x.sample) for x in taken), longest_input(tokenizer, checkpoint, layout)
    if options.seq_len and longest < options.seq_len:
        why = "the model takes no more" if longest >= room else "no row is longer"
        what = f"lengths from {longest:,} tokens to --seq-len {options.seq_len}: {why}"
        shortfalls.append(Shortfall(what, misses_the_length(longest, min(room, options.seq_len))))
    if processor and not any(row.images for row in rows):
        taken += pooling_samples(calibration_image_rows(_IMAGES)[:_IMAGES], *given)
    return taken, shortfalls
