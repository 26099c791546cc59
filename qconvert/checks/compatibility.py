"""A stored checkpoint on one release of a server, and the oldest from which all serve it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qconvert.checkpoint.floats import read_floats
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.checks.contents import Contents
from qconvert.checks.qweight import check_qweight
from qconvert.checks.reference.config import is_tied
from qconvert.checks.static.side_files import SideFiles
from qconvert.findings import Finding, has_error
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.planning.servability import check_servable, kernels_used
from qconvert.servers.base import Release, ServedModel
from qconvert.servers.deployment import Deployment
from qconvert.servers.faults import check_faults
from qconvert.servers.interface import server_of, tables_of
from qconvert.servers.loaders.names import Tensors
from qconvert.servers.loaders.tensors import stored_tensors
from qconvert.servers.modelopt import Held, check_algorithms, find_held
from qconvert.servers.releases.misread_files import Misreadable, check_misreadable, find_misreadable
from qconvert.servers.releases.quantization import check_quantization
from qconvert.servers.releases.registry import check_registry
from qconvert.servers.served_model import served_model
from qconvert.servers.transforms import Survey, check_transforms, survey
from qconvert.servers.vllm.kv_cache import KINDS, find_scale
from qconvert.targets.gpus import Target

# With these codes, a warning is an error that could not be confirmed.
_DOUBTS = ("server-fault", "shape-unsupported", "entries-misread")
_UNLISTED = ("architecture-unlisted", "draft-unconfirmed")


@dataclass(frozen=True)
class Candidate:
    """All that a release is judged by, read once. `contents` is None if it is not understood."""

    contents: Contents | None
    served: ServedModel
    misreadable: Misreadable
    config: Mapping[str, Any]
    of_loader: tuple[Finding, ...]
    is_float16: bool = False
    algorithms: Sequence[Held] = ()
    transforms: Survey | None = None
    tp: int = 1


def read_candidate(
    files: SideFiles, contents: Contents | None, kv_cache_dtype: str, server: Release
) -> Candidate:
    """`kv_cache_dtype` is what the server is asked for, and never `auto`."""
    config = files.checkpoint.config
    layout, schemes = (contents.layout, contents.schemes) if contents else (None, {})
    tensors = Tensors(attention=(), spare=())
    if contents:
        tensors = stored_tensors(contents.checkpoint, contents.layout, contents.schemes)
    served = replace(
        served_model(config, layout, schemes, None, server, kv_cache_dtype),
        has_kv_scales=bool(contents and contents.kv_strategy),
        has_unequal_scales=bool(contents and _has_unequal_scales(contents)),
        is_tied=bool(is_tied(config)),
        tensors=tensors,
        kv_scaled=frozenset(kind for kind in KINDS if contents and _is_scaled(contents, kind)),
    )
    misreadable = find_misreadable(files.checkpoint, files.json)
    of_loader = tuple(_check_loading(contents, server)) if contents else ()
    candidate = Candidate(contents, served, misreadable, config, of_loader)
    if contents and contents.declared:
        view, layout = contents.checkpoint, contents.layout
        found = survey(layout, contents.declared, schemes, contents.transforms, view.stored)
        return replace(candidate, algorithms=find_held(view, layout, schemes), transforms=found)
    return candidate


def _check_format(
    candidate: Candidate, target: Target | None, server: Release
) -> Iterator[Finding]:
    yield from check_algorithms(candidate.algorithms, candidate.served.model_type, server, target)
    if candidate.is_float16 and candidate.contents:
        yield from server_of(server).check_float16(set(candidate.contents.schemes.values()))
    if candidate.transforms:
        yield from check_transforms(candidate.transforms, server, target, candidate.tp)


def _check_loading(contents: Contents, server: Release) -> Iterator[Finding]:
    layout, is_ours = contents.layout, contents.dialect is COMPRESSED_TENSORS
    yield from server_of(server).check_tensors(contents.checkpoint, layout, is_ours)
    if is_ours and not contents.is_online:  # other formats have loaders of their own
        has_scales = bool(contents.kv_strategy)
        yield from server_of(server).check_loader(layout, contents.schemes, has_scales)


def check_release(
    candidate: Candidate, target: Target | None, server: Release
) -> Iterator[Finding]:
    yield from check_faults(replace(candidate.served, target=target, server=server))
    yield from (unserved := list(_check_format(candidate, target, server)))
    if not (unserved and candidate.algorithms):  # it would only guess at a plugin
        yield from check_quantization(server, candidate.config)
    yield from check_misreadable(server, candidate.misreadable)
    layout = candidate.contents.layout if candidate.contents else None
    yield from check_registry(server, candidate.config, layout)
    yield from candidate.of_loader
    if (contents := candidate.contents) and contents.declared and not contents.is_online:
        yield from check_qweight(contents, server)
        yield from server_of(server).check_entries(
            contents.layout, contents.declared, contents.schemes
        )


def check_target(candidate: Candidate, target: Target, server: Release, tp: int) -> list[Finding]:
    """The kernels, and the shapes that they take."""
    if (contents := candidate.contents) is None:
        return []
    if candidate.algorithms and has_error(list(_check_format(candidate, target, server))):
        return []  # it has no kernel for what it does not load
    is_fp8 = server_of(server).kv_cache(candidate.served).startswith("fp8")
    deployment = Deployment(target, server, tp, is_fp8, is_float16=candidate.is_float16)
    return list(check_servable(contents.layout, contents.schemes, deployment))


def oldest_server(candidate: Candidate, target: Target, tp: int) -> Release | None:
    """From this release on, none is known or suspected to fail.

    None if the newest does, or if the rules do not say when the server learnt the format.
    """
    contents, served = candidate.contents, candidate.served
    if not (contents and served.is_compressed_tensors):
        return None
    kernels_in = kernels_used(contents.layout, contents.schemes, target)
    by_kernels: dict[object, list[Finding]] = {}  # a model may have 100,000 shapes to check
    oldest, lasting = None, None
    for server in reversed(tables_of(served.server).releases):
        key = kernels_in(server), server_of(server).kv_cache(served)
        if key not in by_kernels:
            by_kernels[key] = check_target(candidate, target, server, tp)
        findings = [*check_release(candidate, target, server), *by_kernels[key]]
        lasting = doubts(findings) if lasting is None else lasting
        is_unlisted = any(finding.code in _UNLISTED for finding in findings)
        if is_unlisted or has_error(findings) or doubts(findings) - lasting:
            break
        oldest = server
    return oldest


def doubts(findings: Iterable[Finding]) -> set[tuple[str, str]]:
    return {(x.code, x.where) for x in findings if x.code.startswith(_DOUBTS)}


def _has_unequal_scales(contents: Contents) -> bool:
    checkpoint = contents.checkpoint
    groups = contents.layout.fused_groups if server_of(contents.server).wants_equal_scales else {}
    each = ([f"{x.name}.weight_global_scale" for x in group] for group in groups.values())
    fused = (names for names in each if names[1:] and all(x in checkpoint.specs for x in names))
    return any(len({checkpoint.read(x).tobytes() for x in names}) > 1 for names in fused)


def _is_scaled(contents: Contents, kind: str) -> bool:
    checkpoint = contents.checkpoint
    modules = contents.layout.attention_modules
    names = filter(None, (find_scale(checkpoint.specs, x, kind, contents.dialect) for x in modules))
    readable = (name for name in names if checkpoint.specs[name].dtype in FLOAT_DTYPES)
    return any((read_floats(checkpoint, name) != 1).any() for name in readable)
