"""Edits to stored numbers. `rule` decides whether one counts as a fault.

Each draws its own place, extent and size, and returns a description; or None if it does not apply.
"""

import math
from collections.abc import Callable
from random import Random

import torch
from torch import Tensor

from .damaged import Copy
from .edits import one_element, overwrite, swap
from .families import blocks_of, family_of
from .files import read_tensors
from .rule import KV_SUFFIXES, RANGE_SUFFIXES
from .stored import E4M3, Matrix, as_scale, quantized_modules, scale_values

Edit = Callable[[Copy, Random], str | None]
_SPARE_ROWS = 0.02  # at the end of a table, which no token may read


def any_matrix(copy: Copy, rng: Random) -> Matrix:
    module = rng.choice(quantized_modules(copy.tensors))
    return Matrix(copy.tensors, module, family_of(copy.reference).is_transposed)


def _factor(rng: Random) -> float:
    """From 1.25 to 64 or the inverse, and under 2.6 in half of the draws."""
    size = 2**2 ** rng.uniform(math.log2(math.log2(1.25)), math.log2(6))
    return size ** rng.choice([1, -1])


def _order(count: int, rng: Random) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(rng.getrandbits(31)))


def _region(shape: torch.Size, rng: Random, whole: float = 0.4) -> tuple[Tensor, str]:
    """All of a matrix, some of its rows or columns, or a patch. Their size is log-uniform."""
    chosen = torch.zeros(shape, dtype=torch.bool)
    if chosen.numel() == 1 or rng.random() < whole:
        return ~chosen, "all"

    def run(size: int) -> slice:
        count = int(max(1, size / 2) ** rng.random())
        return slice(start := rng.randrange(size - count + 1), start + count)

    rows, columns = run(shape[0]), run(shape[1])
    how = rng.choice(["rows", "scattered", *["columns", "patch"] * (shape[1] > 1)])
    if how == "scattered":
        chosen[_order(shape[0], rng)[rows]] = True
        return chosen, f"{rows.stop - rows.start} scattered rows"
    spans = [slice(0, shape[0]) if how == "columns" else rows]
    spans.append(slice(0, shape[1]) if how == "rows" else columns)
    chosen[tuple(spans)] = True
    return chosen, f"[{', '.join(f'{x.start}:{x.stop}' for x in spans)}]"


def _partner(matrix: Matrix, rng: Random) -> Matrix:
    """Another module whose tensors have the same shapes."""
    shape, tensors = matrix.tensors[matrix.codes].shape, matrix.tensors
    others = (Matrix(tensors, x, matrix.is_transposed) for x in quantized_modules(tensors))
    return rng.choice(
        [x for x in others if x.module != matrix.module and tensors[x.codes].shape == shape]
    )


def _of_scale(change: Callable[[Tensor, Random], tuple[Tensor, str]], suffix: str = "") -> Edit:
    def edit(copy: Copy, rng: Random) -> str | None:
        matrix = any_matrix(copy, rng)
        if (name := matrix.name(suffix) if suffix else matrix.scale) is None:
            return None
        old = copy.tensors[name]
        values, how = change(scale_values(old), rng)
        if old.dtype == torch.uint8 and not (values > 0).all():  # an exponent has no sign
            return None
        copy.tensors[name] = as_scale(values, old)
        return how

    return edit


def _times(x: Tensor, rng: Random) -> tuple[Tensor, str]:
    (chosen, where), factor = _region(x.shape, rng), _factor(rng)
    return x.where(~chosen, x * factor), f"{where} times {factor:.3g}"


