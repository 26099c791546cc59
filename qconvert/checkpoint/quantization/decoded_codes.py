"""The float weights that any dialect's codes stand for, as its own tool would decode them.

A source is read before it has a layout, so each matrix is known by its tensors, not by its name.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qconvert.checkpoint.quantization.base import Dialect
from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.checkpoint.quantization.dialects import QUANTIZED_SUFFIXES, common_view, dialect_of
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats.schemes import FLOAT_DTYPES, Scheme, TensorSpec


class Undecodable(ValueError):
    """Some codes do not fit any scheme of the config."""


def decoded_view(stored: Checkpoint, declared: Quantization, dtype: str) -> Checkpoint:
    """With a `weight` of type `dtype` in place of each module's codes and scales."""
    stored = declared.dialect.with_stacks_decoded(stored, dtype)
    held = defaultdict(list)
    for name, spec in stored.specs.items():
        module, _, suffix = name.rpartition(".")
        if suffix in QUANTIZED_SUFFIXES or (suffix == "weight" and spec.dtype not in FLOAT_DTYPES):
            held[module].append(name)
    coded = (x for x, names in held.items() if any(map(partial(_is_codes, stored), names)))
    fits = {module: _fit(stored, module, declared) for module in coded}
    for module, (name, *_) in held.items():
        if module not in fits and f"{module}.weight" not in stored.specs:
            raise Undecodable(f"{name} belongs to no matrix")
    view = common_view(stored, declared.dialect, lambda x: fits[x][0].weights.bits)
    added = {
        f"{module}.weight": Derived(
            TensorSpec(dtype, shape), partial(_decode, view, module, scheme, dtype)
        )
        for module, (scheme, shape) in fits.items()
    }
    removed = [name for module in fits for name in held[module]]
    shards = {f"{module}.weight": stored.shard_of[held[module][0]] for module in fits}
    return replace(stored.with_tensors(added, removed), shard_of=shards | stored.shard_of)


def _is_codes(stored: Checkpoint, name: str) -> bool:
    is_matrix = len(stored.specs[name].shape) > 1
    return is_matrix and name.endswith((".weight", ".weight_packed", ".qweight"))


def _fit(stored: Checkpoint, module: str, declared: Quantization) -> tuple[Scheme, tuple[int, int]]:
    """Of the config's schemes that its tensors fit, the one that its name speaks for."""
    named = declared.scheme_of(module, module, "Linear")
    reasons = []
    for scheme in dict.fromkeys(filter(None, (named, *declared.schemes))):
        dialect = dialect_of(scheme)
        if not (shape := dialect.matrix_shape(stored, module, scheme)):
            continue
        reason = next(_misfits(stored, module, dialect, scheme, shape), None)
        found = () if reason else dialect.check_values(stored, module, scheme)
        errors = (x.message for x in found if x.severity == "error")
        if not (reason := reason or next(errors, None)):
            return scheme, shape
        reasons.append(reason)
    raise Undecodable(reasons[0] if reasons else f"its config gives {module} no scheme")


def _misfits(
    stored: Checkpoint, module: str, dialect: Dialect, scheme: Scheme, shape: tuple[int, int]
) -> Iterator[str]:
    if (plain := stored.specs.get(f"{module}.weight")) and plain.dtype in FLOAT_DTYPES:
        yield f"{module} has both codes and a weight in {plain.dtype}"
    for suffix, wanted in dialect.tensors(scheme, *shape).items():
        found = stored.specs.get(name := f"{module}.{suffix}")
        if found is None:
            yield f"{name} is missing"
        elif not dialect.takes_type(suffix, found.dtype, wanted.dtype):
            yield f"{name} is {found.dtype}, where {scheme.name} stores {wanted.dtype}"
        elif (found.shape or (1,)) != wanted.shape or not found.size:
            yield f"{name} has the shape {list(found.shape)}, not {list(wanted.shape)}"


def _decode(view: Checkpoint, module: str, scheme: Scheme, dtype: str) -> np.ndarray:
    from qconvert.checkpoint.tensors import TORCH_DTYPES, as_bytes

    return as_bytes(dialect_of(scheme).decode(view, module, scheme).to(TORCH_DTYPES[dtype]))
