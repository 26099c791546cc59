"""Build vLLM's own class for a config, note what it asks, and follow tensors through its loader."""

import copy
import json
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import (
    CompilationConfig,
    ModelConfig,
    SpeculativeConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from ...child import in_a_line
from .attributes import is_draft, is_pooling
from .no_gpu import OnCpu
from .published import supply_key


@dataclass(frozen=True)
class Question:
    """A module looks itself up in the config under `names`: one, or one for each expert matrix.

    By then, the first `mappers` mappers have renamed the config's entries.
    """

    names: list[str]
    parts: list[str]
    mappers: int


@dataclass
class Built:
    model: Any = None
    config: Any = None
    # Some loaders read the tokenizer, so the folder must last as long as the model.
    folder: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)
    mappers: list[Any] = field(default_factory=list)
    questions: dict[Any, Question] = field(default_factory=dict)

    def parameters(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def owner(self, parameter: str) -> Any:
        return self.model.get_submodule(parameter.rpartition(".")[0])


@dataclass
class Loaded:
    """For each tensor, the parameters that it reached, each with the offset of its first value."""

    places: dict[str, dict[str, int]]
    error: str = ""


def build(
    folder: Path,
    config: Mapping[str, Any],
    quantized: Container[str] | None = None,
    mtp: bool = False,
) -> Built:
    """`config` takes the place of the folder's own. Names outside `quantized` count as ignored.

    With `mtp`, it builds the model's MTP layers, which vLLM serves as a model of their own.
    """
    while True:
        try:
            return _build(folder, config, quantized, mtp)
        except AttributeError as error:
            if not supply_key(error):
                raise


def _build(
    folder: Path, config: Mapping[str, Any], quantized: Container[str] | None, mtp: bool
) -> Built:
    built = Built()
    name = built.folder.name
    with _noting(built, quantized), OnCpu():
        for file in folder.iterdir():
            if file.name != "config.json" and file.suffix != ".safetensors":
                Path(name, file.name).symlink_to(file.resolve())
        Path(name, "config.json").write_text(json.dumps(config), encoding="utf-8")
        runner = "pooling" if is_pooling(config["architectures"][0]) else "auto"
        model_config = ModelConfig(name, runner=runner, dtype="bfloat16", enforce_eager=True)
        model_config.max_model_len = min(model_config.max_model_len, 512)
        built.config = VllmConfig(model_config, compilation_config=CompilationConfig(mode=0))
        if mtp:
            built.config.speculative_config = SpeculativeConfig(
                method="mtp",
                num_speculative_tokens=1,
                target_model_config=model_config,
                target_parallel_config=built.config.parallel_config,
            )
            model_config = built.config.speculative_config.draft_model_config
            if not is_draft(model_config.architectures[0]):
                raise LookupError("vLLM has no MTP class for it")
        with set_default_torch_dtype(torch.bfloat16):
            built.model = initialize_model(built.config, model_config=model_config)
    return built


@contextmanager
def _noting(built: Built, quantized: Container[str] | None) -> Iterator[None]:
    rename, look_up = (
        CompressedTensorsConfig.apply_vllm_mapper,
        CompressedTensorsConfig.get_scheme_dict,
    )

    def renaming(self: Any, mapper: Any) -> None:
        built.mappers.append(copy.deepcopy(mapper))
        rename(self, mapper)

    def looking_up(self: Any, layer: Any, layer_name: str | None = None) -> Any:
        name = layer_name or ""
        parts = list(self.packed_modules_mapping.get(name.rpartition(".")[2], []))
        asked = built.questions.setdefault(layer, Question([], parts, len(built.mappers)))
        if name not in asked.names:
            asked.names.append(name)
        return look_up(self, layer, layer_name) if quantized is None or name in quantized else None

    with patch.multiple(
        CompressedTensorsConfig, apply_vllm_mapper=renaming, get_scheme_dict=looking_up
    ):
        yield


def load(built: Built, tensors: Iterable[tuple[str, Tensor]]) -> Loaded:
    """What arrived before an error is kept: some loaders end by saying what is missing."""
    tensors = [(name, tensor.clone()) for name, tensor in tensors]
    flow, error = _Flow(dict(tensors)), ""
    try:
        with set_current_vllm_config(built.config), torch.no_grad(), OnCpu(), flow:
            built.model.load_weights(iter(tensors))
    except Exception as raised:
        error = in_a_line(raised)
    places: dict[str, dict[str, int]] = {name: {} for name, _ in tensors}
    for parameter, value in built.parameters().items():
        start, end = _offset(value), _offset(value) + value.numel() * value.element_size()
        for name, offset in flow.sources.get(_storage(value), {}):
            if start <= offset < end:  # two parameters may share a storage
                places[name].setdefault(parameter, offset)
    return Loaded(places, error)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


class _Flow(TorchDispatchMode):
    """For each storage, the tensors whose values have reached it, and at which offsets."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.sources: dict[int, list[tuple[str, int]]] = defaultdict(list)
        self.sources.update({_storage(tensor): [(name, 0)] for name, tensor in tensors.items()})
        self._kept: list[Tensor] = []  # or a later storage could get a freed one's address

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        read = inputs[1:] if func is torch.ops.aten.copy_.default else inputs
        names = {name for x in read for name, _ in self.sources.get(_storage(x), ())}
        for output in (x for x in tree_leaves(result) if isinstance(x, Tensor) and names):
            self._kept.append(output)
            self.sources[_storage(output)] += [(name, _offset(output)) for name in names]
        return result
