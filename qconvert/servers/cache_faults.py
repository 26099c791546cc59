"""What goes wrong with a KV cache, by the generated table of backends and their kernels' faults."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple

from qconvert.findings import Severity
from qconvert.servers.backends import (
    SIXTEEN_BIT,
    USUAL_LATENT,
    USUAL_SIZE,
    Backend,
    Case,
    case_of,
    image_types,
    look_up,
    scheme_effect,
    table,
)
from qconvert.servers.base import UPGRADE, Attention, Fault, KernelFault, Release, ServedModel
from qconvert.servers.interface import tables_of
from qconvert.targets.gpus import TARGETS, Target

Q_SCALE = "q_scale"  # the place of each fault that is gone once that tensor is
E4M3, E5M2 = "fp8_e4m3", "fp8_e5m2"

_UNSUPPORTED, _FAULT = "kv-cache-unsupported", "server-fault-kv"
_16_BITS = "give it a 16-bit cache: quantize or repair with --kv-cache none"
_REWRITE = "write it anew with `qconvert repair` or `qconvert quantize`, and this --server"
_ONE_SCALE = "quantize or repair with --kv-cache fp8, which writes one scale for each layer"


class _Cache(NamedTuple):
    """All of a `ServedModel` that matters here. `asked` is an fp8 type, or `SIXTEEN_BIT`."""

    target: Target | None
    layers: Attention
    asked: str
    has_scheme: bool
    loader: Literal["compressed-tensors", "other", "none"]
    scaled: frozenset[str]


class _Problem(NamedTuple):
    """`message` is a `Fault`'s. `cure` is any remedy but an upgrade."""

    code: str
    where: str
    message: str
    cure: str
    source: str = ""
    severity: Severity = "error"
    doubt: str = ""


class _Trait(NamedTuple):
    """A field of `Case`, and the words of a finding that blames it."""

    field: str
    where: str
    lack: str
    cure: str = ""


_TRAITS = (
    _Trait("per_head", "", "takes no KV scales for each head", _ONE_SCALE),
    _Trait(
        "cache",
        "kv_cache_dtype",
        f"has no {E5M2} cache for this model",
        "serve with --kv-cache-dtype auto",
    ),
    _Trait("images", "vision_config", "has no fp8 cache for images that attend both ways"),
    _Trait("sinks", "sinks", "has no fp8 cache for attention with sinks"),
    _Trait("forced", "architectures", "gives {model_type} models a backend with no fp8 cache"),
    _Trait("sparse", "index_topk", "has no fp8 cache for sparse attention"),
)


def _cache_of(s: ServedModel) -> _Cache:
    has_scheme = s.kv_scheme is not None
    per_head = (s.kv_scheme or {}).get("strategy") == "attn_head"
    is_ours = s.is_compressed_tensors or has_scheme
    # Other types are all alike here, and so share their answers.
    model_type = s.model_type if s.model_type in image_types(s.server.name) else ""
    return _Cache(
        s.target,
        s.attention._replace(per_head=per_head, model_type=model_type),
        s.kv_cache_dtype if s.kv_cache_dtype in (E4M3, E5M2) else SIXTEEN_BIT,
        has_scheme,
        "other" if s.has_common_kv_loader else "compressed-tensors" if is_ours else "none",
        s.kv_scaled,
    )


def _used(asked: _Cache, release: Release) -> str:
    is_ours = asked.has_scheme and asked.loader == "compressed-tensors"
    is_forced = is_ours and scheme_effect(release, asked.layers.per_head) == "forced"
    return E4M3 if is_forced else asked.asked


def served_cache(s: ServedModel) -> str:
    """The type that the cache has, which is not always the one that was asked for."""
    asked = _cache_of(s)
    if (used := _used(asked, s.server)) == SIXTEEN_BIT:
        return s.kv_cache_dtype
    backends = serving_backends(s.server, s.target, asked.layers, used) if s.target else {}
    return next((x.cache for x in backends.values() if x.cache), used)


