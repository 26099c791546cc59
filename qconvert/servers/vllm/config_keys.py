"""The keys and files that vLLM reads, and those that some releases refuse or overlook."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from qconvert import rules
from qconvert.checkpoint.output.conflicting_weights import is_mistrals_weights
from qconvert.checkpoint.quantization.compressed_tensors import new_arguments
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.rope import overlooked_rope
from qconvert.checkpoint.tokenizer_config import CORE_FILE, SETTINGS_FILE, old_spellings
from qconvert.findings import Finding
from qconvert.servers.base import Evidence, Release
from qconvert.servers.vllm.versions import (
    HAS_TRANSFORMERS_4,
    MAY_HAVE_TRANSFORMERS_4,
    STRICT_ARGUMENTS,
)

Ruled = tuple[Evidence, Finding]

# vLLM reads these, whether or not transformers' class has them.
SERVER_DEFAULTS = {"sliding_window": None, "logit_scale": 1, "is_causal": True}
SERVER_KEYS = ("scoring_func", "topk_method", "moe_layer_freq", "attention_chunk_size")
# Which of its target's hidden states a draft reads, and how. Each is off or guessed if absent.
DRAFT_KEYS = (
    *("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids", "target_layer_ids"),
    *("norm_before_residual", "norm_before_fc", "norm_output", "fc_norm", "mask_token_id"),
    *("use_swa", "attention_value_scale"),
)
# What vLLM takes from generation_config.json, with the value that leaves sampling alone.
SAMPLING_DEFAULTS = {
    **dict.fromkeys(["temperature", "top_p", "repetition_penalty"], 1),
    **dict.fromkeys(["top_k", "min_p", "presence_penalty", "frequency_penalty"], 0),
    "max_new_tokens": None,
}
SAMPLING_RANGES = {
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], (-2, 2)),
    "temperature": (0, 1e9),
    "top_p": (1e-30, 1),
    "min_p": (0, 1),
    "top_k": (-1, 1e18),
    "repetition_penalty": (1e-30, 1e9),
    "max_new_tokens": (1, 1e18),
}

_REPAIR = "`qconvert repair` with this --server does so"
_EITHER = replace(MAY_HAVE_TRANSFORMERS_4, since=HAS_TRANSFORMERS_4.until)
_PREFERS_MISTRALS_WEIGHTS = Evidence(
    "model_executor/model_loader/default_loader.py", Release(0, 12)
)
_PREFERS_MISTRALS_CONFIG = Evidence("transformers_utils/config.py", Release(0, 12), Release(0, 16))


def misread_spellings(
    checkpoint: Checkpoint, read_json: Callable[[str], Mapping[str, Any]]
) -> Iterator[Ruled]:
    """Each finding, with the releases that it holds for."""
    config = checkpoint.config
    for where, _ in new_arguments(config):
        message = f"the compressed-tensors of vLLM 0.10.2 to 0.13 refuses the key {where}"
        fix = f"remove scale_dtype and zp_dtype: {_REPAIR}"
        yield STRICT_ARGUMENTS, rules.finding("config-too-new", where, message, fix)
    for where, lacking, is_sure in overlooked_rope(config):
        effect = f"does not read {where}, so the model runs with other positions, or not at all"
        fix = f"write {json.dumps(lacking):.200} in its place"
        yield from _on_transformers_4("config-too-new", where, effect, fix, is_sure)
    found = old_spellings(read_json(SETTINGS_FILE), lambda: read_json(CORE_FILE))
    for key, (effect, values) in found.items():
        where, fix = f"{SETTINGS_FILE}: {key}", f"set {json.dumps(values):.200} there"
        yield from _on_transformers_4("tokenizer-too-new", where, effect, fix, True)
    yield from _mistrals_files(checkpoint)


def _on_transformers_4(
    code: str, where: str, effect: str, fix: str, is_sure: bool
) -> Iterator[Ruled]:
    fix = f"{fix}: {_REPAIR}"
    message = f"vLLM before 0.19.1 comes with transformers 4, which {effect}"
    message += "" if is_sure else " (unconfirmed: qconvert does not know this family)"
    found = rules.finding(code, where, message, fix, severity="error" if is_sure else "warning")
    yield HAS_TRANSFORMERS_4, found
    message = f"vLLM 0.19.1 to 0.23 may be installed with transformers 4, which {effect}"
    fix = f"use transformers 5, or {fix}"
    yield _EITHER, replace(found, message=message, fix=fix, severity="warning")


def _mistrals_files(checkpoint: Checkpoint) -> Iterator[Ruled]:
    """For weights in a subfolder, vLLM then finds nothing to load."""
    checked = set(checkpoint.shard_of.values())
    for file in checkpoint.location.files:
        if file in checked:
            continue
        if is_mistrals_weights(file):
            message = f"because of {file}, vLLM loads Mistral's format and not what was checked"
            yield _PREFERS_MISTRALS_WEIGHTS, rules.finding("file-stray", file, message)
        elif file == "params.json":
            message = f"vLLM 0.12 to 0.15 take {file} for Mistral's, and never read config.json"
            yield _PREFERS_MISTRALS_CONFIG, rules.finding("file-stray", file, message)
