"""What `--scheme none` writes.

KV scales need a `quantization_config`, and a server refuses `--quantization fp8` beside one. So a
16-bit checkpoint is either padded for that flag, or has scales.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from qconvert import rules
from qconvert.checkpoint.arrangement import Arrangement
from qconvert.checkpoint.quantization import compressed_tensors, gpt_oss, modelopt
from qconvert.checkpoint.quantization.config import find_object
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding, has_error
from qconvert.formats.schemes import UNQUANTIZED, Scheme, TensorSpec
from qconvert.models import roles
from qconvert.models.experts import stack_pieces
from qconvert.models.layout import Layout
from qconvert.models.lookup import naming_of
from qconvert.planning.gpu_memory import check_fit, fits, measure_load
from qconvert.planning.shapes import check_shapes
from qconvert.planning.unquantized.flag import (
    FLAG,
    check_online,
    online_load,
    online_schemes,
    padded_layout,
)
from qconvert.servers.base import Release
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import server_of
from qconvert.servers.served_model import check_planned
from qconvert.servers.vllm.stored_forms import written_arrangement
from qconvert.servers.vllm.workarounds import kv_scale_kinds


def served_schemes(layout: Layout, deployment: Deployment) -> dict[str, Scheme]:
    """Those that 16-bit weights are padded for. Beside KV scales, the flag cannot be given."""
    return {} if deployment.fp8_kv else online_schemes(layout, deployment.target, deployment.server)


def _needs_padding_for_flag(source: Checkpoint, layout: Layout, deployment: Deployment) -> bool:
    """Whether the flag fails on the widths that 16 bits would have, and works on padded ones."""
    schemes = online_schemes(layout, deployment.target, deployment.server)
    widths = (padded_layout(source, layout, x, deployment) for x in ({}, schemes))
    built = map(server_of(deployment.server).as_built, widths)
    before, after = (has_error(check_shapes(x, schemes, deployment)) for x in built)
    return before and not after


def why_no_cache(source: Checkpoint, layout: Layout, deployment: Deployment) -> str | None:
    """Why `--kv-cache auto` gives 16-bit weights no KV scales."""
    if _needs_padding_for_flag(source, layout, deployment):
        return f"the model is padded for {FLAG}, which the config of KV scales would rule out"
    fault = cache_form(source.config, layout, deployment).fault
    return fault.message if fault else None


def plain_arrangement(view: Checkpoint, layout: Layout, names: Iterable[str]) -> Arrangement:
    """Experts that came in stacks go back into them: in 16 bits, loaders look for them there."""
    if gpt_oss.GPT_OSS.claims(find_object(view.stored.config)):  # they were decoded
        return gpt_oss.stacked(names)
    stacks = stack_pieces(view, naming_of(view.stored), roles.GATED)
    return Arrangement({**written_arrangement(layout, names).pieces, **stacks})


class CacheForm(NamedTuple):
    """A `quantization_config` for KV scales alone, their kinds, and why it would not be served."""

    described: dict[str, Any]
    kinds: tuple[str, ...]
    fault: Finding | None = None


def cache_form(config: Mapping[str, Any], layout: Layout, deployment: Deployment) -> CacheForm:
    """The first that the release serves rightly. `config` must declare no quantization."""

    def problems(full: Mapping[str, Any], kinds: tuple[str, ...]) -> list[Finding]:
        found = (x for on in deployment.members for x in check_planned(full, layout, {}, on, kinds))
        return [x for x in found if x.severity != "note" and x.code != "kv-flag-needed"]

    def judged(described: dict[str, Any], kinds: tuple[str, ...]) -> CacheForm:
        found = problems({**config, "quantization_config": described}, kinds)
        return CacheForm(described, kinds, next((x for x in found if x not in anyway), None))

    anyway, server = problems(config, ()), server_of(deployment.server)
    kinds = kv_scale_kinds(config, layout, deployment)
    usual = judged(compressed_tensors.cache_only() | _guard(layout, deployment.server), kinds)
    if usual.fault and all(server.takes_modelopt_cache(x.target) for x in deployment.members):
        other = judged(modelopt.cache_only(), ("k", "v"))
        return usual if other.fault else other
    return usual


def _guard(layout: Layout, release: Release) -> dict[str, Any]:
    """Under any such config, transformers may rebuild these experts, and then find no weights."""
    is_rebuilt = any(x.is_routed_outside for x in layout.blueprint.experts.values())
    return compressed_tensors.stopping_transformers(release.product) if is_rebuilt else {}


def check_purpose(
    config: Mapping[str, Any],
    layout: Layout,
    outputs: Mapping[str, TensorSpec],
    deployment: Deployment,
    is_padded: bool,
) -> Iterator[Finding]:
    """Which of the two the output of `--scheme none` is good for, and whether it then fits."""
    load = measure_load(layout, {}, outputs)
    kept = f"the weights stay in 16 bits{', padded' * is_padded}"
    if deployment.fp8_kv:
        message = f"{kept}, beside KV scales whose config rules out {FLAG}"
        fix = (
            "nothing; for that flag use --kv-cache none, and for both fp8 weights and KV scales "
            "--scheme fp8-dynamic"
        )
    elif error := _first_error(config, layout, deployment):
        message = f"{kept}, with no KV scales; {FLAG} would fail, since {error.message}"
        fix = "serve it without that flag"
    else:
        message = f"{kept}, and suit {FLAG}; there are no KV scales, whose config would rule it out"
        fix = (
            f"to serve it in fp8, add {FLAG}, which `qconvert verify` takes too; for KV scales in "
            "place of that flag, use --kv-cache fp8"
        )
        if not fits(layout, load, deployment):
            message += "; in 16 bits it does not fit the card"
            schemes = online_schemes(layout, deployment.target, deployment.server)
            load = online_load(layout, schemes, outputs)
    yield rules.finding("weights-unquantized", "--scheme", message, fix)
    yield from check_fit(layout, UNQUANTIZED, load, deployment)


def _first_error(
    config: Mapping[str, Any], layout: Layout, deployment: Deployment
) -> Finding | None:
    """Even a fault that is unconfirmed is reason enough not to advise the flag."""
    found = (x for member in deployment.members for x in check_online(config, layout, member))
    return next((x for x in found if x.severity == "error" or x.code == "server-fault"), None)
