"""A model that must be whole, and is decoded if it is quantized: a source, or a reference."""

from functools import lru_cache

from qconvert.checkpoint.quantization.quantized_source import USE_16_BITS, decode_source
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, failing_as
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.models.blueprint import UnsupportedLayout
from qconvert.models.completeness import check_complete
from qconvert.models.config_limits import check_limits
from qconvert.models.layout import Layout
from qconvert.models.lookup import InvalidModel
from qconvert.servers.base import Release
from qconvert.servers.loaders.prefixes import published_names
from qconvert.servers.loaders.tensors import stopping_tensors
from qconvert.servers.vllm.architectures.table import table_release
from qconvert.servers.vllm.loader import read_layout, split_experts


@lru_cache(2)  # a plan is made again for each choice that is tried
def read_original(checkpoint: Checkpoint) -> tuple[Checkpoint, Layout]:
    """A view in which every linear has a 2-D float `weight`, and its layout."""
    decoded = decode_source(checkpoint)
    for fault in check_limits(decoded.config, allows_none=True):
        raise QconvertError(f"{decoded.name}: {fault.message}", "download the model again")
    hint = "docs/models.md says which models qconvert takes"
    with (
        failing_as(f"{decoded.name} is not supported", hint, UnsupportedLayout),
        failing_as(decoded.name, "correct its config.json", InvalidModel),
    ):
        source = split_experts(decoded)
        layout = read_layout(source)
        if names := published_names(source, layout, table_release()):
            source = source.renamed(names)
            layout = read_layout(source)
    if spare := _idle_biases(source, layout):
        layout = read_layout(source := source.with_tensors({}, spare))
    for name in layout.linears:
        spec = source.specs.get(f"{name}.weight")
        if spec is None or spec.dtype not in FLOAT_DTYPES:
            raise QconvertError(f"{name} in {source.name} is already quantized", USE_16_BITS)
    for finding in check_complete(source, layout):
        raise QconvertError(f"{source.name}: {finding.message}", "download the model again")
    return source, layout


def _idle_biases(source: Checkpoint, layout: Layout) -> list[str]:
    """AutoGPTQ stores a bias of zeros for each linear layer that has none."""
    decoded = (x for x in layout.linears if f"{x}.weight" in source.derived)
    biases = (name for x in decoded if (name := f"{x}.bias") in source.specs)
    return [x for x in biases if not layout.naming.place(x) and not source.read(x).any()]


@lru_cache(2)
def read_for_release(checkpoint: Checkpoint, release: Release) -> tuple[Checkpoint, Layout]:
    """The same, under names that the release loads, and without spare tensors that stop it."""
    source, layout = read_original(checkpoint)
    if spare := stopping_tensors(source, layout, release):
        layout = read_layout(source := source.with_tensors({}, spare))
    if names := published_names(source, layout, release):
        layout = read_layout(source := source.renamed(names))
    return source, layout
