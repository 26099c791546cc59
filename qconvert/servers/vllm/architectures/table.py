"""Reads the table of a release's architectures, which scripts/server_rules/ generates.

docs/extending.md describes its keys. What vLLM was seen to do with a tiny model comes first. For
any other module, the answer follows from what its class declares.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from qconvert.servers.base import Release
from qconvert.servers.generated import part
from qconvert.servers.releases.registry import listed_name
from qconvert.servers.vllm.architectures.names import (
    Rule,
    numbered_as,
    pattern_of,
    renamed,
    without_wrappers,
)

LINEAR = "Linear"
_COMMON = 8  # a fusion that so many classes declare is assumed of one that was never built


class Module(NamedTuple):
    """How vLLM builds a stored module. It looks `name` up in the config, as a module of `kind`.

    With no `kind` it does not look, and builds it in 16 bits.
    """

    name: str
    kind: str = LINEAR
    is_seen: bool = False
    fused: str = ""  # the last name of the matrix that holds it and others
    position: int = 0  # in that matrix
    parts: tuple[str, ...] = ()  # the last names that are looked up if `name` matches nothing
    is_whole: bool = False  # every rank holds all of it
    is_transposed: bool = False  # its loader takes `weight` as `[in, out]`
    fails: tuple[str, ...] = ()  # the schemes that do not load
    unseen_renames: int = 0  # the last mappers, which rename the config only after it has looked
    numbering: Sequence[int] = (1, 0, 0)  # block n of `count` is its a * n + b + c * count
    also: tuple[str, ...] = ()  # modules that differ from it only by a number have these names


class Form(NamedTuple):
    """A way to store a layer's experts. `names` spell it, and `schemes` load in it."""

    form: str  # as stored, split, split transposed or stacked
    names: Sequence[str]
    schemes: Sequence[str]


class Experts(NamedTuple):
    """`names` are looked up in the config, and then `stack_names` if it is silent on those.

    Only the `tried` schemes have been tried.
    """

    names: list[str]
    forms: list[Form]
    tried: Sequence[str]
    stack_names: Sequence[str] = ()

    @property
    def best(self) -> Form | None:
        """The first form that takes the most schemes."""
        return max((x for x in self.forms if x.schemes), key=lambda x: len(x.schemes), default=None)


def table_release() -> Release:
    """The one release whose classes were built."""
    return part("vllm", "architectures").releases[0]


def read_table() -> Mapping[str, Any]:
    return part("vllm", "architectures").of(table_release())


