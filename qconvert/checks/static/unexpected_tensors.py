"""Stored tensors that no loader takes."""

import re
from collections.abc import Iterable, Iterator

from qconvert import rules
from qconvert.checkpoint.quantization.dialects import QUANTIZED_SUFFIXES
from qconvert.checkpoint.quantization.transform_tensors import VIEW_SUFFIXES
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.findings import Finding, Severity
from qconvert.models.layout import HEAD, Layout
from qconvert.models.lookup import any_naming
from qconvert.models.names import Naming, block_of
from qconvert.servers.vllm.modules import SKIPPED_IN_FP8, SKIPPED_TENSORS, architecture_of

_OF_A_MATRIX = {"weight", "bias", "e_score_correction_bias", *QUANTIZED_SUFFIXES}
_OF_A_MATRIX |= set(VIEW_SUFFIXES.values())
# Left by a quantizer or by PEFT, in a model of any family.
_OF_A_TOOL = re.compile(
    r"smooth_scale|_observer\.|_quantizer\.|pre_quant_scale$|_proj\.lora_[AB]\."
)

# torch.compile, DDP, FSDP, activation checkpointing and PEFT.
_WRAPPER = re.compile(
    r"^(module\.|base_model\.model\.)+|\b(_orig_mod|_\w+_wrapped_module|base_layer)\."
)
_REPEATED = re.compile(r"(?<=\blanguage_model\.)(language_model\.)+")
_TOWER_IN_DECODER = re.compile(r"^model\.language_model\.(?=visual\.)")


def find_unplaced(contents: Contents) -> list[str]:
    layout, naming = contents.layout, contents.layout.naming
    unplaced = []
    for name in contents.checkpoint.specs:
        module, _, suffix = name.rpartition(".")
        if module in layout.linears and suffix in _OF_A_MATRIX:
            continue
        is_of_matrix = module in layout.other_matrices and suffix in _OF_A_MATRIX
        is_placed = naming.place(f"{module}.weight" if is_of_matrix else name)
        if (not is_placed or _OF_A_TOOL.search(name)) and not _is_passed_over(name, contents):
            unplaced.append(name)
    return unplaced


def check_placement(contents: Contents) -> Iterator[Finding]:
    return (_unexpected(name, contents.layout) for name in find_unplaced(contents))


def check_unplaced(names: Iterable[str], contents: Contents) -> Iterator[Finding]:
    """`names` are tensors that the reference lacks. A guessed blueprint has a place for any."""
    if contents.layout.blueprint.why_guessed:
        extra = (name for name in names if not _is_passed_over(name, contents))
        yield from (_unexpected(name, contents.layout) for name in extra)


def _is_passed_over(name: str, contents: Contents) -> bool:
    layout = contents.layout
    in_fp8 = contents.dialect.kv_output_scales and SKIPPED_IN_FP8.search(name)
    # The head that an encoder was trained with is often stored, and never loaded.
    module, _, suffix = name.rpartition(".")
    is_spare_head = module.endswith(HEAD) and suffix in _OF_A_MATRIX
    is_spare_head |= not (layout.head or layout.stack_of(name))
    is_skipped = SKIPPED_TENSORS.search(name) or layout.naming.is_passed_over(name)
    is_skipped = is_skipped or architecture_of(layout).drops(name)
    return bool(layout.is_speculative(name) or is_skipped or in_fp8 or is_spare_head)


def _unexpected(name: str, layout: Layout) -> Finding:
    """A multimodal family may skip whole prefixes outside its blocks."""
    message = f"the model has no place for {name}: a server stops on it, or runs without it"
    may_be_skipped = layout.blueprint.multimodal and not layout.stack_of(name)
    severity: Severity = "warning" if may_be_skipped and not _OF_A_TOOL.search(name) else "error"
    return rules.finding("tensor-unexpected", name, message, severity=severity)


def has_decoder_root(names: Iterable[str], naming: Naming) -> bool:
    """Whether any of the names is one of the decoder's blocks'."""
    blocks = {k for k, (stack, _) in naming.blueprint.blocks.items() if stack.modality == "text"}
    return any(block_of(place.name) in blocks for place in filter(None, map(naming.place, names)))


def unwrapped_names(checkpoint: Checkpoint) -> dict[str, str]:
    """The name that a server looks for, by each stored name that is not that."""
    naming = any_naming(checkpoint)
    if naming.blueprint.why_guessed:  # another family may mean these names
        return {}
    names = {name: _unwrapped(name) for name in checkpoint.specs}
    while not has_decoder_root(names.values(), naming):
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
