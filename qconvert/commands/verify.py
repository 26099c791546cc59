"""`verify`: judges any checkpoint from its files alone."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from qconvert.calibration.data.questions import rows_to_measure
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import default_evaluation_rows
from qconvert.checkpoint.fingerprint import source_of
from qconvert.checkpoint.hub.prefetch import prefetching
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization.quantized_source import declared_method, holds_codes
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record, read_record
from qconvert.checks.accuracy.examination import Examination, examination_for
from qconvert.checks.accuracy.requests import Exam
from qconvert.checks.compatibility import check_release, oldest_server
from qconvert.checks.contents import Contents
from qconvert.checks.expected_outputs import ExpectedOutputs
from qconvert.checks.fleet import SharedRuns, fleet_report, worst_member
from qconvert.checks.gates import check_gates, limits_in, refuse_unfit
from qconvert.checks.qweight import check_dropped
from qconvert.checks.serve_advice import advise
from qconvert.checks.start import Start
from qconvert.checks.static.run import StaticResult, check_static
from qconvert.checks.static.shards import check_checksums
from qconvert.checks.weights.finite import Scan, scan_weights
from qconvert.commands.device import check_machine, cluster_for, resolve_fleet, targets_to_run
from qconvert.commands.publish import check_push, push_if_passed
from qconvert.commands.reference import NoReference, as_reference, compare_files, find_reference
from qconvert.errors import QconvertError
from qconvert.findings import Finding, has_error, has_fault
from qconvert.models.lookup import any_naming
from qconvert.options import VerifyOptions, with_keywords
from qconvert.planning.servability import describe_support
from qconvert.reports.report import Report, conclude
from qconvert.servers.base import Release
from qconvert.servers.interface import server_of
from qconvert.servers.versions import installed_server, names_version, parse_server
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.fleet import Member, architectures
from qconvert.targets.gpus import TARGETS, Target

if TYPE_CHECKING:
    from qconvert.checks.endpoint.api import Endpoint
    from qconvert.checks.endpoint.run import Judged
    from qconvert.checks.forward.reference_run import ReferenceRun
    from qconvert.commands.verify_serve import Reading, Served


@dataclass(frozen=True)
class Beside:
    """What a checkpoint shares with the others of `count` that are compared.

    It is judged on the tokens of `original`, whose run is kept in `runs`, and takes the `exams`.
    """

    original: Checkpoint | None
    no_comparison: str
    runs: dict[Checkpoint, "ReferenceRun"]
    count: int
    exams: Sequence[Exam]


@with_keywords(VerifyOptions)
def verify(options: VerifyOptions) -> Report:
    """Judge `checkpoint`. A broken one gives a failing report; bad input raises QconvertError."""
    return judge_checkpoint(options)


def judge_checkpoint(options: VerifyOptions, beside: Beside | None = None) -> Report:
    static = options.static
    if options.push_to is not None:
        check_push(options.push_to, options.checkpoint, options.reference, options.adapter)

    opened = open_checkpoint(options.checkpoint, as_served=True).trusting(options.trust_remote_code)
    record = read_record(opened.location)
    target = options.target or (record.options.target if record else None)
    fleet = resolve_fleet(target, options.device) if target else ()
    server = options.server or (record.options.server if record else None)
    version = parse_server(server) if server else installed_server() or NEWEST
    launcher = endpoint = served = None
    # These come first, so that an absent server does not cost a forward pass.
    if options.serves:
        from qconvert.checks.serve.launcher import find_launcher

        launcher = find_launcher(options.server_command, options.server, server)
    elif options.endpoint is not None:
        endpoint, version = _connect(options.endpoint, opened, version, options.server)
    gpus: Sequence[Target | None] = [*architectures(fleet)] or [None]
    if not static:
        gpus = targets_to_run(options.device, gpus, options.require_native, options.ray)
    rows = rows_for(options, opened)
    exams = examination_for(options, opened, beside.exams if beside else ())
    original, no_comparison = None, "--no-reference"
    if beside:
        original, no_comparison = beside.original, beside.no_comparison
    elif options.needs_original:
        try:
            original = find_original(options, record, opened)
        except NoReference as error:
            no_comparison = str(error)

    # With no original to name, the checkpoint is all that the report was made from.
    source = (record and record.source.for_report()) or source_of(original or opened).for_report()
    blank = Report(
        tp=options.tp or (record.options.tp if record else 1),
        checkpoint=opened.name,
        sizes={"checkpoint": opened.nbytes},
        source=source,
    )

    @cache
    def subject_for(release: Release) -> _Subject:
        given = rows, original, no_comparison, len(gpus), replace(blank, server=str(release))
        return _Subject(options, opened, record, fleet, release, *given, beside, exams=exams)

    if launcher:
        from qconvert.commands.verify_serve import serve

        names = [gpu.name for gpu in gpus if gpu]
        served = serve(
            launcher, opened, lambda x: _read(subject_for(x), gpus), names, options, exams
        )
        version = served.release
    elif endpoint and exams:
        exams.ask_server(endpoint)
    subject = subject_for(version)
    with nullcontext(False) if static else cluster_for(options) as is_spread:
        judged = {gpu: _judge(subject, subject.blank_for(gpu), gpu, is_spread) for gpu in gpus}
    report, expectation = _concluded(subject, judged, fleet)
    if outcome := _judge_server(subject, report, expectation, served or endpoint):
        from qconvert.checks.endpoint.connect import release
        from qconvert.checks.endpoint.run import add_server, settled

        answering = release(endpoint, version) if endpoint else version
        if outcome.confirms_the_files and answering == version:
            for own in judged.values():
                own.report.findings = settled(own.report.findings)
            report, _ = _concluded(subject, judged, fleet)
        report.findings += served.remarks if served else []
        add_server(report, outcome, options.strict)
    return push_if_passed(opened.location.root, options.push_to, report)


def rows_for(options: VerifyOptions, model: Checkpoint) -> list[Row]:
    if options.data is None and not (options.samples or options.seq_len):
        return default_evaluation_rows()
    return rows_to_measure(options, is_pooling(model))


def _connect(
    url: str, checkpoint: Checkpoint, expected: Release, named: str | None
) -> tuple["Endpoint", Release]:
    """Gives the release whose rules apply: the one that answers, unless --server has a number."""
    from qconvert.checks.endpoint.address import parse_address
    from qconvert.checks.endpoint.connect import connect, release

    name = checkpoint.name
    if is_pooling(checkpoint):
        message = f"--endpoint tests a server that generates text, which {name} does not"
        raise QconvertError(message, "drop --endpoint, or use --serve")
    if any_naming(checkpoint).blueprint.encoded:
        message = f"--endpoint sends text, and a server of {name} takes only audio"
        raise QconvertError(message, "drop --endpoint")
    endpoint = connect(parse_address(url), name)
    return endpoint, expected if names_version(named) else release(endpoint, expected)


@dataclass
class _Subject:
    """What is verified, and the work on it that is done once for all `gpu_count` targets."""

    options: VerifyOptions
    opened: Checkpoint
    record: Record | None
    fleet: Sequence[Member]
    server: Release
    rows: Sequence[Row]
    original: Checkpoint | None
    no_comparison: str
    gpu_count: int
    blank: Report
    beside: Beside | None
    runs: SharedRuns[tuple[bool, ExpectedOutputs | None]] = field(default_factory=SharedRuns)
    exams: Examination | None = None

    def blank_for(self, gpu: Target | None) -> Report:
        return replace(deepcopy(self.blank), target=gpu.name if gpu else None)

    @cached_property
    def static(self) -> StaticResult:
        return check_static(self.opened, self.options.kv_cache_dtype, self.server)

    @property
    def without_audio(self) -> bool:
        return bool(self.record and self.record.options.without_audio)

    @property
    def widths(self) -> dict[str, Any]:
        """Those that the record says were padded, as they were before."""
        return loosely((self.record and self.record.channels) or {}, "widths", dict)

    def start(self, gpu: Target | None) -> Start:
        flags = self.options.dtype, self.options.kv_cache_dtype, self.options.quantization
        return Start(self.static, gpu, self.server, self.blank.tp, *flags)

    @cached_property
    def scan(self) -> Scan:
        return scan_weights(self.opened, (self.record and self.record.checksums) or ())

    @cached_property
    def changed(self) -> list[Finding]:
        known = self.scan.checksums if "scan" in vars(self) else None
        return list(check_checksums(self.opened, self.record, known))

    @cached_property
    def reference(self) -> tuple["ReferenceRun", list[Finding]]:
        from qconvert.checks.forward.reference_run import ReferenceRun  # torch loads slowly

        assert self.original and self.static.contents
        original, remarks = as_reference(self.original, self.static.contents)
        runs: dict[Checkpoint, ReferenceRun] = self.beside.runs if self.beside else {}
        count = self.beside.count if self.beside else 1
        if self.original not in runs:
            runs[self.original] = ReferenceRun(original, is_shared=self.gpu_count * count > 1)
        return runs[self.original], remarks


class _Files(NamedTuple):
    """Their report on one GPU, before its verdict; and what a server of them must say."""

    report: Report
    is_complete: bool
    expectation: ExpectedOutputs | None


def _concluded(
    subject: _Subject, judged: Mapping[Target | None, _Files], fleet: Sequence[Member]
) -> tuple[Report, ExpectedOutputs | None]:
    strict = subject.options.strict
    own = {gpu: conclude(replace(x.report), x.is_complete, strict) for gpu, x in judged.items()}
    if len(own) == 1:
        (gpu,) = own
        return own[gpu], judged[gpu].expectation
    reports = {member: own[member.target] for member in fleet}
    worst = worst_member(reports).target
    return fleet_report(reports, subject.start(worst).contents, strict), judged[worst].expectation


def _read(subject: _Subject, gpus: Sequence[Target | None]) -> "Reading":
    """What `--serve` needs of the files. Of a fleet's commands it takes this machine's."""
    from qconvert.commands.verify_serve import Reading

    commands, findings = {}, []
    for gpu in gpus:
        start = subject.start(gpu)
        commands[gpu] = server_of(start.release).serve_command(start.launch(subject.without_audio))
        findings += [*start.static.findings, *start.findings]
    command = max(commands.values(), key=len)  # if this machine is no member
    if len(set(commands.values())) > 1:
        command = commands.get(check_machine(subject.options.device, None, False), command)
    return Reading(subject.static.contents, command, findings)


def _judge_server(
    subject: _Subject,
    files: Report,
    expectation: ExpectedOutputs | None,
    server: "Served | Endpoint | None",
) -> "Judged | None":
    if server is None:
        return None
    from qconvert.checks.endpoint.api import Endpoint
    from qconvert.checks.endpoint.run import Heard, hear, judge_heard

    opened, options = subject.opened, subject.options
    contents = subject.start(TARGETS.get(files.target or "")).contents
    schemes = list(contents.schemes.values()) if contents else []

    def judge(heard: Heard) -> "Judged":
        return judge_heard(heard, files.verdict, opened, schemes, expectation, options)

    if isinstance(server, Endpoint):
        return judge(hear(server, opened, expectation, options))
    return server.judged(judge)


def _judge(subject: _Subject, report: Report, gpu: Target | None, is_spread: bool) -> _Files:
    options, opened = subject.options, subject.opened
    static, original = options.static, subject.original
    changed: list[Finding] = []
    dropped: list[Finding] = []
    start = subject.start(gpu)

    def finish(complete: bool, expectation: ExpectedOutputs | None = None) -> _Files:
        complete &= subject.exams is None or subject.exams.finish(report)
        report.findings[:0] = dropped
        report.findings += changed  # last: the forward pass says more of what a change does
        if start.contents and not has_error(report.findings):
            advise(report, start, subject.without_audio)
        return _Files(report, complete, expectation)

    contents = _check_files(report, start)
    if contents:
        # An earlier release serves it, so whether its weights are sound is still worth a run.
        dropped += check_dropped(contents, start.release)
        report.findings = [x for x in report.findings if x not in dropped]
        report.model_task = contents.layout.task
        if not has_error(report.findings):  # a lost file may have changed the task
            refuse_unfit(limits_in(vars(options)), opened, contents.layout.task)
            report.capacity = start.capacity(subject.fleet, subject.widths) if gpu else []
    if original:
        compare_files(report, opened, original, contents)
    is_sound = not has_fault(report.findings)
    # Before the weights are downloaded and scanned. Each worker tests its own kernels.
    if contents and is_sound and not (static or is_spread):
        from qconvert.commands.self_test import before_verifying

        before_verifying(report, contents, gpu, options)
    if not static and (is_sound or not opened.bytes_to_download):
        with prefetching(opened):
            report.findings += subject.scan.findings if is_sound else []
            changed += subject.changed
    if contents is None:
        report.skipped.append("all but the scan of stored values: the checkpoint is not understood")
        return finish(complete=False)
    why_unrun = contents.layout.blueprint.why_guessed
    if static or has_fault(report.findings):
        why = "as asked" if static else "the errors above come first"
        report.skipped.append(f"the forward pass: {why}")
        return finish(complete=not why_unrun or bool(contents.layout.blueprint.draft))

    from qconvert.commands.verify_forward import arithmetic_of, verify_forward

    run = None
    if original:
        run, remarks = subject.reference
        original, report.reference = run.checkpoint, run.checkpoint.name
        report.findings += remarks
    else:
        report.skipped.append(f"the comparison with a reference: {subject.no_comparison}")
    if why_unrun:
        from qconvert.commands.verify_weights import judges_draft, verify_weights

        report.skipped.append(f"the forward pass: {why_unrun}")
        stored = subject.static.contents or contents  # no run shows what a flag would round
        with prefetching(original or opened):
            is_judged = original is not None and verify_weights(report, stored, original)
        return finish(complete=is_judged and judges_draft(report, contents, options))
    given = subject.rows, options, subject.exams, bool(subject.beside)
    forward = partial(verify_forward, report, contents, run, *given)
    with prefetching(original or opened):
        complete, expectation = subject.runs.once(arithmetic_of(report, contents), report, forward)
    report.findings += check_gates(report, limits_in(vars(options)))
    return finish(complete and (options.no_reference or original is not None), expectation)


def _check_files(report: Report, start: Start) -> Contents | None:
    """The static checks, for the server's settings, which it notes in the report."""
    report.findings += start.with_scales_cure([*start.static.findings, *start.findings])
    if (contents := start.contents) is None:
        return None
    report.schemes = [scheme.name for scheme in dict.fromkeys(contents.schemes.values())]
    report.dtype, report.kv_cache_dtype = start.served_dtype, start.served_cache
    if start.target:
        oldest = oldest_server(start.candidate, start.target, start.tp)
        report.oldest_server = str(oldest) if oldest else None
        report.kernels = start.kernels()
        return contents
    for name, gpu in TARGETS.items():
        faults = check_release(start.candidate, gpu, start.release)
        report.targets[name] = describe_support([*start.on_kernels(gpu), *faults])
    return contents


def find_original(options: VerifyOptions, record: Record | None, opened: Checkpoint) -> Checkpoint:
    """A 16-bit model that only the server's flags round is its own, if nothing names another."""
    is_plain = not (declared_method(opened.config) or holds_codes(opened))
    is_rounded = options.quantization or options.kv_cache_dtype.startswith("fp8")
    is_named = options.reference is not None or options.adapter is not None
    if is_named or not is_rounded or not is_plain:
        return find_reference(options.reference, record, opened, options.adapter)
    with suppress(NoReference):  # its card names the model that it was tuned from, so not that
        if record and record.has_original:
            return find_reference(None, record, opened)
    return opened
