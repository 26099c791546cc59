"""Builds a tiny random model of a type, and checks that transformers alone can run it.

from scripts.sweep.build import build
built = build("gemma4", folder)
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from . import in_transformers
from .configs import tiny_config, value_of
from .entries import Entry, entries
from .processors import processor_facts, save_processor

_MOST_PARAMETERS = 40e6
_SOURCES = ("build", "configs", "in_transformers", "processors", "tokenizer")


@dataclass(frozen=True)
class Built:
    folder: Path
    image_prompt_tokens: int = 0  # of a short question about one image; 0 if it takes none
    takes_audio: bool = False
    lacks: str = ""  # why its processor cannot be given all that the model takes


def build(entry: Entry | str, folder: Path) -> Built:
    """Saves the model in `folder`, which must be new or empty, as `save_pretrained` does.

    Raises ImportError if the type needs a package that is not installed.
    """
    entry = entries()[entry] if isinstance(entry, str) else entry
    config = tiny_config(entry)
    save_processor(entry, config, folder)
    _random_model(entry, config).save_pretrained(folder)

    model = in_transformers.load(entry, folder)
    in_transformers.run_on_text(model, folder)
    lacks, tokens = processor_facts(entry).get("no_audio", ""), 0
    takes_audio = not lacks and (entry.kind == "audio" or bool(value_of(config, "audio_config")))
    try:
        if value_of(config, "vision_config") or entry.kind == "vision":
            tokens = in_transformers.run_on_image(entry, model, folder)
        if takes_audio:
            in_transformers.run_on_audio(entry, model, folder)
    except ImportError as error:
        lacks, takes_audio = first_sentence(error), False
    return Built(folder, tokens, takes_audio, lacks)


def cached(entry: Entry | str, models: Path) -> Built:
    """`models/NAME`, built again only if the builder or transformers has changed."""
    entry = entries()[entry] if isinstance(entry, str) else entry
    folder, record = models / entry.name, models / f"{entry.name}.json"
    stamp = _stamp(entry)
    known = json.loads(record.read_text()) if record.exists() else {}
    if known.get("stamp") == stamp and (folder / "config.json").exists():
        return Built(folder, **known["built"])
    if known and folder.exists():  # only what an earlier build made is removed
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    record.write_text(json.dumps({"stamp": None}))
    built = build(entry, folder)
    facts = {key: value for key, value in vars(built).items() if key != "folder"}
    record.write_text(json.dumps({"stamp": stamp, "built": facts}))
    return built


def first_sentence(error: Exception) -> str:
    return " ".join(str(error).split(". ")[0].split())


def _stamp(entry: Entry) -> str:
    code = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in _SOURCES]
    facts = tiny_config(entry).to_json_string(), processor_facts(entry)
    packages = [bool(find_spec(name)) for name in ("librosa", "torchaudio")]
    everything = entry, code, facts, packages, transformers.__version__
    return hashlib.sha256(repr(everything).encode()).hexdigest()


def _random_model(entry: Entry, config: Any) -> Any:
    def new() -> Any:
        # From the config as it will be read back, since reading can change it.
        return entry.model_class._from_config(type(config).from_dict(config.to_dict()))

    with torch.device("meta"):
        sizes = {name: tensor.numel() for name, tensor in new().named_parameters()}
    if sum(sizes.values()) > _MOST_PARAMETERS:
        raise ValueError(f"it is not tiny, above all in {max(sizes, key=lambda x: sizes[x])}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = new()
        for name, tensor in model.state_dict().items():
            _perturb(name, tensor, config)
    return model.to(torch.bfloat16)


def _perturb(name: str, tensor: torch.Tensor, config: Any) -> None:
    """Norms, biases and some routers start as one value throughout, which would hide their loss."""
    if not tensor.numel() or tensor.min() != tensor.max():
        return
    if tensor.is_floating_point():
        tensor += torch.randn_like(tensor) * (0.02 if tensor.ndim > 1 or "bias" in name else 0.1)
    elif tensor.ndim == 2:  # a table that sends each token to its experts
        scores = torch.rand(len(tensor), value_of(config, "n_routed_experts"))
        tensor.copy_(scores.topk(tensor.shape[1]).indices)
