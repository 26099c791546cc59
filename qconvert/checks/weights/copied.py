"""The decoder's tensors against the reference's, where a run may not show a fault.

Short probes never make an indexer choose, a norm hides the size of what comes before it, and each
block is given the reference's side inputs. Most such tensors are changed by no method. Norms and
matrices may be smoothed, but never one alone, since another must undo the factors.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qconvert import rules, thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.contents import Contents
from qconvert.checks.weights.against_reference import WeightComparison
from qconvert.checks.weights.unquantized import distance, wrong_rows
from qconvert.findings import Finding
from qconvert.models.layout import Layout
from qconvert.models.names import block_of
from qconvert.models.roles import GATES

_RESTORE = "run `qconvert repair` with --reference, which restores it"


def check_fixed(
    contents: Contents, reference: Checkpoint, is_rotated: bool = False
) -> Iterator[Finding]:
    """The tensors that no method changes."""
    ours, layout = contents.checkpoint, contents.layout
    for name, original in _pairs(contents, reference):
        shape = reference.specs[original].shape
        if is_fixed(layout, name, shape, is_rotated):
            sides = (ours, name), (reference, original)
            if message := _fault(layout, *sides):
                yield rules.finding("weight-damaged", name, message, _RESTORE)


def is_fixed(layout: Layout, name: str, shape: tuple[int, ...], is_rotated: bool) -> bool:
    """Whether every method leaves it as it is. A rotation may touch what meets the stream."""
    hidden = layout.decoder.hidden
    if not _is_copied(layout, name) or name == layout.embedding_tensor:
        return False
    if is_rotated and len(shape) <= 2 and any(size % hidden == 0 for size in shape):
        return False
    if _leaf(layout, name) not in ("weight", "bias") or _is_lookup(layout, name):
        return True
    if layout.stack_of(name):
        return len(shape) > 2  # a convolution
    place = layout.naming.place(name)
    weight = place and layout.blueprint.tensors.get(f"{place.targets[0].rpartition('.')[0]}.weight")
    return shape != (hidden,) or len(weight or ()) > 1  # the final norm may be smoothed


def _is_copied(layout: Layout, name: str) -> bool:
    """Other checks see to linear layers, the head, MTP layers, and what lies around a tower."""
    module, leaf = name.rpartition(".")[0], _leaf(layout, name)
    if linear := layout.linears.get(module):
        return not leaf.startswith("weight") and (leaf != "bias" or linear.role.group == GATES)
    is_projector = layout.is_multimodal(name) and block_of(name) not in layout.by_block
    is_stack = name in layout.other_matrices  # of experts, in a form that was not split
    is_idle = layout.is_speculative(name) or layout.naming.is_passed_over(name)
    return not (is_projector or is_stack or is_idle or module == layout.head != "")


def _leaf(layout: Layout, name: str) -> str:
    return layout.naming.neutral(name).rpartition(".")[2]


def _is_lookup(layout: Layout, name: str) -> bool:
    place = layout.naming.place(name)
    return bool(place and place.targets[0].removesuffix(".weight") in layout.blueprint.lookups)


def _pairs(contents: Contents, reference: Checkpoint) -> Iterator[tuple[str, str]]:
    """Each unquantized tensor, with its name in the reference."""
    layout, naming = contents.layout, contents.layout.naming
    originals = naming.by_neutral(reference.specs)
    for name in contents.checkpoint.specs:
        module, _, suffix = name.rpartition(".")
        is_codes = module in contents.schemes and suffix.startswith("weight")
        is_scale = "scale" in suffix and not naming.place(name)  # of a reference in fp8
        if is_codes or is_scale or not _is_copied(layout, name):
            continue
        if original := originals.get(naming.neutral(name)):
            yield name, original


def _fault(
    layout: Layout, ours: tuple[Checkpoint, str], theirs: tuple[Checkpoint, str]
) -> str | None:
    name = ours[1]
    if _is_lookup(layout, name):
        return wrong_rows(ours, theirs)
    found, expected = read_tensor(*ours), read_tensor(*theirs)
    if not expected.is_floating_point():
        return None if found.long().equal(expected.long()) else f"{name} is not the reference's"
    if _corrects_routing(layout, name, expected):
        # Only differences between experts count. They may be so much smaller than the values
        # that a cast to 16 bits erases them.
        size = (expected.float() - expected.float().mean()).norm()
    else:
        expected = expected.to(found.dtype) if found.is_floating_point() else expected
        size = expected.float().norm()
    off = distance(found.float(), expected.float()) - _slack(name, expected)
    if (error := off / (size + thresholds.TINY_NORM)) <= thresholds.CAST_ERROR:
        return None
    now, before = (x.specs[own].dtype for x, own in (ours, theirs))
    types = f": it is {now}, and {before} there" * (now != before)
    return f"{name} is {error:.0%} off the reference's{types}"


def _corrects_routing(layout: Layout, name: str, values: Tensor) -> bool:
    built = layout.blueprint.blocks.get(block_of(layout.naming.neutral(name)))
    counts = [(x.number + x.identities,) for x in built[1].experts.values()] if built else []
    return _leaf(layout, name).endswith("_bias") and values.shape[-1:] in counts


def _slack(name: str, values: Tensor) -> float:
    """A tool may add Gemma's 1 to a norm in 16 bits, and take it off again."""
    is_norm = name.endswith(".weight") and values.ndim == 1
    return thresholds.BF16_STEP * values.numel() ** 0.5 * is_norm


def check_lone_changes(
    contents: Contents, reference: Checkpoint, measured: Mapping[str, WeightComparison]
) -> Iterator[Finding]:
    """A norm or a matrix that is far off, where nothing else in its block has changed."""
    layout = contents.layout
    # By block and module: what is wrong with it if it is the only one, or else nothing.
    changed: dict[str, dict[str, str | None]] = defaultdict(dict)

    def note(module: str, fault: str | None) -> None:
        own = changed[block_of(module) if layout.stack_of(module) else ""]
        own[module] = own.get(module) or fault

    for module in {*layout.linears, *contents.schemes, *measured}:
        if (x := measured.get(module)) is None:
            if layout.stack_of(module):
                note(module, None)
        elif x.is_changed:
            is_far = x.cosine > thresholds.ALIKE_COSINE and _is_far(torch.tensor([x.scale]))
            note(module, f"{module} is {x.scale:.3g} times the reference's" if is_far else None)
    for name, original in _pairs(contents, reference):
        shape = reference.specs[original].shape
        if name == layout.embedding_tensor or is_fixed(layout, name, shape, False):
            continue
        found, expected = read_tensor(contents.checkpoint, name), read_tensor(reference, original)
        found, expected = found.float(), expected.float()
        error = distance(found, expected) / (expected.norm() + thresholds.TINY_NORM)
        if error > thresholds.CAST_ERROR:
            # A norm may be stored less 1.
            offsets = (0, 1) if _slack(name, expected) else (0,)
            ratios = ((found + x) / (expected + x) for x in offsets)
            is_far = found.shape == expected.shape and all(map(_is_far, ratios))
            fault = f"{name} is {error:.0%} off the reference's"
            note(name.rpartition(".")[0], fault if is_far else None)
    for _, own in sorted(changed.items()):
        (module, how), *others = own.items()
        if how and not others:
            message = f"{how}, and no other tensor makes up for that"
            yield rules.finding("weight-damaged", module, message)


def _is_far(ratios: Tensor) -> bool:
    """At the median. Zero over zero says nothing."""
    logs = ratios.clamp(min=0).log().abs()
    return logs.nanmedian().item() > math.log(thresholds.ROW_SCALE)
