"""What a model is for. One that generates nothing is a pooling model, as vLLM calls it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.pooling_files import PROMPTS, has_pooling, settings_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.models.blueprint import Blueprint, Task

SCORING = ("rerank", "classify", "token_classify")  # these give logits, and the others vectors


def labels_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """By number. transformers leaves two labels without names out of the file."""
    count = loosely(config, "num_labels", int) or 2
    unnamed = {str(at): f"LABEL_{at}" for at in range(min(count, 1 << 16))}
    return loosely(config, "id2label", dict) or unnamed


def for_its_task(checkpoint: Checkpoint, blueprint: Blueprint, pools: bool) -> Blueprint:
    """With the task, and without a need for the tensors that a server of that task never loads.

    `pools` says that the server takes it for a pooling model, even if its class has a head.
    """
    modules, built = blueprint.modules, blueprint.architecture
    if not pools and (modules.head or blueprint.why_guessed):
        return blueprint
    task = _task(checkpoint, blueprint)
    unused = []
    if task not in SCORING:
        unused.append(r"(^|\.)pooler\.dense\.")  # only BERT's classifiers read it
        if modules.body != modules.entry and not built.endswith("ForRetrieval"):
            unused.append(rf"^(?!{re.escape(modules.body)}\.)")
    optional = [*blueprint.optional, *unused]
    return replace(blueprint, task=task, modules=modules._replace(head=None), optional=optional)


def is_dual_encoder(blueprint: Blueprint) -> bool:
    """As CLIP is: a text and an image each get a vector from a tower of their own."""
    return "logit_scale" in blueprint.tensors and bool(blueprint.modules.entry)


def _task(checkpoint: Checkpoint, blueprint: Blueprint) -> Task:
    built, location = blueprint.architecture, checkpoint.location
    if built.endswith("ForTokenClassification"):
        return "token_classify"
    if built.endswith("Classification"):
        return "rerank" if len(labels_of(checkpoint.config)) == 1 else "classify"
    is_pooled = has_pooling(location) or is_dual_encoder(blueprint)
    # Without a pooling folder, the server's flags choose the pooling, so any token may count.
    if not is_pooled:
        return "token_embed"
    is_cross_encoder = settings_of(location, PROMPTS).get("model_type") == "CrossEncoder"
    return "rerank" if is_cross_encoder else "embed"
