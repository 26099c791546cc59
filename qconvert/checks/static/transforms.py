"""The stored matrices of online transforms. A server checks none, and loads all into one place."""

from collections.abc import Iterator, Sequence

import numpy as np

from qconvert import rules, thresholds
from qconvert.checkpoint.quantization.transform_tensors import (
    Use,
    row_pieces,
    shared_matrices,
    stored_matrices,
    sylvester_rows,
    undeclared_matrices,
)
from qconvert.checkpoint.quantization.transforms import (
    AROUND_LINEAR,
    KEY,
    RANDOM_MATRIX,
    SYLVESTER,
    Transform,
)
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.findings import Finding, Severity

_PROBES = 8


def check_matrices(contents: Contents) -> Iterator[Finding]:
    stored, declared = contents.checkpoint.stored, contents.declared
    transforms = declared.transforms if declared else ()
    for name in undeclared_matrices(stored, transforms):
        yield from _check_place(stored, name, None)
    matrices = stored_matrices(stored.specs, transforms)
    owners = {x.own_name: x for x in contents.transforms}
    for name, transform in matrices.items():
        if transform.location in AROUND_LINEAR and name.endswith(".weight"):
            yield from _check_place(stored, name, owners.get(name))
    kinds = {(x.transform.group, x.size, x.width % x.size): x for x in contents.transforms[::-1]}
    for use in reversed(kinds.values()):
        yield from _check_use(use, matrices.keys() & owners.keys(), owners)
    for names in shared_matrices(stored, matrices).values():
        yield from _check_values(stored, names, matrices[names[0]])


def _check_place(stored: Checkpoint, name: str, use: Use | None) -> Iterator[Finding]:
    if use is None:
        message = f"{KEY} gives no such transform to the layer of {name}, so a server refuses it"
        yield rules.finding(
            "tensor-unexpected", name, message, f"restore the {KEY} it was saved with"
        )
    elif use.tensor != name:
        spec = stored.specs[name]
        message = f"{name} is {spec.dtype} {list(spec.shape)}, not {use.size} x {use.size} floats"
        yield rules.finding("transform-damaged", name, message)


def _check_use(use: Use, stored: set[str], owners: dict[str, Use]) -> Iterator[Finding]:
    if use.width % use.size:
        message = (
            f"{KEY} cuts the {use.width} {use.transform.location}s of {use.module} in blocks of "
            f"{use.size}, which do not divide them"
        )
        yield rules.finding("config-invalid", KEY, message)
        return
    sharing = (owners[name] for name in stored)
    if use.tensor or any(
        (x.transform.group, x.size) == (use.transform.group, use.size) for x in sharing
    ):
        return
    message = f"{use.own_name} is missing, and no layer of its group stores one of that size: "
    if use.is_computable:
        message += "vLLM computes it, but other loaders may want it"
    else:
        message += "a server starts without a word and multiplies by uninitialised memory"
    severity: Severity = "warning" if use.is_computable else "error"
    yield rules.finding("transform-damaged", use.own_name, message, severity=severity)


def _check_values(
    stored: Checkpoint, names: Sequence[str], transform: Transform
) -> Iterator[Finding]:
    faults = {name: fault for name in names if (fault := _fault(stored, name, transform))}
    if not faults and transform.kind != RANDOM_MATRIX:  # which is stored beside its inverse
        why = f"differs from {names[0]}, and a server keeps only one of the two"
        faults = {x: why for x in names[1:] if not _are_equal(stored, names[0], x)}
    for name, fault in faults.items():
        yield rules.finding("transform-damaged", name, f"{name} {fault}")


def _are_equal(stored: Checkpoint, one: str, other: str) -> bool:
    pairs = zip(row_pieces(stored, one), row_pieces(stored, other), strict=True)
    return all(np.array_equal(a, b) for (_, a), (_, b) in pairs)


def _fault(stored: Checkpoint, name: str, transform: Transform) -> str | None:
    """H^T H = n I is tried on a few vectors, since the whole product would take minutes."""
    size = stored.specs[name].shape[0]
    is_hadamard = transform.kind != RANDOM_MATRIX and not transform.is_learnt
    probes = np.random.default_rng(0).standard_normal((size, _PROBES), np.float32)
    back = np.zeros_like(probes)
    for rows, values in row_pieces(stored, name):
        if not np.isfinite(values).all():
            return "holds NaN or infinity"
        if not is_hadamard:
            continue
        if (np.abs(values) != 1).any():
            odd = values[np.abs(values) != 1][0]
            return f"holds {odd:g}, where a Hadamard matrix has only 1 and -1"
        if transform.kind == SYLVESTER and (values != sylvester_rows(rows, size)).any():
            return "is not the matrix of the type hadamard, which vLLM computes in its place"
        back += values.T @ (values @ probes)
    error = np.linalg.norm(back / size - probes) / np.linalg.norm(probes)
    if is_hadamard and error > thresholds.HADAMARD_ERROR:
        return "is no Hadamard matrix: its rows are not orthogonal"
    return None
