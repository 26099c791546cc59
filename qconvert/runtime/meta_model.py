"""transformers' model for a checkpoint, with real buffers and no parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, UntrustedCode, first_line, is_out_of_memory, load_failure
from qconvert.models.families import has_vision

_LARGE = 1 << 18  # values. Buffers are smaller, or not made empty
_PLAIN_OUTPUT = {
    **dict.fromkeys(["output_hidden_states", "output_attentions", "output_router_logits"], False),
    "return_dict": True,
}


class Unbuildable(QconvertError):
    """transformers knows the family, and refuses this config of it."""

    def __init__(self, message: str, checkpoint: Checkpoint) -> None:
        super().__init__(message, "correct its config.json")
        self.root = checkpoint.location.root


class _NoLargeTensors(TorchFunctionMode):
    """accelerate allocates a parameter before it drops it.

    A layer's experts may take 30 GB, and smaller ones leave holes in the heap for each block.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            unallocated = func(*args, **(kwargs or {}) | {"device": "meta"})
            if unallocated.numel() >= _LARGE:
                return unallocated
        return func(*args, **kwargs or {})


def load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    folder = checkpoint.fetch_side_files()
    with _explained(checkpoint):
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def build_meta_model(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    config = load_config(checkpoint, trust_remote_code)
    with _explained(checkpoint):
        # Left over from training, these would change what the forward pass returns.
        for section in (config, config.get_text_config()):
            section.update(_PLAIN_OUTPUT)
        is_visual = has_vision(checkpoint.config)
        kind = AutoModelForImageTextToText if is_visual else AutoModelForCausalLM
        # On the meta device proper, RoPE's frequencies would have no values.
        with init_empty_weights(include_buffers=False), _NoLargeTensors():
            network = kind.from_config(
                config,
                dtype=dtype,
                attn_implementation="eager",
                trust_remote_code=trust_remote_code,
            )
    return network.eval().requires_grad_(False)


def held_type(stored: str, usual: torch.dtype) -> torch.dtype:
    """A router's correction and linear attention's decay are served in fp32."""
    return torch.float32 if stored.endswith(("correction_bias", "A_log")) else usual


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each family validates its config in its own way
        if is_out_of_memory(error):
            raise
        message = f"transformers cannot build {checkpoint.name}: {_cause(error)}"
        hint = "check its config.json, and that the installed transformers knows its model_type"
        failure = load_failure(error, message, hint)
        if not isinstance(failure, UntrustedCode) and _is_the_configs_fault(checkpoint, error):
            raise Unbuildable(message, checkpoint) from error
        raise failure from error


def _cause(error: Exception) -> str:
    """A failed validation has its reason on the second line, and a KeyError has only the key."""
    text = first_line(error.__cause__ or error)
    return f"it does not know {text}" if isinstance(error, KeyError) else text


def _is_the_configs_fault(checkpoint: Checkpoint, error: Exception) -> bool:
    config = checkpoint.config
    if isinstance(error, ImportError | OSError) or "auto_map" in config:
        return False
    sections = (config, config.get("text_config"), config.get("vision_config"))
    kinds = [x["model_type"] for x in sections if isinstance(x, dict) and "model_type" in x]
    is_known = all(str(kind) in CONFIG_MAPPING for kind in kinds)
    return is_known and "Unrecognized configuration class" not in str(error)


def disk_names(network: Any, stored: Iterable[str]) -> dict[str, str]:
    """For each in-memory name, the stored tensor that `from_pretrained` would put there.

    This is the only user of transformers' private mapping between the two.
    """
    mapping = get_model_conversion_mapping(network)
    renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    names = {rename_source_key(name, renamings, [])[0]: name for name in stored}
    # A stored copy of a tied weight wins, in vLLM as in transformers.
    for copy, original in network.get_expanded_tied_weights_keys().items():
        if original in names and f"{copy}_packed" not in names:
            names.setdefault(copy, names[original])
    return names
