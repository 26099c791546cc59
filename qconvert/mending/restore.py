"""What is taken from the original model: a tower, MTP layers, and what steers a block."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checks.copies import check_steering
from qconvert.layout.completeness import check_complete
from qconvert.layout.model import Layout
from qconvert.layout.names import by_neutral_name, neutral_name
from qconvert.layout.read import read_layout
from qconvert.layout.server import is_always_16_bit
from qconvert.mending.patient import Patient, counted


def is_tower_faulty(patient: Patient, reference: Checkpoint) -> bool:
    checkpoint, layout = patient.checkpoint, patient.layout
    held, wanted = (
        {neutral_name(name.removesuffix("_packed")) for name in filter(layout.is_visual, x.specs)}
        for x in (checkpoint, reference)
    )
    outer = [x for x in patient.schemes if layout.is_visual(x) and x not in layout.linears]
    is_lost = any(not name.endswith("position_ids") for name in wanted - held)
    if is_lost or any(is_always_16_bit(layout, module) for module in outer):
        return True
    faults = [x.where for x in check_complete(checkpoint.config, checkpoint.specs, patient.layout)]
    places = (*faults, *patient.bad_tensors())
    return any(place == "vision_config" or patient.layout.is_visual(place) for place in places)


def restore_tower(patient: Patient, reference: Checkpoint) -> None:
    """With the projector, and the config's section, since the old tower may have been padded."""
    is_visual = patient.layout.is_visual
    patient.change(
        _copies(reference, filter(is_visual, reference.specs)),
        filter(is_visual, patient.checkpoint.specs),
    )
    config = patient.checkpoint.config | {"vision_config": reference.config["vision_config"]}
    patient.checkpoint = replace(patient.checkpoint, config=config)
    patient.layout = read_layout(config, patient.checkpoint.specs)
    patient.schemes = {x: scheme for x, scheme in patient.schemes.items() if not is_visual(x)}
    patient.changed.append("restored the vision tower and projector from the reference, in 16 bits")


def restore_mtp(patient: Patient, reference: Checkpoint, original: Layout) -> None:
    lost = [name for name in reference.specs if original.is_speculative(name)]
    if not lost or any(map(patient.layout.is_speculative, patient.checkpoint.specs)):
        return
    if any(patient.layout.widths.get(key) != width for key, width in original.widths.items()):
        patient.left.append("the MTP layers are lost, and the reference's have another width")
        return
    patient.change(_copies(reference, lost))
    patient.layout = read_layout(patient.checkpoint.config, patient.checkpoint.specs)
    patient.changed.append(f"restored the MTP layers from the reference: {counted(lost)}")


def restore_steering(patient: Patient, reference: Checkpoint) -> None:
    """A router's correction and the like. No method changes them, so the reference's are right."""
    names = [fault.where for fault in check_steering(patient.contents, reference)]
    if not names:
        return
    originals = by_neutral_name(reference.specs)
    twins = {name: originals[neutral_name(name)] for name in names}
    copies = _copies(reference, twins.values())
    patient.change({name: copies[twin] for name, twin in twins.items()}, names)
    patient.changed.append(f"restored from the reference: {counted(names)}")


def _copies(source: Checkpoint, names: Iterable[str]) -> dict[str, Derived]:
    return {name: Derived(source.specs[name], partial(source.read, name)) for name in names}
