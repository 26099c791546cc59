"""What a release refuses or misreads in an AWQ or GPTQ checkpoint, beyond its kernels' shapes."""

from collections.abc import Callable, Iterator

from qconvert import rules
from qconvert.checkpoint.quantization import config
from qconvert.checkpoint.quantization.qweight.gptq import GptqQuantization, correction
from qconvert.checkpoint.quantization.qweight.storage import Qweight
from qconvert.checks.contents import Contents, is_plain
from qconvert.findings import Finding
from qconvert.models import roles
from qconvert.servers.base import Release, ServingKernel
from qconvert.servers.interface import server_of
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.qweight import facts
from qconvert.servers.qweight.facts import fact, packing_of
from qconvert.servers.qweight.kernels import (
    flag_forces_float16,
    has_marlin_type,
    is_for_humming,
    suits_marlin,
)
from qconvert.targets.gpus import Target

_AS_SOURCE = (
    "quantize the original model again, or else give this checkpoint to `qconvert quantize`"
)


def check_dropped(contents: Contents, release: Release) -> Iterator[Finding]:
    """Kinds of GPTQ that earlier releases ran. The weights may be sound, so they are still run."""
    schemes = (x for x in dict.fromkeys(contents.schemes.values()) if packing_of(x) == "gptq")
    for scheme in (x for x in schemes if not is_for_humming(x, release)):
        how, key = scheme.weights, facts.ONLY_MARLIN
        if fact(release, key) and not has_marlin_type(scheme):
            where = "sym" if how.bits in (4, 8) else "bits"
            error = f"Unsupported quantization config: bits={how.bits}, sym={how.symmetric}"
        elif fact(release, key) and not suits_marlin(scheme):
            where, error = "group_size", f"Marlin does not support group_size = {how.group}"
        elif how.reordered and fact(release, key := facts.REFUSES_DESC_ACT):
            where = "desc_act"
            error = "GPTQ group activation ordering (desc_act=True) is no longer supported"
        else:
            continue
        last = [x for x in facts.table(release.name).releases if not fact(x, key)][-1]
        message = f"{release.title} no longer loads {scheme.name}: `{error}`"
        fix = f"serve and verify it with --server {last}, or {_AS_SOURCE}"
        yield rules.finding("server-fault", where, message, fix)


def method_flag(contents: Contents) -> str | None:
    """The `--quantization` without which a server never looks at the tool's own config file."""
    is_in_file = isinstance(contents.dialect, Qweight) and not config.find(
        contents.checkpoint.config
    )
    return (
        packing_of(next(iter(contents.schemes.values())))
        if is_in_file and contents.schemes
        else None
    )


def check_qweight(contents: Contents, release: Release) -> Iterator[Finding]:
    if not isinstance(dialect := contents.dialect, Qweight):
        return
    yield from check_dropped(contents, release)
    if method := method_flag(contents):
        message = (
            f"only {dialect.config_file} says that it is quantized, and {release.product} reads "
            f"that file only with `--quantization {method}`"
        )
        fix = f'copy it into config.json as quantization_config, with "quant_method": "{method}"'
        yield rules.finding("server-flag-needed", "config.json", message, fix)
    if dialect.config_file:  # AutoRound names its 16-bit layers in ways of its own
        yield from _check_plain_layers(contents, dialect.packing, release)


