"""Whether a checkpoint holds the tensors, and the shapes, that its config implies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert.findings import Finding
from qconvert.formats.schemes import TensorSpec
from qconvert.layout.model import EMBEDDINGS, HEAD, LAYERS, Layout, Linear, split_layer_name
from qconvert.layout.roles import REQUIRED

_GET_AGAIN = "get the checkpoint again, or make it again from the original model"


def missing_tensor(name: str, why: str) -> Finding:
    return Finding("tensor-missing", "error", name, f"{name} is missing: {why}", _GET_AGAIN)


def wrong_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> Finding:
    message = f"{name} has the shape {list(found)}, where config.json implies {list(expected)}"
    return Finding("tensor-shape", "error", name, message, f"correct config.json, or {_GET_AGAIN}")


def check_complete(
    config: Mapping[str, Any], specs: Mapping[str, TensorSpec], layout: Layout
) -> Iterator[Finding]:
    yield from _missing_in_layers(specs, layout)
    needed = [EMBEDDINGS, *([HEAD] if config.get("tie_word_embeddings") is False else [])]
    for module in needed:
        if module not in layout.other_matrices:
            yield missing_tensor(f"{module}.weight", "the model cannot run without it")
    embeddings, vocabulary = specs.get(f"{EMBEDDINGS}.weight"), config.get("vocab_size")
    if embeddings and vocabulary and embeddings.shape != (vocabulary, layout.hidden):
        yield wrong_shape(f"{EMBEDDINGS}.weight", embeddings.shape, (vocabulary, layout.hidden))
    norms = [name for name in specs if name.endswith("norm.weight")]
    if norms and all(map(split_layer_name, norms)):
        yield missing_tensor("model.norm.weight", "the layers have norms, but no final one follows")
    yield from _extra_layers(config, layout)
    head_dim = head_size(config, layout)
    for linear in layout.linears.values():
        expected = _expected_shape(linear, layout, head_dim)
        if (linear.rows, linear.columns) != expected:
            yield wrong_shape(f"{linear.name}.weight", (linear.rows, linear.columns), expected)


def _extra_layers(config: Mapping[str, Any], layout: Layout) -> Iterator[Finding]:
    """Some families store their multi-token-prediction layers after the last block."""
    if config.get("num_nextn_predict_layers"):
        return
    for module in filter(split_layer_name, layout.other_matrices):
        message = f"{module} is stored, but config.json gives only {layout.layers} layers"
        yield Finding("tensor-unexpected", "error", module, message, "correct num_hidden_layers")


def head_size(config: Mapping[str, Any], layout: Layout) -> int:
    """Where the config is silent, the default differs by family, so the tensors decide."""
    if isinstance(config.get("head_dim"), int):
        return int(config["head_dim"])
    widths = Counter(x.split_size for x in layout.linears.values() if x.role.width == "queries")
    return (widths.most_common(1)[0][0] if widths else layout.hidden) // layout.heads


def _expected_shape(linear: Linear, layout: Layout, head_dim: int) -> tuple[int, int]:
    size = {
        "queries": layout.heads * head_dim,
        "keys": layout.kv_heads * head_dim,
        "queries+keys": (layout.heads + 2 * layout.kv_heads) * head_dim,
        "mlp": layout.width * linear.role.parts,
    }[linear.role.width]
    return (size, layout.hidden) if linear.role.split == "rows" else (layout.hidden, size)


def _missing_in_layers(specs: Mapping[str, TensorSpec], layout: Layout) -> Iterator[Finding]:
    """A dense model's layers are alike: each needs the weights and biases that any other has."""
    held: dict[int, set[str]] = defaultdict(set)
    for name in specs:
        layer, path = split_layer_name(name.removesuffix("_packed")) or (layout.layers, "")
        if layer < layout.layers and path.endswith((".weight", ".bias")):
            held[layer].add(path)
    wanted = set().union(*held.values())
    for choices in REQUIRED:
        options = [{f"{module}.weight" for module in modules} for modules in choices]
        wanted |= next((option for option in options if option & wanted), options[0])
    for layer in range(layout.layers):
        for path in sorted(wanted - held[layer]):
            yield missing_tensor(f"{LAYERS}.{layer}.{path}", "every layer needs one")
