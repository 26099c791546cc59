"""The generator of the table of backends, on a small made-up release of vLLM."""

import sys
from textwrap import dedent

import pytest
from packaging.version import Version

from qconvert.targets.gpus import TARGETS
from scripts.server_rules.parts import backends
from scripts.server_rules.parts.backends.lazy_import import Importer
from scripts.server_rules.source import Settings, Source, Unreadable

METHODS = "model_executor/layers/quantization"
RELEASE = {
    "envs.py": "",
    "engine/arg_utils.py": "",
    "platforms/__init__.py": "raise SystemExit('it would look for a GPU')",
    "platforms/cuda.py": """
        import torch
        from vllm import kernels

        class NonNvmlCudaPlatform:
            @classmethod
            def check_and_update_config(cls, vllm_config):
                if torch.cuda.get_device_capability() < (8, 0):
                    if vllm_config.cache_config.cache_dtype != "auto":
                        raise ValueError("Too old for this cache. Buy another.")

            def fp8_dtype(self):
                return torch.float8_e4m3fn

            def choose(self, size, has_sink):
                if torch.cuda.get_device_capability() == (9, 0) and not has_sink:
                    return kernels.Rounding
                if size not in (64, 128):
                    raise ValueError(f"No head of {size} here")
                return kernels.Strict if has_sink else kernels.ByFloat
    """,
    "kernels.py": """
        import missing_kernels as ops
        from vllm._C import launch

        class ByFloat:
            name, rounds = "BY_FLOAT", False

            def forward(self, layer, query, cache):
                if cache is None:
                    return query
                return self.attend(layer, cache)

            def attend(self, layer, cache):
                return launch(cache, layer._k_scale_float)

        class Rounding:
            name, rounds = "ROUNDING", True

            def forward(self, layer, query, cache):
                return ops.attend(query, cache, layer._q_scale, layer._k_scale)

        class Strict(Rounding):
            name = "STRICT"

            def forward(self, layer, query, cache):
                assert layer._q_scale_float == 1.0, "No q_scale"
                return ops.attend(query, cache, layer._k_scale)
    """,
    "attention/selector.py": """
        from vllm.platforms import current_platform

        def get_attn_backend(head_size, use_mla=False, has_sink=False):
            if use_mla:
                raise NotImplementedError("No latents")
            return current_platform.choose(head_size, has_sink)
    """,
    "attention/layer.py": """
        import torch
        from .selector import get_attn_backend
        from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

        class Attention(torch.nn.Module):
            def __init__(self, heads, size, scale, kv_heads, cache_config, quant_config, **extra):
                self.kv_cache_dtype = cache_config.cache_dtype
                if quant_config and quant_config.kv_cache_scheme:
                    self.kv_cache_dtype = "fp8"
                for kind in "qkv":
                    self.register_buffer(f"_{kind}_scale", torch.tensor(1.0))
                    setattr(self, f"_{kind}_scale_float", 1.0)
                if quant_config:
                    self.quant_method = quant_config.get_quant_method(self)
                    self.quant_method.create_weights(self)
                self.impl = self.backend = get_attn_backend(size, has_sink="sinks" in extra)()
                self.query_quant = QuantFP8() if self.impl.rounds else None

            def forward(self, query):
                if self.query_quant is not None:
                    assert self.kv_cache_dtype == "fp8", "Only e4m3"
                    query = self.query_quant(query, self._q_scale)
    """,
    f"{METHODS}/input_quant_fp8.py": "",
    f"{METHODS}/kv_cache.py": """
        import torch

        class BaseKVCacheMethod:
            def __init__(self, config):
                self.scheme = config.kv_cache_scheme or {}

            def create_weights(self, layer):
                for kind in "qkv":
                    setattr(layer, f"{kind}_scale", torch.nn.Parameter(torch.tensor(-1.0)))

            def process_weights_after_loading(self, layer):
                for kind in "qkv":
                    getattr(layer, f"_{kind}_scale").copy_(getattr(layer, f"{kind}_scale"))
                    setattr(layer, f"_{kind}_scale_float", getattr(layer, f"{kind}_scale").item())
    """,
    f"{METHODS}/compressed_tensors/compressed_tensors.py": """
        from ..kv_cache import BaseKVCacheMethod

        class CompressedTensorsKVCacheMethod(BaseKVCacheMethod):
            def create_weights(self, layer):
                if self.scheme.get("strategy") == "attn_head":
                    raise NotImplementedError("One scale for each layer")
                super().create_weights(layer)

            def process_weights_after_loading(self, layer):
                layer._q_scale, layer._k_scale = layer.q_scale, layer.k_scale
                layer._v_scale = layer.v_scale
    """,
    "config/model.py": """
        class ModelConfig:
            def is_mm_prefix_lm(self):
                return self.hf_config.model_type in ("seeing", "staring")
    """,
}


def release(folder, files):
    for path, text in files.items():
        (folder / "vllm" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "vllm" / path).write_text(dedent(text))
    return Source("vllm", Version("0.1.0"), folder, (), Settings(folder))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    source = release(tmp_path_factory.mktemp("release"), RELEASE)
    return backends.read(source, [TARGETS[x] for x in ("sm75", "sm80", "sm90")])


def test_it_finds_the_backend_for_each_gpu_and_head_size(found):
    assert found["sm90 fp8_e4m3"] == {"*": {"name": "ROUNDING", "rounds_queries": True}}
    assert found["sm80 fp8_e4m3"] == {
        "64 128": {"name": "BY_FLOAT", "faults": ("kv_misread",)},
        "*": {"refusal": "No head of N here"},
    }
    assert found["sm75 fp8_e4m3"] == {"*": {"refusal": "Too old for this cache"}}
    assert found["sm90 fp8_e4m3 latent"] == {"*": {"refusal": "No latents"}}
    assert "sm90 fp8_e4m3 images" not in found  # it is as the plain case


def test_it_finds_what_the_forward_pass_asserts(found):
    assert found["sm90 fp8_e5m2"] == {"*": {"name": "ROUNDING", "refusal": "Only e4m3"}}
    strict = found["sm90 fp8_e4m3 sinks"]["64 128"]
    assert (strict["faults"], strict["other_faults"]) == (("q_misread",), ("q_asserted",))


def test_it_finds_what_holds_on_any_gpu(found):
    assert (found["scheme"], found["images"]) == ("forced", {"seeing": {}, "staring": {}})
    assert found["sm90 16-bit per_head"] == {"*": {"refusal": "One scale for each layer"}}


def test_a_release_of_another_shape_is_refused(tmp_path):
    files = {path: text for path, text in RELEASE.items() if path != "attention/layer.py"}
    with pytest.raises(Unreadable, match="Attention"):
        backends.read(release(tmp_path, files), [TARGETS["sm90"]])


def test_only_what_is_used_is_run_and_nothing_is_left_behind(tmp_path):
    text = "import subprocess\nUSED = subprocess.getoutput('echo ran') or 2\nUNUSED = 1 / 0"
    package = release(tmp_path, {"settings.py": text}).package
    assert Importer(package, {}, ()).find("settings:USED") == 2
    assert "vllm.settings" not in sys.modules
