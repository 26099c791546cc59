"""Checkpoints made by NVIDIA ModelOpt, which may be installed beside another interpreter."""

import copy
from pathlib import Path

from .corpus import Sound
from .files import narrow_to_bf16
from .samples import token_rows


def make(sound: Sound, source: Path, output: Path) -> None:
    import modelopt.torch.quantization as mtq
    import torch
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    config = copy.deepcopy(
        mtq.NVFP4_DEFAULT_CFG if sound.scheme == "NVFP4" else mtq.FP8_DEFAULT_CFG
    )
    if "cache" in sound.scheme:
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]

    def calibrate(model: torch.nn.Module) -> None:
        for ids in token_rows(tokenizer, 8):
            model(torch.tensor([ids]), logits_to_keep=1)

    with torch.no_grad():
        mtq.quantize(model, config, calibrate)
        export_hf_checkpoint(model, export_dir=output)
    tokenizer.save_pretrained(output)
    narrow_to_bf16(output, keep=("_scale", "_scale_2"))
