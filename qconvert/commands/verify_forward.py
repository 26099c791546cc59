"""The half of `verify` that runs the model: loads the text, and chooses the kernels."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qconvert import rules
from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data_summary import account
from qconvert.calibration.evaluation import evaluation_samples
from qconvert.calibration.held_out import HeldOut
from qconvert.calibration.image_samples import Processor, processor_for
from qconvert.calibration.tokens import has_tokenizer, load_tokenizer
from qconvert.checkpoint.loader_files import IMAGE_PROCESSOR
from qconvert.checkpoint.read import Checkpoint, has_processor, open_checkpoint
from qconvert.checks.accuracy.examination import Examination
from qconvert.checks.contents import Contents
from qconvert.checks.expected_outputs import ExpectedOutputs
from qconvert.checks.forward.context import ForwardContext, Placed
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.checks.forward.run import run_checks, stop_at
from qconvert.checks.forward.sample_kls import Confirmed, confirmed, sample_kls
from qconvert.checks.pooling.run import run_pooling_checks
from qconvert.checks.reference.tokenizer_settings import check_tokenizer
from qconvert.checks.self_test.kernel_choice import choose_kernels
from qconvert.checks.start import Start
from qconvert.checks.static.run import check_static
from qconvert.commands.device import machine_for
from qconvert.commands.self_test import check_native
from qconvert.commands.verify_pooling import pooling_evaluation
from qconvert.commands.verify_weights import verify_weights
from qconvert.errors import QconvertError, UntrustedCode
from qconvert.findings import Finding, has_fault
from qconvert.kernels.devices import describe_run
from qconvert.models.lookup import takes_audio
from qconvert.models.sections import has_vision
from qconvert.options import VerifyOptions
from qconvert.progress import say
from qconvert.reports.report import Report
from qconvert.runtime.memory import within_memory
from qconvert.runtime.meta_model import Unbuildable, build_meta_model, load_config
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import CACHE_TYPES, Serving, is_expert
from qconvert.servers.deployment import Deployment
from qconvert.servers.served_model import attention_of
from qconvert.servers.versions import parse_server
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.targets.gpus import TARGETS


def verify_forward(
    report: Report,
    contents: Contents,
    run: ReferenceRun | None,
    rows: Sequence[Row],
    options: VerifyOptions,
    exams: Examination | None = None,
    is_compared: bool = False,
) -> tuple[bool, ExpectedOutputs | None]:
    """Fills in the report. Gives False if something was skipped that the user did not ask to
    skip, and what a server of the checkpoint must say.

    One that `is_compared` with others is run on the reference's tokens, as they are.
    """
    assert report.dtype and report.kv_cache_dtype
    checkpoint, reference = contents.checkpoint, run.checkpoint if run else None
    if not has_tokenizer(checkpoint):
        report.skipped.append("the forward pass: there is no tokenizer")
        return False, None
    try:
        loaded = _load(report, checkpoint, reference, rows, options.trust_remote_code, is_compared)
    except UntrustedCode as error:
        if "auto_map" not in checkpoint.config:
            raise
        # transformers has the model's class, but not its tokenizer's.
        report.skipped.append(f"the forward pass: its tokenizer needs its own code; {error.hint}")
        if reference:
            verify_weights(report, contents, reference)
        return False, None
    if loaded is None:
        return stop_at([], report, "the forward pass: the errors above come first")
    tokenizer, processor = loaded
    if exams:
        exams.check(tokenizer, processor)
    asked = frozenset(options.changed().keys() & {"samples", "seq_len"})
    sizes = options.num_samples, options.max_seq_len, asked
    if contents.layout.generates:
        fitted = reference if is_compared and reference else checkpoint
        taken, shortfalls = evaluation_samples(rows, tokenizer, fitted, *sizes, processor)
    else:
        taken, shortfalls = pooling_evaluation(rows, tokenizer, contents, options)
    say(account("Evaluation data", taken))
    samples, kinds = [x.sample for x in taken], [_kind(x.row) for x in taken]

    serving, dtype = _serving(report, contents), report.dtype
    place = partial(_place, contents, serving, getattr(torch, dtype), options.require_native)
    processor = processor if has_vision(checkpoint.config) else None
    findings, skipped, ran = report.findings, report.skipped, list[Placed]()

    def context_on(sized: Machine) -> ForwardContext:
        given = tokenizer, samples, kinds, processor, place, ran
        return ForwardContext(report, contents, serving, dtype, sized, *given)

    def attempt(sized: Machine) -> tuple[bool, ExpectedOutputs | None]:
        # One that ran out of memory has added to these lists.
        report.findings, report.skipped, report.replies = [*findings], [*skipped], []
        checks = run_checks if contents.layout.generates else run_pooling_checks
        return checks(context_on(sized), run)

    with machine_for(options) as machine:
        if not machine.workers:
            machine, here = place(machine)
            ran.append(here)
        try:
            complete, expected = within_memory(machine, attempt)
            if exams and expected:
                within_memory(machine, lambda sized: exams.run(context_on(sized), run))
        except Unbuildable as error:
            if error.root != checkpoint.location.root:
                raise
            refused = _refused_config(error, reference)
            return stop_at([refused], report, "the forward pass: the model cannot be built")
        finally:
            at = len(findings)
            report.findings[at:at] = dict.fromkeys(x for own in ran for x in own.findings)
    if ran:
        report.execution = _of_workers(ran) if machine.workers else ran[0].execution
    report.skipped += [x.what for x in shortfalls]
    return complete and not any(x.matters for x in shortfalls), expected


def measure_kl(
    run: ReferenceRun, held: HeldOut, deployment: Deployment, folder: Path, machine: Machine
) -> dict[str, Any]:
    """The fields of `Confirmed`, on the GPU that fares worst. All None if that is not finite.

    It reads and runs the checkpoint as `verify` does, and checks nothing else.
    """
    opened = open_checkpoint(folder, as_served=True).trusting(machine.trust_remote_code)
    static = check_static(opened, "auto", deployment.server)
    found: dict[Hashable, Confirmed | None] = {}
    for gpu in (member.target for member in deployment.members):
        start = Start(static, gpu, deployment.server, deployment.tp)
        contents, dtype = start.contents, start.served_dtype
        assert contents, static.findings
        report = Report(target=gpu.name, tp=deployment.tp, server=str(deployment.server))
        report.dtype, report.kv_cache_dtype = dtype, start.served_cache
        if (arithmetic := arithmetic_of(report, contents)) not in found:
            serving = _serving(report, contents)
            place = partial(_place, contents, serving, getattr(torch, dtype), False)
            placed = machine if machine.workers else place(machine)[0]
            given = held.tokenizer, held.samples, list[str](), None, place, list[Placed]()
            context = ForwardContext(report, contents, serving, dtype, placed, *given)
            found[arithmetic] = confirmed(sample_kls(context, run), held)
    if not all(found.values()):
        return dict.fromkeys(Confirmed._fields)
    return max(filter(None, found.values()), key=lambda x: x.bound)._asdict()


def _place(
    contents: Contents, serving: Serving, dtype: torch.dtype, require_native: bool, machine: Machine
) -> tuple[Machine, Placed]:
    """Chooses and tests the kernels, in the process that will run them."""
    kernels = choose_kernels(contents, serving, machine.devices, dtype)
    check_native(kernels, require_native)
    execution = describe_run(machine.devices, kernels.native, kernels.description)
    return replace(machine, kernel=kernels.linear), Placed(execution, kernels.findings)


def _of_workers(ran: Sequence[Placed]) -> dict[str, Any]:
    """A run is native only if every result was. Each worker calls its own GPU the first."""
    runs = [x.execution for x in ran]

    def every(values: Iterable[str], between: str = "; ") -> str:
        return between.join(sorted(set(values)))

    versions = [x["versions"] for x in runs]
    return {
        "device": every((x["device"].partition(":")[0] for x in runs), ","),
        "native": all(x["native"] for x in runs),
        "kernels": every(x["kernels"] for x in runs),
        "device_name": every(x["device_name"] for x in runs),
        "versions": {k: every(x[k] for x in versions if k in x) for own in versions for k in own},
    }


def arithmetic_of(report: Report, contents: Contents) -> Hashable:
    """All that a run takes from the target. Two GPUs that agree in it give the same numbers."""
    serving, layout = _serving(report, contents), contents.layout
    uses = {(scheme, is_expert(layout, name)) for name, scheme in contents.schemes.items()}
    gemms = frozenset((use, serving.gemm(*use)) for use in uses)
    return report.dtype, gemms, serving.rounded_in_attention, replace(serving, target=None)


def _serving(report: Report, contents: Contents) -> Serving:
    target = TARGETS[report.target] if report.target else None
    cache = CACHE_TYPES.get(report.kv_cache_dtype or "")
    layers = attention_of(contents.checkpoint.config, contents.layout)
    layers = layers._replace(per_head=contents.kv_strategy == "attn_head")
    return Serving(target, parse_server(report.server), report.tp, cache, attention=layers)


def _load(
    report: Report,
    checkpoint: Checkpoint,
    reference: Checkpoint | None,
    rows: Sequence[Row],
    trusted: bool,
    is_compared: bool,
) -> tuple[Tokenizer, Processor | None] | None:
    """None, with an error in the report, if a server could not load them or gets other tokens."""
    # The reference goes first: what fails for both is no fault of the checkpoint's.
    original = (
        load_tokenizer(reference, trusted) if reference and has_tokenizer(reference) else None
    )
    checkpoint.fetch_side_files()
    file = "config.json"
    try:
        load_config(checkpoint)
        file = "tokenizer_config.json"
        tokenizer = load_tokenizer(checkpoint, trusted)
        file = IMAGE_PROCESSOR
        processor = _load_processor(report, checkpoint, rows, trusted)
    except Unbuildable as error:
        report.findings.append(_refused_config(error, reference))
        return None
    except QconvertError as error:
        is_ours = isinstance(error, UntrustedCode) or isinstance(error.__cause__, ImportError)
        if is_ours or file == "config.json":
            raise
        if reference and file == IMAGE_PROCESSOR:
            processor_for(reference, rows, trusted)
        report.findings.append(rules.finding("file-damaged", file, error.message))
        return None
    report.findings += check_tokenizer(tokenizer, original, rows) if original else []
    if has_fault(report.findings):
        return None
    if is_compared and reference and original:  # any other difference has been an error
        tokenizer.chat_template = original.chat_template
        with suppress(QconvertError):
            processor = processor and processor_for(reference, rows, trusted)
    return tokenizer, processor


def _load_processor(
    report: Report, checkpoint: Checkpoint, rows: Sequence[Row], trusted: bool
) -> Processor | None:
    """One for both audio and images may be absent, or need a package. Text can do without it."""
    if is_pooling(checkpoint):  # `pooling_evaluation` loads it, if it can be used
        return None
    try:
        return processor_for(checkpoint, rows, trusted)
    except QconvertError as error:
        is_absent = isinstance(error.__cause__, ImportError) or not has_processor(checkpoint)
        if not (is_absent and takes_audio(checkpoint)) or any(row.has_media for row in rows):
            raise
        report.skipped.append(f"images and the vision tower: {error.message}")
        return None


def _refused_config(error: Unbuildable, reference: Checkpoint | None) -> Finding:
    if reference:  # if it is refused too, this raises: the installed transformers is at fault
        build_meta_model(reference, torch.float32)
    return rules.finding("config-invalid", "config.json", error.message)


def _kind(row: Row) -> str:
    medium = "audio" if row.sounds else "images" if row.images else ""
    return row.kind or medium or ("chat" if row.messages else "text")
