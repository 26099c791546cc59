"""Edits to names, shapes, settings and files. Each stops a server or changes what it computes.

Each draws its own place, and returns a description; or None if it does not apply.
"""

from random import Random
from typing import Any

import torch

from . import edits
from .damaged import Copy
from .edits import CONFIG, SCHEME
from .families import blocks_of
from .files import INDEX, read_json, read_tensors
from .in_numbers import Edit, any_matrix, vectors_in
from .stored import quantized_modules

TOKENIZER, GENERATION = "tokenizer.json", "generation_config.json"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 1\n" % (b"0" * 64)
_SETTINGS: dict[str, list[Any]] = {
    "hidden_act": ["relu", "tanh"],
    "activation_function": ["relu", "silu"],
    "rope_theta": [1e3, 1e7],
    "rotary_emb_base": [1e3, 1e6],
    "rotary_pct": [0.5, 1.0],
    "rms_norm_eps": [1e-2, 1.0],
    "layer_norm_eps": [1e-2, 1.0],
    "layer_norm_epsilon": [1e-2, 1.0],
    "use_parallel_residual": [False],
    "n_head": [1],
    "num_attention_heads": [1],
    "num_hidden_layers": [1],
    "n_layer": [1],
}


def _needed(copy: Copy, rng: Random) -> str:
    """A tensor that a server loads."""
    matrix = any_matrix(copy, rng)
    ends = "weight_global_scale", "input_global_scale", "input_scale", "weight_zero_point"
    own = [matrix.codes, matrix.scale, *filter(None, map(matrix.name, ends))]
    in_cache = sorted(x for x in copy.tensors if x.endswith((".k_scale", ".v_scale")))
    return rng.choice(rng.choice([own, own, own, vectors_in(copy), in_cache or own]))


def tensor_missing(copy: Copy, rng: Random) -> str:
    name = _needed(copy, rng)
    tensor = copy.tensors.pop(name)
    if rng.random() < 0.6:
        return "dropped"
    copy.tensors[f"{name}s"] = tensor
    return "misnamed"


