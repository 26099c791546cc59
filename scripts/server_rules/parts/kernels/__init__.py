"""Which kernel a release of vLLM gives packed integers and the kinds of int8 and fp8, on each GPU.

qconvert/servers/vllm/formats/chosen_kernels.py reads it. A key is a scheme, perhaps with `
experts`. Its value has, for each group of generations, an `error`, or for 16-bit inputs the
`kernel`. For packed integers, `needs` has the multiples without which no kernel takes a matrix, and
`float16` all this for that type, where it fares otherwise than bfloat16. A kernel with a `variable`
is chosen only if that is set.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from qconvert.formats import fp8, int8
from qconvert.formats.base import Arguments
from qconvert.formats.schemes import Scheme, scheme_for
from qconvert.servers.vllm.formats.chosen_kernels import TRIED_GROUPS, key_of
from qconvert.targets.gpus import TARGETS

from ...source import Source, Unreadable
from ..backends.refusals import REFUSALS, first_words
from .layers import Machine

SERVERS = ("vllm",)

_FORCE_MARLIN = "VLLM_TEST_FORCE_FP8_MARLIN"
_SUITS_ALL = 4096
_MULTIPLES = tuple(2**x for x in range(10))
_ODD = 33  # times a power of two, it is a multiple of no larger one
Build = Callable[[int, int], str]


def read(source: Source) -> dict[str, Any]:
    gc.disable()  # it would walk the syntax trees again and again
    found: dict[str, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
    for generation, target in {x.generation: x for x in TARGETS.values()}.items():
        machine = Machine(source, target)
        for scheme, experts in product(_schemes(), (False, True)):
            found[key_of(scheme, experts)].append((generation, _answer(machine, scheme, experts)))
    return {
        key: {" ".join(x for x, own in pairs if own == answer): answer for _, answer in pairs}
        for key, pairs in found.items()
    }


def _schemes() -> Iterator[Scheme]:
    for format in (fp8, int8):
        by_tensor = replace(format.PER_CHANNEL, strategy="tensor")
        inputs = [format.PER_TOKEN, by_tensor]
        others = [replace(x, symmetric=False) for x in inputs] if format is int8 else [None]
        pairs = product((format.PER_CHANNEL, by_tensor), (*inputs, *others))
        yield from (scheme_for(*x) for x in pairs)
    yield scheme_for(fp8.PER_BLOCK, None)
    for bits, group, symmetric in product((4, 8), TRIED_GROUPS, (True, False)):
        strategy = "group" if group else "channel"
        yield scheme_for(Arguments("int", bits, strategy, group, symmetric=symmetric), None)


def _answer(machine: Machine, scheme: Scheme, experts: bool) -> dict[str, Any]:
    def in_type(dtype: str) -> dict[str, Any]:
        build = partial(machine.experts if experts else machine.dense, scheme, dtype=dtype)
        if "kernel" in (found := _outcome(build, _SUITS_ALL, _SUITS_ALL)) and is_packed:
            found |= {"needs": needs} if (needs := _needs(build, scheme, experts)) else {}
        return found

    is_packed = scheme.format.is_packed_in_words
    usual = in_type(machine.usual)
    if scheme.inputs:  # their kernels ask about compiled code, so the choice among them is not ours
        return usual if "error" in usual else {}
    if is_packed and usual.keys() != {"kernel"} and machine.usual != "float16":
        other = in_type("float16")
        if "kernel" in other and other | {"kernel": ""} != usual | {"kernel": ""}:
            return usual | {"float16": other}
    if "error" in usual and not (is_packed or scheme.inputs):
        with machine.setting(_FORCE_MARLIN):
            if "kernel" in (other := in_type(machine.usual)):
                return other | {"variable": f"{_FORCE_MARLIN}=1"}
    return usual


def _outcome(build: Build, first: int, second: int) -> dict[str, Any]:
    try:
        return {"kernel": build(first, second).removeprefix("CompressedTensors")}
    except REFUSALS as error:
        return {"error": first_words("".join(map(str, error.args)) or error).partition(": ")[0]}
    except Exception as error:
        if "'NoneType'" not in str(error):  # such as a CPU's capability, or no group's size
            raise Unreadable(f"{build}: {error!r}") from error
        return {"error": str(error)}


def _needs(build: Build, scheme: Scheme, experts: bool) -> dict[str, int]:
    """Beyond whole groups and whole words, which every kernel needs."""
    names = ("hidden", "width") if experts else ("rows", "columns")
    whole = scheme.weights.group or 32 // scheme.weights.bits
    least = (whole if experts else 1, whole)

    def takes(first: int, second: int) -> bool:
        return "kernel" in _outcome(build, _ODD * first, _ODD * second)

    first = next(x for x in _MULTIPLES if x >= least[0] and takes(x, _SUITS_ALL))
    second = next(x for x in _MULTIPLES if x >= least[1] and takes(_SUITS_ALL, x))
    needs = {name: x for name, x, at in zip(names, (first, second), least, strict=True) if x > at}
    if not takes(first, second):  # two kernels, and each has its own pair of multiples
        larger = (x for x in _MULTIPLES if x > max(first, second))
        needs["either"] = next(x for x in larger if takes(x, second) and takes(first, x))
    return needs
