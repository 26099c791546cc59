"""What is taken from the original model: a tower, MTP layers, and what no method changes."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checks.weights.copied import check_fixed, is_fixed
from qconvert.checks.weights.transforms import find_rotation
from qconvert.models.completeness import check_complete
from qconvert.models.layout import Layout
from qconvert.models.sections import has_vision
from qconvert.repairs.state import RepairState
from qconvert.servers.interface import server_of
from qconvert.servers.vllm.loader import read_layout


def is_tower_faulty(state: RepairState, reference: Checkpoint) -> bool:
    checkpoint, layout = state.checkpoint, state.layout
    held, wanted = (
        {
            state.layout.naming.neutral(name.removesuffix("_packed"))
            for name in filter(layout.is_multimodal, x.specs)
        }
        for x in (checkpoint, reference)
    )
    outer = [x for x in state.schemes if layout.is_multimodal(x) and x not in layout.linears]
    outer = [x for x in outer if not layout.in_copied_tower(x)]
    is_lost = any(not name.endswith("position_ids") for name in wanted - held)
    if is_lost or any(server_of(state.server).is_always_16_bit(layout, module) for module in outer):
        return True
    faults = [x.where for x in check_complete(state.view, state.layout)]
    places = (*faults, *state.bad_tensors())
    return any(place == "vision_config" or state.layout.is_multimodal(place) for place in places)


def restore_tower(state: RepairState, reference: Checkpoint) -> None:
    """With the projector, and the config's section, since the old tower may have been padded."""
    is_multimodal = state.layout.is_multimodal
    tower = {name: _copy(reference, name) for name in filter(is_multimodal, reference.specs)}
    state.change(tower, filter(is_multimodal, state.checkpoint.specs))
    config = _with_tower_section(state.checkpoint.config, reference.config)
    state.checkpoint = replace(state.checkpoint, config=config)
    state.layout = read_layout(state.view)
    state.schemes = {x: scheme for x, scheme in state.schemes.items() if not is_multimodal(x)}
    state.has_original_tower = True
    kind = "vision" if has_vision(reference.config) else "audio"
    state.changed.append(f"restored the {kind} tower and projector from the reference, in 16 bits")


def _with_tower_section(config: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    """It may lie in the section of a larger part, such as an omni model's thinker."""
    restored = dict(config)
    for key, section in original.items():
        if key == "vision_config":
            restored[key] = section
        elif isinstance(section, dict) and isinstance(config.get(key), dict):
            restored[key] = _with_tower_section(config[key], section)
    return restored


def restore_mtp(state: RepairState, reference: Checkpoint, original: Layout) -> None:
    lost = [name for name in reference.specs if original.is_speculative(name)]
    if not lost or any(map(state.layout.is_speculative, state.checkpoint.specs)):
        return
    if any(state.layout.widths.get(key) != width for key, width in original.widths.items()):
        state.left.append("the MTP layers are lost, and the reference's have another width")
        return
    state.change({name: _copy(reference, name) for name in lost})
    state.layout = read_layout(state.view)
    state.note("restored the MTP layers from the reference", lost)


def restore_fixed(state: RepairState, reference: Checkpoint, original: Layout) -> None:
    """A router's correction and the like. No method changes them, so the reference's are right."""
    layout, checkpoint = state.layout, state.checkpoint
    tables = (checkpoint, layout.embedding_tensor), (reference, original.embedding_tensor)
    if len({x.specs[name].shape if name in x.specs else None for x, name in tables}) > 1:
        return  # then nothing tells whether it is rotated
    has_table = layout.embedding_tensor in checkpoint.specs  # a draft may use its target's
    is_rotated = has_table and find_rotation(*tables[0], *tables[1]) is not None
    originals = layout.naming.by_neutral(reference.specs)
    faults = check_fixed(state.contents, reference, is_rotated), check_complete(state.view, layout)
    restored = {
        name: _copy(reference, theirs)
        for name in (fault.where for fault in chain(*faults))
        if (theirs := originals.get(layout.naming.neutral(name)))
        and name.removesuffix(".weight") not in state.schemes
        and is_fixed(layout, name, reference.specs[theirs].shape, is_rotated)
    }
    if restored:
        state.change(restored, restored)
        state.layout = read_layout(state.view)
    state.note("restored from the reference", restored)


def _copy(source: Checkpoint, name: str) -> Derived:
    return Derived(source.specs[name], partial(source.read, name))