def _moved(x: Tensor, rng: Random) -> tuple[Tensor, str]:
    if x.ndim < 2:
        return x, ""
    axis = rng.randrange(2) if x.shape[1] > 1 else 0
    word = ("rows", "columns")[axis]
    if rng.random() < 0.5:
        return x.index_select(axis, _order(x.shape[axis], rng)), f"{word} shuffled"
    step = rng.choice([1, -1, 2, 16, x.shape[axis] // 2])
    return x.roll(step, axis), f"{word} shifted by {step}"


def _transposed(x: Tensor, rng: Random) -> tuple[Tensor, str]:
    return x.t().reshape(x.shape), "transposed"


def _inverted(x: Tensor, rng: Random) -> tuple[Tensor, str]:
    return 1 / x, "inverted"


def _miscomputed(x: Tensor, rng: Random) -> tuple[Tensor, str]:
    ways = {
        "left at 1": torch.ones_like(x),
        "negated": -x,
        "rounded down to powers of two": x.log2().floor().exp2(),
        "all as the first": x.flatten()[:1].expand(x.numel()).reshape(x.shape),
        "all as the largest": torch.full_like(x, x.max().item()),
    }
    return ways[how := rng.choice(list(ways))], how


def scale_of_another(copy: Copy, rng: Random) -> str:
    one = any_matrix(copy, rng)
    other, tensors = _partner(one, rng), copy.tensors
    if rng.random() < 0.5:
        tensors[one.scale] = tensors[other.scale].clone()
        return f"copied from {other.module}"
    tensors[one.scale], tensors[other.scale] = tensors[other.scale], tensors[one.scale]
    return "swapped"


def scale_in_every_layer(copy: Copy, rng: Random) -> str:
    name, factor = any_matrix(copy, rng).scale, _factor(rng)
    path = next(name.removeprefix(x) for x in blocks_of(copy.reference) if name.startswith(f"{x}."))
    for name in (x + path for x in blocks_of(copy.reference)):
        copy.tensors[name] = as_scale(scale_values(copy.tensors[name]) * factor, copy.tensors[name])
    return f"times {factor:.3g}"


def zero_points(copy: Copy, rng: Random) -> str | None:
    matrix = any_matrix(copy, rng)
    if (old := matrix.zero_points()) is None:
        return None
    if rng.random() < 0.25:
        new, how = rng.choice([_moved, _transposed])(old, rng)
    else:
        (chosen, where), top = _region(old.shape, rng), 2**matrix.bits
        step = rng.choice([1, -1, 2, -3, top // 2])
        new, how = old.where(~chosen, ((old.int() + step) % top).byte()), f"{where} plus {step}"
    matrix.put_zero_points(new)
    return how


def _of_ranges(suffixes: tuple[str, ...]) -> Edit:
    def edit(copy: Copy, rng: Random) -> str | None:
        if not (names := sorted(x for x in copy.tensors if x.endswith(suffixes))):
            return None
        name = rng.choice(names)
        old = copy.tensors[name]
        if name.endswith("zero_point"):
            value = rng.randint(-128, 127)
            new, how = torch.full_like(old, value), f"set to {value}"
        elif (choice := rng.random()) < 0.7:
            factor = 2 ** (rng.choice([1, -1]) * 2 ** rng.uniform(0, 4))
            new, how = (old.float() * factor).to(old.dtype), f"times {factor:.3g}"
        elif choice < 0.85:
            new, how = 1 / old, "inverted"
        else:
            other = rng.choice([x for x in names if not x.endswith("zero_point")])
            new, how = copy.tensors[other].clone(), f"copied from {other}"
        # A server keeps one scale for the matrices that it fuses.
        fused = next(
            (x for x in family_of(copy.reference).readers.values() for y in x if f"{y}." in name),
            (),
        )
        own = next((x for x in fused if x in name), "")
        for each in {name, *(name.replace(own, x) for x in fused)}:
            copy.tensors[each] = new.clone()
        return how

    return edit


def codes_lost(copy: Copy, rng: Random) -> str:
    matrix = any_matrix(copy, rng)
    old = matrix.fields()
    chosen, where = _region(old.shape, rng, whole=0.2)
    if rng.random() < 0.5:
        matrix.put_fields(old.masked_fill(chosen, matrix.zero))
        return f"{where} zero"
    matrix.put_fields(
        old.where(~chosen, old.flatten().roll(rng.randrange(999, 9999)).view(old.shape))
    )
    return f"{where} read from another offset"


def codes_miscoded(copy: Copy, rng: Random) -> str:
    matrix = any_matrix(copy, rng)
    x, top = matrix.fields(), 1 << (matrix.bits - 1)
    low = rng.choice([3, 7, 15]) if matrix.number == "int8" else 1 if matrix.bits == 4 else 7
    ways: dict[str, Callable[[], Tensor]] = {
        "top bit lost": lambda: x & (top - 1),
        "top bit flipped": lambda: x ^ top,
        f"low bits {low} lost": lambda: x & (255 - low),
    }
    if matrix.bits == 4:
        ways["nibbles swapped"] = lambda: x.unflatten(1, (-1, 2)).flip(2).flatten(1)
        ways["in AWQ's order"] = lambda: x.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1)
        ways["halves packed"] = lambda: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1)
    if matrix.number == "fp8":
        ways["as e5m2"] = lambda: x.view(E4M3).float().to(torch.float8_e5m2).view(torch.uint8)
        ways["as fnuz"] = lambda: (
            (x.view(E4M3).float() * (240 / 448)).to(torch.float8_e4m3fnuz).view(torch.uint8)
        )
    if matrix.number == "int8":
        most, zero = rng.choice([7, 31, 63]), matrix.zero
        ways["127 wrapped"] = lambda: x.masked_fill(x == 127 ^ zero, 128 ^ zero)
        ways[f"clamped to {most}"] = lambda: (
            (x ^ zero).view(torch.int8).clamp(-most - 1, most).view(torch.uint8) ^ zero
        )
    matrix.put_fields(ways[how := rng.choice(list(ways))]())
    return how


def codes_reordered(copy: Copy, rng: Random) -> str:
    matrix = any_matrix(copy, rng)
    fields, how = rng.choice([_moved, _moved, _transposed])(matrix.fields(), rng)
    matrix.put_fields(fields)
    return how


def rows_reordered(copy: Copy, rng: Random) -> str | None:
    """With their scales, as when heads or stacked parts are taken in another order."""
    matrix = any_matrix(copy, rng)
    fields, scale = matrix.fields(), copy.tensors[matrix.scale]
    if scale.numel() > 1 and len(scale) != len(fields):
        return None
    order, (one, other) = (
        torch.arange(len(fields)).view(-1, 64),
        rng.sample(range(len(fields) // 64), 2),
    )
    if (how := rng.choice(["two heads swapped", "rotary halves interleaved"])).startswith("two"):
        order[[one, other]] = order[[other, one]]
    else:
        order = order.view(-1, 2, 32).transpose(1, 2)
    matrix.put_fields(fields[order.flatten()])
    if scale.numel() > 1:
        copy.tensors[matrix.scale] = as_scale(scale_values(scale)[order.flatten()], scale)
    if (points := matrix.zero_points()) is not None:
        matrix.put_zero_points(points[order.flatten()])
    return how


def module_misplaced(copy: Copy, rng: Random) -> str:
    one = any_matrix(copy, rng)
    other = _partner(one, rng)
    if rng.random() < 0.5:
        swap(f"{one.module}.weight", f"{other.module}.weight")(copy)
        return "swapped"
    overwrite(f"{one.module}.weight", f"{other.module}.weight")(copy)
    return f"copied from {other.module}"


def block_misplaced(copy: Copy, rng: Random) -> str:
    one, other = rng.sample(blocks_of(copy.reference), 2)
    is_swapped = rng.random() < 0.5
    (swap if is_swapped else overwrite)(f"{one}.", f"{other}.")(copy)
    copy.places += [one, *[other] * is_swapped]
    return "swapped" if is_swapped else f"copied from {other}"


def vectors_in(copy: Copy) -> list[str]:
    """The norms and biases."""
    names = (x for x, values in copy.tensors.items() if values.ndim == 1)
    return sorted(x for x in names if x.endswith((".weight", ".bias")))


def vector_wrong(copy: Copy, rng: Random) -> str:
    name, factor = rng.choice(vectors_in(copy)), _factor(rng)
    x, leaf = copy.tensors[name], name.rpartition(".")[2]
    other = rng.choice(
        [y for y in vectors_in(copy) if y.endswith(leaf) and copy.tensors[y].shape == x.shape]
    )
    ways = {
        f"times {factor:.3g}": x * factor,
        "never loaded": torch.full_like(x, leaf == "weight"),
        "shuffled": x[_order(len(x), rng)],
        f"copied from {other}": copy.tensors[other].clone(),
        **({"plus 1": x + 1} if leaf == "weight" else {}),
    }
    copy.tensors[name] = ways[how := rng.choice(list(ways))]
    return how


def smoothing_lost(copy: Copy, rng: Random) -> str:
    """The norm is the reference's again. Its readers are then as much at fault."""
    block, originals = rng.choice(blocks_of(copy.reference)), read_tensors(copy.reference)
    norm, readers = rng.choice(list(family_of(copy.reference).readers.items()))
    for name in {f"{block}.{norm}.{x}" for x in ("weight", "bias")} & originals.keys():
        copy.tensors[name] = originals[name].to(copy.tensors[name].dtype)
    copy.places += [f"{block}.{x}" for x in readers]
    return "the reference's"


def table_wrong(copy: Copy, rng: Random) -> str:
    """Embeddings or the head."""
    blocks = family_of(copy.reference).blocks
    names = sorted(k for k, x in copy.tensors.items() if x.ndim == 2 and not k.startswith(blocks))
    x = copy.tensors[name := rng.choice(names)]
    if rng.random() < 0.2:
        copy.tensors[name] = x.roll(1, 0)
        return "rows shifted by 1"
    used = int(len(x) * (1 - _SPARE_ROWS))
    chosen, where = _region(torch.Size([used, 1]), rng, whole=0.3)
    factor = rng.choice([0, _factor(rng)])
    copy.tensors[name] = torch.cat([x[:used].where(~chosen, x[:used] * factor), x[used:]])
    return f"{where} times {factor:.3g}"


def not_finite(copy: Copy, rng: Random) -> str | None:
    scales = [x for x in copy.tensors if x.endswith(("_scale", "_scale_inv"))]
    codes = [k for k, x in copy.tensors.items() if x.dtype == E4M3 and k.endswith(".weight")]
    name = rng.choice(sorted(rng.choice([scales, scales, vectors_in(copy), codes or scales])))
    old = copy.tensors[name]
    if old.dtype == torch.uint8:
        return None
    value = math.nan if old.dtype == E4M3 else rng.choice([math.nan, math.inf])
    copy.tensors[name] = one_element(value, rng.random())(old.float()).to(old.dtype)
    return f"one {value}"


def _zeroed(x: Tensor, rng: Random) -> tuple[Tensor, str]:
    chosen, where = _region(x.shape, rng)
    return x.masked_fill(chosen, 0), f"{where} zero"


def _global(x: Tensor, rng: Random) -> tuple[Tensor, str]:
    return rng.choice([_times, _times, _inverted, lambda *_: (torch.ones_like(x), "left at 1")])(
        x, rng
    )


# By group, each kind with its weight in the draw. Those that seldom apply weigh more.
KINDS: dict[str, dict[str, tuple[int, Edit]]] = {
    "Scales and zero points of weights": {
        "scale-times": (10, _of_scale(_times)),
        "scale-inverted": (2, _of_scale(_inverted)),
        "scale-reordered": (3, _of_scale(_moved)),
        "scale-transposed": (3, _of_scale(_transposed)),
        "scale-miscomputed": (3, _of_scale(_miscomputed)),
        "scale-of-another": (3, scale_of_another),
        "scale-in-every-layer": (1, scale_in_every_layer),
        "global-scale": (14, _of_scale(_global, "weight_global_scale")),
        "zero-point": (14, zero_points),
    },
    "Scales of inputs and of the KV cache": {
        "input-scale": (26, _of_ranges(RANGE_SUFFIXES)),
        "kv-scale": (22, _of_ranges(KV_SUFFIXES)),
    },
    "Wrong codes": {"codes-lost": (6, codes_lost), "codes-miscoded": (7, codes_miscoded)},
    "Wrong order": {
        "codes-reordered": (4, codes_reordered),
        "rows-reordered": (2, rows_reordered),
        "module-misplaced": (3, module_misplaced),
        "block-misplaced": (1, block_misplaced),
    },
    "Norms, biases, smoothing and embeddings": {
        "vector-wrong": (6, vector_wrong),
        "smoothing-lost": (4, smoothing_lost),
        "table-wrong": (3, table_wrong),
    },
    "NaN, infinity and zero": {
        "not-finite": (4, not_finite),
        "scale-zero": (2, _of_scale(_zeroed)),
    },
}
