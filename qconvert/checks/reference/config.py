"""config.json against the reference's: what it means, not how it is spelled."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization.compressed_tensors import new_arguments
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.static.config_values import Section, read_sections, respelled
from qconvert.findings import Finding, Severity
from qconvert.models.blueprint import Blueprint
from qconvert.models.drafts import draft_method
from qconvert.models.lookup import any_naming, blueprint_of
from qconvert.servers.vllm.config_keys import DRAFT_KEYS, SERVER_DEFAULTS, SERVER_KEYS
from qconvert.servers.vllm.dtypes import serving_dtype

_UNSTATED = object()
# Where one side is silent these follow from the shapes, which are checked.
_OF_SHAPES = ("head_dim", "num_key_value_heads")
# In a family that transformers does not know, keys with these words surely count.
_LIKELY_READ = re.compile(
    r"^(num|n)_|_(size|dim|rank|eps|epsilon|act|bias|multiplier|softcapping|scale|factor)$"
    r"|^(hidden_activation|layer_types|norm_topk_prob)$"
)


def check_config(ours: Checkpoint, theirs: Checkpoint) -> Iterator[Finding]:
    yield from _check_class(ours.config, theirs.config)
    mine, original = read_sections(ours), read_sections(theirs)
    if mine["text_config"].kind is None:  # without our defaults, compare only what both files say
        original = read_sections(theirs, as_stated=True)
    in_text = {*mine["text_config"].given, *original["text_config"].given}
    tokens = {key for key in in_text if key.endswith("_token_id")} if "whole" in mine else set()
    # Some releases repeat the decoder's keys at the top, or the image tokens among the decoder's.
    of_decoder = (in_text | mine["text_config"].values.keys()) - tokens
    skipped = {"whole": of_decoder, "text_config": tokens}
    of_draft = set(DRAFT_KEYS) if draft_method(theirs) else set()
    for name in (name for name in original if name in mine):
        yield from _check_section(mine[name], original[name], skipped.get(name, set()) | of_draft)
    if of_draft:
        yield from _check_draft(mine, original)
    yield from _check_tying(ours, theirs)
    yield from _check_dtype(ours.config, theirs.config)
    yield from _check_moved_rope(ours.config, theirs.config, mine["text_config"])


def _changed(key: str, now: object, before: object, severity: Severity, why: str = "") -> Finding:
    found, effect = "absent" if now is _UNSTATED else f"{now!r:.80}", why and f": {why}"
    message = f"{key} is {found} in config.json, and {before!r:.80} in the reference{effect}"
    return rules.finding("config-changed", key, message, severity=severity)


def _check_class(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[Finding]:
    for key in ("model_type", "architectures"):
        if theirs.get(key) and not ours.get(key):
            effect = "a server may not build it as a model that generates"
            yield _changed(key, _UNSTATED, theirs[key], "warning", effect)
        elif theirs.get(key) and str(ours[key]).lower() != str(theirs[key]).lower():
            yield _changed(key, ours[key], theirs[key], "error", "a server builds another class")
    if ours.get("vision_config") is None and theirs.get("vision_config"):
        yield _changed("vision_config", _UNSTATED, "given", "error")


def _check_draft(ours: Mapping[str, Section], theirs: Mapping[str, Section]) -> Iterator[Finding]:
    """A draft is never run, so nothing else would show that it reads other states."""
    for name, section in theirs.items():
        given = ours[name].given if name in ours else {}
        for key in DRAFT_KEYS:
            now, before = given.get(key), section.given.get(key)
            if now != before and (now or before):
                yield _changed(section.prefix + key, given.get(key, _UNSTATED), before, "error")


def _check_section(ours: Section, theirs: Section, skipped: set[str]) -> Iterator[Finding]:
    if ours.prefix and ours.kind and theirs.kind and ours.kind != theirs.kind:
        yield _changed(f"{ours.prefix}model_type", ours.kind, theirs.kind, "error")
    # Newer releases write out every default, so a new key says nothing unless its default is known.
    assumed = SERVER_DEFAULTS if theirs.kind else {}
    mine, original = assumed | ours.values, assumed | theirs.values
    known = (x for side in (ours, theirs) if side.settings for x in side.settings.known)
    effective = {*respelled(dict.fromkeys(known)), *SERVER_DEFAULTS, *SERVER_KEYS, *_OF_SHAPES}
    effective |= {x for x in mine | original if not ours.kind and _LIKELY_READ.search(x)}
    effective |= {"layer_types"}
    widths = ((theirs.widths[x], ours.widths[x]) for x in theirs.widths.keys() & ours.widths)
    padded = [(before, now) for before, now in widths if now > before]
    for key in sorted((mine.keys() | original.keys()) - skipped):
        value, before = mine.get(key, _UNSTATED), original.get(key, _UNSTATED)
        is_rope = key.startswith("rope.")
        if before is _UNSTATED and is_rope and theirs.kind:
            before = None
        if value == before or before is _UNSTATED or _is_harmless(key, value, before, ours):
            continue
        if (before, value) in padded or (key in ours.widths and None in (before, value)):
            continue  # under any of its names, or in place of a default; the shapes are checked
        is_scaling = is_rope and not key.endswith(("rope_theta", "partial_rotary_factor"))
        where = ours.prefix + key.replace("rope.", "rope_scaling." if is_scaling else "", 1)
        if value is not _UNSTATED or (is_rope and ours.kind):
            severity, effect = _weigh(key, value, before, is_rope or key in effective)
            is_default = key in ours.values and not (key in ours.given or is_rope)
            effect = effect or ("the file leaves it to the default" if is_default else "")
            yield _changed(where, value, before, severity, effect)
        elif key in SERVER_KEYS or (not ours.kind and (is_rope or key in effective)):
            effect = "that is sound only if it is the default"
            yield _changed(where, value, before, "warning", effect)


def _is_harmless(key: str, value: object, before: object, ours: Section) -> bool:
    if value is _UNSTATED and (before is None or key == "layer_types"):
        return True
    if key in _OF_SHAPES:
        # transformers' classes for latent attention overwrite head_dim, which no server reads.
        is_latent = key == "head_dim" and bool(ours.values.get("kv_lora_rank"))
        return is_latent or value is _UNSTATED or value is None or before is None
    if key.endswith("intermediate_size"):  # padded, or not used; the shapes are checked
        return not (type(value) is int and type(before) is int and value < before)
    if key == "sliding_window":  # one that spans the whole context is none
        longest = ours.values.get("max_position_embeddings")
        return type(longest) is int and all(
            x is None or (type(x) is int and x >= longest) for x in (value, before)
        )
    if key == "rope.original_max_position_embeddings":  # the change of type says it all
        return value is None or before is None
    return not value and not before and isinstance(value, list | None)


def _weigh(key: str, value: object, before: object, is_effective: bool) -> tuple[Severity, str]:
    if key == "max_position_embeddings" and type(value) is int and type(before) is int:
        is_lower = value < before
        effect = "longer requests are refused" if is_lower else "it was not trained for that length"
        return "warning", effect
    if is_effective:
        return "error", ""
    return "warning", "qconvert does not know whether a server reads it"


def is_tied(config: Mapping[str, Any]) -> bool | None:
    """vLLM takes the top level's word. None if it is left to a default that is not known."""
    text = loosely(config, "text_config", dict)
    stated = (x["tie_word_embeddings"] for x in (config, text) if "tie_word_embeddings" in x)
    if (said := next(map(bool, stated), None)) is not None:
        return said
    found = blueprint_of(config)
    return (
        found.settings[""].values.get("tie_word_embeddings")
        if isinstance(found, Blueprint)
        else None
    )


