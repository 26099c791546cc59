"""The tiny checkpoints that check_vllm_families.py serves, and how to write them."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

import qconvert

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import families
import tiny

ODD_WIDTH = 200  # suits no kernel
EVERY_EXPERT = {"num_experts_per_tok": 12, "topk_group": 2}


@dataclass(frozen=True)
class Case:
    """With no scheme it is the original. `lost` names scales that a control goes without."""

    family: str
    scheme: str | None = "fp8-dynamic"
    label: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    vision: dict[str, Any] = field(default_factory=dict)
    lost: str = ""

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.family, self.scheme or "original", self.label]))

    @property
    def has_tower(self) -> bool:
        return self.family in families.VISION


PLAIN_TOWER = {"quantize_vision": False}
NARROW = {"hidden_size": 192, "num_heads": 6}  # no whole blocks of 128, and it cannot be padded
CASES = [
    *(Case(family) for family in families.ALL),
    *(Case(family, "int8") for family in ("qwen2_5_vl", "mixtral")),
    *(Case(family, "nvfp4") for family in ("qwen3_vl", "qwen3_vl_moe")),
    *(Case(x, "w4a16-g32") for x in ("qwen2_5_vl", "gemma3", "mixtral", "qwen3_moe")),
    *(Case("qwen3_vl", x) for x in ("w4a16-g32-asym", "w4a16-channel", "int8-static-asym")),
    *(Case("mixtral", x) for x in ("fp8-static", "fp8-tensor-static", "int8-tensor-static")),
    *(Case(x, label="plain-tower", options=PLAIN_TOWER) for x in ("qwen2_5_vl", "gemma3")),
    Case("qwen2_5_vl", label="ignore", options={"ignore": ["*.1.*.q_proj", "*.blocks.0.*"]}),
    Case("llava", label="ignore", options={"ignore": ["*.layers.0.self_attn.*", "*.0.mlp.fc2"]}),
    Case("mixtral", label="ignore", options={"ignore": ["*.1.block_sparse_moe.experts.3.w1"]}),
    Case("qwen3_5", label="ignore", options={"ignore": ["*.in_proj_z"]}),
    Case("qwen3_vl_moe", "fp8-block", "mixed", vision=NARROW),
    Case("deepseek_v3", "fp8-block"),
    Case("deepseek_v3", None),  # on a CPU, vLLM differs from transformers on the original too
    # vLLM loads these without a word, so they show what the tolerance catches.
    Case("qwen2_5_vl", label="control", lost="visual.blocks.1.mlp.down_proj.weight_scale"),
    Case("qwen3_moe", label="control", lost="model.layers.1.mlp.experts.10.up_proj.weight_scale"),
]


def write_original(case: Case, folder: Path) -> Path:
    has_own_width = "moe_intermediate_size" in families.TEXT[case.family]
    text = {"moe_intermediate_size" if has_own_width else "intermediate_size": ODD_WIDTH}
    # Every token meets every expert: rounding would else send some tokens to other experts.
    routing = families.TEXT[case.family].keys() & EVERY_EXPERT.keys()
    text |= {key: EVERY_EXPERT[key] for key in routing}
    # Qwen2-VL's tower has a ratio in place of a width.
    vision = {} if case.family == "qwen2_vl" else {"intermediate_size": ODD_WIDTH}
    families.make_family(folder, case.family, text=text, vision=vision | case.vision)
    if case.family == "gemma3":  # vLLM looks these tokens up
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
        tokenizer.save_pretrained(folder)
    return folder


def write_quantized(case: Case, original: Path, folder: Path) -> Path:
    """For two ranks, so that every width is padded."""
    options: dict[str, Any] = tiny.QUICK | {"quantize_vision": case.has_tower}
    options |= {"method": "nearest", **case.options}
    target = "sm80" if str(case.scheme).startswith("int8") else "sm120"
    report = qconvert.quantize(
        original,
        output=folder,
        scheme=str(case.scheme),
        target=target,
        tp=2,
        no_verify=True,
        overwrite=True,
        **options,
    )
    if report.verdict == "fail":
        sys.exit(f"{case.name}: {report.findings}")
    return folder


def write_broken(case: Case, sound: Path, folder: Path) -> Path:
    return tiny.altered(sound, folder, tensors=lambda tensors: tensors.pop(case.lost))
