"""How a checkpoint's channels differ from its original's: by folds, and by padding."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qconvert.adapters.folds import Moves, read_folds, write_folds
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.loader_files import FOLDS_FILE
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.record import RECORD_FILE, Record
from qconvert.errors import QconvertError
from qconvert.formats.schemes import parse_scheme
from qconvert.planning.method import LLMCOMPRESSOR_METHODS, SMOOTHING_METHODS
from qconvert.planning.plan import Plan

MERGE_INSTEAD = "merge it with `qconvert quantize ORIGINAL --adapter ADAPTER`"

# What a record's `channels` says of the `folds`.
_NONE, _KEPT, _UNKNOWN = "none", "kept", "unknown"
_ANEW = f"quantize the original again with --method refine or auto; or {MERGE_INSTEAD}"


@dataclass(frozen=True)
class Channels:
    """`folds` are by stored module. `widths` has the original's value of each key that was padded.

    That is None if the record does not tell.
    """

    folds: dict[str, Moves]
    widths: dict[str, int] | None


def planned_channels(plan: Plan, folder: Path) -> dict[str, Any]:
    """For the record of the checkpoint that has been written to `folder`."""
    is_foreign = not (plan.method.balances or replace(plan, padding=None).fits_adapters)
    folds = _KEPT if (folder / FOLDS_FILE).exists() else _UNKNOWN if is_foreign else _NONE
    padded = plan.padding.widths if plan.padding else {}
    return {"folds": folds, "widths": {key: x.width for key, x in padded.items()}}


def repaired_channels(
    earlier: Record | None,
    folder: Path,
    widths: tuple[Mapping[str, int], Mapping[str, int]],
    is_restored: Callable[[str], bool] | None,
) -> dict[str, Any] | None:
    """`widths` are those before and after. A module that `is_restored` has lost its folds."""
    if not (earlier and earlier.channels):
        return None
    (before, after), path, folds = widths, folder / FOLDS_FILE, earlier.channels.get("folds")
    if folds == _KEPT and not (path.exists() and _is_as_recorded(path, earlier)):
        folds = _UNKNOWN  # or the new record would vouch for it
        path.unlink(missing_ok=True)
    elif folds == _KEPT and is_restored:
        write_folds(path, {k: x for k, x in read_folds(path).items() if not is_restored(k)})
    originals = {**before, **loosely(earlier.channels, "widths", dict)}
    return {"folds": folds, "widths": {k: x for k, x in originals.items() if after.get(k) != x}}


def can_adapt(record: Record) -> bool:
    return (record.channels or _of_a_release(record)).get("folds") in (_NONE, _KEPT)


def read_channels(checkpoint: Checkpoint, record: Record | None) -> Channels:
    """Refuses a checkpoint whose folds are not known."""
    name, place = checkpoint.name, checkpoint.location
    if record is None or record.options.method == "unknown":
        made = f"has no {RECORD_FILE}" if record is None else "was quantized by another tool"
        raise QconvertError(
            f"{name} {made}, so whether its channels were moved is not known",
            f"if it was only rounded, the adapter fits as it is; if not, {_ANEW}",
        )
    noted = record.channels or _of_a_release(record)
    if not can_adapt(record):
        message = f"--method {record.options.method} may have moved the channels of {name}"
        raise QconvertError(f"{message}, and its folds were not kept", _ANEW)
    widths = noted.get("widths")
    if widths is not None and not (type(widths) is dict and all(map(_is_width, widths.values()))):
        raise QconvertError(f"{RECORD_FILE} of {name} is damaged: its widths", "restore it")
    if noted["folds"] == _NONE:
        return Channels({}, widths)
    if FOLDS_FILE not in place.files or not _is_as_recorded(place.path(FOLDS_FILE), record):
        how = "has changed since it was written" if FOLDS_FILE in place.files else "is missing"
        message = f"{FOLDS_FILE} of {name} {how}, so its folds are not known"
        raise QconvertError(message, f"download or copy that file again; or {_ANEW}")
    return Channels(read_folds(place.path(FOLDS_FILE)), widths)


def _is_width(value: object) -> bool:
    return type(value) is int and value > 0


def _is_as_recorded(path: Path, record: Record) -> bool:
    return checksum(path) == (record.files or {}).get(FOLDS_FILE)


def _of_a_release(record: Record) -> dict[str, Any]:
    """Of one that recorded no channels: what its options, and any plan in its report, tell."""
    options, plan = record.options, loosely(record.report or {}, "plan", dict)
    is_plain = options.method in ("nearest", *LLMCOMPRESSOR_METHODS)
    is_plain &= options.method not in SMOOTHING_METHODS
    with suppress(QconvertError):
        if options.method == "refine" and (scheme := parse_scheme(options.scheme)):
            may_gain = options.max_size or scheme.format.gains_from_smoothing
            is_plain = options.from_auto or not may_gain
    padded = (x for x in loosely(plan, "padding", list) if isinstance(x, dict))
    widths = {x.get("key"): x.get("width") for x in padded} if plan else None
    return {"folds": _NONE if is_plain or plan.get("fits_adapters") else _UNKNOWN, "widths": widths}
