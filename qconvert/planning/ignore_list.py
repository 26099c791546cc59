"""The entries of `ignore` and `targets`, spelled so that servers and transformers match them.

A dense text model has one spelling, so plain names do. Other models get patterns that start with
a wildcard or a bracket, which few loaders' renamings touch. Either way, exact_entries.py then
holds them against every name of every module, and corrects them.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from qconvert.checkpoint.quantization import compressed_tensors
from qconvert.formats.schemes import FP8_DYNAMIC, Scheme
from qconvert.models import roles
from qconvert.models.layout import Layout, Linear, Stack
from qconvert.models.names import is_mtp, is_within, split_block_name
from qconvert.planning.exact_entries import all_names, exact, unlisted
from qconvert.servers.base import Release
from qconvert.servers.vllm.drafts import draft_entries
from qconvert.servers.vllm.modules import is_table

_USUAL_TOWERS = ("visual", "vision_tower", "vision_model")
_ANY_PARENT = r"(.*\.)?"
_WRAPPER = re.compile(r"((model|language_model|text_model|vision_model)\.)*")


def describe_quantization(
    layout: Layout, schemes: Mapping[str, Scheme], main: Scheme, kv_cache: bool, server: Release
) -> dict[str, Any]:
    """The `quantization_config`, derived from what is written. `main` takes all that is left."""
    modules = [*layout.linears, *layout.other_matrices]
    # A tied head has no tensor, but servers still build it.
    plain = [x for x in (*modules, layout.head) if x and x not in schemes]
    plain = [x for x in plain if x in layout.linears or not is_table(layout, x)]
    named: dict[Scheme, list[str]] = defaultdict(list)
    for module, scheme in schemes.items():
        if scheme != main or module == layout.head:  # the class `Linear` does not cover a head
            named[scheme].append(module)
    if layout.blueprint.draft:
        by_scheme = {x: draft_entries(layout, members) for x, members in named.items()}
        by_scheme[main] = ["Linear"]
        return compressed_tensors.build(by_scheme, draft_entries(layout, plain), kv_cache)
    names = all_names(layout, server)
    targets = {x: exact(_targets(layout, members), members, names) for x, members in named.items()}
    targets[main] = [*targets.pop(main, []), "Linear"]
    if spoiling := names.without_classes():
        members = (module for module, scheme in schemes.items() if scheme == main)
        targets[main] = exact(targets[main], members, spoiling)
    ignore = exact(_entries(layout, plain), [*plain, *unlisted(layout, schemes, names)], names)
    described = compressed_tensors.build(targets, ignore, kv_cache)
    if _transformers_misreads_linears(layout, schemes) or _transformers_misreads_experts(
        layout, schemes, described
    ):
        described |= compressed_tensors.stopping_transformers(server.product)
    return described


def _transformers_misreads_linears(layout: Layout, schemes: Mapping[str, Scheme]) -> bool:
    """It loses the scales of a Conv1D, and of a matrix that it cuts, joins or ties to another."""
    tied = {name for pair in layout.blueprint.tied.items() for name in pair}
    dense = (x for group in layout.served_groups.values() for x in group if x.expert is None)
    for linear in (x for x in dense if x.name in schemes):
        place = layout.naming.place(f"{linear.name}.weight")
        if linear.role.is_transposed or (place and (place.rule is not None or place.name in tied)):
            return True
    return False


def _transformers_misreads_experts(
    layout: Layout, schemes: Mapping[str, Scheme], described: Mapping[str, Any]
) -> bool:
    """transformers 5 stacks the experts as it loads them, and decodes all by one group's scheme.

    That is right only for fp8 with a scale for each row. It drops NVFP4's global scales, and under
    any other scheme leaves experts that are not packed, even 16-bit ones, at random values.
    """
    if not (stored := layout.expert_schemes(schemes)):
        return False
    operations = (name for rule in layout.blueprint.renamings for name, _ in rule.operations)
    if "MergeModulelist" not in operations and not layout.blueprint.why_guessed:
        return True  # it looks only for stacked tensors
    groups = list(described["config_groups"].values())
    naming = (x for x in groups if any(y[:3] == "re:" and "experts" in y for y in x["targets"]))
    by_class = (x for x in groups if any(y[:3] != "re:" for y in x["targets"]))
    weights = (next(naming, None) or next(by_class))["weights"]
    is_fp8 = (weights["type"], weights["num_bits"]) == ("float", 8)
    return not is_fp8 or not stored <= {None, FP8_DYNAMIC}


def _targets(layout: Layout, modules: list[str]) -> list[str]:
    """With the fused names: older releases of vLLM try the class before a matrix's parts."""
    found = _entries(layout, modules)
    fused = (layout.linears[x].fused_name for x in found if x in layout.linears)
    return list(dict.fromkeys([*found, *fused]))


