"""Stored tensors that no loader takes. Only those that the model's function lacks are dropped."""

import re
from collections.abc import Iterator

from qconvert.checkpoint.quantization.dialects import QUANTIZED_SUFFIXES, suffixes_of
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.static.unexpected_tensors import find_unplaced
from qconvert.models.names import split_block_name
from qconvert.repairs.state import RepairState, counted
from qconvert.servers.vllm.loader import read_layout

# A scheme without them scales its inputs as it runs, and has codes of the weight's shape.
_IDLE = ("input_scale", "input_global_scale", "input_zero_point", "weight_shape")
# An adapter that was never merged, or AWQ's factors for the input.
_APPLIED = re.compile(r"lora_|pre_quant_scale$")


def drop_leftovers(state: RepairState) -> None:
    spare = [*_beside_matrices(state)]
    spare += ((name, _is_used(name)) for name in find_unplaced(state.contents))
    if idle := [name for name, is_used in spare if not is_used]:
        state.change({}, idle)
        state.layout = read_layout(state.view)
        state.note("dropped tensors that nothing uses", idle)
    if used := [name for name, is_used in spare if is_used]:
        state.left.append(f"no server takes it, but the model may need it: {counted(used)}")


def _is_used(name: str) -> bool:
    """A weight in a block is more likely a sign of the wrong config than a leftover."""
    return bool(_APPLIED.search(name) or (split_block_name(name) and name.endswith(".weight")))


def _beside_matrices(state: RepairState) -> Iterator[tuple[str, bool]]:
    """Each that its matrix's scheme has no place for, and whether the codes depend on it."""
    checkpoint, layout = state.checkpoint, state.layout
    for module in (*layout.linears, *layout.other_matrices):
        scheme = state.schemes.get(module)
        for suffix in QUANTIZED_SUFFIXES:
            if (name := f"{module}.{suffix}") not in checkpoint.specs:
                continue
            if scheme is None:
                yield name, False
            elif suffix in suffixes_of(scheme):
                continue
            elif suffix == "weight_zero_point":
                yield name, bool(read_tensor(checkpoint, name).float().any())
            elif suffix == "weight_g_idx":
                groups = read_tensor(checkpoint, name).float().flatten()
                yield name, bool((groups.diff() < 0).any())
            else:
                yield name, suffix not in _IDLE
