"""`--serve`: starts the real server on a checkpoint, puts the probes to it, and stops it.

This comes before the forward pass. The server then has the GPU to itself, its release is known
when the files are judged, and a command line that does not work costs no hours.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from qconvert import rules
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.accuracy.examination import Examination
from qconvert.checks.contents import Contents
from qconvert.checks.endpoint import api
from qconvert.checks.endpoint.address import Address
from qconvert.checks.endpoint.api import Endpoint
from qconvert.checks.endpoint.connect import ANY_TOKENS, connect, release
from qconvert.checks.endpoint.pooling import observe_outputs
from qconvert.checks.endpoint.probes import ALONE, Observed
from qconvert.checks.endpoint.run import (
    Heard,
    Judged,
    described,
    hear,
    probes_from_tokenizer,
    text_rows,
)
from qconvert.checks.expected_outputs import ExpectedOutputs, Scored
from qconvert.checks.replies import REPLY_TOKENS
from qconvert.checks.serve.failure import Failure, diagnose
from qconvert.checks.serve.launcher import Launcher
from qconvert.checks.serve.process import Running, new_log, running, start_seconds
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.models.lookup import any_naming
from qconvert.options import VerifyOptions
from qconvert.progress import say
from qconvert.servers.base import Release
from qconvert.servers.versions import names_version, parse_server
from qconvert.servers.vllm.architectures.runner import is_pooling

_DYING_SECONDS = 5.0  # a server whose engine has failed a request takes a moment to exit

Ask = Callable[[Endpoint], Heard]


@dataclass(frozen=True)
class Reading:
    """What the static checks make of the files, by one release's rules."""

    contents: Contents | None
    command: str
    findings: list[Finding]


@dataclass
class Served:
    """`release` is the one that ran, as far as it has said. `remarks` are about that."""

    release: Release
    log: Path
    has_our_files: bool
    heard: Heard | None = None
    failure: Failure | None = None
    remarks: list[Finding] = field(default_factory=list)

    def judged(self, judge: Callable[[Heard], Judged]) -> Judged:
        unasked = Judged(described(None), skipped=["the server's probes: it did not start"])
        judged = judge(self.heard) if self.heard else unasked
        judged.part["log"] = str(self.log)
        judged.has_our_files = self.has_our_files
        if self.failure:
            if self.failure.is_explained:
                judged.findings = [x for x in judged.findings if x.code != "server-request-failed"]
            judged.findings.insert(0, self.failure.finding)
            judged.is_complete = False
        return judged


def serve(
    launcher: Launcher,
    checkpoint: Checkpoint,
    read: Callable[[Release], Reading],
    targets: list[str],
    options: VerifyOptions,
    exams: Examination | None = None,
) -> Served:
    """It is started once more if its own release needs other flags than the one expected."""
    expected = read(launcher.release)
    launcher.check_fit(expected.contents.layout if expected.contents else None)
    ask, generates = _probes(checkpoint, expected.contents, options)
    ask = partial(_then_examine, ask, exams) if exams else ask
    _free_the_gpu()
    attempt = partial(_attempt, checkpoint=checkpoint, ask=ask, generates=generates, gpus=targets)
    served = attempt(launcher, expected.command)
    actual = read(served.release)
    if launcher.taken_from(actual.command) != launcher.taken_from(expected.command):
        say(f"It is {served.release.title}, which needs other flags")
        served = attempt(replace(launcher, release=served.release), actual.command)
    if names_version(options.server):
        served.remarks = _other_release(parse_server(options.server), served.release, read)
    return served


def _attempt(
    launcher: Launcher,
    command: str,
    checkpoint: Checkpoint,
    ask: Ask,
    generates: bool,
    gpus: list[str],
) -> Served:
    seconds, address = start_seconds(checkpoint.nbytes), launcher.address()
    served = Served(launcher.release, new_log(), launcher.passes_checkpoint)
    say(f"Starting {launcher.describe(command)}")
    say(f"  It has {seconds:g} s to be ready. Its log is {served.log}")
    scratch = Path(tempfile.mkdtemp(prefix="qconvert-serve-"))
    line = launcher.line(command, checkpoint.location.name, address, scratch)
    with running(line, served.log, scratch) as server:
        trouble: str | None = f"was not ready within {seconds:g} s"
        if is_ready := server.becomes_ready(address, seconds):
            trouble = _probe(served, server, address, checkpoint.name, ask, generates)
        status = server.status()
        if trouble or status is not None:  # now, since stopping it adds errors to its log
            served.failure = diagnose(served.log, trouble, status, is_ready, checkpoint.name, gpus)
    if served.heard:
        served.release = release(served.heard.endpoint, served.release)
    elif served.failure and served.failure.release:
        served.release = served.failure.release
    return served


