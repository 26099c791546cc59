"""What was read, for the user to check: files, columns, rows and tokens."""

from collections.abc import Iterable, Iterator, Sequence

from qconvert.calibration.sample import AudioSample, MediaSample, Sample, context_of
from qconvert.calibration.tokens import Taken

_NAMES_SHOWN = 8


def account(title: str, taken: Sequence[Taken]) -> str:
    origins = [x.row.origin for x in taken]
    rows = len({id(x.row) for x in taken})
    lengths = [_length(x.sample) for x in taken]
    counts = _count(rows, "row")
    counts += f" as {_count(len(taken), 'sample')}" * (len(taken) != rows)
    counts += f", {_count(sum(lengths), 'token')}"
    head = f"{title}: {counts}, from {_listed(x.file for x in origins)}"
    lines = [head, *(f"  {label:<10}{text}" for label, text in _details(taken, lengths) if text)]
    # Names come from the user's files, and may hold what a terminal would obey.
    return "\n".join("".join(x if x.isprintable() else "?" for x in line) for line in lines)


def _details(taken: Sequence[Taken], lengths: Sequence[int]) -> Iterator[tuple[str, str]]:
    if taken[0].row.is_bundled:
        return
    origins = [x.row.origin for x in taken]
    read = dict.fromkeys(name for x in origins for name in x.columns)
    yield "columns", _listed(read)
    yield "not read", _listed(name for x in origins for name in x.unread if name not in read)
    yield "left out", _listed(origins[0].left_out)
    cut = sum(x.is_cut for x in taken)
    yield "lengths", f"up to {max(lengths):,} tokens" + f"; {cut} cut short" * bool(cut)
    if contexts := [length for x in taken if (length := context_of(x.sample))]:
        opening = f"a long opening, of up to {max(contexts):,} tokens"
        yield "context", f"{_count(len(contexts), 'row')} with {opening}; the tokens after it count"
    if heard := [x.sample for x in taken if isinstance(x.sample, AudioSample)]:
        bare = sum(x.reply.given is None for x in heard)
        own = f"; {bare} with no transcript that fits, and so with the model's own" * bool(bare)
        yield "audio", _count(len(heard), "sample") + own
    texts = [tuple(x.sample) for x in taken if not isinstance(x.sample, MediaSample)]
    if repeats := len(texts) - len(set(texts)):
        yield "repeats", f"{_count(repeats, 'sample')} with the very tokens of another"
    if spelled := _listed(part for x in taken for part in x.as_text):
        yield "as text", f"{spelled}, which the model's chat template has no place for"


def _length(sample: Sample) -> int:
    given = sample.reply.given if isinstance(sample, AudioSample) else None
    return len(sample) - context_of(sample) + len(given or ())


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _NAMES_SHOWN
    return ", ".join(distinct[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)
