"""Stored tensors that no loader takes, told by their names alone."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from qconvert import rules
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.static.config_values import read_sections
from qconvert.findings import Finding, Severity
from qconvert.models.families import has_vision
from qconvert.models.layout import HEAD
from qconvert.models.names import DECODER_PREFIXES, neutral_name, split_block_name
from qconvert.servers.vllm.modules import SKIPPED_IN_FP8, SKIPPED_TENSORS

QUANTIZED_SUFFIXES = (
    *("weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("weight_zero_point", "weight_shape", "weight_g_idx"),
    *("input_scale", "input_global_scale", "input_zero_point"),
)
_OF_A_MATRIX = {"weight", "bias", "e_score_correction_bias", *QUANTIZED_SUFFIXES}
# Left by a quantizer or by PEFT, in a model of any family.
_OF_A_TOOL = re.compile(
    r"smooth_scale|_observer\.|_quantizer\.|pre_quant_scale$|_proj\.lora_[AB]\."
)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")

# torch.compile, DDP, FSDP, activation checkpointing and PEFT.
_WRAPPER = re.compile(
    r"^(module\.|base_model\.model\.)+|\b(_orig_mod|_\w+_wrapped_module|base_layer)\."
)
_REPEATED = re.compile(r"(?<=\blanguage_model\.)(language_model\.)+")
_TOWER_IN_DECODER = re.compile(r"^model\.language_model\.(?=visual\.)")
_ROOTS = tuple(f"{prefix}." for prefix in DECODER_PREFIXES)


def place_of(name: str) -> str:
    """Alike for every block, every spelling, and a module's weight and bias."""
    return _NUMBER.sub("N", neutral_name(name)).removesuffix(".weight").removesuffix(".bias")


@cache
def family_places() -> dict[str, set[str]]:
    """By the decoder's model_type. scripts/tensor_names.py takes them from transformers."""
    lines = (files(__package__) / "tensor_names.jsonl").read_text("utf-8").splitlines()
    return {row["model_type"]: set(row["places"]) for row in map(json.loads, lines)}


def decoder_places(config: Mapping[str, Any]) -> set[str] | None:
    """None unless a server builds it as a family of the table: it goes by `architectures`."""
    family = str(config.get("model_type")).removesuffix("_text").replace("_", "")
    classes = str(config.get("architectures") or f"{family}for").lower().replace("_", "")
    kind = read_sections(config)["text_config"].kind
    return family_places().get(kind or "") if f"{family}for" in classes else None


def find_unplaced(contents: Contents) -> list[str]:
    layout, config = contents.layout, contents.checkpoint.config
    places = decoder_places(config)
    unplaced = []
    for name in contents.checkpoint.specs:
        module, _, suffix = name.rpartition(".")
        if module in layout.linears and suffix in _OF_A_MATRIX:
            continue
        # The table has neither towers, nor what joins them to the decoder, nor stacked experts.
        is_listed = name.startswith(f"{layout.decoder.prefix}.") or not has_vision(config)
        is_stacked = ".experts." in name and ".experts.N." not in place_of(name)
        if places is None or not is_listed or is_stacked or layout.is_visual(name):
            is_stray = bool(_OF_A_TOOL.search(name))
        else:
            is_of_matrix = module in layout.other_matrices and suffix in _OF_A_MATRIX
            place = place_of(f"{module}.weight" if is_of_matrix else name)
            is_stray = place not in places and place != HEAD
        if is_stray and not _is_passed_over(name, contents):
            unplaced.append(name)
    return unplaced


def check_placement(contents: Contents) -> Iterator[Finding]:
    return (_unexpected(name, is_refused=True) for name in find_unplaced(contents))


def check_unplaced(names: Iterable[str], contents: Contents) -> Iterator[Finding]:
    """Of the tensors that the unquantized model lacks, those that the names alone did not show."""
    known = set(find_unplaced(contents))
    for name in names:
        is_scale = name.rpartition(".")[2] in QUANTIZED_SUFFIXES
        if not (name in known or is_scale or _is_passed_over(name, contents)):
            # Some families skip whole prefixes outside their blocks.
            yield _unexpected(name, is_refused=split_block_name(name) is not None)


def _is_passed_over(name: str, contents: Contents) -> bool:
    in_fp8 = contents.dialect.kv_output_scales and SKIPPED_IN_FP8.search(name)
    return bool(contents.layout.is_speculative(name) or SKIPPED_TENSORS.search(name) or in_fp8)


def _unexpected(name: str, is_refused: bool) -> Finding:
    message = f"the model has no place for {name}, and vLLM refuses tensors that it cannot place"
    severity: Severity = "error" if is_refused else "warning"
    return rules.finding("tensor-unexpected", name, message, severity=severity)


def has_decoder_root(names: Iterable[str]) -> bool:
    return any(name.startswith(_ROOTS) for name in names)


def unwrapped_names(checkpoint: Checkpoint) -> dict[str, str]:
    """The name that a server looks for, by each stored name that is not that."""
    if decoder_places(checkpoint.config) is None:  # another family may mean these names
        return {}
    names = {name: _unwrapped(name) for name in checkpoint.specs}
    while not has_decoder_root(names.values()):
        if not any(name.startswith("model.") for name in names.values()):
            return {}
        names = {stored: name.removeprefix("model.") for stored, name in names.items()}
    return {stored: name for stored, name in names.items() if name != stored}


def _unwrapped(name: str) -> str:
    return _TOWER_IN_DECODER.sub("model.", _REPEATED.sub("", _WRAPPER.sub("", name)))


def check_wrappers(checkpoint: Checkpoint) -> Iterator[Finding]:
    if names := unwrapped_names(checkpoint):
        stored, wanted = next(iter(names.items()))
        message = f"no server looks for {stored}: its name should be {wanted}"
        fix = "run `qconvert repair`, which renames them"
        yield rules.finding("tensor-unexpected", stored, message, fix, count=len(names))
