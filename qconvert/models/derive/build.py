"""transformers' model for a config, with real buffers and no parameters."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from qconvert.checkpoint.json_files import loosely, read_json
from qconvert.errors import first_line

_LARGE = 1 << 18  # values. Buffers are smaller, or not made empty
_MOST_TENSORS = 1 << 19
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn)
# Left over from training, these would change what the forward pass returns.
_PLAIN_OUTPUT = {
    **dict.fromkeys(["output_hidden_states", "output_attentions", "output_router_logits"], False),
    "return_dict": True,
}
_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}
_CLASSIFIERS = ("SequenceClassification", "TokenClassification")
_USUAL_CLASSES = ("ImageTextToText", "CausalLM", "SpeechSeq2Seq", "MultimodalLM", "")


class _NoLargeTensors(TorchFunctionMode):
    """accelerate allocates a parameter before it drops it.

    A layer's experts may take 30 GB, and smaller ones leave holes in the heap for each block.
    """

    made = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _RANDOM_FILLS:  # slow even where there are no values
            filled = args[0] if args else kwargs["tensor"]
            if filled.is_meta:
                return filled
        if func in _FACTORIES:
            self.made += 1
            if self.made > _MOST_TENSORS:
                raise OverflowError(f"it has over {_MOST_TENSORS:,} tensors")
            unallocated = func(*args, **(kwargs or {}) | {"device": "meta"})
            is_weight = func is torch.empty or unallocated.ndim == 3
            if is_weight and unallocated.is_floating_point() and unallocated.numel() >= _LARGE:
                return unallocated
        return func(*args, **kwargs or {})


class HiddenStates(BaseModelOutputWithPast):
    """An output that stands in for a part's. Each family passes on other fields of it."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def parse_config(content: Mapping[str, Any], code: Path | None = None) -> Any:
    """`code` is the folder of a model whose own code the user has allowed to run."""
    if code:
        usual = read_config(code, trust_remote_code=True)
        return type(usual).from_dict(dict(content), name_or_path=str(code))
    with TemporaryDirectory(prefix="qconvert-") as folder:  # AutoConfig reads only files
        Path(folder, "config.json").write_text(json.dumps(content))
        config = read_config(Path(folder), trust_remote_code=False)
    config.name_or_path = ""
    return config


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    content = read_json(folder / "config.json")
    own, named = loosely(content, "auto_map", dict), _named_class(content.get("architectures"))
    if not trust_remote_code and any(x.startswith(("AutoConfig", "AutoModel")) for x in own):
        if not named and content.get("architectures"):
            raise LookupError("its class is not one of transformers'")
        # Kimi-K2 comes with a copy of DeepSeek-V3's classes, and vLLM reads it as that.
        is_copy = named and str(own.get("AutoConfig")).endswith(f".{named.config_class.__name__}")
        if is_copy and content.get("model_type") not in CONFIG_MAPPING_NAMES:
            kind = named.config_class
            return kind.from_dict(content | {"model_type": kind.model_type})
    return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _named_class(architectures: Sequence[str] | None) -> Any:
    """transformers spells some otherwise than their makers, as Phimoe for PhiMoE."""
    for given in architectures or ():
        plain = given.lower().replace("_", "")
        spellings = (x for x in transformers.__all__ if x.lower().replace("_", "") == plain)
        named = getattr(transformers, given, None) or getattr(transformers, next(spellings, ""), 0)
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            return named
    return None


def build(config: Any, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    for section in (config, config.get_text_config()):
        section.update(_PLAIN_OUTPUT)
    make = _constructor(config, trust_remote_code)
    # On the meta device proper, RoPE's frequencies would have no values.
    with init_empty_weights(include_buffers=False), _NoLargeTensors():
        network = make(config, dtype=dtype, attn_implementation="eager")
    return network.eval().requires_grad_(False)


def _constructor(config: Any, trust_remote_code: bool) -> Callable[..., Any]:
    """The class that the config names, or else the usual one of its family."""
    own_classes = getattr(config, "auto_map", {}) if trust_remote_code else {}
    kinds = [
        x for x in _CLASSIFIERS if any(name.endswith(x) for name in config.architectures or ())
    ]
    # vLLM makes such a classifier of rows of the head, as it loads a model that generates.
    is_of_head = getattr(config, "classifier_from_token", None)
    kinds = [*([] if is_of_head else kinds), *_USUAL_CLASSES]
    autos = [getattr(transformers, f"AutoModel{x and 'For'}{x}") for x in kinds]
    if own := next((x for x in autos if x.__name__ in own_classes), None):
        return partial(own.from_config, trust_remote_code=True)
    named = None if is_of_head else _named_class(config.architectures)
    if named and (trust_remote_code or type(config) is named.config_class):
        return named._from_config
    auto = next((x for x in autos if type(config) in x._model_mapping), autos[-1])
    # Left unsaid, transformers would ask at the terminal whether to run the model's code.
    return partial(auto.from_config, trust_remote_code=False)


def cause_of(error: Exception) -> str:
    """A failed validation has its reason on the second line, and a KeyError has only the key."""
    text = first_line(error.__cause__ or error)
    return f"it does not know {text}" if isinstance(error, KeyError) else text


def is_the_configs_fault(config: Mapping[str, Any], error: Exception) -> bool:
    """Whether transformers knows the family, and refuses this config of it."""
    if isinstance(error, ImportError | OSError) or "auto_map" in config:
        return False
    sections = [config, *(x for key, x in config.items() if key.endswith("_config"))]
    kinds = [x["model_type"] for x in sections if isinstance(x, dict) and "model_type" in x]
    is_known = all(str(kind) in CONFIG_MAPPING for kind in kinds)
    return "model_type" in config and is_known and "Unrecognized config" not in str(error)


class AttentionName(str):
    """The name of an attention function of ours, which passes for the one that it wraps.

    Sparse attention asks whether the name is `eager` or `sdpa`, and only then builds its mask.
    """

    __hash__ = str.__hash__
    wraps = "eager"

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or self.wraps == other


def use_attention(network: nn.Module, name_for: Callable[[Any], AttentionName]) -> None:
    """In each part of the model that lets its attention function be chosen."""
    for part in network.modules():
        if isinstance(part, PreTrainedModel):
            files = {sys.modules[type(x).__module__] for x in part.modules()}
            has_choice = any(hasattr(x, "ALL_ATTENTION_FUNCTIONS") for x in files)
            part.config._attn_implementation = name_for(part) if has_choice else "eager"
