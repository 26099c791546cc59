"""RoPE's settings as transformers 4 spells them, which 5 reads too.

transformers 5 saves only `rope_parameters`. 4 overlooks that key, and takes its defaults.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from qconvert.checkpoint.json_files import loosely

KEY = "rope_parameters"

# The families that transformers 4.57 has, with the values that it takes where a file is silent.
_DEFAULTS: dict[str, dict[str, float]] = {
    family: {"rope_theta": theta, "partial_rotary_factor": share}
    for families, theta, share in (
        ("llama mistral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 phi3 cohere", 1e4, 1),
        ("deepseek_v2 deepseek_v3 granite granitemoe olmo2 olmoe starcoder2", 1e4, 1),
        ("glm4 glm4_moe nemotron phi", 1e4, 0.5),
        ("qwen3_next", 1e4, 0.25),
        ("mixtral gemma3 qwen2_vl qwen2_5_vl", 1e6, 1),
        ("qwen3_vl qwen3_vl_moe", 5e6, 1),
    )
    for family in families.split()
}
_USUAL = _DEFAULTS["llama"]
_ONLY_NEW = ("qwen3_5", "qwen3_5_moe")  # vLLM has classes of its own for them, with the new key


def with_old_rope(config: Mapping[str, Any], any_family: bool) -> dict[str, Any]:
    """Changes only the sections that transformers 4 would misread.

    With `any_family`, an unknown one gets the old keys beside the new, as it may read either.
    """
    result = dict(config)
    for name, section, family in _sections(config):
        old = _old_keys(section, family)
        if not _overlooked(section, family) or not (family in _DEFAULTS or any_family):
            continue
        changed = {**section, **old}
        # Left beside rope_scaling, it would seem to count. No loader would see an edit of it.
        if family in _DEFAULTS:
            del changed[KEY]
        result = {**result, name: changed} if name else changed
    return result


def overlooked_rope(config: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Each place that transformers 4 misreads, the keys that it lacks, and whether that is sure."""
    for name, section, family in _sections(config):
        if lacking := _overlooked(section, family):
            yield f"{name}.{KEY}" if name else KEY, lacking, family in _DEFAULTS


def _sections(config: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    for name, section in (("", config), ("text_config", loosely(config, "text_config", dict))):
        family = str(section.get("model_type") or config.get("model_type")).removesuffix("_text")
        if loosely(section, KEY, dict) and family not in _ONLY_NEW:
            yield name, section, family


def _overlooked(section: Mapping[str, Any], family: str) -> dict[str, Any]:
    old = _old_keys(section, family)
    if "rope_local_base_freq" in old:  # whatever its values, vLLM 0.12 to 0.21 then stop on it
        return old
    seen = {**_DEFAULTS.get(family, _USUAL), **section}
    return {key: value for key, value in old.items() if seen.get(key) != value}


def _old_keys(section: Mapping[str, Any], family: str) -> dict[str, Any]:
    stated, given = loosely(section, KEY, dict), loosely(section, "rope_scaling", dict)
    old: dict[str, Any] = {}
    if any(isinstance(x, dict) for x in stated.values()):  # one set for each kind of layer
        if family != "gemma3":
            return {}
        local = loosely(stated, "sliding_attention", dict)
        old["rope_local_base_freq"] = local.get("rope_theta", _USUAL["rope_theta"])
        stated = loosely(stated, "full_attention", dict) | given
    elif given:  # both releases then pass over rope_parameters
        return {}
    scaling = {key: value for key, value in stated.items() if value is not None}
    old |= {key: scaling.pop(key) for key in _USUAL if key in scaling}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    scaling = {key: value for key, value in scaling.items() if key not in ("rope_type", "type")}
    if kind == "default" and "mrope_section" not in scaling:
        return old
    if family == "phi3":  # its class takes exactly three keys
        length = "original_max_position_embeddings"
        old |= {length: scaling.pop(length)} if length in scaling else {}
        return old | {"rope_scaling": scaling | {"type": kind}}
    return old | {"rope_scaling": scaling | {"rope_type": kind, "type": kind}}
