"""What a checkpoint says that it holds, as far as qconvert can read it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from qconvert import rules
from qconvert.checkpoint.quantization.base import Dialect
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.checkpoint.quantization.declared import Quantization, UnknownFormat
from qconvert.checkpoint.quantization.dialects import common_view, read_declared
from qconvert.checkpoint.quantization.transform_tensors import (
    Use,
    stored_matrices,
    undeclared_matrices,
    with_uses,
)
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.formats.schemes import FLOAT_DTYPES, Scheme
from qconvert.models.layout import Layout
from qconvert.servers.base import Release
from qconvert.servers.interface import server_of
from qconvert.servers.transforms import find_uses
from qconvert.servers.vllm.loader import read_layout, split_experts
from qconvert.servers.vllm.versions import NEWEST


@dataclass(frozen=True)
class Contents:
    """`checkpoint` is a view in which each linear has its own tensors, and packed codes have the
    names and shapes of `common_view`. `unviewed` still has those codes as they are stored.

    `schemes` holds the modules that the config quantizes, and that `server` does not pass over.
    """

    checkpoint: Checkpoint
    layout: Layout
    schemes: dict[str, Scheme]
    kv_strategy: str | None
    dialect: Dialect = COMPRESSED_TENSORS
    unviewed: Checkpoint | None = None
    server: Release = NEWEST
    declared: Quantization | None = None
    transforms: Sequence[Use] = ()

    @property
    def is_online(self) -> bool:
        """Whether its `schemes` are those that `--quantization fp8` gives its 16-bit weights."""
        return any(scheme.is_online for scheme in self.schemes.values())

    @property
    def is_read_only(self) -> bool:
        """Whether qconvert could not have written it, and so cannot repair it."""
        is_rotated = bool(self.declared and self.declared.transforms)
        return is_rotated or any(scheme.is_read_only for scheme in self.schemes.values())


def read_contents(stored: Checkpoint, server: Release = NEWEST) -> Contents:
    """Raises InvalidConfig, UnknownFormat or UnsupportedLayout."""
    declared = read_declared(stored)
    declared.dialect.check_names(stored)
    matrices = [*stored_matrices(stored.specs, declared.transforms)]
    matrices += undeclared_matrices(stored, declared.transforms)
    split = split_experts(stored.with_tensors({}, matrices) if matrices else stored)
    split = declared.dialect.with_stacks_split(split)
    if declared.dialect.stacks_experts:
        split = split_experts(split, in_fp8=True)
    widths = {x.weights.bits for x in declared.schemes if x.format.is_packed_in_words}
    checkpoint = common_view(split, declared.dialect, lambda _: min(widths, default=4))
    layout = read_layout(checkpoint)
    by_config = server_of(server).module_schemes(layout, declared)
    if len(widths) > 1:  # it took a layout to tell which module has which
        bits = {k: x.weights.bits for k, x in by_config.items() if x.format.is_packed_in_words}
        checkpoint = common_view(split, declared.dialect, lambda x: bits.get(x) or min(widths))
        layout = read_layout(checkpoint)
    schemes = without_passed_over(checkpoint, layout, by_config, server, declared.skips_plain)
    if layout.embeddings in schemes:
        raise UnknownFormat("its embeddings are quantized")
    uses = find_uses(layout, declared, stored)
    given = declared.kv_strategy, declared.dialect, split, server, declared, uses
    return Contents(with_uses(checkpoint, stored, uses), layout, schemes, *given)


def without_passed_over(
    checkpoint: Checkpoint,
    layout: Layout,
    schemes: dict[str, Scheme],
    server: Release,
    skips_plain: bool = False,
) -> dict[str, Scheme]:
    return {
        module: scheme
        for module, scheme in schemes.items()
        if not (
            is_plain(checkpoint, module)
            and (skips_plain or server_of(server).needs_no_entry(layout, module))
        )
    }


def is_plain(checkpoint: Checkpoint, module: str) -> bool:
    """Whether its weight is stored as 16-bit or 32-bit floats."""
    spec = checkpoint.specs.get(f"{module}.weight") or checkpoint.specs.get(module)
    return spec is not None and spec.dtype in FLOAT_DTYPES


def in_its_terms(findings: Iterable[Finding], contents: Contents) -> Iterator[Finding]:
    """For a read-only format: with the names of stacked tensors, and no advice to repair it."""
    is_read_only = contents.is_read_only
    for finding in findings:
        if is_read_only and rules.table()[finding.code].repairable:
            finding = replace(finding, fix=f"correct the config, or {QUANTIZE_AGAIN}")
        if is_read_only and (name := contents.checkpoint.stacked_name(finding.where)):
            message = finding.message.replace(finding.where, name)
            finding = replace(finding, where=name, message=message)
        yield finding


def by_stored_names(findings: Iterable[Finding], contents: Contents) -> Iterator[Finding]:
    """For findings on the view, whose `weight` is on disk as packed words, or ought to be."""
    stored = (contents.unviewed or contents.checkpoint).specs
    declared = contents.declared.schemes if contents.declared else []
    packed = (x for x in declared if x.format.is_packed_in_words)
    codes = next((contents.dialect.suffixes(x).codes for x in packed), None)
    for finding in findings:
        module, _, suffix = finding.where.rpartition(".")
        is_coded = any(f"{module}.{x}" in stored for x in contents.dialect.all_suffixes)
        if codes and suffix == "weight" and is_coded and finding.where not in stored:
            name = f"{module}.{codes}"
            said = f"the matrix in {name}" if name in stored else name
            message = finding.message.replace(finding.where, said)
            finding = replace(finding, where=name, message=message)
        yield finding