def _probe(
    served: Served, server: Running, address: Address, name: str, ask: Ask, generates: bool
) -> str | None:
    """Says what went wrong, if the log may tell why."""
    try:
        served.heard = ask(connect(address, name, generates))
    except QconvertError as error:
        server.status(_DYING_SECONDS)
        return f"has started, but qconvert {error}"
    errors = (x.error for x in served.heard.seen.failures)
    if failed := next((x for x in errors if x.kind in ("broken", "gone", "slow")), None):
        server.status(_DYING_SECONDS)
        return f"failed a probe ({failed})"
    return None


def _probes(
    checkpoint: Checkpoint, contents: Contents | None, options: VerifyOptions
) -> tuple[Ask, bool]:
    """Made before it starts. Also gives whether it is to generate from token ids."""
    if contents and contents.layout.blueprint.draft:
        return _ask_the_target, True
    if any_naming(checkpoint).blueprint.encoded:
        why = "it has loaded the checkpoint, but takes only audio, which qconvert does not send"
        return partial(Heard, why_unasked=why), False
    generates = not is_pooling(checkpoint)
    try:
        if generates:
            asked = probes_from_tokenizer(checkpoint, options, is_run_later=not options.static)
            return lambda endpoint: hear(endpoint, checkpoint, asked, options), True
        if contents:
            return _pooling_probes(contents, options), False
        why = "the checkpoint is not understood"
    except QconvertError as error:
        why = error.message
    return partial(Heard, why_unasked=why), generates


def _then_examine(ask: Ask, exams: Examination, endpoint: Endpoint) -> Heard:
    heard = ask(endpoint)
    exams.ask_server(endpoint)
    return heard


def _ask_the_target(endpoint: Endpoint) -> Heard:
    """The replies are the target's whatever the draft proposes, so only failing tells anything."""
    seen, ask = Observed([], []), partial(api.generate, endpoint, [ANY_TOKENS], REPLY_TOKENS, False)
    seen.attempt(ALONE, len(ANY_TOKENS), ask)
    return Heard(endpoint, seen=seen)


def _pooling_probes(contents: Contents, options: VerifyOptions) -> Ask:
    from qconvert.calibration.pooling_samples import pooling_samples
    from qconvert.calibration.tokens import load_tokenizer

    checkpoint, layout = contents.checkpoint, contents.layout
    tokenizer = load_tokenizer(checkpoint, options.trust_remote_code)
    given = tokenizer, checkpoint, layout, options.num_samples, options.max_seq_len, None
    taken = pooling_samples(text_rows(options, is_pooling=True), *given, in_passages=True)
    asked = ExpectedOutputs([Scored(list(x.sample)) for x in taken])

    def ask(endpoint: Endpoint) -> Heard:
        seen = Observed(asked.scored, [])
        return Heard(endpoint, asked, seen, outputs=observe_outputs(endpoint, seen, layout.task))

    return ask


def _free_the_gpu() -> None:
    """`quantize`, or the caller's earlier work, may have left memory in torch's cache."""
    if "torch" in sys.modules:
        from qconvert.runtime.memory import release_memory

        release_memory()


def _other_release(
    named: Release, actual: Release, read: Callable[[Release], Reading]
) -> list[Finding]:
    """One release's pass does not excuse what the rules say of the release that was asked for."""
    shared = {(x.code, x.where) for x in read(actual).findings if x.severity == "error"}
    errors = [x for x in read(named).findings if x.severity == "error"]
    is_near = (named.name, named.major, named.minor) == (actual.name, actual.major, actual.minor)
    if is_near and all((x.code, x.where) in shared for x in errors):
        return []
    message = f"--server names {named.title}, but {actual.title} was started, and is judged"
    return [rules.finding("server-other-release", "--server", message), *errors]
