"""The scheme that a recipe's preset or group stands for, or the key that rules one out."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from qconvert.checkpoint.json_files import typed
from qconvert.checkpoint.quantization.compressed_tensors import arguments_in, recognise
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.formats.base import Arguments
from qconvert.formats.schemes import WRITTEN, Scheme

SIDES = ("weights", "input_activations")
_REORDERED = (True, "group", "dynamic")
_KEYS = {"bits": "num_bits", "group": "group_size", "block": "block_structure"}


@dataclass(frozen=True)
class Group:
    """`key` is where the recipe says it. `tuning` steers the search, and is by side.

    `scheme` is None for a format that qconvert does not write, and `fault` then says why.
    `order_key` is the `actorder` that makes the scheme store each column's group.
    """

    key: str
    scheme: Scheme | None
    targets: tuple[str, ...]
    tuning: Mapping[str, Mapping[str, Any]]
    fault: str = ""
    order_key: str = ""


def _side(kind: str, bits: int, strategy: str, **rest: Any) -> dict[str, Any]:
    return {"type": kind, "num_bits": bits, "strategy": strategy, **rest}


def _presets() -> dict[str, tuple[dict[str, Any], dict[str, Any] | None]]:
    def by_token(kind: str, bits: int = 8) -> dict[str, Any]:
        return _side(kind, bits, "token", dynamic=True)

    ints = {bits: _side("int", bits, "group", group_size=128) for bits in range(2, 9)}
    mx = {x: _side("float", x, "group", group_size=32, scale_dtype="uint8") for x in (4, 6, 8)}
    nvfp4 = _side("float", 4, "tensor_group", group_size=16)
    fp8, widest = _side("float", 8, "tensor"), {"observer": "static_minmax"}
    fp8_groups = _side("float", 8, "group", group_size=128, dynamic=True)
    return {
        **{f"W{x}A16": (weights, None) for x, weights in ints.items()},
        **{f"W{x}A{y}": (ints[x], by_token("int", y)) for y in (4, 8) for x in range(2, y + 1)},
        **dict.fromkeys(["W8A8", "INT8"], (_side("int", 8, "channel"), by_token("int"))),
        "W4A16_ASYM": (ints[4] | {"symmetric": False}, None),
        "W4AFP8": (ints[4], by_token("float")),
        "FP8": (fp8, fp8 | widest),
        "FP8_DYNAMIC": (_side("float", 8, "channel"), by_token("float")),
        "FP8_BLOCK": (_side("float", 8, "block", block_structure=[128, 128]), fp8_groups),
        "NVFP4A16": (nvfp4, None),
        "NVFP4": (nvfp4, nvfp4 | widest | {"dynamic": "local"}),
        **{f"MXFP{x}A16": (weights, None) for x, weights in mx.items()},
        **{f"MXFP{x}": (mx[x], mx[x] | {"dynamic": True}) for x in (4, 8)},
        "MXFP6A8": (mx[6], mx[8] | {"dynamic": True}),
        "MXFP4XFP8": (mx[4], fp8_groups),
    }


# Importing the library's own table would load torch. A test holds the two together.
PRESETS = {name: dict(zip(SIDES, sides, strict=True)) for name, sides in _presets().items()}


def preset_of(scheme: Scheme) -> str | None:
    return next((x for x in PRESETS if preset_group("", x, ()).scheme == scheme), None)


def preset_group(key: str, name: str, targets: tuple[str, ...], order_key: str = "") -> Group:
    if name.upper() not in PRESETS:
        return Group(key, None, targets, {}, f"{key} is {name:.60}, which is no preset")
    content = PRESETS[name.upper()]
    scheme, _ = _recognised(key, content, bool(order_key))
    fault = "" if scheme else f"{key} is {name}, which qconvert does not write"
    return Group(key, scheme, targets, _tuning(content), fault, _if_used(order_key, scheme))


def spelled_group(
    key: str, content: Mapping[str, Any], targets: tuple[str, ...], order_key: str | None
) -> Group:
    """`order_key` is None where no solver runs, so that no order of columns has any effect."""
    if order_key == "" and is_reordered(typed(content, "weights", dict).get("actorder")):
        order_key = f"{key}.weights.actorder"
    scheme, fault = _recognised(key, content, bool(order_key))
    return Group(key, scheme, targets, _tuning(content), fault, _if_used(order_key or "", scheme))


def is_reordered(actorder: object) -> bool:
    return (actorder.lower() if isinstance(actorder, str) else actorder) in _REORDERED


def _if_used(order_key: str, scheme: Scheme | None) -> str:
    return order_key if scheme and scheme.weights.reordered else ""


def _recognised(key: str, content: Mapping[str, Any], reorders: bool) -> tuple[Scheme | None, str]:
    """Only integers with 16-bit inputs can be stored with an index of groups."""
    weights = dict(typed(content, "weights", dict))
    sides = [arguments_in(f"{key}.{x}", typed(content, x, dict, {})) for x in SIDES]
    has_index = reorders and sides[0] and sides[0].type == "int" and not sides[1]
    weights["actorder"] = "group" if has_index else None
    if content.get("output_activations"):
        return None, f"{key}.output_activations rounds outputs, which qconvert does not do"
    try:
        return recognise(key, {**content, "weights": weights, "format": None}), ""
    except (UnknownFormat, InvalidConfig):
        if not (odd := min((_odd_keys(sides, x) for x in WRITTEN.values()), key=len)):
            raise
        said = " and ".join(f"{key}.{name} is {value}" for name, value in odd.items())
        return None, f"{said}, which gives a format that qconvert does not write"


def _odd_keys(sides: list[Arguments | None], scheme: Scheme) -> dict[str, object]:
    """Where a group differs from a scheme, with the group's values."""
    odd: dict[str, object] = {}
    for side, own, other in zip(SIDES, sides, (scheme.weights, scheme.inputs), strict=True):
        if own and other:
            fields = (x for x in asdict(own).items() if x[0] != "reordered")
            unlike = ((name, x) for name, x in fields if x != getattr(other, name))
            odd |= {f"{side}.{_KEYS.get(name, name)}": x or "not set" for name, x in unlike}
        elif own or other:
            odd[side] = str(own or "not set")
    return odd


def _tuning(content: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What leaves no trace in the format."""
    found = {}
    for side in filter(content.get, SIDES):
        given = typed(content, side, dict)
        found[side] = {x: given[x] for x in ("observer", "observer_kwargs") if given.get(x)}
        found[side] |= {"actorder": "static"} if given.get("actorder") else {}
    return found
