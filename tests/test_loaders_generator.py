"""The generator of the table of loaders, on a small made-up release."""

import json
from textwrap import dedent

import numpy as np
import pytest
from safetensors.numpy import save_file

from qconvert.servers.generated import file_of, read_part
from qconvert.servers.loaders.names import SPELLINGS, Fate
from scripts.server_rules.__main__ import generate
from scripts.server_rules.source import Settings, open_source

LAYERS = """
import torch
from torch import nn
import a_package_that_nobody_has

class LinearBase(nn.Module):
    def __init__(self, quant_config=None):
        super().__init__()
        if quant_config:
            quant_config.get_quant_method(self, prefix="").create_weights(self)
        else:
            self.weight = nn.Parameter(torch.empty(1))

class RadixAttention(nn.Module):
    def __init__(self, quant_config=None):
        self.kernel = {}[a_package_that_nobody_has.best_kernel()]  # fails, and decides nothing
        self.k_scale = None
        if quant_config:
            quant_config.get_quant_method(self, prefix="").create_weights(self)

class Quantization:
    @classmethod
    def from_config(cls, config):
        return cls()

    def get_quant_method(self, layer, prefix):
        return self

    def create_weights(self, layer):
        layer.k_scale, layer.v_scale = nn.Parameter(), nn.Parameter()
"""
MODELS = """
import re
from torch import nn
from sglang.srt.layers.all import LinearBase, RadixAttention

class Block(nn.Module):
    def __init__(self, quant_config, for_attention):
        self.self_attn = nn.Module()
        self.self_attn.o_proj = LinearBase(quant_config)
        self.self_attn.attn = RadixAttention(for_attention)
        self.gate = LinearBase()

class StrictForCausalLM(nn.Module):
    has_scales = True

    def __init__(self, config, quant_config):
        blocks = range(config.num_hidden_layers)
        self.model = nn.Module()
        self.model.layers = nn.ModuleList(
            [Block(quant_config, quant_config if self.has_scales else None) for _ in blocks]
        )

    def load_weights(self, weights):
        parameters = dict(self.named_parameters())
        for name, tensor in weights:
            name = re.sub(r"(?<=self_attn)\\.([kv]_scale)", r".attn.\\1", name)
            if name in parameters or not self.skips(name, tensor):
                parameters[name].data.copy_(tensor)
        raise RuntimeError("some weights are missing")

    def skips(self, name, tensor):
        return False

class ForgetfulForCausalLM(StrictForCausalLM):
    has_scales = False

    def skips(self, name, tensor):
        return True

class FussyForCausalLM(StrictForCausalLM):
    def skips(self, name, tensor):
        assert tensor.item() == 1.0, f"{name} would be lost"
        return True

class OpaqueForCausalLM(StrictForCausalLM):
    def load_weights(self, weights):
        raise OSError("it reads its files by itself")

EntryClass = [StrictForCausalLM, ForgetfulForCausalLM, FussyForCausalLM, OpaqueForCausalLM]
"""
CONFIGS = {
    "compressed_tensors/compressed_tensors": "CompressedTensorsConfig",
    "fp8": "Fp8Config",
    "modelopt_quant": "ModelOptFp8Config",
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    root = tmp_path_factory.mktemp("release")
    files = {
        "sglang-7.0.0.dist-info/METADATA": "Name: sglang\nVersion: 7.0.0\n",
        "sglang/srt/layers/all.py": LAYERS,
        "sglang/srt/models/all.py": MODELS,
    }
    for module, name in CONFIGS.items():
        text = f"from sglang.srt.layers.all import Quantization as {name}"
        files[f"sglang/srt/layers/quantization/{module}.py"] = text
    for name in ("Strict", "Forgetful", "Fussy", "Opaque"):
        config = {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()}
        files[f"models/{name}/config.json"] = json.dumps(config | {"num_hidden_layers": 2})
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(dedent(text))
    stored = {f"model.layers.0.{x}.weight": np.ones((2, 2)) for x in ("self_attn.o_proj", "gate")}
    for folder in (root / "models").iterdir():
        save_file(stored, folder / "model.safetensors")
    source = open_source(str(root), Settings(root / "cache", root / "models"), root)
    assert list(generate("loaders", [source], root / "out")) == []
    table = read_part("sglang", file_of("sglang", "loaders", root / "out"))
    return table.of(table.releases[0])


@pytest.mark.parametrize(
    ("name", "dialect", "expected"),
    [
        ("Strict", "compressed-tensors", (Fate.KEY_ERROR, Fate.LOADED, Fate.KEY_ERROR)),
        ("Strict", "none", (Fate.KEY_ERROR, Fate.KEY_ERROR, None)),
        ("Forgetful", "modelopt", (Fate.DROPPED, Fate.DROPPED, Fate.DROPPED)),
        ("Fussy", "fp8", (Fate.UNLESS_ONE, Fate.LOADED, Fate.UNLESS_ONE)),
    ],
)
def test_the_fate_of_each_spelling(rows, name, dialect, expected):
    letters = rows[f"{name}ForCausalLM"]["attention"]["self_attn"][dialect]
    fates = dict(zip(SPELLINGS[dialect], letters, strict=True))
    assert tuple(map(fates.get, ("q_scale", "k_scale", "k_proj.k_scale"))) == expected


def test_layers_without_a_config_and_tensors_that_stop_the_loader(rows):
    assert rows["StrictForCausalLM"]["plain"] == ["layers.#.gate"]
    assert rows["StrictForCausalLM"]["others"] == {"mtp": "K", "next block": "K"}
    assert "others" not in rows["ForgetfulForCausalLM"]


def test_a_loader_that_cannot_be_run_is_unknown(rows):
    assert list(rows["OpaqueForCausalLM"]) == ["unknown"]
