"""Ways to damage a checkpoint. Tensors are named by patterns, in which * is a wildcard."""

from collections.abc import Callable
from fnmatch import filter as matching
from typing import Any

from torch import Tensor

from .damaged import Copy, Damage
from .files import read_json, write_json

CONFIG = "config.json"
SCHEME = "quantization_config.config_groups.group_0"
Change = Callable[[Tensor], Tensor]


def names(copy: Copy, pattern: str) -> list[str]:
    if found := matching(copy.tensors, pattern):
        return found
    raise KeyError(pattern)


def change(pattern: str, how: Change) -> Damage:
    return lambda copy: copy.tensors.update({x: how(copy.tensors[x]) for x in names(copy, pattern)})


def drop(pattern: str) -> Damage:
    def damage(copy: Copy) -> None:
        for name in names(copy, pattern):
            del copy.tensors[name]

    return damage


def rename(old: str, new: str) -> Damage:
    def damage(copy: Copy) -> None:
        for name in names(copy, f"*{old}*"):
            copy.tensors[name.replace(old, new, 1)] = copy.tensors.pop(name)

    return damage


def overwrite(start: str, other: str) -> Damage:
    return lambda copy: copy.tensors.update(
        {x: copy.tensors[x.replace(start, other)] for x in names(copy, f"{start}*")}
    )


def swap(one: str, other: str) -> Damage:
    def damage(copy: Copy) -> None:
        for name in names(copy, f"{one}*"):
            partner = name.replace(one, other)
            copy.tensors[name], copy.tensors[partner] = copy.tensors[partner], copy.tensors[name]

    return damage


def edit_json(file: str, edit: Callable[[Any], object]) -> Damage:
    def damage(copy: Copy) -> None:
        content = read_json(copy.folder / file)
        edit(content)
        write_json(copy.folder / file, content)

    return damage


def setting(path: str, value: Any, file: str = CONFIG) -> Damage:
    def edit(content: Any) -> None:
        *parents, key = path.split(".")
        for parent in parents:
            content = content[parent]
        content[key] = value

    return edit_json(file, edit)


def ignore(entry: str) -> Damage:
    return edit_json(CONFIG, lambda config: config["quantization_config"]["ignore"].append(entry))


def rewrite(file: str, edit: Callable[[bytes], bytes]) -> Damage:
    def damage(copy: Copy) -> None:
        path = copy.folder / file
        content = edit(path.read_bytes())
        path.unlink()
        path.write_bytes(content)

    return damage


def remove(file: str) -> Damage:
    return lambda copy: (copy.folder / file).unlink()


def one_element(value: float, at: float = 1 / 3) -> Change:
    def change(x: Tensor) -> Tensor:
        x = x.clone()
        x.view(-1)[int(x.numel() * at)] = value
        return x

    return change
