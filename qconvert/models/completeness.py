"""Whether a checkpoint holds the tensors, and the shapes, of the model that its config builds."""

from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.models.blueprint import Blueprint, Renaming
from qconvert.models.config_limits import MTP_COUNTS
from qconvert.models.experts import as_stacked, orientation
from qconvert.models.layout import Layout
from qconvert.models.names import is_mtp, is_within, split_block_name
from qconvert.models.roles import GATED
from qconvert.models.sections import text_section

Shape = tuple[int, ...]


def missing_tensor(name: str, why: str) -> Finding:
    return rules.finding("tensor-missing", name, f"{name} is missing: {why}")


def wrong_shape(name: str, found: Shape, expected: Shape) -> Finding:
    message = f"{name} has the shape {list(found)}, where config.json implies {list(expected)}"
    return rules.finding("tensor-shape", name, message)


def check_guessed(layout: Layout) -> Iterator[Finding]:
    if (why := layout.blueprint.why_guessed) and not layout.blueprint.draft:
        message = f"its layers are told by their names alone, and it cannot be run: {why}"
        yield rules.finding("model-unbuilt", "config.json", message, layout.blueprint.remedy)


def check_complete(checkpoint: Checkpoint, layout: Layout) -> Iterator[Finding]:
    blueprint, stored = layout.blueprint, layout.stored
    lost = [x for x in blueprint.multimodal if _is_lost(layout, x)]
    yield from (_lost_part(checkpoint, layout, part) for part in lost)
    at_hand = {original for copy, original in blueprint.tied.items() if copy in stored}
    at_hand.discard(f"{blueprint.modules.embeddings}.weight")  # vLLM never fills it from a head
    tied = dict(blueprint.tied)
    if _is_untied_inside(checkpoint.config):
        tied.pop(f"{blueprint.modules.head}.weight", None)
    for name, shape in _expected(blueprint, stored):
        if name in stored:
            yield from _check_shape(checkpoint, layout, name, shape)
            continue
        original = tied.get(name, name)
        is_spare = original != name or original in at_hand or layout.naming.is_optional(name)
        if not (is_spare or any(is_within(name, part) for part in lost)):
            yield missing_tensor(layout.spelled(name), "the model cannot run without it")
    yield from _extra_layers(checkpoint, layout)


def _is_untied_inside(config: Mapping[str, Any]) -> bool:
    """The class may tie the head by default, and would then hide that the trained one is lost."""
    key = "tie_word_embeddings"
    return key not in config and text_section(config).get(key) is False


def _is_lost(layout: Layout, part: str) -> bool:
    """Whether it needs tensors, and has none."""
    blueprint = layout.blueprint
    own = [x for x in blueprint.tensors if is_within(x, part)]
    needed = [x for x in own if x not in blueprint.tied and not layout.naming.is_optional(x)]
    return bool(needed) and layout.stored.keys().isdisjoint(own)


def _lost_part(checkpoint: Checkpoint, layout: Layout, part: str) -> Finding:
    stacks, name = layout.blueprint.stacks, part.removeprefix(f"{layout.blueprint.base_prefix}.")
    ends = tuple(x.removeprefix(part) for x in layout.blueprint.tensors if is_within(x, part))
    moved = (x for x in checkpoint.specs if name in x and x.endswith(ends))
    if found := next((x for x in moved if not layout.naming.place(x)), None):
        message = f"{part} is missing: it has names such as {found}, which no server looks for"
        return rules.finding("tensor-missing", part, message, "give them the original's names")
    fix = "run `qconvert repair` with --reference, which restores it"
    if any(x.modality == "vision" and is_within(x.prefix, part) for x in stacks):
        message = "config.json describes a vision tower, but none of its tensors is stored"
        return rules.finding("tensor-missing", "vision_config", message, fix)
    message = f"{name} is missing: no image or sound can reach the decoder"
    return rules.finding("tensor-missing", name, message, fix)


