"""Which scheme a module's tensors are in, where the config may be wrong."""

from collections.abc import Mapping
from functools import cache

from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.checkpoint.quantization.dialects import common_view, tensors_of
from qconvert.checkpoint.quantization.packing import stated_shape, words_for
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.formats.schemes import SCHEMES, WRITTEN, Scheme, TensorSpec

_ZERO_POINT = "weight_zero_point"


def unpacked(checkpoint: Checkpoint, schemes: Mapping[str, Scheme]) -> Checkpoint:
    """The common view. `schemes` count only where `weight_shape` does not tell the bits."""

    def bits_of(module: str) -> int:
        words, shape = checkpoint.specs[f"{module}.weight_packed"], stated_shape(checkpoint, module)
        fitting = (x for x in (4, 8) if shape and words_for(shape[1], x) == words.shape[1])
        return next(fitting, schemes[module].weights.bits if module in schemes else 4)

    return common_view(checkpoint, COMPRESSED_TENSORS, bits_of)


def stored_scheme(
    checkpoint: Checkpoint,
    view: Checkpoint,
    module: str,
    declared: Scheme | None,
    in_config: frozenset[Scheme],
) -> Scheme:
    """Of the schemes that have such codes, the one that its scales, then its config, speak for."""
    names = {x: f"{module}.{x}" for x in ("weight", *COMPRESSED_TENSORS.all_suffixes)}
    held = {x: checkpoint.specs[name] for x, name in names.items() if name in checkpoint.specs}
    zeros = held.pop(_ZERO_POINT, None)
    is_asymmetric = bool(declared and not declared.weights.symmetric) or bool(
        zeros and zeros.dtype == "I32" and checkpoint.read(names[_ZERO_POINT]).any()
    )
    plain, pairs = (view.specs.get(f"{module}.{x}") for x in ("weight", "weight_packed"))
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1]) if pairs else plain.shape if plain else ()
    found = _likeliest(tuple(held.items()), shape, is_asymmetric, declared, in_config)
    if found is None:
        raise QconvertError(
            f"{module} in {checkpoint.name} is in a format that qconvert cannot repair",
            "quantize the original model",
        )
    return found


@cache  # a hundred thousand experts have only a few shapes
def _likeliest(
    tensors: tuple[tuple[str, TensorSpec], ...],
    shape: tuple[int, ...],
    is_asymmetric: bool,
    declared: Scheme | None,
    in_config: frozenset[Scheme],
) -> Scheme | None:
    held = dict(tensors)
    suffix = "weight_packed" if "weight_packed" in held else "weight"
    scale, ranks = held.get("weight_scale"), {}
    for scheme in WRITTEN.values() if suffix in held and len(shape) == 2 else ():
        wanted = tensors_of(scheme, *shape)
        if wanted.get(suffix) == held[suffix]:
            ranks[scheme] = (
                scale is not None and (scale.shape or (1,)) == wanted["weight_scale"].shape,
                scheme.weights.symmetric != is_asymmetric,
                scheme == declared,
                # A stray scale for inputs is no reason to use it.
                scheme in in_config or not scheme.static_inputs,
                wanted.keys() - {_ZERO_POINT} == held.keys(),
                scheme in in_config,
                scheme.name in SCHEMES,
            )
    return max(ranks, key=ranks.__getitem__, default=None)
