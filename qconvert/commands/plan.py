"""`plan`: what `quantize` would do and need, from the config and the tensors' headers alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.duplicate_weights import check_second_copy
from qconvert.checkpoint.read import open_checkpoint
from qconvert.commands import options
from qconvert.commands.side_files import file_notes, with_tokenizer
from qconvert.formats.schemes import Scheme, parse_scheme
from qconvert.models.families import text_section
from qconvert.models.layout import Layout
from qconvert.planning.deployment import Deployment
from qconvert.planning.method import check_autoround, default_method, parse_method
from qconvert.planning.mixing import plan_within
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.resources import estimate_needs
from qconvert.planning.server_workarounds import fp8_cache_fault
from qconvert.planning.size_budget import Choice, parse_size
from qconvert.progress import say
from qconvert.reports.plan import plan_facts
from qconvert.reports.report import Report, conclude
from qconvert.servers.lookup import default_scheme
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import parse_memory, usable_memory


def plan(
    model: str | Path,
    *,
    target: str,
    tokenizer: str | Path | None = None,
    scheme: str = "auto",
    tp: int = 1,
    server: str | None = None,
    gpu_memory: str | None = None,
    kv_cache: str = "auto",
    method: str | Path = "auto",
    ignore: str | Sequence[str] = (),
    quantize_vision: bool = False,
    max_size: str | None = None,
    strict: bool = False,
    device: str = "auto",
) -> Report:
    """The report's `plan` holds the result. It fails if that could not be served."""
    made = decide(
        model,
        target=target,
        tokenizer=tokenizer,
        scheme=scheme,
        tp=tp,
        server=server,
        gpu_memory=gpu_memory,
        kv_cache=kv_cache,
        method=method,
        ignore=ignore,
        quantize_vision=quantize_vision,
        max_size=max_size,
        device=device,
    )
    tokens = options.CALIBRATION_SAMPLES * options.DEFAULT_SEQ_LEN
    return report_on(made, tokens, verifies=True, strict=strict)


def decide(
    model: str | Path,
    *,
    target: str,
    tokenizer: str | Path | None,
    scheme: str,
    tp: int,
    server: str | None,
    gpu_memory: str | None,
    kv_cache: str,
    method: str | Path,
    ignore: str | Sequence[str],
    quantize_vision: bool,
    max_size: str | None,
    device: str,
) -> Plan:
    kv_cache = options.choice("kv_cache", kv_cache)
    options.check_counts(tp, None, None)
    gpu, version = options.resolve_target(target, device), parse_server(server)
    chosen, how = parse_scheme(scheme), parse_method(method)
    budget = None if max_size is None else parse_size(str(max_size))
    memory = parse_memory(str(gpu_memory)) if gpu_memory else usable_memory(target)
    recipe = how.recipe if how else None
    if recipe:
        options.exclude("a recipe as --method", {"--max-size": budget})
        kv_cache = "none" if kv_cache == "auto" and not recipe.has_kv_cache else kv_cache
    source = open_checkpoint(model)
    check_second_copy(source)
    if tokenizer is not None:
        source = with_tokenizer(source, tokenizer)
    is_latent = bool(text_section(source.config).get("kv_lora_rank"))
    fp8_kv = kv_cache == "fp8" or (kv_cache == "auto" and gpu.fp8_kv == "yes" and not is_latent)
    deployment = Deployment(
        gpu, version, tp, fp8_kv, memory=memory, may_keep_16_bit_kv=kv_cache == "auto"
    )
    if kv_cache == "auto" and fp8_kv and (fault := fp8_cache_fault(source.config, deployment)):
        say(f"The KV cache stays in 16 bits: {fault.message}.")
        deployment = replace(deployment, fp8_kv=False)
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)

    def assign(layout: Layout) -> dict[str, Choice]:
        return recipe.choices(layout, chosen) if recipe else {}

    def plan_in(main: Scheme) -> Plan:
        taken = how or default_method(main)
        return make_plan(source, main, deployment, patterns, quantize_vision, taken, assign)

    if budget:
        made = plan_within(budget, chosen, deployment, plan_in)
    else:
        made = plan_in(chosen or (recipe.scheme if recipe else default_scheme(gpu, version)))
    check_autoround(made.method, set(made.schemes.values()), bool(budget))
    return made


def report_on(made: Plan, tokens: int, verifies: bool, strict: bool) -> Report:
    report = Report(
        target=made.deployment.target.name,
        tp=made.deployment.tp,
        server=str(made.deployment.server),
        schemes=[scheme.name for scheme in dict.fromkeys(made.schemes.values())],
        findings=[*made.findings, *file_notes(made.source, may_fetch=False)],
        plan=plan_facts(made, estimate_needs(made, tokens, verifies)),
    )
    return conclude(report, complete=True, strict=strict)