def _expected(blueprint: Blueprint, stored: dict[str, list[str]]) -> Iterator[tuple[str, Shape]]:
    """Experts one by one, unless they are stored in stacks."""
    stacks = {x.rpartition(".")[0] for x in stored.keys() & blueprint.tensors.keys()}
    split = {name: form for name, form in blueprint.experts.items() if name not in stacks}
    copies = {x.rpartition(".")[0] for x in blueprint.tied}
    for name, shape in blueprint.tensors.items():
        if name.rpartition(".")[0] not in split:
            yield name, shape
    for module, form in split.items():
        shapes = (form.width, form.hidden), (form.width, form.hidden), (form.hidden, form.width)
        parts = list(zip(GATED, shapes, strict=True))[not form.has_gate :]
        for number in range(0 if module in copies else form.number):
            for leaf, shape in parts:
                yield f"{module}.{number}.{leaf}.weight", shape
                if form.has_bias:
                    yield f"{module}.{number}.{leaf}.bias", shape[:1]


def _check_shape(
    checkpoint: Checkpoint, layout: Layout, name: str, expected: Shape
) -> Iterator[Finding]:
    names, naming = layout.stored[name], layout.naming
    shapes = [_shape_of(checkpoint, x) for x in names]
    linear = layout.linears.get(names[0].removesuffix("_packed").removesuffix(".weight"))
    if linear and linear.role.is_transposed:  # it is seen as `[out, in]`
        expected = expected[::-1]
    if shapes == [expected]:
        return
    first, place = names[0].removesuffix("_packed"), naming.place(names[0])
    assert place
    if stacked := as_stacked(naming, place):
        if orientation(checkpoint, {names[0]: stacked}) is None:
            yield wrong_shape(first, shapes[0], stacked.shape(stacked.form.is_transposed))
    elif place.rule is None:
        if shapes[0] != expected:
            yield wrong_shape(first, shapes[0], expected)
    elif name == place.targets[0]:
        rule, targets = layout.blueprint.renamings[place.rule], place.targets
        built = [layout.blueprint.tensors.get(x, ()) for x in targets]
        if (pair := _compared(rule, shapes, built)) and pair[0] != pair[1]:
            yield wrong_shape(" + ".join(names[:4]).removesuffix("_packed"), *pair)


def _shape_of(checkpoint: Checkpoint, name: str) -> Shape:
    shape = checkpoint.specs[name].shape
    return (*shape[:-1], 2 * shape[-1]) if shape and name.endswith("_packed") else shape


def _compared(
    rule: Renaming, stored: list[Shape], built: list[Shape]
) -> tuple[Shape, Shape] | None:
    """The stored parts as one, and what that should be. None for a rule that is not known here."""
    axis = 0
    for operation, axes in rule.operations:
        if operation == "Transpose" and all(len(x) == 2 for x in built):
            built = [x[::-1] for x in built]
        elif operation in ("Chunk", "Split", "Concatenate"):
            axis = axes[0]
        elif operation not in ("Interleave", "PermuteForRope"):
            return None
    return _joined(stored, axis), _joined(built, axis)


def _joined(shapes: list[Shape], axis: int) -> Shape:
    if any(len(x) != len(shapes[0]) or len(x) <= axis for x in shapes):
        return shapes[0]
    at = axis % len(shapes[0])
    return (*shapes[0][:at], sum(x[at] for x in shapes), *shapes[0][at + 1 :])


def _extra_layers(checkpoint: Checkpoint, layout: Layout) -> Iterator[Finding]:
    """Some families store their multi-token-prediction layers after the last block."""
    for module in layout.other_matrices:
        stack, place = layout.stack_of(module), split_block_name(module)
        if not (stack and place) or place.layer < stack.layers or is_mtp(module):
            continue
        has_mtp = any(x.get(key) for x in (stack.settings, checkpoint.config) for key in MTP_COUNTS)
        if stack.is_tower or not (has_mtp or layout.naming.is_passed_over(module)):
            message = f"{module} is stored, but config.json gives only {stack.layers} layers"
            yield rules.finding("tensor-unexpected", module, message, "correct that number")
