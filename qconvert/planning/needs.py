"""The memory and disk that a run of `quantize` needs on this machine. Both are estimates."""

from collections import Counter
from dataclasses import dataclass

from qconvert.planning.plan import Plan

_GIB = 1 << 30
_TORCH_BYTES = int(0.6 * _GIB)
_RUNTIME_BYTES = int(1.1 * _GIB)  # with transformers, a tokenizer and a chunk of logits
_WAVE_BYTES = _GIB
_RESIDENT_BYTES = 2 * _GIB


@dataclass(frozen=True)
class Needs:
    memory: int
    disk: int
    download: int


def estimate_needs(plan: Plan, tokens: int, verifies: bool) -> Needs:
    """`tokens` is the most that calibration reads."""
    specs, layout = plan.source.specs, plan.layout
    blocks: Counter[tuple[bool, int]] = Counter()
    for linear in layout.linears.values():
        if not linear.expert:  # one expert is in memory at a time
            blocks[linear.stack.is_tower, linear.layer] += specs[f"{linear.name}.weight"].nbytes
    block, largest = max(blocks.values()), max(spec.nbytes for spec in specs.values())
    phases = [_TORCH_BYTES + max(largest, 2 * block)]
    if plan.needs_calibration:
        paused = min(_WAVE_BYTES, 3 * 2 * tokens * layout.decoder.hidden)
        phases.append(_RUNTIME_BYTES + block + 2 * paused)
    if verifies:  # both heads stay loaded
        heads = 2 * specs[f"{layout.embeddings}.weight"].nbytes
        phases.append(
            _RUNTIME_BYTES + heads + max(2 * block, min(_RESIDENT_BYTES, plan.output_bytes))
        )
    download = plan.source.bytes_to_download
    return Needs(max(phases), plan.output_bytes + download, download)
