"""The schemes that other tools write, which qconvert reads and never makes. Imports no torch."""

from dataclasses import replace

from qconvert.formats.schemes import FP8_BLOCKWISE, FP8_DYNAMIC, INT8, Dialect, Scheme

_DIALECT_NAMES = {"fp8": "quant_method fp8", "modelopt": "ModelOpt"}


def _name(*parts: tuple[str, bool]) -> str:
    return "-".join(word for word, applies in parts if applies)


def int8(per_tensor: bool, static: bool, asymmetric: bool) -> Scheme:
    """int8 weights and inputs. Only the inputs can be static or asymmetric."""
    name = _name(("int8", True), ("tensor", per_tensor), ("static", static), ("asym", asymmetric))
    return replace(
        INT8, name=name, per_tensor=per_tensor, static_inputs=static, asymmetric_inputs=asymmetric
    )


def fp8(per_tensor: bool, static: bool) -> Scheme:
    name = _name(("fp8", True), ("tensor", per_tensor), ("static", static), ("dynamic", not static))
    return replace(FP8_DYNAMIC, name=name, per_tensor=per_tensor, static_inputs=static)


def fp8_weight_only(per_tensor: bool) -> Scheme:
    name = _name(("fp8a16", True), ("tensor", per_tensor))
    return replace(FP8_DYNAMIC, name=name, gemm="fp8-weight-only", per_tensor=per_tensor)


FP8_BLOCK_WEIGHT_ONLY = replace(FP8_BLOCKWISE, name="fp8a16-block", gemm="fp8-block-weight-only")


def packed(bits: int, group: int, zero_points: bool, reordered: bool) -> Scheme:
    """Weight-only integers. A `group` of 0 gives each output channel one scale."""
    name = _name(
        (f"w{bits}a16", True),
        (f"g{group}" if group else "channel", True),
        ("asym", zero_points),
        ("actorder", reordered),
    )
    return Scheme(
        name,
        "packed-int",
        "int-weight-only",
        bits=bits,
        group=group,
        zero_points=zero_points,
        reordered=reordered,
    )


def in_dialect(scheme: Scheme, dialect: Dialect) -> Scheme:
    """The same numbers, under the names and the loader of another `quant_method`."""
    return replace(scheme, name=f"{scheme.name} ({_DIALECT_NAMES[dialect]})", dialect=dialect)
