"""Of a model in fp32, what is not quantized is stored in the type that the server casts it to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import TensorSpec
from qconvert.models.layout import Layout
from qconvert.servers.vllm.dtypes import ROUTER, is_served_in_16_bits, serving_dtype
from qconvert.targets.gpus import Target

_STORED_AS = {"bfloat16": "BF16", "float16": "F16"}
_DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class Cast:
    """`names` are the fp32 tensors that become `dtype`, unless they are quantized."""

    dtype: str
    names: frozenset[str] = frozenset()

    def specs(self, specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        cast = {x: TensorSpec(_STORED_AS[self.dtype], specs[x].shape) for x in self.names}
        return {**specs, **cast}

    def config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Every release of transformers reads `torch_dtype`, so a config with neither gets that."""
        if not self.names:
            return dict(config)
        is_stated = any(key in config for key in _DTYPE_KEYS)
        return self._restated(config) | ({} if is_stated else {"torch_dtype": self.dtype})

    def _restated(self, section: Mapping[str, Any]) -> dict[str, Any]:
        inner = (key for key, x in section.items() if key.endswith("_config") and type(x) is dict)
        stated = {key: self.dtype for key in _DTYPE_KEYS if key in section}
        return {**section, **{key: self._restated(section[key]) for key in inner}, **stated}


def is_fp32(model: Checkpoint, layout: Layout) -> bool:
    """Configs are wrong about it. A 16-bit model may have small fp32 tensors on purpose."""
    large = [layout.embeddings, *(x for x in layout.linears if not ROUTER.search(f"{x}.weight"))]
    specs = (model.specs.get(f"{module}.weight") for module in large)
    return any(spec and spec.dtype == "F32" for spec in specs)


def plan_cast(model: Checkpoint, layout: Layout, target: Target, is_wanted: bool) -> Cast:
    dtype = serving_dtype(model.config, target)
    if not is_wanted or dtype not in _STORED_AS:
        return Cast(dtype)
    wide = ((name, spec) for name, spec in model.specs.items() if spec.dtype == "F32")
    wide = ((name, spec) for name, spec in wide if not spec.is_bound)
    return Cast(dtype, frozenset(x for x, spec in wide if is_served_in_16_bits(layout, x, spec)))