def serving_backends(
    release: Release, target: Target, layers: Attention, cache: str = E4M3
) -> dict[int, Backend]:
    """By size of head. A size is left out if it has no such cache."""
    case = case_of(release, target, layers, cache)
    served = (x for x in layers.sizes if not why_unserved(release, target, case, x))
    return {size: look_up(release, target, case, size) for size in served}


def fp8_cache_support(target: Target, release: Release) -> Literal["yes", "no", "unconfirmed"]:
    """For the usual heads, whatever becomes of the scales."""
    found = _problems(_Cache(target, Attention(), E4M3, False, "none", frozenset()), release)
    return "no" if any(not x.doubt for x in found) else "unconfirmed" if found else "yes"


def rounds_queries(release: Release, target: Target, layers: Attention) -> bool:
    """Beside an e4m3 cache."""
    return any(x.rounds_queries for x in serving_backends(release, target, layers).values())


def takes_per_head_scales(target: Target, release: Release, layers: Attention) -> bool:
    asked = _Cache(
        target, layers._replace(per_head=True), E4M3, True, "compressed-tensors", frozenset()
    )
    return all(x.doubt or x.severity != "error" for x in _problems(asked, release))


def cache_faults(s: ServedModel) -> tuple[Fault, ...]:
    """For a preview build, also those of the release before, which it may still have."""
    asked, releases = _cache_of(s), table(s.server).releases
    if asked.asked == SIXTEEN_BIT and not asked.has_scheme:
        return ()
    faults = _faults(asked, s.server)
    if s.server.is_preview and s.server in releases[1:]:
        before = _faults(asked, releases[releases.index(s.server) - 1])
        faults += tuple(x for x in before if x.where not in {y.where for y in faults})
    return faults


@cache
def _faults(asked: _Cache, release: Release) -> tuple[Fault, ...]:
    return tuple(_as_fault(x, asked, release) for x in _problems(asked, release))


def _as_fault(problem: _Problem, asked: _Cache, release: Release) -> Fault:
    def lasts(other: Release) -> bool:
        return any(x[:2] == problem[:2] for x in _problems(asked, other))

    def is_cured(other: Release) -> bool:
        """The next release may only have another fault."""
        return not lasts(other) and all(x.severity != "error" for x in _problems(asked, other))

    source = problem.source or tables_of(release).caches.source
    evidence = table(release).evidence(release, lasts, source)
    evidence = replace(evidence, doubt=problem.doubt or evidence.doubt)
    cured = table(release).first(is_cured, after=release)
    upgrade = UPGRADE.replace("{until}", cured.version) if cured else ""
    remedies = (upgrade, problem.cure) if problem.severity == "error" else (problem.cure, upgrade)
    fix = ", or ".join(filter(None, remedies))
    return Fault(
        problem.code, problem.where, _always, evidence, problem.message, fix, "", problem.severity
    )


def _always(_: ServedModel) -> bool:
    return True


@cache
def _problems(asked: _Cache, release: Release) -> tuple[_Problem, ...]:
    of_settings = tuple(_of_settings(asked, release))
    if asked.target is None or any(x.severity == "error" for x in of_settings):
        return of_settings
    used, layers = _used(asked, release), asked.layers
    if layers.per_head and scheme_effect(release, True) == "ignored":
        layers = layers._replace(per_head=False)
    if used == SIXTEEN_BIT and (layers.is_latent or not layers.per_head):
        return of_settings
    case = case_of(release, asked.target, layers, used)
    found = (
        x for size in layers.sizes for x in _of_layer(asked, asked.target, release, case, size)
    )
    return (*of_settings, *dict.fromkeys(found))


