"""Keeps the folds with the checkpoint, for `qconvert adapt`."""

from pathlib import Path

from qconvert.adapters.folds import Move, Moves, write_folds
from qconvert.checkpoint.loader_files import FOLDS_FILE
from qconvert.checkpoint.read import Checkpoint
from qconvert.methods.refine.folds import Axis, Folds


def keep_folds(folds: Folds, source: Checkpoint, folder: Path) -> None:
    modules: dict[str, Moves] = {}
    for name, spec in source.specs.items():
        module, _, suffix = name.rpartition(".")
        if suffix == "weight" and spec.shape:
            moves = Moves(_move(folds.rows(module, spec.shape[0])), _move(folds.columns(module)))
            modules |= {module: moves} if any(x.is_made for x in moves) else {}
    if modules:
        write_folds(folder / FOLDS_FILE, modules)


def _move(axis: Axis | None) -> Move:
    if axis is None:
        return Move()
    scale = None if axis.scale.eq(1).all() else axis.scale.cpu().numpy()
    rest = axis.order, *(axis.turn or ())
    return Move(scale, *(None if x is None else x.cpu().numpy() for x in rest))
