"""`plan`: what `quantize` would do and need, from the config and the tensors' headers alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from qconvert import rules
from qconvert.adapters.read import open_adapter
from qconvert.calibration.data.sources import calibration_rows
from qconvert.checkpoint.duplicate_weights import check_second_copy
from qconvert.checkpoint.quantization.quantized_source import declared_method
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.static.side_files import read_side_files
from qconvert.commands.device import resolve_fleet
from qconvert.commands.side_files import file_notes, with_adapter, with_tokenizer
from qconvert.errors import QconvertError
from qconvert.formats.schemes import UNQUANTIZED, Scheme, parse_scheme
from qconvert.models.layout import Layout
from qconvert.options import (
    ModelOptions,
    PlanOptions,
    QuantizeOptions,
    VerifyOptions,
    exclude,
    with_keywords,
)
from qconvert.planning.advice import with_advice
from qconvert.planning.audio import NEAREST_WITHOUT_AUDIO, audio_status
from qconvert.planning.compromise import with_compromises
from qconvert.planning.llmcompressor_recipe.blame import with_keys_at_fault
from qconvert.planning.llmcompressor_recipe.limits import check_limits
from qconvert.planning.method import NEAREST, default_method, distilling, parse_method
from qconvert.planning.mixing import check_searchable, plan_for_kl, plan_within
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.resources import estimate_needs
from qconvert.planning.size_budget import Choice, parse_size
from qconvert.planning.source_model import read_original
from qconvert.planning.timing.timeline import Timeline
from qconvert.planning.unquantized.as_served import served_online
from qconvert.planning.unquantized.flag import FLAG
from qconvert.planning.unquantized.output import why_no_cache
from qconvert.progress import say
from qconvert.reports.plan import plan_facts
from qconvert.reports.report import Report, conclude
from qconvert.servers.cache_faults import fp8_cache_support
from qconvert.servers.deployment import Deployment
from qconvert.servers.fleet import common_scheme, runs_as_intended
from qconvert.servers.interface import server_of
from qconvert.servers.releases.misread_files import check_misreadable, find_misreadable
from qconvert.servers.versions import parse_server
from qconvert.servers.vllm.kv_cache import why_no_kv_scales
from qconvert.servers.vllm.workarounds import fp8_cache_fault
from qconvert.targets.fleet import Member, architectures
from qconvert.targets.gpus import parse_memory


@with_keywords(PlanOptions)
def plan(options: PlanOptions) -> Report:
    """The report's `plan` holds the result. It fails if that could not be served."""
    if options.quantization:
        return _plan_with_flag(options)
    made, planned = decide(options), QuantizeOptions(**options.shared_with(QuantizeOptions))
    report = report_on(made, planned)
    assert report.plan
    # Not in `report_on`, whose result goes into the checkpoint: the same work gives the same files.
    report.plan["time"] = Timeline(made, planned).forecast()
    return report


def _plan_with_flag(options: PlanOptions) -> Report:
    """Without a scheme, the model is served as it is. With one, the output of `quantize` is."""
    scheme = parse_scheme(options.scheme)
    if scheme is None:
        _refuse_rounding(options, f"{FLAG} on the model as it is")
        exclude(f"{FLAG} on the model as it is", {"--kv-cache fp8": options.kv_cache == "fp8"})
        if options.adapter is not None:
            message = f"under {FLAG} on the model as it is, nothing is written to merge into"
            raise QconvertError(message, "add --scheme none, or drop --adapter")
        if declared_method(open_checkpoint(options.model).config):
            from qconvert.commands.verify import verify

            shared = options.shared_with(VerifyOptions)
            shared["server"] = options.server
            return verify(
                options.model, target=options.target, tp=options.tp, static=True, **shared
            )
    settings = options.shared_with(QuantizeOptions)
    if scheme in (None, UNQUANTIZED):
        cache = "none" if options.kv_cache == "auto" else options.kv_cache
        settings |= {"scheme": UNQUANTIZED.name, "kv_cache": cache}
    planned = QuantizeOptions(**settings)
    made = decide(planned, pads=scheme is not None, as_served=served_online)
    if scheme is None:  # nothing is written, so nothing is spelled anew for the release
        found = find_misreadable(made.source.stored, read_side_files(made.source.stored).json)
        misread = check_misreadable(made.deployment.server, found)
        made = replace(made, findings=[*made.findings, *misread])
    report = report_on(made, planned)
    assert report.plan
    report.plan |= {"quantization": options.quantization, "is_written": scheme is not None}
    report.plan["time"] = Timeline(made, planned).forecast() if scheme else None
    return report


def _refuse_rounding(options: ModelOptions, what: str) -> None:
    how = parse_method(options.method)
    given = {
        f"--method {options.method}": how not in (None, NEAREST),
        "--distill": options.distill,
        "--max-size": options.max_size is not None,
        "--target-kl": options.target_kl is not None,
        "--ignore": bool(options.ignore),
        "--quantize-vision": options.quantize_vision,
    }
    for name in (x for x in given if given[x]):
        message = f"{name} chooses how qconvert rounds weights, and under {what} it rounds none"
        raise QconvertError(message, "drop it, or choose a --scheme such as fp8-dynamic")


