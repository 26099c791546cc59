"""A pooling model's folders and labels, alone and against the reference's. Imports no torch."""

import filecmp
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from qconvert import rules, thresholds
from qconvert.checkpoint.floats import READABLE_DTYPES, read_floats
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.pooling_files import (
    MODULES,
    PICKLED,
    PROMPTS,
    Step,
    length_settings,
    listed_modules,
    read_steps,
    settings_of,
)
from qconvert.checkpoint.read import Checkpoint, open_shards
from qconvert.checks.contents import Contents
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.models.tasks import SCORING, labels_of
from qconvert.servers.vllm.architectures.runner import is_pooling


def check_steps(location: Location) -> Iterator[Finding]:
    """vLLM passes over a step that it cannot read, and then gives other vectors without a word."""
    if MODULES in location.files and not listed_modules(location):
        yield rules.finding("file-damaged", MODULES, f"{MODULES} lists no modules")
    for step in read_steps(location):
        config = step.file("config.json")
        if step.folder.startswith(("/", "../")) or step.folder == "..":
            message = f"{MODULES} puts {step.kind:.40} at {step.folder!r:.80}, outside the model"
            yield rules.finding("file-damaged", MODULES, message)
        elif step.kind in ("Pooling", "Dense") and config not in location.files:
            yield _missing(config, f"{MODULES} lists it")
        elif (step.kind == "Pooling" and not step.modes) or (
            step.kind == "Dense" and not step.settings
        ):
            yield rules.finding("file-damaged", config, f"{config} gives no {step.kind} settings")
        elif step.kind == "Dense":
            yield from _check_dense(step, location)


def _missing(file: str, why: str) -> Finding:
    message = f"{file} is missing, though {why}: a server would pool otherwise, or not start"
    return rules.finding("file-missing", file, message)


def _check_dense(step: Step, location: Location) -> Iterator[Finding]:
    if (file := step.weights(location)) is None:
        yield _missing(step.file("model.safetensors"), f"{MODULES} lists its folder")
    elif not file.endswith(PICKLED) and location.is_local(file):  # or else `plan` would fetch it
        try:
            shapes = [spec.shape for spec in open_shards(location, {}, [file]).specs.values()]
        except QconvertError as error:
            yield rules.finding("file-damaged", file, error.message)
            return
        if (step.settings.get("out_features"), step.settings.get("in_features")) not in shapes:
            message = f"{file} holds no weight of the shape that its config.json gives"
            yield rules.finding("file-damaged", file, message)


def check_head(contents: Contents) -> Iterator[Finding]:
    layout = contents.layout
    for module in contents.schemes if layout.task in SCORING else ():
        is_outer = not (layout.stack_of(module) or layout.is_multimodal(module))
        if is_outer and not layout.is_embedding(module) and "lm_head" not in module:
            message = f"{module} is quantized, but servers take a classifier's head unquantized"
            yield rules.finding("head-quantized", module, message)


def check_pooling(ours: Checkpoint, theirs: Checkpoint) -> Iterator[Finding]:
    """By what the files mean: releases of sentence-transformers spell them differently."""
    if not (is_pooling(ours) or is_pooling(theirs)):
        return
    yield from _check_labels(ours.config, theirs.config)
    here, there = ours.location, theirs.location
    steps, originals = read_steps(here), read_steps(there)
    kinds = [[step.kind for step in side] for side in (steps, originals)]
    if originals and MODULES not in here.files:
        yield _missing(MODULES, "the reference has it")
    elif kinds[0] != kinds[1]:
        yield _changed(MODULES, "the list of steps", kinds[0], kinds[1])
    elif not any(check_steps(here)):
        for step, original in zip(steps, originals, strict=True):
            yield from _compare_step(step, original, here, there)
    (file, lengths), (their_file, their_lengths) = length_settings(here), length_settings(there)
    if their_file and not file and their_lengths.get("max_seq_length"):
        yield _missing(their_file, "it sets the reference's longest input")
    elif file:
        now, before = (bool(x.get("do_lower_case")) for x in (lengths, their_lengths))
        yield from [_changed(file, "do_lower_case", now, before)] * (now != before)
        length, theirs_was = (x.get("max_seq_length") for x in (lengths, their_lengths))
        if theirs_was and length != theirs_was:
            # Newer releases keep it in the tokenizer's settings.
            moved = settings_of(here, "tokenizer_config.json").get("model_max_length")
            if length or moved != theirs_was:
                yield _changed(file, "max_seq_length", length, theirs_was)
    prompts = [_prompts(settings_of(x, PROMPTS)) for x in (here, there)]
    for key in (key for key in prompts[1] if prompts[0][key] != prompts[1][key]):
        yield _changed(PROMPTS, key, prompts[0][key], prompts[1][key])


