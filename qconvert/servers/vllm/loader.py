"""A checkpoint's layout as vLLM loads it."""

from collections import defaultdict
from functools import lru_cache, partial

from qconvert.checkpoint.read import Checkpoint
from qconvert.models import roles
from qconvert.models.experts import split_stacks
from qconvert.models.layout import Layout
from qconvert.models.lookup import naming_of
from qconvert.models.names import Naming
from qconvert.models.read import lay_out
from qconvert.models.roles import Role
from qconvert.models.sections import architectures_in
from qconvert.models.tasks import for_its_task
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.servers.vllm.architectures.table import Architecture, architecture_named
from qconvert.servers.vllm.drafts import draft_architecture
from qconvert.servers.vllm.stored_forms import found_arrangement

_GATE_AND_UP = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}  # of an expert


@lru_cache(4)  # a run builds several models of one checkpoint
def read_layout(checkpoint: Checkpoint) -> Layout:
    """Of a view whose experts are split. Raises UnsupportedLayout."""
    blueprint = for_its_task(checkpoint, naming_of(checkpoint).blueprint, is_pooling(checkpoint))
    naming = Naming(blueprint, checkpoint.specs)
    served = partial(_served_roles, _architecture(checkpoint, naming), naming)
    return lay_out(checkpoint, naming, served)


def split_experts(checkpoint: Checkpoint, in_fp8: bool = False) -> Checkpoint:
    """A view in which each expert, and each Conv1D, has an ordinary linear layer's tensors.

    Raises UnsupportedLayout. `in_fp8` is for a second call, on such a view.
    """
    naming = naming_of(checkpoint)
    if not in_fp8:
        architecture = _architecture(checkpoint, naming)
        checkpoint = found_arrangement(checkpoint, architecture, naming).view(checkpoint)
    return split_stacks(checkpoint, naming, roles.GATED, in_fp8)


def _architecture(checkpoint: Checkpoint, naming: Naming) -> Architecture:
    if naming.blueprint.draft:
        return draft_architecture(naming.blueprint)
    return architecture_named(architectures_in(checkpoint.config, naming.blueprint.architecture))


def _served_roles(
    architecture: Architecture, naming: Naming, found: dict[str, Role]
) -> dict[str, Role]:
    served, matrices = dict(found), defaultdict(list)
    for name, role in found.items():
        owner, _, leaf = name.rpartition(".")
        if role.group == roles.EXPERTS:
            if leaf in _GATE_AND_UP:
                matrices[owner, "gate_up_proj", ""].append((_GATE_AND_UP[leaf], name))
            continue
        module = architecture.module(name, naming.neutral(name))
        if module.is_transposed != role.is_transposed:  # vLLM leaves such a Conv1D as it is
            del served[name]
        elif role.is_transposed:
            served[name] = role._replace(width_key=None)
        elif module.fused:  # where that is only inferred, the parts must also share their input
            source = "" if module.is_seen else role.source
            matrices[owner, module.fused, source].append((module.position, name))
        if (
            name in served
            and module.is_whole
            and role.width == "other"
            and role.group != roles.GATES
        ):
            served[name] = role._replace(split="none")
    for (_, fused, _), parts in (x for x in matrices.items() if len(x[1]) > 1):
        groups = (found[name].group for _, name in parts)
        main = next((group for group in groups if group != roles.GATES), roles.GATES)
        for position, (_, name) in enumerate(sorted(parts)):
            # A gate shares the scheme of the matrix that holds it.
            group = main if found[name].group == roles.GATES else found[name].group
            served[name] = served[name]._replace(group=group, fused=fused, position=position)
    return served
