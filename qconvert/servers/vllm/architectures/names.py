"""How vLLM's mappers rename tensors, and the entries of `ignore` and `targets`."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
# Each release of transformers nests a model's parts in other wrappers.
_WRAPPERS = frozenset(["model", "language_model", "text_model", "vision_model", "thinker", "vlm"])
_END = re.compile(r"(\\Z|\\z|\$)?\Z")


class Rule(NamedTuple):
    """One rule of a mapper. With no `new`, the tensor is dropped.

    A `renaming` is transformers', and may hold only within a `scope`.
    """

    kind: str  # renaming, regex, substr, prefix or suffix
    old: str
    new: str | None
    scope: str = ""


def pattern_of(name: str) -> str:
    """`layers.3.mlp` gives `layers.#.mlp`."""
    return _NUMBER.sub("#", name)


def numbered_as(pattern: str, name: str, times: int = 1, plus: int = 0) -> str:
    """The pattern with the numbers of `name`, in their order. The first may be mapped."""
    found = _NUMBER.findall(name)
    numbers = iter([str(int(x) * times + plus) for x in found[:1]] + found[1:])
    return re.sub("#", lambda _: next(numbers, "0"), pattern)


def without_wrappers(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def is_same_but_for_wrappers(one: str, other: str) -> bool:
    return without_wrappers(one) == without_wrappers(other)


def renamed(name: str, mapper: Iterable[Rule]) -> str | None:
    """None for a tensor that is dropped. Each rule sees what those before it have made."""
    for rule in mapper:
        if rule.kind in ("renaming", "regex"):
            start = len(rule.scope) + 1 if rule.scope else 0
            is_in_scope = name.startswith(rule.scope)
            found = re.search(rule.old, name[start:]) if is_in_scope else None
        else:
            start, old = 0, re.escape(rule.old)
            found = re.search({"prefix": f"^{old}", "suffix": f"{old}$"}.get(rule.kind, old), name)
        if not found:
            continue
        if rule.new is None:
            return None
        if rule.kind == "regex":
            name = re.sub(rule.old, rule.new, name)
        else:
            new = rule.new.replace(r"\1", found[1] or "") if found.re.groups else rule.new
            name = name[: start + found.start()] + new + name[start + found.end() :]
    return name


def renamed_entry(entry: str, mappers: Iterable[Sequence[Rule]]) -> str:
    """An entry without a dot is taken for a class. In a pattern, only literal text is renamed."""
    for mapper in mappers:
        if entry.startswith("re:"):
            entry = "re:" + _renamed_pattern(entry[3:], mapper)
        elif "." in entry:
            entry = renamed(entry, mapper) or entry
    return entry


def as_written_in_a_pattern(text: str) -> str:
    """A pattern that finds `text` in another pattern, where a dot may be escaped or not."""
    return "".join(r"\\?" + re.escape(x) if re.escape(x) != x else x for x in text)


def _renamed_pattern(pattern: str, mapper: Iterable[Rule]) -> str:
    for kind, old, new, _ in mapper:
        if new is None or kind in ("renaming", "regex") or not (old or kind == "prefix"):
            continue
        start = int(pattern.startswith("^") and kind != "substr")
        end = len(pattern if kind == "substr" else _END.sub("", pattern, count=1))
        body, literal = pattern[start:end], as_written_in_a_pattern(old)
        found = re.search(
            {"prefix": f"^{literal}", "suffix": rf"{literal}\Z"}.get(kind, literal), body
        )
        if not found:
            continue
        new = re.escape(new) if "\\" in (found[0] if old else body) else new
        # A prefix that is added to every name is added only to a pattern that starts literally.
        if old or (re.match(r"[^\W_]|\\", body) and not body.startswith(new)):
            pattern = pattern[: start + found.start()] + new + pattern[start + found.end() :]
    return pattern