def tensor_malformed(copy: Copy, rng: Random) -> str | None:
    x = copy.tensors[name := _needed(copy, rng)]
    if x.numel() < 2:
        return None
    ways = {"a row short": x[:-1], "half of it": x[: len(x) // 2]}
    if x.ndim == 2 and x.shape[0] != x.shape[1] and min(x.shape) > 1:
        ways["shaped as its transpose"] = x.T
    if x.dtype == torch.float8_e4m3fn:
        ways["stored as bytes"] = x.view(torch.uint8)
    copy.tensors[name] = ways[how := rng.choice(list(ways))]
    return how


def left_in_16_bits(copy: Copy, rng: Random) -> str:
    module = any_matrix(copy, rng).module
    edits.drop(f"{module}.[wi]*")(copy)
    copy.tensors[f"{module}.weight"] = read_tensors(copy.reference)[f"{module}.weight"].half()
    return "the config unchanged"


def block_missing(copy: Copy, rng: Random) -> str:
    block = rng.choice(blocks_of(copy.reference))
    edits.drop(f"{block}.*")(copy)
    copy.places.append(block)
    return "dropped"


def setting_wrong(copy: Copy, rng: Random) -> str:
    key = rng.choice(sorted(_SETTINGS.keys() & read_json(copy.folder / CONFIG).keys()))
    edits.setting(key, value := rng.choice(_SETTINGS[key]))(copy)
    copy.places += [CONFIG, key]
    return f"{key} is {value}"


def scheme_wrong(copy: Copy, rng: Random) -> str | None:
    """The config and the tensors then disagree, so a module that it misdescribes is as right."""
    config = read_json(copy.folder / CONFIG)["quantization_config"]
    if "config_groups" not in config:
        return None
    weights, modules = (
        config["config_groups"]["group_0"]["weights"],
        quantized_modules(copy.tensors),
    )
    module, kind = rng.choice(modules), "int" if weights["type"] == "float" else "float"
    ways = {
        "dropped": edits.edit_json(CONFIG, lambda x: x.pop("quantization_config")),
        f"ignores {module}": edits.ignore(module),
        f"says {kind}": edits.setting(f"{SCHEME}.weights.type", kind),
    }
    if size := weights.get("group_size"):
        ways["doubles the group"] = edits.setting(f"{SCHEME}.weights.group_size", 2 * size)
    if weights["strategy"] == "channel":
        ways["says per tensor"] = edits.setting(f"{SCHEME}.weights.strategy", "tensor")
    ways[how := rng.choice(list(ways))](copy)
    copy.places += [CONFIG, "quantization_config", *([module] if "ignores" in how else modules)]
    return how


def tokenizer_wrong(copy: Copy, rng: Random) -> str | None:
    content = read_json(copy.folder / TOKENIZER)["model"]
    if (choice := rng.random()) < 0.4:
        words = sorted(content["vocab"], key=content["vocab"].get)[20:5000]
        one, other = rng.sample(words, 2)
        ids = {one: content["vocab"][other], other: content["vocab"][one]}
        edits.edit_json(TOKENIZER, lambda x: x["model"]["vocab"].update(ids))(copy)
        how = f"{one} and {other} swapped"
    elif choice < 0.8 and content["merges"]:
        kept = int(len(content["merges"]) * rng.uniform(0.1, 0.9))
        edits.setting("model.merges", content["merges"][:kept], TOKENIZER)(copy)
        how = f"{kept} merges kept"
    else:
        for name in (TOKENIZER, "vocab.json", "merges.txt"):
            (copy.folder / name).unlink(missing_ok=True)
        how = "removed"
    copy.places.append(TOKENIZER)
    return how


def generation_wrong(copy: Copy, rng: Random) -> str | None:
    if not (copy.folder / GENERATION).exists():
        return None
    end = read_json(copy.folder / GENERATION)["eos_token_id"]
    # vLLM takes the first as the limit of every request.
    key, value = rng.choice(
        [("max_new_tokens", 1), ("eos_token_id", [end, rng.randrange(20, 250)])]
    )
    edits.setting(key, value, GENERATION)(copy)
    copy.places += [GENERATION, key]
    return f"{key} is {value}"


def template_lost(copy: Copy, rng: Random) -> str | None:
    settings, file = "tokenizer_config.json", copy.folder / "chat_template.jinja"
    if not (file.exists() or read_json(copy.folder / settings).get("chat_template")):
        return None
    file.unlink(missing_ok=True)
    edits.edit_json(settings, lambda x: x.pop("chat_template", None))(copy)
    copy.places += [file.name, settings, "chat_template"]
    return "removed"


def file_damaged(copy: Copy, rng: Random) -> str:
    shards = sorted(set(copy.shard_of.values()))
    others = [x for x in (CONFIG, INDEX, TOKENIZER) if (copy.folder / x).exists()]
    file, kept = rng.choice(rng.choice([shards, shards, others])), rng.uniform(0.01, 0.99)
    ways = {
        f"cut to {kept:.0%}": edits.rewrite(file, lambda data: data[: int(len(data) * kept)]),
        "a pointer of Git LFS": edits.rewrite(file, lambda _: _LFS_POINTER),
        "its start unwritten": edits.rewrite(file, lambda data: bytes(64) + data[64:]),
    }
    if file in shards and len(shards) > 1:
        ways["removed"] = edits.remove(file)
    ways[how := rng.choice(list(ways))](copy)
    copy.places.append(file)
    return how


def index_omits_shard(copy: Copy, rng: Random) -> str | None:
    """vLLM reads only the files that the index lists."""
    if not (copy.folder / INDEX).exists():
        return None
    shard = copy.shard_of[any_matrix(copy, rng).codes]
    kept = {name: file for name, file in copy.shard_of.items() if file != shard}
    edits.setting("weight_map", kept, INDEX)(copy)
    copy.places += [INDEX, shard, *(x.rpartition(".")[0] for x in copy.shard_of if x not in kept)]
    return shard


KINDS: dict[str, dict[str, tuple[int, Edit]]] = {
    "Missing or malformed tensors": {
        "tensor-missing": (3, tensor_missing),
        "tensor-malformed": (3, tensor_malformed),
        "left-in-16-bits": (1, left_in_16_bits),
        "block-missing": (1, block_missing),
    },
    "Settings and tokenizer": {
        "setting-wrong": (3, setting_wrong),
        "scheme-wrong": (3, scheme_wrong),
        "tokenizer-wrong": (2, tokenizer_wrong),
        "generation-wrong": (1, generation_wrong),
        "template-lost": (3, template_lost),
    },
    "Damaged files": {
        "file-damaged": (4, file_damaged),
        "index-omits-shard": (2, index_omits_shard),
    },
}
