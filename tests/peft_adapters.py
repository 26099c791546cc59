"""Adapters that peft itself makes and merges, which are the judge of ours."""

import json
import shutil
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from qconvert.adapters.read import ADAPTER_WEIGHTS, open_adapter
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.commands.side_files import with_adapter

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TOKENS = torch.arange(3, 43).view(2, 20)


def load(folder, dtype=torch.float32):
    has_tower = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=dtype).eval()


def trained(base, folder, vocabulary=None, **settings):
    """Saves an adapter whose every trainable value has moved, and returns peft's model."""
    torch.manual_seed(0)
    model = load(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": LINEARS} | settings)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(model, config)
        for values in {x.data_ptr(): x for x in model.parameters() if x.requires_grad}.values():
            values += 0.03 * torch.randn_like(values)
        model.save_pretrained(folder)
    return model.eval()


def attached(model, adapter):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, adapter).eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits.float()


def merged_view(base, adapter):
    return with_adapter(open_checkpoint(base), open_adapter(adapter))


def saved(view, folder):
    folder.mkdir()
    tensors = {name: read_tensor(view, name).clone() for name in view.specs}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(view.config))
    return folder


def altered(adapter, copy, tensors=None, **config):
    shutil.copytree(adapter, copy)
    path = copy / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors:
        changed = tensors(load_file(adapter / ADAPTER_WEIGHTS))
        save_file({k: x.contiguous().clone() for k, x in changed.items()}, copy / ADAPTER_WEIGHTS)
    return copy
