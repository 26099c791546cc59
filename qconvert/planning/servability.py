"""Whether a server can serve given schemes and shapes on a target: for plans and checkpoints."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from qconvert import rules
from qconvert.findings import Finding, has_error
from qconvert.formats.base import is_weight_only
from qconvert.formats.schemes import SCHEMES, SUGGESTED, Scheme
from qconvert.models.layout import Layout
from qconvert.planning.shapes import check_shapes, check_split
from qconvert.servers.base import Release, ServingKernel
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import server_of, tables_of
from qconvert.servers.lookup import has_kernels, serving_kernel, why_no_kernel
from qconvert.servers.support import native_schemes
from qconvert.targets.gpus import Target


def check_servable(
    layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> Iterator[Finding]:
    """`schemes` holds the quantized modules."""
    if all(scheme.is_online for scheme in schemes.values()):  # so it is stored in 16 bits
        layout = server_of(deployment.server).as_built(layout)
    reported = set()
    uses = _uses(layout, schemes)
    kernels = {x: deployment.kernel(*x) for x in uses}
    native = {scheme for (scheme, _), x in kernels.items() if x and x.mode == "native"}
    has_experts = any(x for _, x in uses)

    def has_fastest() -> bool:
        fastest = set(_native(deployment.target, deployment.server, has_experts))
        return bool(fastest) and fastest <= {x.name for x, _ in uses}

    for scheme, experts in uses:
        for finding in _check_kernel(scheme, experts, deployment, has_experts):
            # Beside a native scheme, one that falls back is there for its accuracy.
            if finding.code == "scheme-fallback" and (native - {scheme} or has_fastest()):
                finding = replace(finding, severity="note")
            if (scheme, finding.code) not in reported:
                reported.add((scheme, finding.code))
                yield finding
    split = list(check_split(layout, schemes, deployment.tp, deployment.server))
    yield from split
    if not has_error(split):
        yield from check_shapes(layout, schemes, deployment)


def _uses(layout: Layout, schemes: Mapping[str, Scheme]) -> list[tuple[Scheme, bool]]:
    """Each scheme, and whether for experts: they have kernels of their own."""
    leaders = (group[0] for group in layout.served_groups.values())
    uses = [(schemes[x.name], x.expert is not None) for x in leaders if x.name in schemes]
    uses += [(schemes[x], False) for x in layout.other_matrices if x in schemes]
    return list(dict.fromkeys(uses))


def kernels_used(
    layout: Layout, schemes: Mapping[str, Scheme], target: Target
) -> Callable[[Release], tuple[ServingKernel | None, ...]]:
    """By release. Two releases that use the same kernels take the same shapes."""
    uses = _uses(layout, schemes)
    return lambda server: tuple(serving_kernel(x, target, server, experts) for x, experts in uses)


def member_kernels(
    layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> list[dict[str, Any]]:
    """What one member of a fleet runs each scheme on, as a report gives it."""
    online = partial(server_of(deployment.server).online_scheme, deployment.target)
    uses = (
        (online(experts) if x.is_online else x, experts) for x, experts in _uses(layout, schemes)
    )
    kernels = {use: deployment.kernel(*use) for use in uses}
    return [
        {
            "scheme": scheme.name,
            "layers": "experts" if experts else "dense",
            "kernel": kernel and kernel.name,
            "mode": kernel and kernel.mode,
        }
        for (scheme, experts), kernel in kernels.items()
    ]


def server_needs(
    layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> tuple[list[str], list[str]]:
    """The environment variables and the flags that the server must be started with."""
    kernels = [kernel for use in _uses(layout, schemes) if (kernel := deployment.kernel(*use))]
    server = server_of(deployment.server)
    for_model = server.tower_flags(layout, deployment.tp) + server.scheme_flags(layout, schemes)
    flags = (*dict.fromkeys(x.server_flags for x in kernels), for_model)
    variables = dict.fromkeys(setting for kernel in kernels for setting in kernel.server_env)
    return list(variables), [word for words in flags for word in words]


def check_input_type(
    layout: Layout,
    schemes: Mapping[str, Scheme],
    deployment: Deployment,
    dtype: str,
    is_asked: bool,
) -> Iterator[Finding]:
    """`dtype` is that in which the server computes, by default unless it `is_asked` for."""
    product, target = deployment.server.product, deployment.target.name
    for scheme, experts in _uses(layout, schemes) if dtype == "float16" else ():
        if (kernel := deployment.kernel(scheme, experts)) and kernel.needs_bf16:
            message = f"{kernel.name} runs {scheme.name} on {target} in bfloat16, not in float16"
            code = "dtype-unsupported" if is_asked else "server-flag-needed"
            fix = f"start {product} with `--dtype bfloat16`"
            yield rules.finding(code, "dtype", message, fix, subject="server")
            return


def _check_kernel(
    scheme: Scheme, experts: bool, deployment: Deployment, has_experts: bool
) -> Iterator[Finding]:
    target, product = deployment.target, deployment.server.product
    kernel = deployment.kernel(scheme, experts)
    pair = f"{scheme.name}{' experts' * experts} on {target.name}"
    alternative = _alternative(target, deployment.server, has_experts)
    if kernel is None:
        server, tables = deployment.server, tables_of(deployment.server)
        why = why_no_kernel(scheme, target, server, experts)
        message = f"{server.title} has no kernel for {pair}" + f": {why}" * bool(why)
        later = (x for x in tables.releases if x > server)
        if first := next((x for x in later if has_kernels(scheme, target, x, has_experts)), None):
            upgrade = f"upgrade to {first.title} or later"
            has_other = bool(_native(target, server, has_experts))
            alternative = f"{upgrade}, or {alternative}" if has_other else upgrade
        elif scheme.is_read_only:
            earlier = (x for x in reversed(tables.releases) if x < server)
            if last := next(
                (x for x in earlier if has_kernels(scheme, target, x, has_experts)), None
            ):
                alternative = f"serve and verify it with --server {last}, or {alternative}"
        yield rules.finding("scheme-unsupported", target.name, message, alternative)
    elif kernel.server_flags:
        flags = " ".join(kernel.server_flags)
        message = f"{product}'s default kernel fails for {pair}: the server needs `{flags}`"
        fix = f"start {product} with `{flags}`, or {alternative}"
        yield rules.finding("server-flag-needed", target.name, message, fix)
    elif kernel.server_env and not scheme.inputs:  # int8's is a fault of the release
        setting = " ".join(kernel.server_env)
        message = f"{product} finds no kernel for {pair} unless it has `{setting}`"
        fix = f"start {product} with `{setting}` set, or {alternative}"
        yield rules.finding("server-flag-needed", target.name, message, fix)
    elif kernel.unconfirmed:
        message = f"{pair} may not run: {kernel.unconfirmed}"
        yield rules.finding("scheme-unconfirmed", target.name, message, alternative)
    elif not (scheme.inputs or is_weight_only(kernel.gemm)):
        message = f"{product} rounds the inputs of {pair} all the same ({kernel.name})"
        yield rules.finding("inputs-rounded", target.name, message)
    elif kernel.mode != "native" and scheme.inputs:
        message = f"{pair} saves memory but not arithmetic: it runs {kernel.mode} ({kernel.name})"
        yield rules.finding("scheme-fallback", target.name, message, f"for speed, {alternative}")


def _native(target: Target, server: Release, has_experts: bool) -> list[str]:
    names = native_schemes(target, server)
    return [x for x in names if has_kernels(SCHEMES[x], target, server, has_experts)]


def _alternative(target: Target, server: Release, has_experts: bool) -> str:
    if native := _native(target, server, has_experts):
        return f"quantize with --scheme {' or '.join(native)}"
    running = (x for x in SUGGESTED if has_kernels(x, target, server, has_experts))
    newest = tables_of(server).releases[-1]
    if _native(target, newest, has_experts):
        return f"upgrade {server.product}"
    if names := " or ".join(x.name for x in running):
        return f"choose another --target: on {target.name}, {server.product} has only {names}"
    what = "experts" if has_experts else "checkpoint"
    return (
        f"{server.product} serves no quantized {what} of qconvert's on {target.name}: serve the "
        "original model there, or choose another --target or --server"
    )


def describe_support(findings: list[Finding]) -> str:
    """In a few words, how a checkpoint with these findings fares on a target."""
    if has_error(findings):
        return "will not run"
    codes = {finding.code for finding in findings if finding.severity == "warning"}
    if codes & {"server-flag-needed", "tower-unsplit"}:
        return "needs a server flag"
    if "scheme-fallback" in codes:
        return "runs by fallback"
    return "may run" if codes else "runs"
