"""A model that must be whole and unquantized, or in fp8: a source, or a reference."""

from qconvert.checkpoint.quantization.quantized_source import USE_16_BITS, decode_fp8
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, failing_as
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.models.experts import split_experts
from qconvert.models.layout import Layout, UnsupportedLayout
from qconvert.models.read import read_layout
from qconvert.servers.vllm.families import check_loadable


def read_original(checkpoint: Checkpoint) -> tuple[Checkpoint, Layout]:
    """A view in which every linear has a 2-D float `weight`, and its layout."""
    source = split_experts(decode_fp8(checkpoint))
    hint = "docs/models.md lists the families and layer names that qconvert knows"
    with failing_as(f"{source.name} is not supported", hint, UnsupportedLayout):
        layout = read_layout(source.config, source.specs)
    for name in layout.linears:
        spec = source.specs.get(f"{name}.weight")
        if spec is None or spec.dtype not in FLOAT_DTYPES:
            raise QconvertError(f"{name} in {source.name} is already quantized", USE_16_BITS)
    for finding in check_loadable(source, layout):
        raise QconvertError(f"{source.name}: {finding.message}", "download the model again")
    return source, layout
