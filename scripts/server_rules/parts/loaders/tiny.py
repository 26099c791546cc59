"""The tiny models: a config for each architecture, and the names that transformers stores."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from qconvert.servers.vllm.architectures.names import pattern_of


@dataclass(frozen=True)
class Tiny:
    """`matrices` are the stored modules with a 2-D weight, from the first block that has each."""

    config: dict[str, Any]
    matrices: list[str]

    @property
    def text_type(self) -> str:
        return str((self.config.get("text_config") or self.config)["model_type"])


def read_models(folder: Path) -> dict[str, Tiny]:
    """By architecture."""
    found: dict[str, Tiny] = {}
    for file in sorted(folder.glob("*/config.json")):
        config = json.loads(file.read_bytes())
        matrices: dict[str, str] = {}
        for shard in sorted(file.parent.glob("*.safetensors")):
            with safe_open(shard, "numpy") as stored:
                for name in sorted(stored.keys()):
                    if name.endswith(".weight") and len(stored.get_slice(name).get_shape()) == 2:
                        matrices.setdefault(pattern_of(name), name.removesuffix(".weight"))
        found.setdefault(config["architectures"][0], Tiny(config, list(matrices.values())))
    return found


def folded(architecture: str) -> str:
    """transformers spells some classes otherwise than the checkpoints that servers list."""
    return re.sub(r"_|For(CausalLM|ConditionalGeneration)$", "", architecture).lower()
