"""Whether the files that `--tokenizer` gives are those that a model was trained with. No torch."""

from collections.abc import Iterator
from dataclasses import replace

from qconvert import rules, thresholds
from qconvert.checkpoint.borrowed_files import CompletedLocation
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.static.files import check_files
from qconvert.checks.static.generation_settings import listed_ends
from qconvert.checks.static.side_files import TOKENIZER, SideFiles, read_side_files
from qconvert.checks.static.vocabulary import check_vocabulary, embedding_rows, token_ids
from qconvert.findings import Finding


def why_unfit(completed: Checkpoint, tokenizer: Location) -> str | None:
    assert isinstance(completed.location, CompletedLocation)
    files, borrowed = read_side_files(completed), completed.location.borrowed
    faults = (x for x in check_files(files) if x.where in borrowed)
    for fault in (x for x in (*faults, *check_vocabulary(files)) if x.severity == "error"):
        return fault.message
    own = read_side_files(replace(completed, location=completed.location.own))
    their_ids = token_ids(read_side_files(replace(completed, location=tokenizer)))
    for text, at in token_ids(own).items():
        if their_ids.get(text, at) != at:
            return f"{text!r:.40} is token {their_ids[text]} there, and {at} in the source"
    rows = embedding_rows(completed)
    if own.vocabulary or not files.vocabulary or rows is None:
        return None
    known = set(token_ids(files).values())
    if rows - len(known) > max(thresholds.SPARE_ROWS_SHARE * rows, thresholds.SPARE_ROWS):
        return f"it has {len(known):,} tokens, and the embedding has {rows:,} rows"
    for end in listed_ends(files.generation):
        if type(end) is int and 0 <= end < rows and end not in known:
            return f"the model ends its replies with token {end}, which that tokenizer lacks"
    return None


def check_spare_rows(files: SideFiles) -> Iterator[Finding]:
    """An embedding that is no round size was resized for tokens that training added."""
    rows, count = embedding_rows(files.checkpoint), len(set(token_ids(files).values()))
    if files.vocabulary and rows and rows > count and rows % thresholds.ROUND_ROWS:
        message = f"the embedding has {rows:,} rows, and the tokenizer only {count:,} tokens"
        fix = "if training added tokens, give --tokenizer the tokenizer that was saved with them"
        yield rules.finding("tokenizer-differs", TOKENIZER, message, fix, severity="warning")
