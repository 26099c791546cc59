"""Writes the names that each family's decoder has a place for, so that `verify --static` can tell
a stray tensor without loading transformers.

Run it after raising the version of transformers: python scripts/tensor_names.py
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from qconvert.checks.static import unexpected_tensors
from qconvert.checks.static.config_values import family_defaults


def places(config: Any) -> set[str]:
    with torch.device("meta"):
        return set(map(unexpected_tensors.place_of, AutoModel.from_config(config).state_dict()))


def row(kind: str) -> dict[str, Any]:
    """With the norms that a switch in the config adds."""
    usual = AutoConfig.for_model(kind)
    switches = [key for key, value in usual.to_dict().items() if value is False and "norm" in key]
    heads = {"num_key_value_heads": usual.num_attention_heads}  # not every default builds
    changes = [{}, *({key: True} for key in switches)]
    configs = [AutoConfig.for_model(kind, **heads, **change) for change in changes]
    found = {place for config in configs for place in places(config)}
    return {"model_type": kind, "places": sorted(x for x in found if ".experts" not in x)}


def decoders() -> list[str]:
    rows = family_defaults()
    towers = {x.get("vision_config") for x in rows.values()}
    return [kind for kind, x in rows.items() if "vision_config" not in x and kind not in towers]


if __name__ == "__main__":
    table = "".join(json.dumps(row(kind)) + "\n" for kind in decoders())
    Path(unexpected_tensors.__file__).with_name("tensor_names.jsonl").write_text(table)
