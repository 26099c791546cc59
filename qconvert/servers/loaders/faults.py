"""The faults that a release's loader has with a checkpoint, and the releases that share each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from qconvert.findings import Subject
from qconvert.servers.base import UPGRADE, Evidence, Fault, Release, ServedModel
from qconvert.servers.cache_faults import Q_SCALE, served_cache
from qconvert.servers.loaders import names
from qconvert.servers.loaders.names import COMPRESSED_TENSORS, Fate, Spare, kind_of
from qconvert.servers.loaders.table import Loader, loader_of, table_of
from qconvert.servers.releases.registry import runs_transformers
from qconvert.servers.vllm.architectures.table import table_release

KV_FAULT, CANNOT_LOAD = "server-fault-kv", "server-cannot-load"
USUAL, INNER, OF_PROJECTION = "{0}_scale", "attn.{0}_scale", "{0}_proj.{0}_scale"

_ERRORS = {
    Fate.KEY_ERROR: "with a `KeyError`",
    Fate.VALUE_ERROR: "with a `ValueError`",
    Fate.ASSERTION: "at an assertion",
    Fate.UNLESS_ONE: "at an assertion that it is 1.0",
    Fate.ERROR: "with an error",
}
_OTHERS = {
    names.TIED_HEAD: "the stored copy of the tied head",
    names.MTP: "the MTP layers",
    names.NEXT_BLOCK: "the MTP layers",
}
_16_BITS = "give it a 16-bit cache: quantize or repair with --kv-cache none"


def loader_for(served: ServedModel, release: Release | None = None) -> Loader:
    types = served.model_type, served.tensors.decoder or served.text_type
    return loader_of(release or served.server, served.tensors.architectures, types)


def dialect_of(served: ServedModel) -> str:
    """Whose config the loader runs under. The table has nothing on other formats."""
    method = "fp8" if served.is_online else served.quant_method or ""
    if method.startswith(names.MODELOPT):
        return names.MODELOPT
    return method or (COMPRESSED_TENSORS if served.schemes else names.UNQUANTIZED)


def loaded_form(served: ServedModel, attention: str) -> str | None:
    """How to name its KV scales so that the release loads them: USUAL, INNER or OF_PROJECTION.

    INNER is a server's own name for the parameter, which other loaders do not know. So it is
    written only for the families that still need it in the newest vLLM.
    """

    def loads(release: Release, form: str) -> bool:
        fate = loader_for(served, release).fate
        return all(fate(dialect_of(served), attention, form.format(x)) == Fate.LOADED for x in "kv")

    if loads(served.server, USUAL):
        return USUAL
    needs_inner = loads(table_release(), INNER) and not loads(table_release(), USUAL)
    others = (INNER, OF_PROJECTION) if needs_inner else (OF_PROJECTION,)
    return next((x for x in others if loads(served.server, x)), None)


def written_spelling(served: ServedModel, attention: str, kind: str) -> str:
    form = loaded_form(served, attention) or USUAL
    return (USUAL if kind == "q" and form == OF_PROJECTION else form).format(kind)


def has_use_for_q(served: ServedModel) -> bool:
    """False if not even the server's newest release loads a scale for the queries."""
    newest = replace(served, server=table_of(served.server).releases[-1], kv_scaled=frozenset("q"))
    return all(fate_of(newest, x) != Fate.DROPPED for x in _planned(newest))


def fate_of(served: ServedModel, tensor: Spare, release: Release | None = None) -> Fate:
    loader = loader_for(served, release)
    if tensor.is_passed_over and runs_transformers(loader.release, loader.architectures):
        return Fate.UNKNOWN
    if not tensor.attention:
        return loader.fate_of_other(tensor.spelling)
    fate = loader.fate(dialect_of(served), tensor.attention, tensor.spelling)
    is_one = kind_of(tensor.spelling) not in served.kv_scaled
    return Fate.DROPPED if fate == Fate.UNLESS_ONE and is_one else fate


def loader_faults(served: ServedModel) -> list[Fault]:
    """For a preview build, also those that end with its release."""
    release = served.server
    found = [*_faults(served, release)]
    earlier = [x for x in table_of(release).releases if x < release] if release.is_preview else []
    ending = (x for last in earlier[-1:] for x in _faults(served, last))
    return found + [x for x in ending if x.evidence.until == release]


def _faults(served: ServedModel, release: Release) -> Iterator[Fault]:
    if not names.spellings_in(dialect_of(served)):
        return
    spare = _planned(served) if served.tensors.spare is None else served.tensors.spare
    fatal = [x for x in spare if fate_of(served, x, release).is_fatal]
    # The scales of keys and values share their fate and their remedy.
    of_cache = [x for x in fatal if kind_of(x.spelling) in ("k", "v")]
    for tensor in (x for x in fatal if x not in of_cache[1:]):
        yield _stops(served, release, tensor)
    if not of_cache and served.kv_scaled & {"k", "v"} and served_cache(served).startswith("fp8"):
        yield from _unscaled(served, release, spare)
    yield from _in_16_bits(served, release)
    if served.is_tied and dialect_of(served) == names.MODELOPT:
        yield from _untied(served, release)


