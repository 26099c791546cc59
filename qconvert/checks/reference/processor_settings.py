"""How images and audio are prepared, against the reference. A run gives both the same input."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules, thresholds
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.loader_files import (
    AUDIO_PARTS,
    IMAGE_PROCESSOR,
    PROCESSOR,
    VIDEO_PROCESSOR,
)
from qconvert.checks.static.side_files import (
    SideFiles,
)
from qconvert.findings import Finding, Severity
from qconvert.models.lookup import takes_audio
from qconvert.models.sections import has_vision

# The model was trained with these. The rest only trade detail for time.
_FIXED = (
    *("image_mean", "image_std", "rescale_factor", "do_normalize", "do_rescale", "do_resize"),
    *("patch_size", "temporal_patch_size", "merge_size", "image_grid_pinpoints", "do_center_crop"),
    *("size.height", "size.width", "crop_size.height", "crop_size.width"),
    *("max_image_size.longest_edge", "image_seq_length", "image_seq_len"),
    *("num_additional_image_tokens", "vision_feature_select_strategy"),
)
_DETAIL = (
    *("size.shortest_edge", "size.longest_edge", "resample"),
    *("do_image_splitting", "do_pan_and_scan"),
)
# Each feature extractor has its own names for the rate, the frames and the filters.
_OF_AUDIO = re.compile(
    r"sampl(e|ing)_rate|downsample|feature_size|mel|fft|hop_|win(dow)?_|frame_|chunk_length"
    r"|frequency|preemphasis|normalize|padding_value|projector_"
)
_USUAL = {"do_rescale": True, "do_normalize": True, "do_resize": True, "rescale_factor": 1 / 255}
# A processor's own settings, with the defaults of its class.
_OF_PROCESSOR = {
    "image_seq_length": 256,
    "image_seq_len": 169,
    "patch_size": None,
    "num_additional_image_tokens": 0,
}


def check_processor(ours: SideFiles, theirs: SideFiles) -> Iterator[Finding]:
    if {IMAGE_PROCESSOR, VIDEO_PROCESSOR, PROCESSOR} & {*ours.unreadable, *theirs.unreadable}:
        return
    yield from _check_audio(ours, theirs)
    parts = ("image", IMAGE_PROCESSOR), ("video", VIDEO_PROCESSOR)
    is_for_audio = _audio_settings(theirs)[1] and not has_vision(theirs.checkpoint.config)
    for part, file in () if is_for_audio else parts:
        # transformers 5 moves both files into the processor's, and looks there first.
        nested = [loosely(x.json(PROCESSOR), f"{part}_processor", dict) for x in (ours, theirs)]
        mine, original = nested[0] or ours.json(file), nested[1] or theirs.json(file)
        if mine:
            expected = _USUAL | _flat(original) if original else {}
            yield from _compare(PROCESSOR if nested[0] else file, _flat(mine), expected)
        elif original and (part == "image" or theirs.has(file)):
            message = f"the reference's settings for {part}s ({file}) are absent"
            severity: Severity = "error" if part == "image" else "warning"
            yield rules.finding("file-missing", file, message, severity=severity)
    before = theirs.json(PROCESSOR)
    stated = {key: before[key] for key in _OF_PROCESSOR if before.get(key) is not None}
    changes = list(_compare(PROCESSOR, _OF_PROCESSOR | ours.json(PROCESSOR), stated))
    if changes and not ours.has(PROCESSOR):
        message = f"{PROCESSOR} is absent, so an image gets the wrong number of tokens"
        changes = [rules.finding("file-missing", PROCESSOR, message)]
    yield from changes


def _check_audio(ours: SideFiles, theirs: SideFiles) -> Iterator[Finding]:
    (file, mine), (their_file, original) = map(_audio_settings, (ours, theirs))
    if original and not mine:
        message = f"the reference's settings for audio ({their_file}) are absent"
        yield rules.finding("file-missing", their_file, message)
        return
    for key, before in original.items():
        # Newer releases save some settings no longer, since they follow from the others.
        if before is not None and not _same(mine.get(key, before), before):
            message = f"{key} in {file} is {mine[key]!r:.60}, and {before!r:.60} in the reference"
            yield rules.finding("processor-changed", f"{file}: {key}", message)


def _audio_settings(files: SideFiles) -> tuple[str, dict[str, Any]]:
    """transformers 5 moves them into the processor's file, and looks there first."""
    nested = next(filter(None, (loosely(files.json(PROCESSOR), x, dict) for x in AUDIO_PARTS)), {})
    settings = nested or files.json(IMAGE_PROCESSOR)
    found = {key: value for key, value in settings.items() if _OF_AUDIO.search(key)}
    return PROCESSOR if nested else IMAGE_PROCESSOR, found if takes_audio(files.checkpoint) else {}


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(settings)
    for key in ("size", "crop_size", "max_image_size"):
        flat |= {f"{key}.{side}": x for side, x in loosely(settings, key, dict).items()}
    for older, side in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if stated := settings.get(older) or flat.get(f"size.{older}"):  # these win over `size`
            flat[f"size.{side}"] = stated
    return flat


def _compare(file: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[Finding]:
    for key in (*_FIXED, *_DETAIL):
        if (before := theirs.get(key)) is None:
            continue
        severity: Severity = "error" if key in _FIXED else "warning"
        if key not in ours and key in ("image_mean", "image_std"):
            now = "left to the default"
        elif key in ours and not _same(ours[key], before):
            now = f"{ours[key]!r:.60}"
        else:
            continue
        message = f"{key} in {file} is {now}, and {before!r:.60} in the reference"
        yield rules.finding("processor-changed", f"{file}: {key}", message, severity=severity)


def _same(ours: object, theirs: object) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=thresholds.SETTING_ERROR)
    return ours == theirs