def _check_plain_layers(contents: Contents, packing: str, release: Release) -> Iterator[Finding]:
    """Those that the config does not exclude. Some classes leave their towers out themselves."""
    declared, layout, server = contents.declared, contents.layout, server_of(release)
    if declared is None:
        return
    plain = [
        x
        for name, x in layout.linears.items()
        if is_plain(contents.checkpoint, name)
        and name not in contents.schemes
        and not (x.stack.is_tower or x.role.group == roles.GATES)
    ]
    if not plain:
        return
    has_experts = bool(layout.expert_schemes(contents.schemes) - {None})
    bare = declared.unlisted() if isinstance(declared, GptqQuantization) else declared
    by_config = server.module_schemes(layout, bare)

    def finds(is_expert: bool) -> Callable[[Release], bool]:
        if is_expert:
            return lambda x: (
                packing == "gptq" and has_experts and fact(x, facts.SKIPS_PLAIN_EXPERTS)
            )
        return lambda x: bool(fact(x, facts.SKIPS_PLAIN, packing))

    for linear in (x for x in plain if x.name in by_config):
        is_found = finds(linear.expert is not None)
        if is_found(release) or server.needs_no_entry(layout, linear.name):
            continue
        name = linear.name if linear.expert is None else linear.unit
        message = (
            f"{name} is stored in 16 bits, but the config does not say so, and {release.title} "
            f"builds it in {by_config[linear.name].name}"
        )
        fix = "add it to modules_to_not_convert"
        if packing == "gptq":
            fix = "exclude it with a `-:` pattern in the config's `dynamic`"
        if later := facts.table(release.name).first(is_found, release):
            fix += f", or upgrade to {later.title} or later"
        yield rules.finding("server-fault", name, message, fix)


def _kernels(contents: Contents, target: Target, release: Release) -> dict[str, ServingKernel]:
    experts = {name for name, x in contents.layout.linears.items() if x.expert is not None}
    each = (
        (k, serving_kernel(x, target, release, k in experts)) for k, x in contents.schemes.items()
    )
    return {module: kernel for module, kernel in each if kernel}


def overflow_cure(contents: Contents, target: Target | None, release: Release) -> str | None:
    """For an overflow of float16, where `--dtype bfloat16` alone would be refused."""
    if not (target and isinstance(contents.dialect, Qweight) and target.has_bf16):
        return None

    def takes_bf16(other: Release) -> bool:
        kernels = _kernels(contents, target, other)
        is_whole = len(kernels) == len(contents.schemes) and not any(check_dropped(contents, other))
        return is_whole and not any(x.only_float16 for x in kernels.values())

    if not any(x.only_float16 for x in _kernels(contents, target, release).values()):
        return None
    if later := facts.table(release.name).first(takes_bf16, release):
        return f"upgrade to {later.title} or later, and serve with --dtype bfloat16"
    return "its kernel has only float16, so quantize the original model with --scheme w4a16"


def check_kernels(
    contents: Contents, target: Target, release: Release, dtype: str
) -> Iterator[Finding]:
    """The type that they compute in, and zero points that only Marlin passes over."""
    if not isinstance(dialect := contents.dialect, Qweight):
        return
    stored, kernels = contents.unviewed or contents.checkpoint, _kernels(contents, target, release)
    is_forced = bool(method_flag(contents)) and flag_forces_float16(dialect.packing, release)
    if dtype == "bfloat16" and (is_forced or any(x.only_float16 for x in kernels.values())):
        message = (
            f"{release.title} runs {dialect.title} without Marlin here, and so only in float16: "
            f"`torch.bfloat16 is not supported for quantization method {dialect.packing}`"
        )
        fix = "serve and verify it with --dtype float16, which shows whether it overflows"
        yield rules.finding("dtype-unsupported", "dtype", message, fix)
    for module, kernel in kernels.items():
        scheme = contents.schemes[module]
        if kernel.reads_zero_points and scheme.weights.symmetric:
            if not dialect.has_zero_points(stored, module, scheme):
                continue
            excess = int(dialect.zero_points(stored, module, scheme)[0, 0]) - (
                1 << scheme.weights.bits - 1
            )
            if excess:
                message = (
                    f"on {target.name}, {release.title} gives {module} to {kernel.name}, which "
                    f"reads its zero points {abs(excess)} off: the replies are garbage"
                )
                name = f"{module}.qzeros"
                yield rules.finding(
                    "zero-point-implausible", name, message, correction(dialect, excess)
                )