class Architecture:
    """`is_converted` if vLLM makes it from a class that generates, by the suffix of its name."""

    def __init__(self, name: str, row: Mapping[str, Any], is_converted: bool = False) -> None:
        self.name, self.row, self.is_converted = name, row, is_converted
        self.is_listed = bool(row) and not row.get("is_unlisted")
        self.is_seen = "modules" in row
        self.is_native = row.get("backend") == "native"
        self.runner: str = "pooling" if is_converted else row.get("runner", "generate")
        self._renames = [Rule(*rule) for rule in row.get("renames", ())]
        self.config_renames = [[Rule(*x) for x in rules] for rules in row.get("config_renames", ())]

    def module(self, stored: str, built: str = "", count: int = 0) -> Module:
        """`built` is its name in transformers, and `count` the number of blocks in its run."""
        if row := self._modules.get(pattern_of(stored)) or self._by_core.get(_core(stored)):
            times, plus, counts = row.numbering
            name = numbered_as(row.name, stored, times, plus + counts * count)
            return row._replace(name=name)
        name = self.served_name(stored, built)
        owner, _, leaf = name.rpartition(".")
        fused, position = self._fused_in.get(leaf, ("", 0))
        is_plain = f".{pattern_of(name)}".endswith(self._plain_ends)
        name = f"{owner}.{fused}" if fused else name
        parts = tuple(self._fusions.get(fused or leaf, ()))
        return Module(name, "" if is_plain else LINEAR, False, fused, position, parts)

    def served_name(self, stored: str, built: str = "") -> str:
        """By its mapper alone. The Transformers backend goes by transformers' names."""
        name = stored if self.is_native or not built else built
        return (renamed(f"{name}.weight", self._renames) or name).removesuffix(".weight")

    def drops(self, tensor: str) -> bool:
        """By its own mapper, or by that of a module within it."""
        name = renamed(tensor, self._renames)
        for path, rules in self.row.get("inner_renames", {}).items():
            if name and name.startswith(f"{path}."):
                inner = renamed(name.removeprefix(f"{path}."), (Rule(*rule) for rule in rules))
                name = inner and f"{path}.{inner}"
        return name is None

    def holds_in_float32(self, tensor: str) -> bool:
        return _core(tensor) in self._in_float32

    def experts(self, owner: str) -> Experts | None:
        """`owner` is the stored module that ends in `experts`. None if they were not seen."""
        rows = self._experts.get(_core(owner))
        if not rows:
            return None
        names = [numbered_as(name, owner) for row in rows for name in row["names"]]
        stacks = [numbered_as(name, owner) for row in rows for name in row["stack_names"]]
        return Experts(names, [Form(**form) for form in rows[0]["forms"]], rows[0]["tried"], stacks)

    def kv_scales(self, attention: str) -> Mapping[str, str] | None:
        """Whether a scale is `loaded`, `skipped` or an `error`, by its name within `attention`."""
        rows: dict[str, dict[str, str]] = self.row.get("kv_scales", {})
        alike = [row for name, row in rows.items() if _core(name) == _core(attention)]
        return rows.get(pattern_of(attention)) or (alike[0] if len(alike) == 1 else None)

    @cached_property
    def _fusions(self) -> dict[str, list[str]]:
        own: dict[str, list[str]] = self.row.get("fusions", {})
        return own if self.is_seen else _common_fusions() | own

    @cached_property
    def _fused_in(self) -> dict[str, tuple[str, int]]:
        fusions = (pair for pair in self._fusions.items() if len(pair[1]) > 1)
        return {x: (fused, at) for fused, parts in fusions for at, x in enumerate(parts)}

    @cached_property
    def _in_float32(self) -> set[str]:
        return set(map(_core, self.row.get("float32", ())))

    @cached_property
    def _plain_ends(self) -> tuple[str, ...]:
        return tuple(f".{path}" for path in self.row.get("plain_paths", ()))

    @cached_property
    def _modules(self) -> dict[str, Module]:
        modules, counts = {}, Counter[tuple[str, str]]()
        for stored, row in self.row.get("modules", {}).items():
            name, fused = row["name"], row.get("fused", "")
            parts = self._fusions.get(name.rpartition(".")[2], ())
            matrix = stored.rpartition(".")[0], fused
            modules[stored] = Module(
                name=name.removesuffix("."),
                kind=row.get("asks", ""),
                is_seen=True,
                fused=fused,
                position=counts[matrix] if fused else 0,
                parts=tuple(row.get("own_parts", [parts])[0]),
                is_whole=row.get("whole", False),
                is_transposed=row.get("transposed", False),
                fails=tuple(row.get("fails", ())),
                unseen_renames=row.get("unseen_renames", 0),
                numbering=row.get("numbering", (1, 0, 0)),
                also=tuple(row.get("also", ())),
            )
            counts[matrix] += 1
        return modules

    @cached_property
    def _by_core(self) -> dict[str, Module]:
        counts = Counter(map(_core, self._modules))
        return {_core(name): x for name, x in self._modules.items() if counts[_core(name)] == 1}

    @cached_property
    def _experts(self) -> dict[str, list[dict[str, Any]]]:
        """vLLM may make several modules of the experts that are stored in one."""
        found = defaultdict(list)
        for row in self.row.get("experts", ()):
            found[f"{_core(row['stored']).removesuffix('.experts')}.experts"].append(row)
        return found


def _core(name: str) -> str:
    return without_wrappers(pattern_of(name))


@cache
def _common_fusions() -> dict[str, list[str]]:
    rows = read_table().values()
    counts = Counter((x, *y) for row in rows for x, y in row.get("fusions", {}).items() if y[1:])
    return {x: parts for (x, *parts), count in reversed(counts.most_common()) if count >= _COMMON}


@cache
def architecture_named(names: tuple[str, ...]) -> Architecture:
    """For a config's `architectures`, as vLLM's registry chooses."""
    name, key = listed_name(table_release(), names) or [names[0] if names else ""] * 2
    row = read_table().get(key, {})
    shared = read_table()[row["like"]] | row if "like" in row else row
    return Architecture(name, shared, is_converted=key != name)
