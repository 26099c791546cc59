"""`verify`: judges any checkpoint from its files alone."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import default_evaluation_rows, evaluation_rows
from qconvert.checkpoint.fingerprint import source_of
from qconvert.checkpoint.hub.prefetch import prefetching
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record, read_record
from qconvert.checks.compatibility import check_release, check_target, oldest_server, read_candidate
from qconvert.checks.contents import Contents
from qconvert.checks.expected_outputs import ExpectedOutputs
from qconvert.checks.fleet import SharedRuns, fleet_report, worst_member
from qconvert.checks.gates import check_gates, limits_in, refuse_unfit
from qconvert.checks.static.run import StaticResult, check_static
from qconvert.checks.static.shards import check_checksums
from qconvert.checks.weights.finite import check_weights
from qconvert.commands.device import resolve_fleet, targets_to_run
from qconvert.commands.publish import check_push, push_if_passed
from qconvert.commands.reference import NoReference, as_reference, compare_files, find_reference
from qconvert.errors import QconvertError
from qconvert.findings import Finding, has_error
from qconvert.models.lookup import any_naming
from qconvert.options import VerifyOptions, with_keywords
from qconvert.planning.servability import describe_support, server_needs
from qconvert.planning.shapes import check_split
from qconvert.reports.report import Report, conclude
from qconvert.servers.base import Launch, Release
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import server_of
from qconvert.servers.versions import installed_server, parse_server
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.fleet import architectures
from qconvert.targets.gpus import TARGETS, Target

if TYPE_CHECKING:
    from qconvert.checks.forward.reference_run import ReferenceRun


@with_keywords(VerifyOptions)
def verify(options: VerifyOptions) -> Report:
    """Judge `checkpoint`. A broken one gives a failing report; bad input raises QconvertError."""
    static, no_reference = options.static, options.no_reference
    if options.push_to is not None:
        check_push(options.push_to, options.checkpoint, options.reference)

    opened = open_checkpoint(options.checkpoint, as_served=True).trusting(options.trust_remote_code)
    record = read_record(opened.location)
    target = options.target or (record.options.target if record else None)
    fleet = resolve_fleet(target, options.device) if target else ()
    server, endpoint = options.server, None
    if options.endpoint is not None:  # first, so that a wrong address does not cost a forward pass
        from qconvert.checks.endpoint.connect import connect, release

        if is_pooling(opened):
            message = f"--endpoint tests a server that generates text, which {opened.name} does not"
            raise QconvertError(message, "drop --endpoint")
        if any_naming(opened).blueprint.encoded:
            message = f"--endpoint sends text, and a server of {opened.name} takes only audio"
            raise QconvertError(message, "drop --endpoint")
        endpoint = connect(options.endpoint, opened.name)
        server = server or release(endpoint)
    server = server or (record.options.server if record else None)
    version = parse_server(server) if server else installed_server() or NEWEST
    gpus: Sequence[Target | None] = [*architectures(fleet)] or [None]
    if not static:
        gpus = targets_to_run(options.device, gpus, options.require_native)
    if options.data is None and not (options.samples or options.seq_len):
        rows = default_evaluation_rows()
    else:
        rows = evaluation_rows(
            options.data, options.num_samples, options.columns, is_pooling(opened)
        )
    original, no_comparison = None, "--no-reference"
    if not no_reference and (options.reference is not None or not static):
        try:
            original = find_reference(options.reference, record, opened)
        except NoReference as error:
            no_comparison = str(error)

    # With no original to name, the checkpoint is all that the report was made from.
    source = (record and record.source.for_report()) or source_of(original or opened).for_report()
    blank = Report(
        tp=options.tp or (record.options.tp if record else 1),
        server=str(version),
        checkpoint=opened.name,
        sizes={"checkpoint": opened.nbytes},
        source=source,
    )
    subject = _Subject(options, opened, record, version, rows, original, no_comparison, len(gpus))
    judged = {
        gpu: _judge(subject, replace(deepcopy(blank), target=gpu.name if gpu else None), gpu)
        for gpu in gpus
    }
    contents, (report, expectation) = subject.static.contents, judged[gpus[0]]
    if len(gpus) > 1:
        reports = {member: judged[member.target][0] for member in fleet}
        report = fleet_report(reports, contents, options.strict)
        _, expectation = judged[worst_member(reports).target]
    if endpoint:
        from qconvert.commands.verify_endpoint import add_endpoint

        schemes = list(contents.schemes.values()) if contents else []
        add_endpoint(report, endpoint, opened, schemes, expectation, options)
    return push_if_passed(opened.location.root, options.push_to, report)


@dataclass
class _Subject:
    """What is verified, and the work on it that is done once for all `gpu_count` targets."""

    options: VerifyOptions
    opened: Checkpoint
    record: Record | None
    server: Release
    rows: Sequence[Row]
    original: Checkpoint | None
    no_comparison: str
    gpu_count: int
    runs: SharedRuns[tuple[bool, ExpectedOutputs | None]] = field(default_factory=SharedRuns)

    @cached_property
    def static(self) -> StaticResult:
        return check_static(self.opened, self.options.kv_cache_dtype)

    @cached_property
    def not_finite(self) -> list[Finding]:
        return list(check_weights(self.opened))

    @cached_property
    def changed(self) -> list[Finding]:
        return list(check_checksums(self.opened, self.record))

    @cached_property
    def reference(self) -> tuple["ReferenceRun", list[Finding]]:
        from qconvert.checks.forward.reference_run import ReferenceRun  # torch loads slowly

        assert self.original and self.static.contents
        original, remarks = as_reference(self.original, self.static.contents)
        return ReferenceRun(original, is_shared=self.gpu_count > 1), remarks


def _judge(
    subject: _Subject, report: Report, gpu: Target | None
) -> tuple[Report, ExpectedOutputs | None]:
    """The files on one GPU: the concluded report, and what a server of them must say."""
    options, opened, record = subject.options, subject.opened, subject.record
    static, original, version = options.static, subject.original, subject.server
    changed: list[Finding] = []

    def finish(
        complete: bool, expectation: ExpectedOutputs | None = None
    ) -> tuple[Report, ExpectedOutputs | None]:
        report.findings += changed  # last: the forward pass says more of what a change does
        return conclude(report, complete, options.strict), expectation

    contents = _check_files(report, opened, subject.static, gpu, version, options)
    if contents:
        report.model_task = contents.layout.task
        if not has_error(report.findings):  # a lost file may have changed the task
            refuse_unfit(limits_in(vars(options)), opened, contents.layout.task)
    if original:
        compare_files(report, opened, original, contents)
    is_sound = not has_error(report.findings)
    if contents and is_sound and not static:  # before the weights are downloaded and scanned
        from qconvert.commands.self_test import before_verifying

        before_verifying(report, contents, gpu, options)
    if not static and (is_sound or not opened.bytes_to_download):
        with prefetching(opened):
            report.findings += subject.not_finite if is_sound else []
            changed += subject.changed
    if contents is None:
        report.skipped.append("all but the scan of stored values: the checkpoint is not understood")
        return finish(complete=False)
    without_audio = bool(record and record.options.without_audio)
    report.serve_command = _serve_command(report, contents, gpu, version, options, without_audio)
    why_unrun = contents.layout.blueprint.why_guessed
    if static or has_error(report.findings):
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
        with prefetching(original or opened):
            is_judged = original is not None and verify_weights(report, contents, original)
        return finish(complete=is_judged and judges_draft(report, contents, options))
    forward = partial(verify_forward, report, contents, run, subject.rows, options)
    with prefetching(original or opened):
        complete, expectation = subject.runs.once(arithmetic_of(report, contents), report, forward)
    report.findings += check_gates(report, limits_in(vars(options)))
    return finish(complete and (options.no_reference or original is not None), expectation)


def _check_files(
    report: Report,
    checkpoint: Checkpoint,
    result: StaticResult,
    target: Target | None,
    server: Release,
    options: VerifyOptions,
) -> Contents | None:
    """The static checks, for the server's settings, which it notes in the report."""
    dtype, kv_cache_dtype = options.dtype, options.kv_cache_dtype
    server_rules = server_of(server)
    report.findings += result.findings
    contents, config = result.contents, checkpoint.config
    schemes = contents.schemes if contents else {}
    served_dtype = (
        server_rules.dtype(config, target, is_pooling(checkpoint)) if dtype == "auto" else dtype
    )
    has_scales = contents and contents.kv_strategy
    resolved = {"auto": "fp8_e4m3" if has_scales else served_dtype, "fp8": "fp8_e4m3"}
    cache = resolved.get(kv_cache_dtype, kv_cache_dtype)
    candidate = read_candidate(result.files, contents, cache, server)
    report.findings += check_release(candidate, target, server)
    if contents is None:
        return None
    report.schemes = [scheme.name for scheme in dict.fromkeys(schemes.values())]
    report.dtype, report.kv_cache_dtype = served_dtype, server_rules.kv_cache(candidate.served)
    report.findings += server_rules.check_dtype(config, target, dtype, bool(schemes))
    if target:
        report.findings += check_target(candidate, target, server, report.tp)
        oldest = oldest_server(candidate, target, report.tp)
        report.oldest_server = str(oldest) if oldest else None
        return contents
    for name, gpu in TARGETS.items():
        faults = check_release(candidate, gpu, server)
        findings = [*check_target(candidate, gpu, server, report.tp), *faults]
        report.targets[name] = describe_support(findings)
    report.findings += check_split(contents.layout, schemes, report.tp)
    return contents


def _serve_command(
    report: Report,
    contents: Contents,
    target: Target | None,
    server: Release,
    options: VerifyOptions,
    without_audio: bool,
) -> str:
    dtype, cache, trusted = options.dtype, options.kv_cache_dtype, options.trust_remote_code
    if cache == "auto" and any(finding.code == "kv-flag-needed" for finding in report.findings):
        cache = "fp8"
    server_rules, layout = server_of(server), contents.layout
    variables: list[str] = []
    flags = list(server_rules.tower_flags(layout, report.tp))
    if target:
        deployment = Deployment(target, server, report.tp, False)
        variables, flags = server_needs(layout, contents.schemes, deployment)
    launch = Launch(
        contents.checkpoint,
        layout,
        report.tp,
        variables,
        flags,
        dtype="auto" if dtype == "float32" else dtype,  # no quantized GPU kernel takes float32
        kv_cache_dtype=cache,
        trust_remote_code=trusted,
        without_audio=without_audio,
    )
    return server_rules.serve_command(launch)