def _of_settings(asked: _Cache, release: Release) -> Iterator[_Problem]:
    """What holds on any GPU."""
    effect = scheme_effect(release, asked.layers.per_head) if asked.has_scheme else None
    is_ours, used = asked.loader == "compressed-tensors", _used(asked, release)
    if used == E5M2 and asked.loader != "none":
        yield from _of_e5m2(asked, release)
    if effect == "ignored" and is_ours:
        what = "KV scales for each head" if asked.layers.per_head else "a kv_cache_scheme"
        is_on = used != SIXTEEN_BIT
        result = "its fp8 cache would run with 1.0 for all" if is_on else "caches in 16 bits"
        cure = _ONE_SCALE if scheme_effect(release) != "ignored" else _16_BITS
        message = f"{{server}} passes over {what}, so {'' if is_on else 'it '}{result}"
        yield _Problem(
            _FAULT, "kv_cache_scheme", message, cure, "", "error" if is_on else "warning"
        )
    elif asked.layers.per_head and (refusal := _per_head_refusal(release)):
        message = f"{{server}} cannot load KV scales for each head: {_quoted(refusal)}"
        yield _Problem(_FAULT, "kv_cache_scheme", message, _ONE_SCALE)
    if used != asked.asked:
        message = "{server} ignores --kv-cache-dtype when there is a kv_cache_scheme, and caches "
        cure = "for another cache, quantize with --kv-cache none"
        yield _Problem(_FAULT, "kv_cache_dtype", f"{message}in {used}", cure, "", "warning")
    if effect == "flag" and used == E4M3:
        message = "{server} does not turn the fp8 cache on for a checkpoint with KV scales"
        cure = "serve with --kv-cache-dtype fp8"
        yield _Problem("kv-flag-needed", "kv_cache_scheme", message, cure, "", "warning")


def _of_e5m2(asked: _Cache, release: Release) -> Iterator[_Problem]:
    key = "other" if asked.loader == "other" else "scheme" if asked.has_scheme else "no scheme"
    if refusal := table(release).get(release, f"e5m2 refusal, {key}"):
        whom = {
            "other": "a checkpoint in this format",
            "scheme": "a checkpoint with a kv_cache_scheme",
            "no scheme": "every compressed-tensors checkpoint",
        }
        message = f"{{server}} refuses --kv-cache-dtype {E5M2} for {whom[key]}: {_quoted(refusal)}"
        if key == "no scheme":
            yield _Problem(_FAULT, "kv_cache_dtype", message, f"serve with --kv-cache-dtype {E4M3}")
        else:
            cure = "serve with --kv-cache-dtype auto"
            yield _Problem(_UNSUPPORTED, "kv_cache_scheme", message, cure)


@cache
def _per_head_refusal(release: Release) -> str:
    """If it comes before any backend is chosen, it is the same on every GPU."""
    case = Case(SIXTEEN_BIT, per_head=True)
    refusals = {look_up(release, x, case, USUAL_SIZE).refusal for x in TARGETS.values()}
    return refusals.pop() if len(refusals) == 1 else ""


def _of_layer(
    asked: _Cache, target: Target, release: Release, case: Case, size: int
) -> Iterator[_Problem]:
    backend = look_up(release, target, case, size)
    kernel = _kernel_fault(release, target, case, backend)
    if backend.refusal or backend.cache == SIXTEEN_BIT or (kernel and not kernel.evidence.doubt):
        yield _unserved(asked, target, release, case, size)
        return
    if kernel:
        message = f"on {{target}}, {{server}} gives an fp8 cache to {backend.name}, {kernel.effect}"
        source, doubt = kernel.evidence.source, kernel.evidence.doubt
        cure = _16_bit_cure(asked, target, release)
        yield _Problem(_UNSUPPORTED, target.name, message, cure, source, doubt=doubt)
    faults = {"compressed-tensors": backend.faults, "other": backend.other_faults}
    found = faults.get(asked.loader, ())
    start = f"on {{target}}, {{server}} gives this model the attention backend {backend.name}"
    if "kv_misread" in found and asked.scaled & {"k", "v"}:
        message = (
            f"{start}, which divides by the KV scales and does not multiply back, so with an fp8 "
            "cache it answers with garbage and no error"
        )
        cure = _16_BITS + _other_backend(asked, target, release, case, backend)
        yield _Problem(_FAULT, "kv_cache_scheme", message, cure)
    elif "kv_unscaled" in found and asked.scaled & {"k", "v"}:
        message = f"{start}, which reads no KV scales, so its fp8 cache would run with 1.0 for all"
        yield _Problem(_FAULT, "k_scale", message, _16_BITS)
    elif "q_asserted" in found and "q" in asked.scaled:
        yield _Problem(_FAULT, Q_SCALE, f"{start}, which asserts that q_scale is 1.0", _REWRITE)
    elif "q_misread" in found and "q" in asked.scaled:
        message = (
            f"{start}, which divides the queries by q_scale and does not multiply back, so it "
            "answers with garbage and no error"
        )
        yield _Problem(_FAULT, Q_SCALE, message, _REWRITE)


