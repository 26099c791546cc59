"""What a checkpoint says that it holds, as far as qconvert can read it."""

from dataclasses import dataclass

from qconvert.checkpoint import quantization_config
from qconvert.checkpoint.quantization_config import UnknownFormat
from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import FLOAT_DTYPES, Scheme
from qconvert.layout.experts import split_experts
from qconvert.layout.model import Layout
from qconvert.layout.read import read_layout
from qconvert.layout.server import declared_schemes, is_always_16_bit


@dataclass(frozen=True)
class Contents:
    """`checkpoint` is a view in which each linear has its own tensors.

    `schemes` holds the modules that the config quantizes, and that vLLM does not pass over.
    """

    checkpoint: Checkpoint
    layout: Layout
    schemes: dict[str, Scheme]
    kv_strategy: str | None


def read_contents(stored: Checkpoint) -> Contents:
    """Raises InvalidConfig, UnknownFormat or UnsupportedLayout."""
    declared = quantization_config.parse(stored.config)
    checkpoint = split_experts(stored)
    layout = read_layout(checkpoint.config, checkpoint.specs)
    schemes = {
        module: scheme
        for module, scheme in declared_schemes(layout, checkpoint.config, declared).items()
        if not (is_plain(checkpoint, module) and is_always_16_bit(layout, module))
    }
    if layout.embeddings in schemes:
        raise UnknownFormat("its embeddings are quantized")
    return Contents(checkpoint, layout, schemes, declared.kv_strategy)


def is_plain(checkpoint: Checkpoint, module: str) -> bool:
    """Whether its weight is stored as 16-bit or 32-bit floats."""
    spec = checkpoint.specs.get(f"{module}.weight") or checkpoint.specs.get(module)
    return spec is not None and spec.dtype in FLOAT_DTYPES