def _entries(layout: Layout, modules: Collection[str]) -> list[str]:
    if layout.decoder.prefix == "model.layers" and not _has_several_spellings(layout):
        return list(dict.fromkeys(modules))
    chosen = set(modules)
    roots = {x: _tower_root(layout, x) for x in (*layout.linears, *layout.other_matrices)}
    whole = set(filter(None, roots.values())) - {roots[x] for x in roots.keys() - chosen}
    patterns = [rf"{_ANY_PARENT}{root}\..*" for root in sorted(whole)]
    left = [x for x in modules if roots.get(x) not in whole]
    patterns += _for_linears(layout, [layout.linears[x] for x in left if x in layout.linears])
    patterns += [_for_other(layout, x, chosen) for x in left if x not in layout.linears]
    return [f"re:{pattern}" for pattern in dict.fromkeys(patterns)]


def _tower_root(layout: Layout, name: str) -> str | None:
    """The tower's own name on disk, if `name` lies in one."""
    part = (
        None
        if name in layout.linears and not layout.linears[name].stack.is_tower
        else layout.naming.multimodal_part(name)
    )
    if part is None or not any(is_within(x, part) for x in layout.stacks):
        return None
    return next(x for x in name.split(".") if x not in ("model", "vlm", "thinker"))


def _has_several_spellings(layout: Layout) -> bool:
    groups = {linear.role.group for linear in layout.linears.values()}
    has_tower = any(_tower_root(layout, x) for x in layout.other_matrices)
    return has_tower or not groups <= {roles.ATTENTION, roles.MLP}


def _blocks(layout: Layout, stack: Stack) -> str:
    run = stack.prefix.rpartition(".")[2]
    if stack.is_tower:
        root = _tower_root(layout, f"{stack.prefix}.0")
        runs = "|".join(dict.fromkeys(["layers", "blocks", run]))
        return rf"{_ANY_PARENT}{root}\.{_ANY_PARENT}({runs})"
    before = r".*\." if "." in stack.prefix else _ANY_PARENT
    return rf"(?!.*({'|'.join(_USUAL_TOWERS)}|mtp)\.){before}{run}"


def _for_linears(layout: Layout, linears: Iterable[Linear]) -> list[str]:
    """One pattern for each fused group or set of experts, over the layers in which it is meant."""
    layers: dict[tuple[Stack, str], set[int]] = defaultdict(set)
    everywhere: dict[tuple[Stack, str], set[int]] = defaultdict(set)
    for linear in (x for x in linears if not x.expert):
        layers[linear.stack, _path(layout, linear)].add(linear.layer)
    for group in layout.served_groups.values():
        everywhere[group[0].stack, _path(layout, group[0])].add(group[0].layer)
    patterns = []
    for (stack, path), meant in layers.items():
        is_all = meant == everywhere[stack, path]
        numbers = r"\d+" if is_all else f"({'|'.join(map(str, sorted(meant)))})"
        patterns.append(rf"{_blocks(layout, stack)}\.{numbers}\.{path}$")
    return patterns


def _path(layout: Layout, linear: Linear) -> str:
    """With the fused name too: not every vLLM model declares what its matrices are made of."""
    owner, _, leaf = linear.path.rpartition(".")
    if owner.startswith("block_sparse_moe"):  # transformers calls it `mlp`
        return r"(block_sparse_moe|mlp)\." + (
            re.escape(linear.path.partition(".")[2]) if linear.expert is None else "experts.*"
        )
    if linear.expert is not None:
        return re.escape(linear.path.partition(".E.")[0]) + ".*"
    leaves = [x.path.rpartition(".")[2] for x in layout.served_groups[linear.fused_name]]
    # Before 0.11, vLLM called a Qwen tower's `qkv` `qkv_proj`.
    leaves += ["qkv_proj"] if leaf == "qkv" else filter(None, [linear.role.fused])
    return (
        rf"{re.escape(owner)}\.({'|'.join(leaves)})" if len(leaves) > 1 else re.escape(linear.path)
    )


def _for_other(layout: Layout, module: str, chosen: Collection[str]) -> str:
    if module == layout.head:
        return f"{_ANY_PARENT}{module.rpartition('.')[2]}$"
    place = split_block_name(module)
    if layout.is_speculative(module):
        others = (x for x in layout.other_matrices if x not in chosen and not is_table(layout, x))
        if not any(map(layout.is_speculative, others)):
            if is_mtp(module) or place is None:
                return rf"{_ANY_PARENT}mtp.*"
            return rf"{_blocks(layout, layout.decoder)}\.{place.layer}\..*"
    if place and place.prefix == layout.decoder.prefix:
        return rf"{_blocks(layout, layout.decoder)}\.{place.layer}\.{re.escape(place.path)}$"
    if root := _tower_root(layout, module):
        rest = _WRAPPER.sub("", module.partition(f"{root}.")[2], count=1)
        return rf"{_ANY_PARENT}{root}\.{_ANY_PARENT}{re.escape(rest)}$"
    return f"{_ANY_PARENT}{re.escape(_WRAPPER.sub('', module, count=1))}$"
