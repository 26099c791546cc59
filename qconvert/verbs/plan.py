"""`plan`: what `quantize` would do and need, from the config and the tensors' headers alone."""

from collections.abc import Sequence
from pathlib import Path

from qconvert.checkpoint.read import open_checkpoint
from qconvert.formats.schemes import parse_scheme
from qconvert.layout.families import text_section
from qconvert.planning.deployment import Deployment
from qconvert.planning.needs import estimate_needs
from qconvert.planning.plan import Plan, make_plan
from qconvert.reports.plan import plan_facts
from qconvert.reports.report import Report, conclude
from qconvert.targets.gpus import card_memory, parse_memory
from qconvert.targets.servers import parse_server
from qconvert.targets.serving import default_scheme
from qconvert.verbs import options


def plan(
    model: str | Path,
    *,
    target: str,
    scheme: str = "auto",
    tp: int = 1,
    server: str | None = None,
    gpu_memory: str | None = None,
    kv_cache: str = "auto",
    ignore: str | Sequence[str] = (),
    quantize_vision: bool = False,
    strict: bool = False,
    device: str = "auto",
) -> Report:
    """The report's `plan` holds the result. It fails if that could not be served."""
    made = decide(
        model, target, scheme, tp, server, gpu_memory, kv_cache, ignore, quantize_vision, device
    )
    tokens = options.CALIBRATION_SAMPLES * options.DEFAULT_SEQ_LEN
    return report_on(made, tokens, verifies=True, strict=strict)


def decide(
    model: str | Path,
    target: str,
    scheme: str,
    tp: int,
    server: str | None,
    gpu_memory: str | None,
    kv_cache: str,
    ignore: str | Sequence[str],
    quantize_vision: bool,
    device: str,
) -> Plan:
    kv_cache = options.choice("kv_cache", kv_cache)
    options.check_counts(tp, None, None)
    gpu, version = options.resolve_target(target, device), parse_server(server)
    chosen = parse_scheme(scheme) or default_scheme(gpu)
    memory = parse_memory(str(gpu_memory)) if gpu_memory else card_memory(target)
    source = open_checkpoint(model)
    is_latent = bool(text_section(source.config).get("kv_lora_rank"))
    fp8_kv = kv_cache == "fp8" or (kv_cache == "auto" and gpu.fp8_kv == "yes" and not is_latent)
    deployment = Deployment(gpu, tp, fp8_kv, server=version, memory=memory)
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    return make_plan(source, chosen, deployment, patterns, quantize_vision)


def report_on(made: Plan, tokens: int, verifies: bool, strict: bool) -> Report:
    report = Report(
        target=made.deployment.target.name,
        tp=made.deployment.tp,
        server=str(made.deployment.server),
        schemes=[scheme.name for scheme in dict.fromkeys(made.schemes.values())],
        findings=list(made.findings),
        plan=plan_facts(made, estimate_needs(made, tokens, verifies)),
    )
    return conclude(report, complete=True, strict=strict)