def decide(
    options: ModelOptions, pads: bool = True, as_served: Callable[[Plan], Plan] = lambda plan: plan
) -> Plan:
    fleet, version = resolve_fleet(options.target, options.device), parse_server(options.server)
    chosen, how = parse_scheme(options.scheme), parse_method(options.method)
    if is_plain := chosen == UNQUANTIZED:
        _refuse_rounding(options, "--scheme none")
        how = NEAREST
    how = distilling(how) if options.distill else how
    budget = None if options.max_size is None else parse_size(str(options.max_size))
    stated, kv_cache = options.gpu_memory, options.kv_cache
    if stated:
        fleet = tuple(replace(x, memory=parse_memory(str(stated))) for x in fleet)
    recipe = how.recipe if how else None
    if recipe:
        exclude("a recipe as --method", {"--max-size": budget})
        kv_cache = recipe.kv_cache(kv_cache, chosen)
        is_plain = not recipe.steps
    source = open_checkpoint(options.model).trusting(options.trust_remote_code)
    check_second_copy(source)
    if options.adapter is not None:
        source = with_adapter(source, open_adapter(options.adapter))
    if options.tokenizer is not None:
        source = with_tokenizer(source, options.tokenizer)
    original, layout = read_original(source)
    is_read = layout.blueprint.takes_audio and layout.generates and options.calibration
    rows = (
        calibration_rows(options.calibration, options.num_samples, options.columns)
        if is_read
        else []
    )
    audio = audio_status(layout, any(row.sounds for row in rows), options.without_audio)
    if options.target_kl:
        check_searchable(source.name, layout, how, audio)

    def assign(layout: Layout) -> dict[str, Choice]:
        return recipe.choices(layout, chosen) if recipe else {}

    def deploy(members: Sequence[Member]) -> Deployment:
        has_fp8 = all(fp8_cache_support(x.target, version) == "yes" for x in members)
        has_fp8 &= not why_no_kv_scales(layout, version) and audio != "missing"
        has_fp8 &= layout.generates  # a pooling model keeps no past, so it would only lose by it
        fp8_kv = kv_cache == "fp8" or (kv_cache == "auto" and has_fp8)
        deployment = Deployment(
            members[0].target,
            version,
            options.tp,
            fp8_kv,
            may_keep_16_bit_kv=kv_cache == "auto",
            audio=audio,
            is_float16=server_of(version).dtype(source.config, None) == "float16",
        ).on(members)
        is_chosen = kv_cache == "auto" and fp8_kv
        if is_chosen and (why := why_16_bit_cache(deployment)):
            if members == fleet:
                say(f"The KV cache stays in 16 bits: {why}.")
            return replace(deployment, fp8_kv=False)
        return deployment

    def why_16_bit_cache(deployment: Deployment) -> str | None:
        if is_plain:
            return why_no_cache(original, layout, deployment)
        if options.target_kl and layout.is_mla:
            return "--target-kl cannot measure what fp8 would lose of MLA's latent"
        fault = fp8_cache_fault(source.config, layout, deployment)
        return fault.message if fault else None

    def plan_for(members: Sequence[Member], named: Scheme | None) -> Plan:
        deployment = deploy(members)

        def plan_in(main: Scheme) -> Plan:
            taken, patterns = how or default_method(main), list(options.ignore)
            is_deaf = audio == "missing" and layout.blueprint.encoded
            if is_deaf and not how and taken.name == "refine":
                taken = NEAREST_WITHOUT_AUDIO
            vision = options.quantize_vision
            return make_plan(source, main, deployment, patterns, vision, taken, assign, pads)

        usual = common_scheme(architectures(members), version, bool(layout.experts))
        if budget:
            return plan_within(budget, named, usual, deployment, plan_in)
        if options.target_kl:
            return plan_for_kl(float(options.target_kl), named, usual, deployment, plan_in)
        if recipe:
            return with_keys_at_fault(plan_in(named or recipe.scheme), chosen, usual)
        return plan_in(named or usual)

    def plan_alone(member: Member) -> Plan:
        """By itself, a member would not be given a scheme that it runs otherwise than intended."""
        is_fixed = budget or options.target_kl or recipe or is_plain
        is_kept = chosen and (is_fixed or runs_as_intended(chosen, member.target, version))
        return as_served(plan_for([member], chosen if is_kept else None))

    made = with_compromises(with_advice(as_served(plan_for(fleet, chosen))), plan_alone)
    check_limits(made)
    return _without_a_run(made) if layout.blueprint.why_guessed else made


def _without_a_run(made: Plan) -> Plan:
    why, remedy = made.layout.blueprint.why_guessed, made.layout.blueprint.remedy
    plain = replace(made, method=NEAREST) if made.method.may_give_way else made
    if plain.needs_calibration:
        mixing = "--target-kl" if made.kl_target else "--max-size"
        other = f"a scheme that needs no data (nvfp4a16 for nvfp4), without --method or {mixing}"
        message = f"this plan must run {made.source.name}, which cannot be done: {why}"
        raise QconvertError(message, f"choose {other}; or, {remedy}")
    return as_nearest(made, why, remedy) if made.needs_calibration else made


def as_nearest(made: Plan, why: str, remedy: str) -> Plan:
    message = f"all is rounded to nearest, since the model cannot be run: {why}"
    note = rules.finding("method-substituted", "--method", message, remedy)
    return replace(made, method=NEAREST, findings=[*made.findings, note])


def report_on(made: Plan, options: QuantizeOptions) -> Report:
    needs = estimate_needs(made, options.num_samples * options.max_seq_len, not options.no_verify)
    facts = plan_facts(made, needs, resolve_fleet(options.target, options.device))
    report = Report(
        target=made.deployment.target_name,
        tp=made.deployment.tp,
        server=str(made.deployment.server),
        model_task=made.layout.task,
        schemes=[scheme.name for scheme in dict.fromkeys(made.schemes.values())],
        findings=[*made.findings, *file_notes(made.source, may_fetch=False)],
        plan=facts,
        capacity=facts["capacity"],
    )
    return conclude(report, complete=True, strict=options.strict)
