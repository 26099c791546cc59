"""Every tensor against the reference's, for a model that cannot be run.

A method may smooth or rotate weights, and only a run shows whether it did so rightly. So a tensor
that differs is a fault only where nothing around it has changed that could make up for it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from qconvert import rules, thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.contents import Contents
from qconvert.checks.weights import against_reference
from qconvert.checks.weights.against_reference import WeightComparison
from qconvert.checks.weights.unquantized import distance, wrong_rows
from qconvert.findings import Finding
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.models.names import split_block_name
from qconvert.runtime.weights import Serving, stored_weights


class Compared(NamedTuple):
    """`unjudged` are the tensors that differ, perhaps rightly, or that could not be compared."""

    findings: list[Finding]
    unjudged: list[str]


def compare_tensors(contents: Contents, reference: Checkpoint, serving: Serving) -> Compared:
    layout = contents.layout
    weights = stored_weights(contents.checkpoint, layout, contents.schemes, serving)
    measured = against_reference.measure(contents, weights, reference, torch.device("cpu"))
    alike = {module: x for module, x in measured.items() if module in contents.schemes}
    far = {f"{k}.weight": how for k, x in alike.items() if (how := _how_far(x))}
    far |= dict(_changed_copies(contents, reference))

    def block(name: str) -> str:
        place = split_block_name(layout.naming.neutral(name))
        return place.block if place else ""

    by_block = defaultdict(list)
    for name in far:
        by_block[block(name)].append(name)

    def may_offset(one: str, other: str) -> bool:
        """Factors pass between a norm and a matrix, or between the matrices of one sublayer."""
        first, second = (layout.linears.get(x.removesuffix(".weight")) for x in (one, other))
        if first and second:
            return first.sublayer == second.sublayer and first.role.split != second.role.split
        return one != other and bool(first or second or not block(one))

    result = Compared(list(against_reference.check_weights(alike)), [])
    is_rotated = layout.embedding_tensor in far and 2 * len(far) > len(alike)
    for names in by_block.values():
        for name in names:
            if is_rotated or any(may_offset(name, other) for other in names):
                result.unjudged.append(name)
            else:
                where, message = name.removesuffix(".weight"), f"{name} is {far[name]}"
                result.findings.append(rules.finding("weight-damaged", where, message))
    for module, scheme in contents.schemes.items():
        # Rounding to 8 bits leaves less. A solver may move the weights further, and do no harm.
        most = thresholds.QUANTIZED_ERROR if scheme.is_sub_byte else thresholds.WEIGHT_SCALE_ERROR
        own = alike.get(module)
        if f"{module}.weight" not in far and (own is None or own.error > most or own.moved_rows):
            result.unjudged.append(f"{module}.weight")
    head = f"{layout.head}.weight"  # where it is lost, a server takes another table in its place
    is_lost = head in reference.specs and layout.head not in layout.other_matrices
    result.unjudged.extend([head] * is_lost)
    return result


def _how_far(x: WeightComparison) -> str | None:
    if x.is_scaled and x.cosine > thresholds.ALIKE_COSINE:
        return f"{x.scale:.3g} times the reference's"
    is_near = not x.is_scaled and x.error <= thresholds.QUANTIZED_ERROR
    return None if is_near else f"{x.error:.0%} off the reference's"


def _changed_copies(contents: Contents, reference: Checkpoint) -> Iterator[tuple[str, str]]:
    """Of the tensors that are not quantized."""
    ours, naming = contents.checkpoint, contents.layout.naming
    originals = naming.by_neutral(reference.specs)
    for name, spec in ours.specs.items():
        module, _, suffix = name.rpartition(".")
        is_matrix = suffix != "bias" and module in contents.schemes
        original = None if is_matrix else originals.get(naming.neutral(name))
        if not original or not spec.size or contents.layout.is_speculative(name):
            continue
        if spec.shape != reference.specs[original].shape:
            yield name, "of another shape than the reference's"
        elif spec.dtype not in FLOAT_DTYPES:  # a table of numbers, such as a draft's tokens
            if not read_tensor(ours, name).long().equal(read_tensor(reference, original).long()):
                yield name, "not the reference's"
        elif not _is_cast((ours, name), (reference, original)):
            yield name, "not the reference's"


def _is_cast(*sides: tuple[Checkpoint, str]) -> bool:
    """Whether each row is the same but for a change of type."""
    if len(sides[0][0].specs[sides[0][1]].shape) == 2:
        return not wrong_rows(*sides)
    found, expected = (read_tensor(*x).float() for x in sides)
    allowed = thresholds.CAST_ERROR * expected.norm().item() + thresholds.TINY_NORM
    return distance(found, expected) <= allowed
