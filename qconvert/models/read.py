"""Lays a checkpoint's stored tensors over its blueprint."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import cache

from qconvert.checkpoint.header import natural_order
from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import FLOAT_DTYPES, TensorSpec
from qconvert.models import roles
from qconvert.models.blueprint import Blocks, Blueprint, Renaming, UnsupportedLayout
from qconvert.models.experts import as_stacked
from qconvert.models.layout import Layout, Linear, Stack
from qconvert.models.names import Naming, Place, block_of, split_block_name, split_expert
from qconvert.models.roles import Role
from qconvert.models.sections import architectures_in

# Matrices of unknown purpose stay in 16 bits. Past this share of a decoder, that is no default.
_UNKNOWN_SHARE = 0.2
_CUTS = {"Chunk", "Split", "Concatenate"}
_ON_ROWS = {*_CUTS, "Interleave", "PermuteForRope"}

# Given the roles in one block by the stored names of its modules, says how a server holds them.
# It leaves out those that it takes for no linear layer. An expert's number is `E`.
ServedRoles = Callable[[dict[str, Role]], dict[str, Role]]


def lay_out(checkpoint: Checkpoint, naming: Naming, served_roles: ServedRoles) -> Layout:
    """Works on original and quantized checkpoints alike. Raises UnsupportedLayout."""
    blueprint, shapes = naming.blueprint, matrices(checkpoint.specs)
    places = {name: place for name in checkpoint.specs if (place := naming.place(name))}
    stored = defaultdict(list)
    for name, place in places.items():
        for target in place.targets:
            stored[target].append(name)
    for names in (x for x in stored.values() if len(x) > 1):
        names.sort(key=lambda name: (places[name].branch, natural_order(name)))
    stacks = _stacks(blueprint, stored)
    widths = _widths(blueprint, places)
    by_block: dict[str, list[tuple[str, Place]]] = defaultdict(list)
    has_idle = any(form.identities for form in blueprint.experts.values())
    block_around = cache(block_of)
    for module, shape in shapes.items():
        own = places.get(f"{module}.weight") or places.get(f"{module}.weight_packed")
        if own and len(shape) == 2 and not (has_idle and _is_idle_expert(blueprint, own)):
            by_block[block_around(own.name.partition(".experts.")[0])].append((module, own))
    linears = {
        linear.name: linear
        for block, (stack, _) in blueprint.blocks.items()
        for linear in _linears(
            blueprint, block, stacks[stack.prefix], by_block[block], shapes, widths, served_roles
        )
    }
    others = sorted(shapes.keys() - linears.keys(), key=natural_order)
    layout = Layout(
        model_type=str(checkpoint.config.get("model_type")),
        architectures=architectures_in(
            {} if blueprint.draft else checkpoint.config, blueprint.architecture
        ),
        naming=naming,
        stacks=stacks,
        stored=dict(stored),
        widths={key: widths[key] for x in linears.values() if (key := x.width_key)},
        linears=linears,
        other_matrices={name: shapes[name] for name in others},
    )
    _refuse_mostly_unknown(checkpoint, layout)
    return layout


def matrices(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[int, ...]]:
    """Each module that holds a matrix, with the shape that the matrix stands for."""
    shapes = {}
    for name, spec in specs.items():
        if len(spec.shape) < 2:
            continue
        module, _, suffix = name.rpartition(".")
        if suffix == "weight_packed":
            shapes[module] = (*spec.shape[:-1], spec.shape[-1] * 2)
        elif suffix == "weight" and not module.endswith("norm"):
            shapes[module] = spec.shape
        elif len(spec.shape) > 2 and module.endswith("experts"):  # in a form that was not split
            shapes[name] = spec.shape
    return shapes


def _is_idle_expert(blueprint: Blueprint, place: Place) -> bool:
    """transformers saves a gate and an up even for the experts that pass their input on."""
    owner, number, *_ = place.name.rsplit(".", 3)
    return (
        (form := blueprint.experts.get(owner)) is not None
        and number.isdecimal()
        and int(number) >= form.number
    )


def _stacks(blueprint: Blueprint, stored: Mapping[str, list[str]]) -> dict[str, Stack]:
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name in blueprint.tensors.keys() & stored.keys():
        built, on_disk = split_block_name(name), split_block_name(stored[name][0])
        if built and on_disk:
            spellings[built.prefix][on_disk.prefix] += 1
    return {x.prefix: _stack(blueprint, x, spellings[x.prefix]) for x in blueprint.stacks}


def _stack(blueprint: Blueprint, blocks: Blocks, spellings: Counter[str]) -> Stack:
    prefix = max(sorted(spellings), key=spellings.__getitem__, default=blocks.prefix)
    traced = [x for kind in blocks.kinds for x in blueprint.kinds[kind].attention.values()]
    heads = traced[0].heads if traced else blocks.settings.get("num_attention_heads")
    heads = heads if type(heads) is int and heads > 0 else 1
    kv_heads = traced[0].kv_heads if traced and not traced[0].latent else heads
    sizes = len(blocks.kinds), blocks.hidden, heads, kv_heads
    return Stack(prefix, *sizes, blocks.modality != "text", blocks.settings)


def _widths(blueprint: Blueprint, places: Mapping[str, Place]) -> dict[str, int]:
    """Without those of a tensor whose rows are stored in another order than they are built."""
    widths = dict(blueprint.widths)
    for place in places.values():
        if place.rule is None or not (along := blueprint.along_widths.get(place.targets[0])):
            continue
        is_stack = place.targets[0].rpartition(".")[0] in blueprint.experts
        if not (is_stack or _does_only(blueprint.renamings[place.rule], _CUTS)):
            widths.pop(along.key, None)
    return widths


def _does_only(rule: Renaming, operations: set[str]) -> bool:
    return all(name in operations and not any(axes) for name, axes in rule.operations)


def _linears(
    blueprint: Blueprint,
    block: str,
    stack: Stack,
    modules: list[tuple[str, Place]],
    shapes: Mapping[str, tuple[int, ...]],
    widths: Mapping[str, int],
    served_roles: ServedRoles,
) -> list[Linear]:
    """Those of one block, with the parts of each fused matrix together and in its order."""
    kind, layer = blueprint.blocks[block][1], int(block.rpartition(".")[2])
    start, traced = f"{stack.prefix}.{layer}.", list(kind.roles)
    found: dict[str, Role] = {}
    order: dict[str, int] = {}
    members = []
    for module, place in modules:
        generic, expert = split_expert(module)
        # A draft's only block may be stored without a number.
        if generic not in order and (module.startswith(start) or blueprint.draft):
            paths = [split_expert(x[len(block) + 1 : -len(".weight")])[0] for x in place.targets]
            parts = [kind.roles[x] for x in paths if x in kind.roles]
            rule = None if place.rule is None else blueprint.renamings[place.rule]
            if len(parts) == len(paths) and (role := _stored_role(parts, rule)):
                key = role.width_key if role.width_key in widths else None
                found[generic], order[generic] = (
                    role._replace(width_key=key),
                    traced.index(paths[0]),
                )
        if generic in found:
            members.append((module, generic, expert))
    found = served_roles({name: found[name] for name in sorted(found, key=order.__getitem__)})
    firsts: dict[object, tuple[int, int]] = {}
    ranks = {}
    for name, role in found.items():
        matrix = (name.rpartition(".")[0], role.fused) if role.fused else name
        first = firsts.setdefault(matrix, (roles.IN_ORDER.index(role.group), order[name]))
        ranks[name] = *first, role.position
    members = [x for x in members if x[1] in found]
    members.sort(key=lambda x: (-1 if x[2] is None else x[2], ranks[x[1]]))
    path_of = cache(lambda generic: generic.removeprefix(start))
    return [
        Linear(name, stack, layer, path_of(x), found[x], shapes[name][0], shapes[name][1], expert)
        for name, x, expert in members
    ]


def _stored_role(parts: list[Role], rule: Renaming | None) -> Role | None:
    """transformers may cut a stored matrix into several layers, or join several into one."""
    first = parts[0]
    if rule and (first.is_transposed or not _does_only(rule, _ON_ROWS)):
        return None
    if len(parts) == 1:
        is_joined = rule and any(name == "Concatenate" for name, _ in rule.operations)
        return first._replace(parts=1) if is_joined else first
    widths = [x.width for x in parts]
    if widths == ["queries", "keys", "keys"]:
        return first._replace(width="queries+keys", parts=3)
    return (
        first._replace(parts=len(parts))
        if set(widths) == {"mlp"}
        else first._replace(width="other")
    )


def _refuse_mostly_unknown(checkpoint: Checkpoint, layout: Layout) -> None:
    def is_misshapen(module: str) -> bool:
        """Stacked experts that would have been split otherwise. `completeness` reports them."""
        name = module if module in checkpoint.specs else f"{module}.weight"
        stacked = as_stacked(layout.naming, layout.naming.place(name))
        return stacked is not None and checkpoint.specs[name].dtype in FLOAT_DTYPES

    known = sum(x.rows * x.columns for x in layout.linears.values() if not x.stack.is_tower)
    modules = (x for x in layout.unknown_matrices() if not is_misshapen(x))
    unknown = {name: math.prod(layout.other_matrices[name]) for name in modules}
    share = sum(unknown.values()) / max(1, known + sum(unknown.values()))
    if share > _UNKNOWN_SHARE:
        raise UnsupportedLayout(
            f"{max(unknown, key=unknown.__getitem__)} is a matrix whose purpose qconvert does not "
            f"know, and such matrices hold {share:.0%} of its blocks' weights"
        )
    if not known:
        blocks, built = layout.decoder.prefix, layout.blueprint.architecture
        instead = next((x for x in layout.other_matrices if split_block_name(x)), None)
        raise UnsupportedLayout(
            f"it has no linear layers under {blocks}, where {built} looks for them"
            + (f", but names such as {instead}" if instead else "")
        )
