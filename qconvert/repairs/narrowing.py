"""What is left in fp32, or was restored in it, takes the type in which it is served."""

from dataclasses import replace
from functools import partial

import numpy as np

from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checkpoint.row_chunks import pieces
from qconvert.formats.narrowing import narrow
from qconvert.models.layout import Layout
from qconvert.planning.served_types import is_fp32, plan_cast
from qconvert.repairs.state import RepairState, counted
from qconvert.targets.gpus import Target


def store_as_served(
    state: RepairState, original: tuple[Checkpoint, Layout] | None, target: Target
) -> None:
    source = state.checkpoint
    is_wanted = is_fp32(source, state.layout) or bool(original and is_fp32(*original))
    cast = plan_cast(source, state.layout, target, is_wanted)
    specs = cast.specs(source.specs)
    # Damage stays as it is, for the verification to report.
    if names := sorted(cast.names - state.not_finite.keys()):
        read = partial(_narrowed, source)
        state.change({x: Derived(specs[x], partial(read, x, specs[x].dtype)) for x in names})
        state.checkpoint = replace(state.checkpoint, config=cast.config(source.config))
        state.changed.append(f"stored in {cast.dtype}, as it is served: {counted(names)}")


def _narrowed(source: Checkpoint, name: str, dtype: str) -> np.ndarray:
    parts = (narrow(name, x.view(np.float32), dtype) for x in pieces(source, name, None))
    return np.concatenate([np.empty(0, np.uint8), *(x.view(np.uint8).ravel() for x in parts)])
