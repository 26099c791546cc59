"""transformers' model for a checkpoint, with real buffers and no parameters."""

from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, first_line
from qconvert.layout.families import has_vision

_PLAIN_OUTPUT = {
    **dict.fromkeys(["output_hidden_states", "output_attentions", "output_router_logits"], False),
    "return_dict": True,
}


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    folder = checkpoint.fetch_side_files()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # Left over from training, these would change what the forward pass returns.
        for section in (config, config.get_text_config()):
            section.update(_PLAIN_OUTPUT)
        is_visual = has_vision(checkpoint.config)
        kind = AutoModelForImageTextToText if is_visual else AutoModelForCausalLM
        # On the meta device proper, RoPE's frequencies would have no values.
        with init_empty_weights(include_buffers=False):
            network = kind.from_config(
                config,
                dtype=dtype,
                attn_implementation="eager",
                trust_remote_code=trust_remote_code,
            )
    except Exception as error:  # each family validates its config in its own way
        is_custom = "trust_remote_code" in str(error)
        raise QconvertError(
            f"transformers cannot build {checkpoint.name}: {first_line(error)}",
            "if you trust its code, pass --trust-remote-code"
            if is_custom
            else "check its config.json, and that the installed transformers knows its model_type",
        ) from error
    return network.eval().requires_grad_(False)
