"""SpinQuant and QuIP: the `transform_config` that a recipe stands for, and the tensors it adds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qconvert.checkpoint.json_files import Malformed, strings, typed
from qconvert.checkpoint.quantization.declared import InvalidConfig
from qconvert.checkpoint.quantization.dialects import parse
from qconvert.checkpoint.quantization.transform_tensors import Use
from qconvert.checkpoint.quantization.transforms import (
    KEY,
    KINDS,
    SYLVESTER,
    Transform,
    parse_transforms,
    with_transforms,
)
from qconvert.errors import failing_as
from qconvert.formats.schemes import TensorSpec
from qconvert.models.layout import Layout
from qconvert.planning.llmcompressor_recipe.recipe import (
    ROTATORS,
    SPINQUANT,
    LlmcompressorRecipe,
    Step,
    is_named,
    names_of,
    refusal,
)
from qconvert.servers.transforms import find_uses
from qconvert.servers.vllm.modules import is_table

_TIED = "tie_word_embeddings"
# SpinQuant folds these norms into the layers that read them, and rotates the stream between.
_READERS = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "input_layernorm"),
    **dict.fromkeys(["up_proj", "gate_proj"], "post_attention_layernorm"),
}
_WRITERS = ("o_proj", "down_proj")
_KNOWN_NORMS = (*_READERS.values(), "model.norm", "q_norm", "k_norm")  # the last two need no fold


def rotations_of(step: Step) -> list[str]:
    if step.modifier == SPINQUANT:
        return [x.upper() for x in strings(step.arguments, "rotations", ["R1", "R2"])]
    return [x.lower() for x in strings(step.arguments, "rotations", ["v"])]


def transform_config(step: Step, layout: Layout) -> dict[str, Any]:
    """llmcompressor is given this too, so the config says what was done."""
    given = step.arguments
    for key in filter(given.get, ("randomize", "learnable")):
        raise Malformed(f"{key} is set, which llmcompressor does not implement")
    if saved := typed(given, KEY, dict, {}):
        return {**saved, "config_groups": typed(saved, "config_groups", dict)}
    is_spin = step.modifier == SPINQUANT
    entries = _spinquant() if is_spin else _quip(given)
    head_size = next((x.key_size for x in layout.attention.values()), None)
    shared = {
        "type": typed(given, "transform_type", str, SYLVESTER if is_spin else "random-hadamard"),
        "precision": typed(given, "precision", str, "torch.float64"),
    }
    if shared["type"] not in KINDS:
        raise Malformed(f"transform_type is {shared['type']:.60}, and none of {', '.join(KINDS)}")
    if odd := set(names := rotations_of(step)) - entries.keys():
        raise Malformed(f"rotations has {min(odd):.60}, which is none of {', '.join(entries)}")
    block = given.get("transform_block_size")
    if block is not None and typed(given, "transform_block_size", int) < 1:
        raise Malformed(f"transform_block_size cannot be {block}")
    groups = {
        x: shared | {"head_dim": head_size if x in ("R2", "R3") else block, "apply": entries[x]}
        for x in entries
        if x in names
    }
    return {"config_groups": groups}


def _spinquant() -> dict[str, list[dict[str, Any]]]:
    def at(location: str, *leaves: str) -> dict[str, Any]:
        targets = [x if x == "lm_head" else f"re:.*{x}$" for x in leaves]
        return {"targets": targets, "location": location, "inverse": location == "weight_input"}

    writers = at("weight_output", "embed_tokens", *_WRITERS)
    return {
        "R1": [writers, at("weight_input", *_READERS, "lm_head")],
        "R2": [at("weight_output", "v_proj"), at("weight_input", "o_proj")],
        "R3": [at("q_attn", "self_attn"), at("k_cache", "self_attn")],
        "R4": [at("input", "down_proj"), at("weight_input", "down_proj")],
    }


def _quip(given: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    def listed(key: str, default: str) -> list[str]:
        return [given[key]] if isinstance(given.get(key), str) else strings(given, key, [default])

    where = {"targets": listed("targets", "Linear"), "ignore": listed("ignore", "lm_head")}

    def pair(first: str, undoing: str) -> list[dict[str, Any]]:
        return [where | {"location": x, "inverse": x == undoing} for x in (first, undoing)]

    return {"v": pair("input", "weight_input"), "u": pair("weight_output", "output")}


def rotated_config(
    config: Mapping[str, Any], recipe: LlmcompressorRecipe, layout: Layout
) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    rotated = dict(config)
    for step in (x for x in recipe.steps if x.modifier in ROTATORS):
        with failing_as(f"{recipe.path}: {step.modifier}", "correct it", Malformed, InvalidConfig):
            own = transform_config(step, layout)
            for why, fix in _faults(step, parse_transforms({KEY: own}), layout):
                raise refusal(recipe.path, why, fix)
        if twice := groups.keys() & own["config_groups"].keys():
            why = f"{step.modifier}.rotations has {min(twice)}, as an earlier modifier does"
            raise refusal(recipe.path, why, "keep one")
        groups |= own["config_groups"]
        if step.modifier == SPINQUANT:  # the head takes the last norm's weight
            rotated[_TIED] = False
    described = with_transforms(config["quantization_config"], {"config_groups": groups})
    return rotated | {"quantization_config": described}


def added_tensors(
    config: Mapping[str, Any], layout: Layout, outputs: Mapping[str, TensorSpec]
) -> dict[str, TensorSpec]:
    """An untied head, and one matrix for all the layers that share it. That holds only 1 and -1."""
    added: dict[str, TensorSpec] = {}
    if layout.head and config.get(_TIED) is False and f"{layout.head}.weight" not in outputs:
        added[f"{layout.head}.weight"] = outputs[layout.embedding_tensor]
    firsts: dict[tuple[str, int], Use] = {}
    for use in find_uses(layout, parse(config), None):
        firsts.setdefault((use.transform.group, use.size), use)
    return added | {x.own_name: TensorSpec("BF16", (x.size, x.size)) for x in firsts.values()}


def _faults(
    step: Step, transforms: Sequence[Transform], layout: Layout
) -> Iterator[tuple[str, str]]:
    """Why llmcompressor would stop, or change what the model computes; and what to do."""
    if step.modifier == SPINQUANT and (odd := next(_unlike_llama(layout), None)):
        yield f"{SPINQUANT} suits only blocks like Llama's, and {odd}", "remove it"
    is_saved = bool(step.arguments.get(KEY))

    def key(setting: str) -> str:
        return f"{step.modifier}.{KEY if is_saved else setting}"

    for transform in transforms:
        ends = {layout.head: "Linear", layout.embeddings: "Embedding"}
        for module in (x for x in ends if x and transform.is_online):
            if _reaches(transform, layout, module, ends[module]):
                why = f"{key('ignore')} lacks {module}, around which no server runs a transform"
                yield why, "add it"
        for module in filter(layout.is_speculative, layout.other_matrices):
            if not is_table(layout, module) and _reaches(transform, layout, module):
                why = f"{key('ignore')} lacks {module}, which llmcompressor never loads"
                yield why, "add the MTP layers to it"
        for linear in (x for group in layout.served_groups.values() for x in group):
            if not _reaches(transform, layout, linear.name):
                continue
            width = linear.columns if transform.location.endswith("input") else linear.rows
            if width % (size := transform.block or width):
                why = f"{size} does not divide the {width} channels of {linear.name}"
                yield f"{key('transform_block_size')}: {why}", f"make it {width & -width}"
            if transform.kind == SYLVESTER and size.bit_count() > 1:
                why = f"hadamard takes only powers of two, and {linear.name} needs {size}"
                yield f"{key('transform_type')}: {why}", "make it random-hadamard"


def _reaches(transform: Transform, layout: Layout, module: str, kind: str = "Linear") -> bool:
    names = names_of(layout, module)
    return is_named(transform.targets, names, kind) and not is_named(transform.ignore, names, kind)


def _unlike_llama(layout: Layout) -> Iterator[str]:
    if layout.head != "lm_head" or not layout.embeddings.endswith("embed_tokens"):
        yield "this model has no lm_head or no embed_tokens"
    for linear in (x for group in layout.served_groups.values() for x in group):
        leaf = linear.name.rpartition(".")[2]
        if linear.expert is not None or linear.stack.is_tower or leaf not in (*_READERS, *_WRITERS):
            yield f"this model has {linear.name}"
        elif leaf in _READERS and not (layout.norm_before(linear) or "").endswith(_READERS[leaf]):
            yield f"{linear.name} does not read {_READERS[leaf]}"
        elif leaf in _READERS and f"{layout.norm_before(linear)}.bias" in layout.stored:
            yield f"{layout.norm_before(linear)} has a bias"
    for name, shape in layout.blueprint.tensors.items():
        is_scaling = shape == (layout.decoder.hidden,) and name.endswith(".weight")
        if is_scaling and not name.removesuffix(".weight").endswith(_KNOWN_NORMS):
            yield f"it does not fold {name}"
    if odd := next(filter(layout.is_speculative, layout.other_matrices), None):
        yield f"it never loads {odd}"
