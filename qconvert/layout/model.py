"""A model's layout: its decoder's linear layers, how a server fuses them, and everything else."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from qconvert.formats.schemes import TensorSpec
from qconvert.layout.roles import ROLES, Role

LAYERS = "model.layers"
EMBEDDINGS = "model.embed_tokens"
HEAD = "lm_head"
WIDTH_KEY = "intermediate_size"
MAX_LAYERS = 1024

_IN_LAYER = re.compile(rf"{re.escape(LAYERS)}\.(\d+)\.(.+)")


class UnsupportedLayout(ValueError):
    """The model is not one whose every matrix qconvert can account for."""


@dataclass(frozen=True)
class Linear:
    name: str
    layer: int
    role: Role
    rows: int
    columns: int

    @property
    def fused_name(self) -> str:
        return f"{LAYERS}.{self.layer}.{self.role.fused}"

    @property
    def split_size(self) -> int:
        return self.rows if self.role.split == "rows" else self.columns


@dataclass(frozen=True)
class Layout:
    """`other_matrices` are the modules outside the decoder: embeddings, head, MTP layers."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    width: int
    linears: dict[str, Linear]
    other_matrices: tuple[str, ...]

    @property
    def attention_modules(self) -> list[str]:
        return [f"{LAYERS}.{layer}.self_attn" for layer in range(self.layers)]

    def fused_groups(self) -> dict[str, list[Linear]]:
        """The linears that a server joins into one matrix, in its order, by that matrix's name."""
        groups = defaultdict(list)
        for linear in self.linears.values():
            groups[linear.fused_name].append(linear)
        return dict(groups)

    def with_width(self, width: int) -> "Layout":
        def widened(linear: Linear) -> Linear:
            if linear.role.width != "mlp":
                return linear
            if linear.role.split == "rows":
                return replace(linear, rows=width * linear.role.parts)
            return replace(linear, columns=width)

        linears = {name: widened(linear) for name, linear in self.linears.items()}
        return replace(self, width=width, linears=linears)


def split_layer_name(name: str) -> tuple[int, str] | None:
    """`model.layers.3.mlp.up_proj` gives `(3, "mlp.up_proj")`."""
    found = _IN_LAYER.fullmatch(name)
    return (int(found[1]), found[2]) if found else None


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key under which layer 2 comes before layer 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in name.split(".")]


def read_layout(config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> Layout:
    """Works on original and quantized checkpoints alike. Raises UnsupportedLayout."""
    _refuse_other_kinds(config, specs)
    layers, heads = _count(config, "num_hidden_layers"), _count(config, "num_attention_heads")
    if layers > MAX_LAYERS:
        raise UnsupportedLayout(f"its config gives {layers} layers, and the limit is {MAX_LAYERS}")
    linears, others = [], []
    for module, shape in _matrices(specs).items():
        layer, path = split_layer_name(module) or (layers, "")
        if layer >= layers:
            others.append(module)
        elif path in ROLES and len(shape) == 2:
            linears.append(Linear(module, layer, ROLES[path], shape[0], shape[1]))
        else:
            raise UnsupportedLayout(f"{module} is a matrix whose purpose qconvert does not know")
    if not linears:
        raise UnsupportedLayout(f"it has no linear layers under {LAYERS}")
    order = list(ROLES)
    linears.sort(key=lambda linear: (linear.layer, order.index(linear.name.split(".", 3)[3])))
    kv_key = "num_key_value_heads"
    return Layout(
        layers=layers,
        hidden=_count(config, "hidden_size"),
        heads=heads,
        kv_heads=_count(config, kv_key) if config.get(kv_key) else heads,
        width=_count(config, WIDTH_KEY),
        linears={linear.name: linear for linear in linears},
        other_matrices=tuple(sorted(others, key=natural_order)),
    )


def _refuse_other_kinds(config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> None:
    if "vision_config" in config or "audio_config" in config:
        raise UnsupportedLayout("it is a multimodal model")
    if any(".experts." in name for name in specs):
        raise UnsupportedLayout("it is a mixture-of-experts model")
    if not any(name.startswith(f"{LAYERS}.") for name in specs):
        raise UnsupportedLayout(f"it has no tensors under {LAYERS}, as Llama-like decoders do")
    classes = config.get("architectures")
    if classes and "ForCausalLM" not in str(classes):
        raise UnsupportedLayout(f"its architectures are {classes}, not a causal language model")


def _count(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key)
    if type(value) is not int or value < 1:
        raise UnsupportedLayout(f"{key} in its config is {value!r}, not a positive whole number")
    return value


def _matrices(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[int, ...]]:
    """Each module that holds a matrix, with the shape that the matrix stands for."""
    shapes = {}
    for name, spec in specs.items():
        module, _, suffix = name.rpartition(".")
        if len(spec.shape) < 2:
            continue
        if suffix == "weight_packed":
            shapes[module] = (*spec.shape[:-1], spec.shape[-1] * 2)
        elif suffix == "weight" and not module.endswith("norm"):
            shapes[module] = spec.shape
    return shapes