def _changed(file: str, what: str, now: object, before: object) -> Finding:
    message = f"{what} is {now!r:.80} in {file}, and {before!r:.80} in the reference"
    return rules.finding("pooling-changed", file, message)


def _prompts(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "prompts": {name: x for name, x in loosely(settings, "prompts", dict).items() if x},
        "default_prompt_name": settings.get("default_prompt_name"),
        "similarity_fn_name": settings.get("similarity_fn_name") or "cosine",
    }


def _meaning(step: Step) -> dict[str, Any]:
    if step.kind == "Pooling":
        return {
            "the pooling": step.modes,
            "include_prompt": step.settings.get("include_prompt", True),
        }
    if step.kind == "Dense":
        activation = str(step.settings.get("activation_function")).rpartition(".")[2]
        return {"the activation": activation, "bias": step.settings.get("bias", True)}
    return {} if step.kind == "Normalize" else step.settings


def _compare_step(step: Step, original: Step, here: Location, there: Location) -> Iterator[Finding]:
    now, before = _meaning(step), _meaning(original)
    for key in (key for key in before if now.get(key) != before[key]):
        yield _changed(step.file("config.json"), key, now.get(key), before[key])
    file, theirs = step.weights(here), original.weights(there)
    if theirs and not file:
        yield _missing(theirs, "the reference has it")
    if not (file and theirs) or filecmp.cmp(here.path(file), there.path(theirs), shallow=False):
        return
    if file.endswith(PICKLED) != theirs.endswith(PICKLED):
        message = f"{file} cannot be compared with the reference's {theirs}: nothing is unpickled"
        yield rules.finding("pooling-changed", file, message, severity="warning")
    elif file.endswith(PICKLED) or not _is_cast(
        open_shards(here, {}, [file]), open_shards(there, {}, [theirs])
    ):
        yield rules.finding("pooling-changed", file, f"{file} is not the reference's")


def _is_cast(ours: Checkpoint, theirs: Checkpoint) -> bool:
    """Whether they hold the same tensors, but for their types."""

    def is_same(name: str) -> bool:
        specs = ours.specs[name], theirs.specs[name]
        if specs[0].shape != specs[1].shape or any(x.dtype not in READABLE_DTYPES for x in specs):
            return False
        found, expected = read_floats(ours, name), read_floats(theirs, name)
        allowed = thresholds.CAST_ERROR * np.linalg.norm(expected) + thresholds.TINY_NORM
        return bool(np.linalg.norm(found - expected) <= allowed)

    return ours.specs.keys() == theirs.specs.keys() and all(map(is_same, ours.specs))


def _check_labels(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[Finding]:
    now, before = _scoring(ours), _scoring(theirs)
    is_classifier = "Classification" in str(theirs.get("architectures"))
    for key in (key for key in before if is_classifier and now[key] != before[key]):
        message = (
            f"{key} is {now[key]!r:.80} in config.json, and {before[key]!r:.80} in the reference"
        )
        yield rules.finding("config-changed", key, message)


def _scoring(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings from which vLLM names the labels, and chooses the activation of the logits."""
    old = "sbert_ce_default_activation_function"
    function = loosely(config, "sentence_transformers", dict).get("activation_fn", config.get(old))
    problem = config.get("problem_type")
    return {
        "id2label": labels_of(config),
        "problem_type": None if problem == "single_label_classification" else problem,
        "activation_fn": function and str(function).rpartition(".")[2],
    }
