"""Whether a checkpoint holds the tensors, and the shapes, that its config implies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import TensorSpec
from qconvert.models import roles
from qconvert.models.config_limits import check_limits
from qconvert.models.layout import Layout, Linear, Stack
from qconvert.models.names import Renames, is_mtp, split_block_name, tower_root

# A block has one part of each line. Blocks with the same part hold the same tensors in it.
_ATTENTION_PARTS = ("self_attn", "linear_attn", "attn")
_MLP_PARTS = ("mlp", "block_sparse_moe")
_ROUTED = tuple(f"{part}.{leaf}." for part in _MLP_PARTS for leaf in ("gate", "experts"))
_PARAMETERS = (".weight", ".weight_packed", ".bias", "_bias", ".A_log")
_SHARED_EXPERTS = {
    "n_shared_experts": "shared_experts",
    "shared_expert_intermediate_size": "shared_expert",
}


def missing_tensor(name: str, why: str) -> Finding:
    return rules.finding("tensor-missing", name, f"{name} is missing: {why}")


def wrong_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> Finding:
    message = f"{name} has the shape {list(found)}, where config.json implies {list(expected)}"
    return rules.finding("tensor-shape", name, message)


def check_complete(
    checkpoint: Checkpoint, layout: Layout, renames: Renames | None
) -> Iterator[Finding]:
    """`renames` are the server's for this family, or None if those are not known."""
    config, specs = checkpoint.config, checkpoint.specs
    if absurd := list(check_limits(config)):
        yield from absurd
        return
    for stack in filter(None, (layout.decoder, layout.tower)):
        yield from _missing_in_blocks(specs, stack, layout.experts)
    yield from _check_ends(config, specs, layout, renames)
    yield from _extra_layers(layout)
    head_dim = head_size(layout)
    for linear in layout.linears.values():
        expected = _expected_shape(linear, layout, head_dim)
        if (linear.rows, linear.columns) != expected:
            yield wrong_shape(f"{linear.name}.weight", (linear.rows, linear.columns), expected)


def _check_ends(
    config: Mapping[str, Any],
    specs: Mapping[str, TensorSpec],
    layout: Layout,
    renames: Renames | None,
) -> Iterator[Finding]:
    decoder, name = layout.decoder, f"{layout.embeddings}.weight"
    stated = [x.get("tie_word_embeddings") for x in (config, decoder.settings)]
    is_untied = False in stated and True not in stated
    for module in (layout.embeddings, *([layout.head] if is_untied else [])):
        if module not in layout.other_matrices:
            yield missing_tensor(f"{module}.weight", "the model cannot run without it")
    expected = (decoder.settings.get("vocab_size", 0), decoder.hidden)
    if name in specs and expected[0] and specs[name].shape != expected:
        yield wrong_shape(name, specs[name].shape, expected)
    root = decoder.prefix.removesuffix("layers")
    norms = [name for name in specs if name.endswith("norm.weight") and name.startswith(root)]
    if norms and all(map(split_block_name, norms)):
        yield missing_tensor(
            f"{root}norm.weight", "the layers have norms, but no final one follows"
        )
    is_known = layout.tower is not None and renames is not None
    if config.get("vision_config") and not any("vis" in name for name in layout.other_matrices):
        message = "config.json describes a vision tower, but none of its tensors is stored"
        fix = "run `qconvert repair` with --reference, which restores it"
        yield rules.finding("tensor-missing", "vision_config", message, fix)
    elif renames and not any(map(tower_root, layout.other_matrices)):
        found = next(name for name in layout.other_matrices if "vis" in name)
        message = (
            f"the vision tower's tensors have names such as {found}, which no server looks for"
        )
        yield rules.finding("tensor-unexpected", found, message, "give them the original's names")
    elif is_known and not any("merger" in x or _is_projector(layout, x) for x in specs):
        yield missing_tensor("multi_modal_projector", "no image can reach the decoder")


def _is_projector(layout: Layout, name: str) -> bool:
    return layout.is_visual(name) and not tower_root(name)


def _extra_layers(layout: Layout) -> Iterator[Finding]:
    for module in layout.other_matrices:
        stack = layout.tower if tower_root(module) else layout.decoder
        place = split_block_name(module)
        if not (stack and place and place.prefix == stack.prefix) or is_mtp(module):
            continue
        # Some families store their multi-token-prediction layers after the last block.
        if place.layer >= stack.layers and not stack.settings.get("num_nextn_predict_layers"):
            message = f"{module} is stored, but config.json gives only {stack.layers} layers"
            yield rules.finding("tensor-unexpected", module, message, "correct that number")


def head_size(layout: Layout) -> int:
    """Where the config is silent, the default differs by family, so the tensors decide."""
    decoder = layout.decoder
    if isinstance(decoder.settings.get("head_dim"), int):
        return int(decoder.settings["head_dim"])
    widths = Counter(x.columns for x in layout.linears.values() if x.path == "self_attn.o_proj")
    return (widths.most_common(1)[0][0] if widths else decoder.hidden) // decoder.heads


