"""From the words of `--tasks` to the harness's objects. No code runs before there is consent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from qconvert.checks.accuracy.harness import files
from qconvert.checks.accuracy.harness.consent import code_in, templates
from qconvert.errors import TRUST_IT, QconvertError, UntrustedCode, failing_as
from qconvert.progress import say


def load_named(given: Sequence[str], is_trusted: bool) -> dict[str, Any]:
    """By name, what `TaskManager.load` gives for each task, group or tag that is asked for."""
    own: dict[str, Entry] = {}
    names = [name for word in given for name in _named_by(word, own)]
    reached = {name: dict(_reached(name, own, ())) for name in names}
    for name, entry in (x for entries in reached.values() for x in entries.items()):
        why = next(code_in(entry.cfg, is_installed=name not in own), None)
        if why and not is_trusted:
            raise UntrustedCode(f"the task {name} runs code: {why}", TRUST_IT)
    loaded, manager = {}, TaskManager(include_defaults=False)
    hint = "check its YAML, and that its data is at hand or can be downloaded"
    for name, entries in reached.items():
        with failing_as(f"the task {name} does not load", hint, Exception), templates(is_trusted):
            manager.task_index.update(
                {k: _resolved(x) if k in own else x for k, x in entries.items()}
            )
            loaded[name] = manager.load([name])
        if not loaded[name]["tasks"]:
            raise QconvertError(f"the group {name} has no task", "list its members under `task`")
    return loaded


def _named_by(word: str, own: dict[str, Entry]) -> list[str]:
    """Adds the user's files to `own`. Of a folder, it names all that no group there holds."""
    if not files.is_path(word):
        return [word]
    asked, beside = files.task_files(word)
    for path, config in (asked | beside).items():
        earlier = own.get(str(files.name_of(config)))
        if earlier is None:
            TaskIndex.process_cfg(config, path, own)
        elif path in asked and not (earlier.yaml_path and path.samefile(earlier.yaml_path)):
            message = f"{earlier.yaml_path or 'a tag'} and {path} are both named {earlier.name}"
            raise QconvertError(message, "give each its own name")
    names = [str(files.name_of(x)) for x in asked.values()]
    held = {member for name in names for member, _ in _members(own[name].cfg)}
    tags = [own[x] for x in held if x in own and own[x].kind is Kind.TAG]
    return [x for x in names if x not in held and not any(x in tag.tags for tag in tags)] or names


def _members(config: Mapping[str, Any] | None) -> Iterator[tuple[str, bool]]:
    """Each one's name, and whether it has settings, which may define it in place."""
    listed = (config or {}).get("task")
    for member in listed if isinstance(listed, list) else ():
        if isinstance(member, Mapping):
            yield str(member.get("group", member.get("task"))), True
            yield from _members(member)
        else:
            yield str(member), False


def _reached(
    name: str, own: Mapping[str, Entry], within: tuple[str, ...], may_be_new: bool = False
) -> Iterator[tuple[str, Entry]]:
    """It, and all that it holds."""
    if name in within:
        raise QconvertError(f"the group {name} holds itself", "correct its `task` list")
    if entry := own.get(name) or _installed().get(name):
        yield name, entry
        tagged = [(x, False) for x in sorted(entry.tags)] if entry.kind is Kind.TAG else []
        for member, has_settings in (*tagged, *_members(entry.cfg)):
            yield from _reached(member, own, (*within, name), has_settings)
    elif not may_be_new:
        nearest = get_close_matches(name, [*own, *_installed()], 1)
        hint = f"did you mean {nearest[0]}?" if nearest else "`lm-eval ls tasks` lists its own"
        holder = f", which {within[-1]} names" if within else ""
        raise QconvertError(f"lm-evaluation-harness has no task {name}{holder}", hint)


@cache
def _installed() -> dict[str, Entry]:
    """Only if a name is not the user's own, since this reads some 14,000 files."""
    say("Listing the tasks of lm-evaluation-harness")
    return TaskManager().task_index


def _resolved(entry: Entry) -> Entry:
    """With its functions imported, and its data found. The harness then reads no file of it."""
    if (path := entry.yaml_path) is None:
        return entry
    config = load_yaml(path) if any(code_in(entry.cfg, is_installed=False)) else entry.cfg
    return replace(entry, yaml_path=None, cfg=files.with_data_beside(config, path))