def _planned(served: ServedModel) -> list[Spare]:
    return [
        Spare(spelling := written_spelling(served, attention, kind), spelling, attention)
        for attention in served.tensors.attention
        for kind in sorted(served.kv_scaled)
    ]


def _fault(code: str, where: str, evidence: Evidence, message: str, cure: str) -> Fault:
    fix = f"{UPGRADE}, or {cure}" if evidence.until else cure
    subject: Subject = "checkpoint" if code == CANNOT_LOAD and not evidence.until else "server"
    return Fault(code, where, lambda _: True, evidence, message, fix, subject=subject)


def _evidence(release: Release, holds: Callable[[Release], object]) -> Evidence:
    return table_of(release).evidence(release, holds, "the family's load_weights")


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _repair(served: ServedModel, effect: str, by_hand: str) -> str:
    if dialect_of(served) != COMPRESSED_TENSORS:  # `repair` writes no other format
        return f"{by_hand}, or quantize the original model with --server {served.server}"
    return f"run `qconvert repair` with --server {served.server}, which {effect}"


def _cure_for_cache(served: ServedModel, attention: str) -> str:
    if form := loaded_form(served, attention):
        wanted = " and ".join(map(form.format, "kv"))
        return _repair(served, f"writes them as {wanted}", f"name them {wanted}")
    if dialect_of(served) == COMPRESSED_TENSORS:
        return _16_BITS
    return _repair(served, "", "remove the KV scales and serve it with a 16-bit cache")


def _stops(served: ServedModel, release: Release, tensor: Spare) -> Fault:
    kind = kind_of(tensor.spelling)
    if kind in ("k", "v"):
        evidence = _evidence(release, lambda x: fate_of(served, tensor, x) != Fate.LOADED)
        cure = _cure_for_cache(served, tensor.attention)
    else:
        evidence = _evidence(release, lambda x: fate_of(served, tensor, x).is_fatal)
        cure = _repair(served, "removes it", "remove it")
    what = _OTHERS.get(tensor.spelling, f"the {tensor.spelling}")
    message = f"{{server}} has no place for {what} of {{model_type}} models, and stops "
    message += _ERRORS[fate_of(served, tensor, release)]
    if kind and (evidence.until or served.tensors.spare is None):
        return _fault(KV_FAULT, Q_SCALE if kind == "q" else "k_scale", evidence, message, cure)
    return _fault(CANNOT_LOAD, tensor.name, evidence, message, cure)


def _unscaled(served: ServedModel, release: Release, spare: Sequence[Spare]) -> Iterator[Fault]:
    def fates(attention: str, kind: str, at: Release) -> set[Fate]:
        own = (x for x in spare if x.attention == attention and kind_of(x.spelling) == kind)
        return {fate_of(served, x, at) for x in own}

    def unloaded(at: Release) -> list[tuple[str, set[Fate]]]:
        each = ((x, fates(x, kind, at)) for x in served.tensors.attention for kind in "kv")
        return [(x, found) for x, found in each if found and Fate.LOADED not in found]

    for attention, found in unloaded(release)[:1]:
        evidence = _evidence(release, unloaded)
        message = (
            "{server} does not load the KV scales of {model_type} models, so its fp8 cache "
            "would run with 1.0 for all"
        )
        cure = _cure_for_cache(served, attention)
        if Fate.UNKNOWN in found:
            evidence = replace(evidence, doubt="its loader for this model could not be tried")
            message = "{server} may drop the KV scales of {model_type} models, or stop at them"
            cure = f"try it with `qconvert verify --serve`, or {cure}"
        yield _fault(KV_FAULT, "k_scale", evidence, message, cure)


def _in_16_bits(served: ServedModel, release: Release) -> Iterator[Fault]:
    """What the newest release also builds so is judged with the config's targets."""
    if not served.tensors.quantized:
        return
    now, newest = loader_for(served, release), loader_for(served, table_of(release).releases[-1])
    plain = (x for x in served.tensors.quantized if now.builds_plain(x))
    if module := next((x for x in plain if not newest.builds_plain(x)), None):
        evidence = _evidence(release, lambda x: loader_for(served, x).builds_plain(module))
        message = (
            f"{{server}} builds {_literal(module)} in 16 bits whatever the config says, so it "
            "stops at its scales, or takes its codes for weights"
        )
        cure = f"quantize the original model again with --server {served.server}"
        yield _fault(CANNOT_LOAD, module, evidence, message, cure)


def _untied(served: ServedModel, release: Release) -> Iterator[Fault]:
    def for_any_family(at: Release) -> bool:
        return any("tie_fails" in row for row in table_of(at).of(at).values())

    if loader_for(served, release).cannot_tie:
        evidence = _evidence(release, lambda x: loader_for(served, x).cannot_tie)
    elif for_any_family(release):
        doubt = "it was reported of every family, but this one's class was not seen to call that"
        evidence = replace(_evidence(release, for_any_family), doubt=doubt)
    else:
        return
    message = (
        "{server} cannot tie the head of a ModelOpt checkpoint to its embeddings: "
        "`NotImplementedError` in tie_weights"
    )
    evidence = replace(evidence, source="tie_weights")
    yield _fault("server-fault", "tie_word_embeddings", evidence, message, "untie the head")
