"""A blueprint from stored names and shapes alone, for a model that cannot be built.

It is enough to round the weights. Nothing in it is proved, so it allows no padding and no run.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from qconvert.checkpoint.header import natural_order
from qconvert.checkpoint.read import Checkpoint
from qconvert.models import roles
from qconvert.models.blueprint import (
    Attention,
    BlockKind,
    Blocks,
    Blueprint,
    Experts,
    Modules,
    UnsupportedLayout,
)
from qconvert.models.config_limits import EXPERT_COUNTS
from qconvert.models.names import is_mtp, is_within, split_block_name, split_expert
from qconvert.models.read import matrices
from qconvert.models.roles import Role, Width
from qconvert.models.sections import text_section

_MOST_LAYERS = 1024
_NARROW = 128
_TOWER = re.compile(r"vis(ion|ual)|audio|speech|image|project(or|ion)|connector|vit\b|resampler")
_LEARNT = re.compile(r"(\.weight|bias|A_log)$")
_OUTPUT = re.compile(r"down|out|dense$|2$|^(o|c|wo)(_proj)?$|^proj$|to_h$")
_OF_ATTENTION: dict[Width, str] = {"queries": "w?q(uery|_proj)?", "keys": "w?[kv](ey|alue|_proj)?"}

Shapes = Mapping[str, tuple[int, ...]]


@lru_cache(4)
def guess_blueprint(checkpoint: Checkpoint, why: str, remedy: str) -> Blueprint:
    shapes = {k: x for k, x in matrices(checkpoint.specs).items() if not is_mtp(k)}
    runs: Counter[str] = Counter()
    for name, shape in shapes.items():
        if (place := split_block_name(name)) and not _TOWER.search(place.prefix):
            runs[place.prefix] += shape[0] * shape[1]
    if decoders := {k: x for k, x in runs.items() if "encoder" not in k}:
        runs = Counter(decoders)
    outside = {k: x for k, x in shapes.items() if not (split_block_name(k) or _TOWER.search(k))}
    if not runs or not outside:
        raise UnsupportedLayout(f"{why} ({remedy}), and its names show no blocks or no embeddings")
    if 2 * max(runs.values()) <= runs.total():
        raise UnsupportedLayout(f"{why} ({remedy}), and its blocks lie under {', '.join(runs)}")
    prefix, settings = max(runs, key=runs.__getitem__), text_section(checkpoint.config)
    # The table lies beside the blocks, and a head further out.
    near = [x for x in outside if is_within(x, prefix.rpartition(".")[0])] or list(outside)
    embeddings = max(near, key=lambda x: (outside[x][0], "embed" in x))
    heads = (x for x in outside if x != embeddings and outside[x] == outside[embeddings])
    hidden = outside[embeddings][-1]
    blocks: dict[int, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name in sorted(shapes, key=natural_order):
        if (place := split_block_name(name)) and place.prefix == prefix:
            blocks[place.layer][split_expert(place.path)[0]] = shapes[name]
    layers = count_of(settings, "num_hidden_layers") or max(blocks) + 1
    if layers > _MOST_LAYERS:
        raise UnsupportedLayout(f"it has {layers} layers, and the limit is {_MOST_LAYERS}")
    kinds = [guess_kind(blocks[layer], hidden, settings) for layer in range(layers)]
    tensors = {
        name: shapes.get(name.removesuffix(".weight"), spec.shape)
        for stored, spec in checkpoint.specs.items()
        if not is_mtp(name := stored.removesuffix("_packed"))
        if not (place := split_block_name(name)) or place.prefix != prefix or place.layer < layers
    }
    tensors |= lacking_tensors(tensors, prefix, layers, settings)
    head = next(heads, "lm_head")
    is_untied = checkpoint.config.get("tie_word_embeddings") is False
    if (
        is_untied
        and "CausalLM" in str(checkpoint.config.get("architectures"))
        and len(outside) == 1
    ):
        tensors[f"{head}.weight"] = outside[embeddings]
    towers = (re.match(rf".*?({_TOWER.pattern})\w*", name) for name in tensors)
    return Blueprint(
        architecture=str(next(iter(checkpoint.config.get("architectures") or ()), "its class")),
        tensors=tensors,
        stacks=[Blocks(prefix, "text", hidden, list(range(layers)), settings)],
        kinds=kinds,
        modules=Modules(embeddings, head),
        multimodal=sorted({x[0] for x in towers if x and not x[0].startswith(prefix)}),
        why_guessed=why,
        remedy=remedy,
        takes_audio=any("audio" in name or "speech" in name for name in tensors),
    )


def lacking_tensors(
    tensors: Shapes, prefix: str, layers: int, settings: Mapping[str, Any]
) -> dict[str, tuple[int, ...]]:
    """What a block lacks that has only part of another's tensors, and is like no other.

    A kind of layer that does without some, such as one that shares its keys, comes more than once.
    """
    held: list[dict[str, tuple[int, ...]]] = [{} for _ in range(layers)]
    numbers = [0] * layers
    for name, shape in tensors.items():
        if (place := split_block_name(name)) and place.prefix == prefix and _LEARNT.search(name):
            path, expert = split_expert(place.path)
            held[place.layer][path] = shape
            numbers[place.layer] = max(numbers[place.layer], 0 if expert is None else expert + 1)
    kinds = Counter(map(frozenset, held))
    stated = max(count_of(settings, key) for key in EXPERT_COUNTS)
    wanted: dict[str, tuple[int, ...]] = {}
    for layer, own in enumerate(held):
        larger = (x for x in held if own.keys() < x.keys() and kinds[frozenset(own)] == 1)
        whole = min(larger, key=len, default=own)
        lost = [x for x in whole if x not in own]
        # A layer may do without a whole part, and the first without a norm.
        is_part = len({x.rpartition(".")[0] for x in lost}) > 1
        is_usual = own and (is_part or (layer == 0 and all(len(whole[x]) == 1 for x in lost)))
        for path, shape in (own if is_usual else whole).items():
            count = (stated or numbers[layer] or 1) if "experts.E." in path else 1
            paths = (path.replace("experts.E.", f"experts.{x}.") for x in range(count))
            wanted |= {f"{prefix}.{layer}.{x}": shape for x in paths}
    scaled = (x.removesuffix("_scale") for x in tensors if x.endswith(".weight_scale"))
    return {k: x for k, x in (dict.fromkeys(scaled, ()) | wanted).items() if k not in tensors}


def count_of(settings: Mapping[str, Any], key: str) -> int:
    value = settings.get(key)
    return value if type(value) is int and value > 0 else 0


def guess_kind(shapes: Shapes, hidden: int, settings: Mapping[str, Any]) -> BlockKind:
    kind, owners = BlockKind(), defaultdict[str, dict[str, tuple[int, ...]]](dict)
    for path, shape in shapes.items():
        owner, _, leaf = path.rpartition(".")
        if len(shape) == 2:
            owners[owner][leaf] = shape
        elif leaf == "gate_up_proj" and (form := _stacked(shapes, owner, hidden)):
            kind.experts[owner] = form
            parts = (form.width, hidden), (form.width, hidden), (hidden, form.width)
            owners[f"{owner}.E"] = dict(zip(roles.GATED, parts, strict=True))
    kind.unknown.extend(k for k, x in shapes.items() if len(x) > 2 and "experts" in k)
    for owner, members in owners.items():
        found = _roles(owner, members, hidden, settings)
        kind.roles.update({f"{owner}.{leaf}".lstrip("."): role for leaf, role in found.items()})
        kind.unknown.extend(f"{owner}.{leaf}".lstrip(".") for leaf in members if leaf not in found)
        if role := next((x for x in found.values() if x.group == roles.ATTENTION), None):
            size = count_of(settings, "head_dim") or hidden // role.heads
            latent = count_of(settings, "kv_lora_rank") + count_of(settings, "qk_rope_head_dim")
            sizes = role.heads, role.kv_heads, size, size, latent
            kind.attention[owner] = Attention(*sizes, is_observable=False)
    return kind


def _stacked(shapes: Shapes, owner: str, hidden: int) -> Experts | None:
    """With biases, as in gpt-oss, gate and up may be interleaved, which no shape shows."""
    number, *matrix = shapes.get(f"{owner}.down_proj", (0,))
    if len(matrix) != 2 or hidden not in matrix or f"{owner}.gate_up_proj_bias" in shapes:
        return None
    return Experts(number, hidden, matrix[0] * matrix[1] // hidden)


def _roles(
    owner: str, members: Shapes, hidden: int, settings: Mapping[str, Any]
) -> dict[str, Role]:
    """Of the matrices in one module."""
    if "router" in owner:
        return dict.fromkeys(members, Role(roles.GATES, "none"))
    outputs = [x for x, shape in members.items() if shape[0] == hidden and _OUTPUT.search(x)]
    is_turned = (_OUTPUT.search(x) and shape[1] == hidden for x, shape in members.items())
    if len(members) > 1 and not outputs and any(is_turned):
        return {}  # they are stored as [in, out]
    if not outputs or len(members) < 2:  # such as a router, which has a row for each expert

        def steers(leaf: str) -> bool:
            is_named = re.search(r"(gate|router)\b", f"{owner}.{leaf}")
            return min(members[leaf]) < min(_NARROW, hidden) or bool(is_named and len(members) < 3)

        group = roles.EXPERTS if owner.endswith(".E") else roles.PROJECTIONS
        plain = Role(group, "none", sublayer=owner, source=owner)
        return {
            leaf: Role(roles.GATES, "none") if steers(leaf) and group != roles.EXPERTS else plain
            for leaf, shape in members.items()
            if hidden in shape or steers(leaf)
        }
    output, width = outputs[-1], members[outputs[-1]][1]
    readers = {x: shape for x, shape in members.items() if x != output}
    role = Role(roles.LINEAR_ATTENTION, "rows", sublayer=owner, source=owner)
    fits = all(shape in ((width, hidden), (2 * width, hidden)) for shape in readers.values())
    if fits and len(readers) <= 2 and "att" not in owner:
        group = roles.EXPERTS if owner.endswith(".E") else roles.MLP
        role = role._replace(group=group, width="mlp")
        found = {x: role._replace(parts=shape[0] // width) for x, shape in readers.items()}
        return found | {output: role._replace(split="columns", source=output)}
    if "att" in owner and "linear" not in owner:
        heads = count_of(settings, "num_attention_heads") or 1
        kv_heads = count_of(settings, "num_key_value_heads") or heads
        role = role._replace(group=roles.ATTENTION, heads=heads, kv_heads=kv_heads)
    found = {}
    for leaf, (rows, columns) in readers.items():
        kind = next((k for k, x in _OF_ATTENTION.items() if re.fullmatch(x, leaf)), None)
        is_gate = not kind and 8 * rows <= width and rows < _NARROW
        found[leaf] = role._replace(
            group=roles.GATES if is_gate else role.group,
            width=kind if kind and role.heads else "other",
            source=f"{owner} {columns}",
        )
    return found | {output: role._replace(split="columns", source=output)}
