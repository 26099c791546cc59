"""The quantization config against the stored tensors, both ways. Servers check neither."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from qconvert import rules
from qconvert.checkpoint.quantization.dialects import QUANTIZED_SUFFIXES, dialect_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents, is_plain
from qconvert.checks.static.modelopt_config import check_second_config
from qconvert.checks.static.unexpected_tensors import check_placement
from qconvert.findings import Finding
from qconvert.formats.schemes import FLOAT_DTYPES, Scheme, TensorSpec
from qconvert.models import roles
from qconvert.models.completeness import wrong_shape
from qconvert.servers.interface import server_of


def check_tensors(contents: Contents) -> Iterator[Finding]:
    stored = contents.unviewed or contents.checkpoint
    for module in (*contents.layout.linears, *contents.layout.other_matrices):
        yield from check_module(stored, module, contents.schemes.get(module))
        if module in contents.schemes:
            yield from _check_choice(module, contents)
    yield from check_placement(contents)
    yield from _check_fused_schemes(contents)
    yield from _check_tower(contents)
    yield from check_second_config(contents)


def check_module(checkpoint: Checkpoint, module: str, scheme: Scheme | None) -> Iterator[Finding]:
    """`checkpoint` holds the module's tensors under the names that they have on disk."""
    names = ((suffix, f"{module}.{suffix}") for suffix in ("weight", *QUANTIZED_SUFFIXES))
    stored = {suffix: checkpoint.specs[name] for suffix, name in names if name in checkpoint.specs}
    if scheme is None:
        yield from _check_unquantized(module, stored)
        return
    faults = list(_check_quantized(checkpoint, module, stored, scheme))
    yield from faults
    dialect = dialect_of(scheme)
    if not faults and dialect.matrix_shape(checkpoint, module, scheme):
        yield from dialect.check_values(checkpoint, module, scheme)


def _check_tower(contents: Contents) -> Iterator[Finding]:
    layout = contents.layout
    unknown = (x for x in layout.other_matrices if (stack := layout.stack_of(x)) and stack.is_tower)
    if module := next((x for x in unknown if x in contents.schemes), None):
        message = f"{module} is quantized, but its purpose is unknown, so its shape is not checked"
        yield rules.finding("tower-unchecked", module, message)


def _check_choice(module: str, contents: Contents) -> Iterator[Finding]:
    """Layers that the server cannot take quantized, or that are better left alone."""
    linear = contents.layout.linears.get(module)
    group = linear.role.group if linear else None
    if is_plain(contents.checkpoint, module) or (linear and linear.expert):
        return
    server, product = server_of(contents.server), contents.server.product
    # SigLIP's MLP has a finding of its own, since padding cures it.
    is_for_its_size = group == roles.TOWER_MLP and server.breaks_tower_multiple(contents.layout)
    if server.is_always_16_bit(contents.layout, module, only_if_sure=True) and not is_for_its_size:
        message = (
            f"{module} is quantized, but {product} builds it in 16 bits whatever the config says"
        )
        yield rules.finding("layer-not-quantizable", module, message)
    elif group == roles.GATES:
        message = f"{module} is quantized; a router or gate decides much with very few weights"
        yield rules.finding("layer-sensitive", module, message)


def _check_unquantized(module: str, stored: Mapping[str, TensorSpec]) -> Iterator[Finding]:
    for suffix, spec in stored.items():
        if suffix != "weight" or spec.dtype not in FLOAT_DTYPES:
            held = f"the file holds its {suffix} as {spec.dtype}"
            message = f"the config leaves {module} unquantized, but {held}"
            fix = f"run `qconvert repair`, or make `targets` match {module}, and `ignore` not"
            yield rules.finding("quantized-but-undeclared", f"{module}.{suffix}", message, fix)
            return


def _check_quantized(
    checkpoint: Checkpoint, module: str, stored: Mapping[str, TensorSpec], scheme: Scheme
) -> Iterator[Finding]:
    if "weight" in stored and stored["weight"].dtype in FLOAT_DTYPES:
        yield rules.finding(
            "declared-but-unquantized",
            f"{module}.weight",
            f"the config says {scheme.name}, but {module}.weight is {stored['weight'].dtype}; "
            "a server fails on it, or casts it and answers with garbage",
            f'add "{module}" to `ignore` and drop its scales, as `qconvert repair` does',
        )
        return
    dialect = dialect_of(scheme)
    if not (shape := dialect.matrix_shape(checkpoint, module, scheme)):
        return  # stacked experts, which were not split
    expected, spare = dialect.tensors(scheme, *shape), dialect.spare_suffixes(scheme)
    for suffix, spec in expected.items():
        name = f"{module}.{suffix}"
        yield from _compare(name, checkpoint.specs.get(name), spec, scheme)
    for suffix in stored:
        if suffix not in expected and suffix not in spare:
            name = f"{module}.{suffix}"
            message = f"{scheme.name} has no place for {name}, so a server refuses it"
            yield rules.finding("tensor-unexpected", name, message)


def _compare(
    name: str, found: TensorSpec | None, expected: TensorSpec, scheme: Scheme
) -> Iterator[Finding]:
    suffix = name.rpartition(".")[2]
    if found is None and "scale" in suffix:
        message = f"{name} is missing; a server starts without a word and uses uninitialised memory"
        yield rules.finding("scale-missing", name, message)
    elif found is None:
        yield rules.finding("tensor-missing", name, f"{scheme.name} needs {name}")
    elif not dialect_of(scheme).takes_type(suffix, found.dtype, expected.dtype):
        message = f"{name} is {found.dtype}, where {scheme.name} stores {expected.dtype}"
        yield rules.finding("tensor-dtype", name, message)
    elif (found.shape or (1,)) != expected.shape:
        yield wrong_shape(name, found.shape, expected.shape)


def _check_fused_schemes(contents: Contents) -> Iterator[Finding]:
    units: dict[str, dict[str, Scheme | None]] = defaultdict(dict)
    for group in contents.layout.served_groups.values():
        units[group[0].unit] |= {x.name: contents.schemes.get(x.name) for x in group}
    for name, schemes in units.items():
        if len(set(schemes.values())) > 1:
            parts = ", ".join(f"{x} is {s.name if s else '16-bit'}" for x, s in schemes.items())
            message = f"{contents.server.product} gives these one scheme, but {parts}"
            yield rules.finding("fused-scheme-mismatch", name, message)
