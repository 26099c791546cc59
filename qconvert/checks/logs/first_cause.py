"""Which of a log's errors came first and caused the others, and which row of the table it is."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from qconvert import rules
from qconvert.checks.logs.condense import letters
from qconvert.checks.logs.facts import Setup
from qconvert.checks.logs.features import involved
from qconvert.checks.logs.known_faults import could_be_known
from qconvert.checks.logs.messages import Message
from qconvert.checks.logs.patterns import key_of, pattern
from qconvert.checks.logs.widths import is_narrow
from qconvert.rules import LoggedError

# What one process says when another has died, and what only passes an error on.
_CASCADE = re.compile(
    r"Engine ?core init|Engine(?:Dead|Generate)Error|Engine process failed|WorkerProc init"
    r"|EngineCore (?:failed to start|encountered)|WorkerProc (?:failed|hit)|died unexpectedly"
    r"|Engine(?: core proc|Core).{0,40} died|Engine loop has died|Background loop has|EOFError"
    r"|KeyboardInterrupt|CancelledError|SystemExit|BrokenPipe|Connection (?:closed|reset) by"
    r"|Worker failed with error|ChildFailedError|Actor(?:Died|Unavailable)Error|RayTaskError"
    r"|CalledProcessError|RuntimeError: cancelled|Received sigquit|hit an exception"
    r"|scheduler (?:is dead|died)|Initialization failed|Error raised in subprocess"
    r"|BackendCompilerFailed|failed to be inspected",
    re.I,
)
_STOPPING = re.compile(r"(?i)shut|exit|terminat|kill|abort|clean|destroy|\" 50\d|parent process")
_READY = re.compile(
    r"Application startup complete|fired up and ready|Starting vLLM (?:API )?server"
)
_NEW_RUN = re.compile(r"server_args=|server version|non-default args|args: Namespace")
# A traceback that reaches one of these ended its process, whatever is logged next.
_TOP_FRAME = re.compile(
    r"/bin/vllm|_run_module_as_main|in (?:_bootstrap|run_engine_core|worker_main|run_scheduler_pro)"
)
_ERRORS = ("exception", "error", "plain")
_QUOTED_ERROR = re.compile(r"\b[A-Z]\w{1,60}(?:Error|Exception): \S[^\n]*")
_CLASS = re.compile(r"^[\w.]{1,100}(?:Error|Exception):? ?")
_LOOK_AHEAD = 200
_CHARACTERS_AROUND = 300
_MOST_TRIES = 60  # of one text: a log that repeats it more often says nothing new


@dataclass(frozen=True)
class Match:
    """`at` counts messages, and `line` the lines within that message."""

    row: LoggedError
    message: Message
    at: int
    line: int
    values: Mapping[str, str]
    start: int
    setup: Setup


@dataclass(frozen=True)
class FirstError:
    """`is_cascade` says that the log has only the errors that follow from an earlier one."""

    message: Message
    is_cascade: bool = False


def first_cause(
    messages: Sequence[Message], setup_at: Callable[[int], Setup]
) -> Match | FirstError | None:
    """The general rows are asked only about a first error whose own text is in no row."""
    rows, messages = rules.logged_errors(), _with_frames(messages)
    log = "\n".join(dict.fromkeys(x.text for x in messages if x.kind != "request"))
    matches = _matches([x for x in rows if not x.is_general], messages, setup_at, log)
    cause = _first(messages, sorted(matches, key=lambda x: (x.at, x.line)))
    if not isinstance(cause, FirstError):
        return cause
    # What follows its first lines is advice, or the rest of the report.
    first, *rest = cause.message.lines
    said = replace(
        cause.message, lines=[first, *(x for x in rest[:1] if x.number <= first.number + 1)]
    )
    return next(_matches([x for x in rows if x.is_general], [said], setup_at, log), cause)


def _with_frames(messages: Sequence[Message]) -> list[Message]:
    """An error is often logged or quoted by itself, and only later with its traceback."""

    def words(message: Message) -> str:
        return _CLASS.sub("", message.lines[0].text.strip())

    frames = {words(x): x.frames for x in reversed(messages) if x.frames and words(x)}
    return [
        replace(x, frames=frames[words(x)])
        if x.kind in _ERRORS and not x.frames and words(x) in frames
        else x
        for x in messages
    ]


def _first(messages: Sequence[Message], matches: Sequence[Match]) -> Match | FirstError | None:
    """A later error is never given for an earlier one that is not known."""
    survived = _survived(messages)
    errors = [x for x in matches if x.message.kind in _ERRORS and not x.row.is_symptom]
    errors = [x for x in errors if x.at not in survived]
    known = {x.at for x in errors} | survived
    unknown = (
        at
        for at, message in enumerate(messages)
        if message.kind == "exception" and at not in known and not _is_cascade(message)
    )
    stranger = next((at for at in unknown if not _went_on(messages, at)), None)

    fatal = [x for x in errors if not (x.row.is_survivable and _went_on(messages, x.at))]
    fatal = [x for x in fatal if stranger is None or not _is_remark(x)]
    for match in sorted(fatal, key=lambda x: (x.row.is_vague, _is_remark(x))):
        if stranger is None or match.at < stranger or _wraps(match, messages, stranger):
            return _more_exact(match, matches)
    if stranger is not None:
        return FirstError(messages[stranger])

    ready = max((at for at, x in enumerate(messages) if _READY.search(x.text[:200])), default=-1)
    lesser = (
        *(x for x in errors if x.at > ready and not _is_remark(x)),
        *(x for x in matches if x.message.kind == "prose" and not x.row.is_symptom),
        *(x for x in matches if x.row.is_symptom),
    )
    return next(iter(lesser), None) or _other_error(messages, ready)


def _survived(messages: Sequence[Message]) -> set[int]:
    """All that a run logged before it was ready, such as the kernels that its tuner ruled out."""
    survived: set[int] = set()
    start = 0
    for at, message in enumerate(messages):
        opening = message.text[:200]
        is_end = message.kind in _ERRORS and _is_cascade(message)
        is_end |= any(map(_TOP_FRAME.search, message.frames))
        if is_end or message.kind == "prose" or _NEW_RUN.search(opening):
            start = at + 1
        elif _READY.search(opening):
            survived.update(range(start, at))
            start = at + 1
    return survived


def _is_remark(match: Match) -> bool:
    """A library that is missing or unfit is often only mentioned, since nothing needs it."""
    row = match.row
    return row.is_survivable and row.blame[0] == "machine" and match.message.kind != "exception"


def _matches(
    rows: Sequence[LoggedError],
    messages: Sequence[Message],
    setup_at: Callable[[int], Setup],
    log: str,
) -> Iterator[Match]:
    """Within a line, those of earlier rows come first."""
    squeezed = [letters(x.text) for x in messages]
    everything = b" ".join(squeezed)
    in_log: dict[str, bool] = {}
    for row in rows:
        kinds = (*_ERRORS, "prose", *["warning"] * row.may_warn)
        kinds += ("info", "request") * row.is_symptom
        for text in row.texts:
            if (key := key_of(text)) not in everything:
                continue
            tries: Counter[str] = Counter()
            for at, message in enumerate(messages):
                if message.kind not in kinds or key not in squeezed[at]:
                    continue
                tries[message.kind] += 1
                if tries[message.kind] <= _MOST_TRIES and (found := _search(text, message)):
                    line, setup = (
                        message.text.count("\n", 0, found.start()),
                        setup_at(message.number),
                    )
                    match = Match(row, message, at, line, found.groupdict(), found.start(), setup)
                    if _applies(match, messages, log, in_log):
                        yield match


def _search(text: str, message: Message) -> re.Match[str] | None:
    """Of a request, only the reply counts: a prompt may quote any error."""
    start = 0
    if message.kind == "request":
        if not (reply := re.search(r"output: |out=\{|Generated text: ", message.text)):
            return None
        start = reply.start()
    return pattern(text).search(message.text, start)


def _applies(match: Match, messages: Sequence[Message], log: str, in_log: dict[str, bool]) -> bool:
    row, setup, frames = match.row, match.setup, match.message.frames
    place = "\n".join([*frames, match.message.text])
    raised_in = "".join(match.message.files[-1:])
    subjects = {
        **setup.flags,
        **match.values,
        "error": match.message.text,
        "frames": "\n".join(frames),
        "raised_in": raised_in,
        "origin": f"{raised_in}\n{match.message.text}".lstrip(),
        "place": place,
        "around": place if frames else f"{_before(messages, match.at)}\n{place}",
        "feature": " ".join(involved(setup.features, match.message.innermost).values()),
        "share": "narrow" if is_narrow(match.values, setup.tp) else "",
        "server": setup.server,
        "release": setup.release.version if setup.release else "",
        "model": setup.model,
        "method": setup.method,
        "tp": str(setup.tp or ""),
        "gpu": f"{setup.platform} {setup.target.generation if setup.target else ''} {setup.gpu}",
    }

    def has(subject: str, regex: str) -> bool:
        if subject != "log":
            return bool(re.search(regex, subjects.get(subject, ""), re.I | re.M))
        if regex not in in_log:
            in_log[regex] = bool(re.search(regex, log, re.I))
        return in_log[regex]

    return (
        all(has(*x) for x in row.when.items())
        and not any(has(*x) for x in row.unless.items())
        and could_be_known(row, setup)
    )


def _before(messages: Sequence[Message], at: int) -> str:
    """Without a traceback, the words that lead up to an error tell where it happened."""
    said = (x.text for x in messages[max(0, at - 2) : at] if x.kind != "request")
    return "\n".join(said)[-_CHARACTERS_AROUND:]


def _is_cascade(message: Message) -> bool:
    return bool(_CASCADE.search(message.text[:200]))


def _went_on(messages: Sequence[Message], at: int) -> bool:
    """Whether the process did more work after this error, which it therefore survived."""
    error = messages[at]
    if any(map(_TOP_FRAME.search, error.frames)):
        return False
    for later in messages[at + 1 : at + _LOOK_AHEAD]:
        if later.kind in _ERRORS and _is_cascade(later):
            return False
        if later.kind in ("info", "request") and error.worker in ("", later.worker):
            return not _STOPPING.search(later.text[:200])
    return False


def _wraps(match: Match, messages: Sequence[Message], root: int) -> bool:
    """Whether a library has caught the unknown exception, and said exactly what it means."""
    chain = [
        x
        for x in messages[root + 1 : match.at + 1]
        if x.kind == "exception" and x.worker == match.message.worker
    ]
    return not match.row.is_vague and all(x.is_chained for x in chain) and bool(chain)


def _more_exact(match: Match, matches: Sequence[Match]) -> Match:
    """A driver's or a library's fault is often only a warning, and the error comes much later."""
    if not (match.row.is_vague and match.row.blame[0] == "machine"):
        return match
    warned = (x for x in matches if x.message.kind == "warning" and not x.row.is_symptom)
    return next((x for x in warned if x.at < match.at), match)


def _other_error(messages: Sequence[Message], ready: int) -> FirstError | None:
    errors = [
        x
        for x in messages[ready + 1 :]
        if x.kind in ("exception", "error")
        or (x.kind == "plain" and x.lines[0].has_prefix and _is_cascade(x))  # SGLang has no levels
    ]
    if ready < 0 and all(map(_is_cascade, errors)):
        errors += _quoted_errors(messages)
    errors.sort(key=lambda x: (_is_cascade(x), x.kind != "exception"))
    is_stop = errors and re.search("KeyboardInterrupt|CancelledError", errors[0].text[:200])
    return FirstError(errors[0], _is_cascade(errors[0])) if errors and not is_stop else None


def _quoted_errors(messages: Sequence[Message]) -> Iterator[Message]:
    """Those that a person has put within a sentence."""
    for line in (line for x in messages if x.kind == "prose" for line in x.lines):
        if found := _QUOTED_ERROR.search(line.text):
            is_code = line.text.count("`", 0, found.start()) % 2
            text = found[0].partition("`")[0] if is_code else found[0]
            yield Message("exception", [replace(line, text=text)])
