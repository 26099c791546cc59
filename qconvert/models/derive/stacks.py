"""Groups traced blocks into stacks, and tells which of their layers can be padded."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from qconvert.models import roles
from qconvert.models.blueprint import BlockKind, Blocks, Blueprint
from qconvert.models.derive.roles import NARROW, block_kind
from qconvert.models.derive.settings import common_settings, config_of, config_sections
from qconvert.models.derive.trace import BlockTrace, Tracer, tower_inputs
from qconvert.models.derive.widths import Paddable
from qconvert.models.names import split_expert
from qconvert.models.roles import Role


def read_stacks(
    network: Any, blocks: dict[str, nn.Module], tracer: Tracer
) -> tuple[list[Blocks], list[BlockKind], dict[str, dict[str, Any]], Paddable]:
    """Also the settings that may hold an MLP's width, and the layers that can be padded."""
    runs = defaultdict(list)
    for name in blocks:
        runs[name.rpartition(".")[0]].append(name)
    paths = {id(section): path for path, section in config_sections(network.config, "")}
    text, stacks, sections = set(tracer.traces), [], {}
    kinds: list[BlockKind] = []
    numbers: dict[str, int] = {}
    verdicts: dict[tuple[type, str], list[Role | None]] = defaultdict(list)
    for prefix, names in runs.items():
        config = config_of(network, prefix)
        path, settings = paths.get(id(config), ""), common_settings(config)
        is_text = not text.isdisjoint(names)
        is_vision = not is_text and "vision_config" in path
        for name in names if is_vision else ():
            _pass_patches(blocks[name], tracer)
        traces = [tracer.traces.get(name) or BlockTrace(name, 0) for name in names]
        for trace in (x for x in traces if x.name not in numbers):
            # Several residual streams may lie side by side.
            if is_text and trace.hidden % (stated := settings.get("hidden_size") or 1 << 30) == 0:
                trace.hidden = stated
            kind = block_kind(blocks[trace.name], trace, settings)
            for key, role in _paddable(network, trace, kind):
                verdicts[key].append(role)
            kind = kind if is_text else _in_tower(kind)
            kinds += [kind] * (kind not in kinds)
            numbers[trace.name] = kinds.index(kind)
        hidden = max(x.hidden for x in traces) or settings.get("hidden_size") or 0
        own = [numbers[x.name] for x in traces]
        modality: Any = "text" if is_text else "vision" if is_vision else "other"
        stacks.append(Blocks(prefix, modality, hidden, own, settings))
        if is_text or is_vision:
            sections["" if path == "text_config." else path] = settings
    stacks.sort(key=lambda stack: stack.modality != "text")
    paddable = {key: found[0] for key, found in verdicts.items() if found[0] and all(found)}
    return stacks, kinds, sections, paddable


def _pass_patches(block: nn.Module, tracer: Tracer) -> None:
    """A block that refuses the made-up arguments gets no roles, and so stays in 16 bits."""
    with suppress(Exception), tracer:
        hidden = min(x.in_features for x in block.modules() if isinstance(x, nn.Linear))
        patches, rest = tower_inputs(block, hidden)
        block(patches, **rest)


def _in_tower(kind: BlockKind) -> BlockKind:
    groups = {roles.ATTENTION: roles.TOWER_ATTENTION, roles.MLP: roles.TOWER_MLP}
    known = {
        k: x._replace(group=groups[x.group]) for k, x in kind.roles.items() if x.group in groups
    }
    return replace(kind, roles=known, experts={})


def _paddable(
    network: nn.Module, trace: BlockTrace, kind: BlockKind
) -> Iterator[tuple[tuple[type, str], Role | None]]:
    """Each layer of an MLP, with its role if each channel of that MLP is worked on alone."""
    mlps = {path: role for path, role in kind.roles.items() if role.width == "mlp"}
    entangled = {split_expert(x.removeprefix(f"{trace.name}."))[0] for x in trace.entangled}
    spoilt = {x.sublayer for path, x in mlps.items() if x.split == "rows" and path in entangled}
    for path, role in mlps.items():
        stack = path.partition(".E.")[0]
        module = stack if stack in kind.experts else path.replace(".E.", ".0.")
        owner, _, leaf = f"{trace.name}.{module}".rpartition(".")
        yield (type(network.get_submodule(owner)), leaf), None if role.sublayer in spoilt else role


def with_width_keys(blueprint: Blueprint, block: str, kind: BlockKind) -> BlockKind:
    """A narrow pair of matrices that no key sizes is no MLP, but a gate of low rank."""

    def keyed(path: str, role: Role) -> Role:
        if role.width != "mlp":
            return role
        stack = path.partition(".E.")[0]
        name = f"{stack}.down_proj" if stack in kind.experts else f"{path}.weight"
        name = f"{block}.{name.replace('.E.', '.0.')}"
        if along := blueprint.along_widths.get(name):
            return role._replace(width_key=along.key)
        hidden = blueprint.blocks[block][0].hidden
        is_narrow = min(blueprint.tensors[name]) < min(NARROW, hidden)
        if is_narrow and role.group in (roles.MLP, roles.SHARED_EXPERTS):
            return role._replace(group=roles.GATES, split="none", width="other")
        return role

    return replace(kind, roles={path: keyed(path, role) for path, role in kind.roles.items()})