def _expected_shape(linear: Linear, layout: Layout, head_dim: int) -> tuple[int, int]:
    stack, role = linear.stack, linear.role
    if role.width == "other":  # transformers knows these, so a run checks them
        return linear.rows, linear.columns
    if role.width == "mlp":
        size = linear.split_size
        if linear.width_key:
            width, count = layout.widths[linear.width_key], role.parts
            if linear.path.startswith("mlp.shared_experts."):  # several of them, side by side
                stated = stack.settings.get("n_shared_experts")
                count = stated if type(stated) is int else max(1, size // width)
            size = width * count
    else:
        heads = {"queries": stack.heads, "keys": stack.kv_heads}.get(role.width)
        size = heads or stack.heads + 2 * stack.kv_heads
        size *= stack.hidden // stack.heads if stack.is_tower else head_dim
        if linear.path == "self_attn.q_proj" and "linear_num_key_heads" in stack.settings:
            size *= 2 if linear.rows == 2 * size else 1  # the hybrids' queries carry a gate
    return (size, stack.hidden) if role.split == "rows" else (stack.hidden, size)


def _missing_in_blocks(
    specs: Mapping[str, TensorSpec], stack: Stack, experts: int
) -> Iterator[Finding]:
    """Each block needs the weights and biases that any other with the same parts has."""
    held: dict[int, set[str]] = defaultdict(set)
    start = len(stack.prefix) + 1
    for name in specs:
        if name.startswith(stack.prefix) and name.endswith(_PARAMETERS):
            number, _, path = name[start:].removesuffix("_packed").partition(".")
            if number.isdecimal() and len(number) < 7 and int(number) < stack.layers:
                held[int(number)].add(path)
    parts = {layer: _by_part(held[layer]) for layer in range(stack.layers)}
    wanted: dict[str, set[str]] = defaultdict(set)
    for found in parts.values():
        for part, paths in found.items():
            wanted[part] |= paths
    for part, paths in wanted.items():
        wanted[part] = _completed(paths, stack, experts)
    for layer, found in parts.items():
        needed = {"block", *found}
        for line in (_ATTENTION_PARTS, (*_MLP_PARTS, "routed")):
            if needed.isdisjoint(line) and not stack.is_tower:
                part = next((part for part in line if part in wanted), line[0])
                wanted.setdefault(part, {f"{part}.{'o' if 'attn' in part else 'down'}_proj.weight"})
                needed.add(part)
        if stack.is_tower:
            needed = set(wanted)
        for path in sorted(set().union(*(wanted[part] for part in needed)) - held[layer]):
            yield missing_tensor(f"{stack.prefix}.{layer}.{path}", "every such layer needs one")


def _by_part(paths: set[str]) -> dict[str, set[str]]:
    is_routed = any(path.startswith(_ROUTED) for path in paths)
    parts = defaultdict(set)
    for path in paths:
        part = path.partition(".")[0]
        if part in _MLP_PARTS and is_routed:
            part = "routed"
        parts[part if part in (*_ATTENTION_PARTS, *_MLP_PARTS, "routed") else "block"].add(path)
    return parts


def _completed(paths: set[str], stack: Stack, experts: int) -> set[str]:
    """With what no block may lack, even if all do: every expert, and each linear's partners."""
    generic = {roles.split_expert(path)[0] for path in paths}
    for path in list(generic):
        owner, _, leaf = path.removesuffix(".weight").rpartition(".")
        if f"{owner}.{leaf}" in stack.roles:
            generic |= {f"{owner}.{partner}.weight" for partner in _partners(leaf, stack)}
    if "mlp.gate.weight" in paths and not any(".experts.E." in path for path in generic):
        generic.add("mlp.experts.E.down_proj.weight")
    generic |= set(_promised(generic, stack.settings))
    numbered = {path for path in generic if ".experts.E." in path}
    each = {path.replace(".E.", f".{number}.") for path in numbered for number in range(experts)}
    return generic - numbered | each


def _promised(paths: set[str], settings: Mapping[str, Any]) -> Iterator[str]:
    """What the config, or another tensor of the same part, implies."""
    owners = {path.partition(".experts.E.")[0] for path in paths if ".experts.E." in path}
    for owner in owners:
        if not any(path.startswith(f"{owner}.router.") for path in paths):
            yield f"{owner}.gate.weight"
    if "mlp" in owners:
        if settings.get("topk_method") == "noaux_tc" or settings.get("model_type") == "glm4_moe":
            yield "mlp.gate.e_score_correction_bias"
        for key, shared in _SHARED_EXPERTS.items():
            if settings.get(key) and not any(path.startswith("mlp.shared_") for path in paths):
                yield f"mlp.{shared}.down_proj.weight"
    if "linear_attn.out_proj.weight" in paths and "linear_num_key_heads" in settings:
        yield from (f"linear_attn.{name}" for name in ("A_log", "dt_bias"))
    if "self_attn.kv_a_proj_with_mqa.weight" in paths:
        yield from ("self_attn.kv_b_proj.weight", "self_attn.o_proj.weight")


def _partners(leaf: str, stack: Stack) -> tuple[str, ...]:
    output = "out_proj" if stack.is_tower else "o_proj"
    if leaf in ("q_proj", "k_proj", "v_proj") and stack.roles is not roles.MLA_DECODER:
        return "q_proj", "k_proj", "v_proj", output
    if leaf in roles.MIXTRAL_GATED:
        return roles.MIXTRAL_GATED
    mlp = {"gate_proj": roles.GATED, "up_proj": ("down_proj",), "gate_up_proj": ("down_proj",)}
    return {"qkv_proj": (output,), **mlp}.get(leaf, ())
