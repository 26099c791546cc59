"""What a checkpoint says that it holds, as far as qconvert can read it."""

from dataclasses import dataclass

from qconvert.checkpoint import quantization_config
from qconvert.checkpoint.quantization_config import Quantization, UnknownFormat
from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import Scheme
from qconvert.layout.model import EMBEDDINGS, HEAD, Layout, read_layout


@dataclass(frozen=True)
class Contents:
    """`schemes` holds the modules that vLLM will build quantized."""

    checkpoint: Checkpoint
    layout: Layout
    schemes: dict[str, Scheme]
    kv_strategy: str | None


def read_contents(checkpoint: Checkpoint) -> Contents:
    """Raises InvalidConfig, UnknownFormat or UnsupportedLayout."""
    declared = quantization_config.parse(checkpoint.config)
    layout = read_layout(checkpoint.config, checkpoint.specs)
    schemes = {
        module: scheme
        for module in (*layout.linears, *layout.other_matrices)
        if (scheme := _scheme_of(module, layout, declared))
    }
    if EMBEDDINGS in schemes:
        raise UnknownFormat("its embeddings are quantized")
    return Contents(checkpoint, layout, schemes, declared.kv_strategy)


def _scheme_of(module: str, layout: Layout, declared: Quantization) -> Scheme | None:
    if linear := layout.linears.get(module):
        return declared.scheme_of(module, linear.fused_name, "ParallelLinear")
    if "embed_tokens" in module:
        return declared.scheme_of(module, module, "VocabParallelEmbedding")
    is_head = module.endswith(HEAD)
    return declared.scheme_of(module, module, "ParallelLMHead" if is_head else "ReplicatedLinear")
