"""Names that were saved from inside a wrapper, or that have a part twice."""

import re
from collections.abc import Iterator

from qconvert import rules
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.static.unexpected_tensors import decoder_places
from qconvert.findings import Finding
from qconvert.models.names import DECODER_PREFIXES

# torch.compile, DDP, FSDP, activation checkpointing and PEFT.
_WRAPPER = re.compile(
    r"^(module\.|base_model\.model\.)+|\b(_orig_mod|_\w+_wrapped_module|base_layer)\."
)
_REPEATED = re.compile(r"(?<=\blanguage_model\.)(language_model\.)+")
_TOWER_IN_DECODER = re.compile(r"^model\.language_model\.(?=visual\.)")
_ROOTS = tuple(f"{prefix}." for prefix in DECODER_PREFIXES)


def unwrapped_names(checkpoint: Checkpoint) -> dict[str, str]:
    """The name that a server looks for, by each stored name that is not that."""
    if decoder_places(checkpoint.config) is None:  # another family may mean these names
        return {}
    names = {name: _unwrapped(name) for name in checkpoint.specs}
    while not any(name.startswith(_ROOTS) for name in names.values()):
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
