"""Draft models for speculative decoding, which run only on another model's hidden states.

transformers builds none of them, and many configs name the class of the model that they draft for.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from qconvert.checkpoint.header import natural_order
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.read import Checkpoint
from qconvert.models.blueprint import Blocks, Blueprint, Modules, Renaming, UnsupportedLayout
from qconvert.models.guess import count_of, guess_kind, lacking_tensors
from qconvert.models.names import is_mtp, split_block_name
from qconvert.models.read import matrices
from qconvert.models.sections import text_section

AS_IT_IS = "serve it as it is, beside the quantized model that it drafts for"
_TITLES = {"eagle": "EAGLE", "eagle3": "EAGLE-3", "dflash": "DFlash"}
_BY_NAME = re.compile(r"medusa|speculator|mtp$|mtpmodel|nextn|draftmodel|dspark|_assistant$", re.I)
_USUAL_TOKENS = 3
_ONLY_LAYER = re.compile(r"^midlayer\.")


@lru_cache(8)
def draft_method(checkpoint: Checkpoint) -> str | None:
    """As speculative decoding is configured, or `other`. None for a model that stands alone."""
    config, specs = checkpoint.config, checkpoint.stored.specs
    if isinstance(stated := config.get("speculators_model_type"), str):
        return stated
    classes = config.get("architectures")
    names = [*map(str, classes if isinstance(classes, list) else ()), str(config.get("model_type"))]
    if "dflash_config" in config or any(x.startswith("DFlash") for x in names):
        return "dflash"
    # It joins the target's hidden states, or those and the embeddings, into one.
    fc = matrices({k: x for k, x in specs.items() if k.startswith(("fc.", "model.fc."))})
    joins = any(x[0] == count_of(text_section(config), "hidden_size") < x[1] for x in fc.values())
    if joins or any(map(_ONLY_LAYER.match, specs)):
        if any(re.search(r"^midlayer\.|layers\.0\.hidden_norm\.", x) for x in specs):
            return "eagle3"
        return "other" if any(map(_BY_NAME.search, names)) else "eagle"
    is_first = (x.layer == 0 and not is_mtp(x.prefix) for x in map(split_block_name, specs) if x)
    has_only_mtp = any(is_mtp(x) or ".eh_proj." in x for x in specs) and not any(is_first)
    is_named = any(map(_BY_NAME.search, names)) or "medusa_num_heads" in config
    return "other" if is_named or has_only_mtp else None


def draft_blueprint(checkpoint: Checkpoint, method: str) -> Blueprint:
    """A few decoder layers and `fc`. Raises UnsupportedLayout for a draft of any other form."""
    settings = text_section(checkpoint.config)
    shapes = {_ONLY_LAYER.sub("layers.0.", k): x for k, x in matrices(checkpoint.specs).items()}
    hidden, layers = count_of(settings, "hidden_size"), count_of(settings, "num_hidden_layers")
    blocks: list[dict[str, tuple[int, ...]]] = [{} for _ in range(layers)]
    for name in sorted(shapes, key=natural_order):
        if (place := split_block_name(name)) and place.prefix == "layers" and place.layer < layers:
            blocks[place.layer][place.path] = shapes[name]
    if method not in _TITLES or not hidden or not any(blocks):
        kinds = ", ".join(_TITLES.values())
        raise UnsupportedLayout(f"it is a draft model, and not a plain one of {kinds}; {AS_IT_IS}")
    stored = {
        _ONLY_LAYER.sub("layers.0.", name.removesuffix("_packed")): spec.shape
        for name, spec in checkpoint.specs.items()
    }
    tensors = stored | {f"{k}.weight": x for k, x in shapes.items() if f"{k}.weight" in stored}
    tensors |= lacking_tensors(tensors, "layers", layers, settings)
    if "fc.weight" not in tensors and "use_aux_hidden_state" not in str(checkpoint.config):
        tensors["fc.weight"] = hidden, hidden
    tokens = count_of(checkpoint.config, "draft_vocab_size")
    if 0 < tokens < count_of(settings, "vocab_size"):  # so the target's head cannot serve
        tensors |= {"lm_head.weight": (tokens, hidden), "d2t": (tokens,)}
    if not settings.get("kv_lora_rank"):
        tensors |= dict(_usual_layers(settings, method, tensors))
    return Blueprint(
        architecture=_class_of(checkpoint.config, method),
        tensors=tensors,
        stacks=[Blocks("layers", "text", hidden, list(range(layers)), settings)],
        kinds=[guess_kind(block, hidden, settings) for block in blocks],
        modules=Modules("embed_tokens", "lm_head"),
        renamings=[Renaming(f"(?P<g0>{_ONLY_LAYER.pattern})", ["layers.0."], [""], [])],
        why_guessed=f"it is a draft ({_TITLES[method]}), which needs its target's hidden states",
        remedy="take the default options",
        draft=method,
    )


def _usual_layers(
    settings: Mapping[str, Any], method: str, stored: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Llama's. The first layer of EAGLE-3 reads the embeddings beside the hidden states."""
    hidden, heads = settings["hidden_size"], count_of(settings, "num_attention_heads") or 1
    size = count_of(settings, "head_dim") or hidden // heads
    queries, keys = heads * size, (count_of(settings, "num_key_value_heads") or heads) * size
    width = count_of(settings, "intermediate_size")
    for layer in range(settings["num_hidden_layers"]):
        inputs = hidden * (2 if method == "eagle3" and layer == 0 else 1)
        attention = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs)}
        mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        for owner, parts in (("self_attn", attention | {"o": (hidden, queries)}), ("mlp", mlp)):
            names = {f"layers.{layer}.{owner}.{k}_proj.weight": x for k, x in parts.items()}
            if len(stored.keys() & names) > 1:  # or else its matrices are stored fused
                yield from names.items()


def _class_of(config: Mapping[str, Any], method: str) -> str:
    """vLLM puts the method before the name of the target's class."""
    if "speculators_model_type" in config:
        family = str(text_section(config).get("model_type", "llama")).capitalize()
        given = "DFlashDraftModel" if method == "dflash" else f"{family}ForCausalLM"
    else:
        given = next(iter(config.get("architectures") or ()), "LlamaForCausalLM")
    mark = "DFlash" if method == "dflash" else method.capitalize()
    return given if given.startswith(mark) or given.endswith(mark) else mark + given


def drafted_model(config: Mapping[str, Any]) -> str:
    """The draft's target, for a command. Only the format of the speculators library names it."""
    verifier = loosely(loosely(config, "speculators_config", dict), "verifier", dict)
    target: str = loosely(verifier, "name_or_path", str)
    return target if re.match(r"[\w/]", target) else "TARGET_MODEL"


def drafted_tokens(config: Mapping[str, Any], method: str) -> int:
    """How many it proposes at each step."""
    listed = loosely(loosely(config, "speculators_config", dict), "proposal_methods", list)
    block = loosely(config, "block_size", int)
    usual = block - 1 if method == "dflash" and block > 1 else _USUAL_TOKENS
    first = next((x for x in listed if isinstance(x, dict)), {})
    return int(loosely(first, "speculative_tokens", int) or usual)
