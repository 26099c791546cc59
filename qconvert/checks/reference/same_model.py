"""Whether a reference is the checkpoint's original, as far as can be told without running it."""

from functools import partial
from typing import Any

import numpy as np

from qconvert import thresholds
from qconvert.checkpoint.floats import as_floats
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.static.config_values import read_sections
from qconvert.checks.static.vocabulary import find_embeddings
from qconvert.errors import QconvertError
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.models.lookup import any_naming

_ROWS_COMPARED = 64
# A config can lie about these without any tensor's shape showing it.
_INVISIBLE = ("attention heads", "kind")
_COUNTS = ("layers", "vocabulary", "experts", "tower layers", "MLP width", "expert width")


def another_model(reference_name: str, why: str) -> QconvertError:
    return QconvertError(
        f"the reference {reference_name} is another model ({why})",
        "pass the model that the checkpoint was made from as --reference",
    )


def why_another(ours: Checkpoint, theirs: Checkpoint, is_consistent: bool) -> str | None:
    """None for the same model, even if the checkpoint's config or tensors have been damaged.

    `is_consistent` says that the checkpoint's tensors were found to fit its own config.
    """
    # A key that the checkpoint has lost is no sign of another model.
    mine, original = _facts(ours, stated=True), _facts(theirs, stated=False)
    changed = [x for x in original if x in mine and mine[x] != original[x]]
    changed = [x for x in changed if not (x.endswith("width") and _is_less(original[x], mine[x]))]
    if not changed:
        return None
    shares, visible = shares_embeddings(ours, theirs), [x for x in changed if x not in _INVISIBLE]
    if shares is None:
        is_damage = _same_embedding_shape(ours, theirs) and not (is_consistent and visible)
    else:  # with the original's embeddings, it is the original less what a converter has lost
        fewer = [x for x in changed if x in _COUNTS and _is_less(mine[x], original[x])]
        is_damage = shares and (not is_consistent or all(x in fewer for x in visible))
    is_text_half = is_consistent and _has_tower(theirs) and not _has_tower(ours)
    if is_damage and not (is_text_half and "kind" in changed):
        return None
    what = changed[0]
    return f"{what}: {original[what]!s:.60}, and {mine[what]!s:.60} in the checkpoint"


def _facts(checkpoint: Checkpoint, stated: bool) -> dict[str, Any]:
    sections = read_sections(checkpoint)
    text = partial(sections["text_config"].get, is_stated=stated)
    tower = sections["vision_config"].given if "vision_config" in sections else {}
    facts = {
        "layers": text("num_hidden_layers"),
        "hidden size": text("hidden_size"),
        "attention heads": text("num_attention_heads"),
        "vocabulary": text("vocab_size"),
        "experts": text("num_experts"),
        "tower layers": tower.get("depth") or tower.get("num_hidden_layers"),
        "kind": checkpoint.config.get("model_type"),
        "MLP width": text("intermediate_size"),
        "expert width": text("moe_intermediate_size"),
    }
    return {what: value for what, value in facts.items() if value is not None}


def _is_less(first: object, second: object) -> bool:
    return type(first) is int and type(second) is int and first < second


def _has_tower(checkpoint: Checkpoint) -> bool:
    return any(map(any_naming(checkpoint).multimodal_part, checkpoint.specs))


def _same_embedding_shape(ours: Checkpoint, theirs: Checkpoint) -> bool:
    mine, original = find_embeddings(ours), find_embeddings(theirs)
    return not (mine and original) or mine[1].shape == original[1].shape


def shares_embeddings(ours: Checkpoint, theirs: Checkpoint, fetch: bool = False) -> bool | None:
    """Whether most rows are the same but for a cast. Fine-tuning moves them further than that.

    None if it cannot be told, or not without a download that `fetch` does not allow.
    """
    mine, original = find_embeddings(ours), find_embeddings(theirs)
    if not (mine and original):
        return None
    if mine[1].shape[1] != original[1].shape[1]:
        return False
    sides = ((ours, *mine), (theirs, *original))
    for checkpoint, name, spec in sides:
        is_at_hand = fetch or checkpoint.location.is_local(checkpoint.shard_of[name])
        if spec.dtype not in FLOAT_DTYPES or not is_at_hand:
            return None
    last = min(mine[1].shape[0], original[1].shape[0]) - 1
    rows = np.linspace(0, last, _ROWS_COMPARED).astype(np.int64)
    with np.errstate(all="ignore"):
        found, expected = (as_floats(x.read_rows(key, rows), spec.dtype) for x, key, spec in sides)
        error, length = (np.linalg.norm(x, axis=1) for x in (found - expected, expected))
        return bool((error <= thresholds.SAME_EMBEDDING_ERROR * length).mean() > 0.5)