def _16_bit_cure(asked: _Cache, target: Target, release: Release) -> str:
    """A flag is enough, unless the release overrides it or the scales narrow the choice."""
    if not asked.has_scheme:
        return "serve with --kv-cache-dtype auto"
    plain = "bfloat16" if target.has_bf16 else "float16"
    has_flag = plain in tables_of(release).caches.plain and scheme_effect(release) == "optional"
    if asked.layers.per_head or not has_flag:
        return _16_BITS
    flag = f"--kv-cache-dtype {plain}"
    return f"give it a 16-bit cache: serve with {flag}, or quantize or repair with --kv-cache none"


def _other_backend(
    asked: _Cache, target: Target, release: Release, case: Case, backend: Backend
) -> str:
    if not backend.instead or _kernel_fault(release, target, case, Backend(backend.instead)):
        return ""
    first = "remove each q_scale and " * ("q" in asked.scaled)
    return f"; or {first}serve with `--attention-backend {backend.instead}`"


@cache
def _kernel_fault(
    release: Release, target: Target, case: Case, backend: Backend
) -> KernelFault | None:
    rows = tables_of(release).caches.kernel_faults if case.cache != SIXTEEN_BIT else ()
    fitting = (x for x in rows if target.is_in(x.targets) and x.evidence.holds(release))
    named = (x for x in fitting if not x.backends or backend.name in x.backends.split())
    return next(
        (x for x in named if case.cache in x.caches and case.per_head >= x.needs_per_head), None
    )


@cache
def why_unserved(release: Release, target: Target, case: Case, size: int) -> str:
    """Empty if it is served, as far as anything confirms."""
    backend = look_up(release, target, case, size)
    if backend.refusal.startswith(("assert ", "raise ")):  # it has no text of its own
        return "it stops at an assertion or an error"
    if backend.refusal:
        return _quoted(re.sub(r"\bN\b", str(size), backend.refusal))
    if backend.cache == SIXTEEN_BIT:
        return "it caches in 16 bits instead"
    kernel = _kernel_fault(release, target, case, backend)
    is_sure = kernel and not kernel.evidence.doubt
    return f"it picks {backend.name}, {kernel.effect}" if kernel and is_sure else ""


def _unserved(asked: _Cache, target: Target, release: Release, case: Case, size: int) -> _Problem:
    """It is blamed on the first trait without which, and without those before, it is served."""
    where, what = target.name, "has no fp8 KV cache"
    cure = _16_bit_cure(asked, target, release)
    plainer, plain = case, Case(E4M3)
    for trait in _TRAITS:
        plainer = plainer._replace(**{trait.field: getattr(plain, trait.field)})
        if plainer.cache == SIXTEEN_BIT or not why_unserved(release, target, plainer, size):
            where, what, cure = trait.where or where, trait.lack, trait.cure or cure
            break
    else:
        if not why_unserved(release, target, plain, USUAL_SIZE):
            where, of = ("kv_lora_rank", "a latent") if case.latent else ("head_dim", "heads")
            what = f"has no fp8 cache for {of} of size {size}"
    # A model with a latent of another size may bring a backend of its own.
    is_odd = case.latent and size != USUAL_LATENT
    doubt = "only the default backends for a latent were asked" if is_odd else ""
    message = f"on {{target}}, {{server}} {what}: {why_unserved(release, target, case, size)}"
    return _Problem(_UNSUPPORTED, where, message, cure, doubt=doubt)


def _quoted(error: str) -> str:
    return "`" + error.replace("{", "{{").replace("}", "}}") + "`"
