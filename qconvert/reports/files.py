"""Where a report may be written: to a new file, or over an earlier report of the same kind."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from qconvert.checkpoint.json_files import TABLE_BYTES, write_at_once
from qconvert.checkpoint.record import record_in
from qconvert.errors import QconvertError
from qconvert.reports.compare.result import Comparison
from qconvert.reports.junit import junit_xml
from qconvert.reports.report import Report
from qconvert.reports.summary import SUMMARY_FILE

Kind = Literal["html", "junit", "markdown", "report", "summary"]

_JSON = rb'\{\s*"format": ?\d+,\s*"verdict": ?"\w+",\s*"%b":.*\}'
# Each kind's frame, as every release has written it. Changing one means adding an alternative.
_FRAMES: dict[Kind, bytes] = {
    "html": rb'<!DOCTYPE html>.*<footer class="soft">qconvert [^<]*</footer>[\s</a-z>]*</html>',
    "junit": rb'<\?xml [^>]*>\s*<testsuites [^>]*>\s*<testsuite name="qconvert" tests="\d+" '
    rb'failures="\d+" errors="\d+"(?: timestamp="[^"]*")?>'
    rb"(?:(?!</testsuite>).)*+</testsuite>\s*</testsuites>",
    "markdown": rb"## qconvert: [A-Z]+ \(\d+ of \d+ [a-z ]+\)(?:\n+(?:\| |### |- \*\*)[^\n]*+)++",
    "report": _JSON % b"target",
    "summary": _JSON % b"dry_run",
}
SUMMARIES: dict[Kind, str] = {
    "summary": SUMMARY_FILE,
    "junit": "junit.xml",
    "markdown": "summary.md",
}
PAGE_SUFFIXES = (".html", ".htm", ".xml")  # no loader reads these, and no checkpoint has any
_ELSEWHERE = "choose another path"


def check_report_path(path: Path, kind: Kind, sources: Iterable[str | Path | None] = ()) -> None:
    """`sources` are the models that the command reads, by folder or by Hub id."""
    if _is_stream(path):
        return
    place = _resolved(path)
    for source in _folders(sources):
        if place.is_relative_to(source) or _resolved(path.parent).is_relative_to(source):
            raise QconvertError(f"{path} is inside {source}, which is only read", _ELSEWHERE)
    if os.path.lexists(place) and not _is_replaceable(place, kind):
        what = f"{path} leads to {place}, which" if path.is_symlink() else f"{path} exists, and"
        raise QconvertError(
            f"{what} is not such a report as qconvert would write there",
            f"move it away, or {_ELSEWHERE}: qconvert replaces only its own files",
        )


def check_pages(
    junit: Path | None,
    html: Path | None,
    sources: Iterable[str | Path | None],
    checkpoints: Iterable[str | Path | None] = (),
) -> None:
    """`--junit` and `--html`, before the work. They may lie in `checkpoints`, as pages."""
    if junit and html and _resolved(junit) == _resolved(html) and not _is_stream(html):
        raise QconvertError(f"--junit and --html both name {html}", "give each its own file")
    sources, folders = list(sources), _folders(checkpoints)
    for kind, path in _pages(junit, html):
        check_report_path(path, kind, sources)
        place = _resolved(path)
        for folder in folders:
            is_page = place != folder and place.suffix.lower() in PAGE_SUFFIXES
            if folder.is_relative_to(place) or (place.is_relative_to(folder) and not is_page):
                message = f"--{kind} {path} could take the place of {folder}, or of a file in it"
                raise QconvertError(message, f"end its name in .html or .xml, or {_ELSEWHERE}")


def recorded_original(checkpoint: str | Path) -> str | None:
    """What a verification of a local checkpoint reads, though no option names it."""
    try:
        record = record_in(Path(checkpoint).expanduser())
    except (QconvertError, OSError):  # the command itself says what is wrong
        return None
    return record.source.model if record else None


def void_pages(
    junit: Path | None, html: Path | None, sources: Iterable[str | Path | None] = ()
) -> None:
    """An earlier report becomes an incomplete one, in case the command does not get to its own.

    A missing file would leave many CI systems green. Any other file is left for `check_pages`.
    """
    unfinished = {"qconvert": Report(skipped=["all: the command did not start, or did not finish"])}
    sources = list(sources)
    for kind, path in _pages(junit, html):
        with suppress(QconvertError, OSError):
            if not _is_stream(path) and path.stat().st_size:
                check_report_path(path, kind, sources)
                write_report(path, kind, _page(kind, unfinished, None, None))


def write_pages(
    reports: Mapping[str, Report],
    junit: Path | None,
    html: Path | None,
    created: str | None = None,
    comparison: Comparison | None = None,
) -> None:
    for kind, path in _pages(junit, html):
        write_report(path, kind, _page(kind, reports, created, comparison))


def _pages(junit: Path | None, html: Path | None) -> list[tuple[Kind, Path]]:
    given: dict[Kind, Path | None] = {"junit": junit, "html": html}
    return [(kind, path) for kind, path in given.items() if path]


def _page(
    kind: Kind, reports: Mapping[str, Report], created: str | None, comparison: Comparison | None
) -> bytes:
    if kind == "junit":
        return junit_xml(reports, created, comparison)
    from qconvert.reports.html import render

    return render(reports, created, comparison).encode()


def write_report(path: Path, kind: Kind, content: bytes) -> None:
    if _is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    check_report_path(path, kind)  # hours may have passed
    place = _resolved(path)
    place.parent.mkdir(parents=True, exist_ok=True)
    write_at_once(place, content)


def remove_report(path: Path, kind: Kind) -> None:
    if not _is_stream(path):
        check_report_path(path, kind)
        _resolved(path).unlink(missing_ok=True)


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `resolve`, it bears a loop of links


def _folders(models: Iterable[str | Path | None]) -> list[Path]:
    return [_resolved(Path(x).expanduser()) for x in models if x is not None]


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo() or str(path) in ("/dev/stdout", "/dev/stderr")


def _is_replaceable(path: Path, kind: Kind) -> bool:
    """An empty file, as mktemp leaves it, has nothing to lose."""
    if not path.is_file() or path.stat().st_size > TABLE_BYTES:
        return False
    content = path.read_bytes()
    return not content or bool(re.fullmatch(_FRAMES[kind], content.rstrip(), re.S))