def _has_head(checkpoint: Checkpoint) -> bool:
    naming = any_naming(checkpoint)
    names = (
        x for x in checkpoint.specs if x.endswith((".weight", "_packed")) and "experts." not in x
    )
    head = f"{naming.blueprint.modules.head}."
    return any("lm_head." in x or naming.neutral(x).startswith(head) for x in names)


def _check_tying(ours: Checkpoint, theirs: Checkpoint) -> Iterator[Finding]:
    if any_naming(theirs).blueprint.modules.head is None:
        return
    key, now, before = "tie_word_embeddings", is_tied(ours.config), is_tied(theirs.config)
    has_head, had_head = (_has_head(x) for x in (ours, theirs))
    if now and before is False and had_head:
        who = "servers that trust it" if has_head else "with no lm_head stored, servers"
        yield _changed(key, now, before, "error", f"{who} put the embeddings in the head's place")
    is_tied_inside = loosely(ours.config, "text_config", dict).get(key)
    if now is False and before is not False and not has_head and not is_tied_inside:
        yield _changed(key, now, True, "error", "no lm_head is stored, so the head is random")


def _check_dtype(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[Finding]:
    now, before = (config.get("dtype") or config.get("torch_dtype") for config in (ours, theirs))
    if now == "float16" and before in ("bfloat16", "float32") and serving_dtype(theirs) != now:
        effect = "with --dtype auto it is served in float16, whose range it may overflow"
        yield _changed("dtype", now, before, "warning", effect)


def _check_moved_rope(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], decoder: Section
) -> Iterator[Finding]:
    """transformers 4 overlooks `rope_parameters`, and takes the defaults without a word."""
    text, before = (loosely(x, "text_config", dict) or x for x in (ours, theirs))
    if not text.get("rope_parameters") or before.get("rope_parameters"):
        return
    theta = (decoder.settings and decoder.settings.default_theta) or 10000
    theta = theta.get("global", 10000) if isinstance(theta, dict) else theta
    seen = {"rope.rope_theta": theta} | respelled({**text, "rope_parameters": None})
    for key in ("rope.rope_theta", "rope.rope_type"):
        if (value := decoder.values.get(key, seen[key])) != seen[key]:
            message = (
                f"{key[5:]} ({value!r:.60}) has moved into rope_parameters: a server on "
                f"transformers 5 reads it, but one on transformers 4 uses {seen[key]!r:.60} "
                "without a word, and answers worse as prompts grow"
            )
            fix = "for such servers, add the reference's rope_theta and rope_scaling beside it"
            where = f"{decoder.prefix}rope_parameters"
            yield rules.finding("config-too-new", where, message, fix, severity="warning")
            return


def check_new_keys(config: Mapping[str, Any]) -> Iterator[Finding]:
    """Keys that old parsers refuse, where they say nothing and so could go."""
    for where, value in new_arguments(config):
        if value is None:
            message = f"a server with compressed-tensors 0.11 or 0.12 refuses the key {where}"
            fix = "for such servers, remove scale_dtype and zp_dtype; newer ones take them"
            yield rules.finding("config-too-new", where, message, fix, severity="warning")
