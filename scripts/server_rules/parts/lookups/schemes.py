"""Which layers of a tiny model SGLang's loader leaves unfilled, as qconvert writes them."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from torch import Tensor

from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import TORCH_DTYPES
from qconvert.formats.schemes import TensorSpec
from qconvert.planning.plan import make_plan
from qconvert.planning.source_model import read_original
from qconvert.servers.deployment import Deployment
from qconvert.servers.sglang import modules
from qconvert.servers.sglang.schemes import TRIED, WHOLE
from qconvert.servers.sglang.server import Sglang
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS

from ...child import in_a_line
from ..architectures.no_gpu import OnCpu
from .observe import SPELLINGS, Built, build, load_all, with_published_keys

EMPTY, _FILLED = 0xFF, 0x3C  # bytes: NaN in each type of float, and a small number in each


def failing_schemes(folder: Path, version: str) -> dict[str, list[str]]:
    config = json.loads((folder / "config.json").read_bytes())
    row = modules.seen_class(tuple(config["architectures"]))
    # A class that wraps transformers' own loads every layer alike.
    if "modules" not in row or any("" in x.get("prefix", ()) for x in row.get("renames", ())):
        return {}
    source = open_checkpoint(folder)
    deployment = Deployment(TARGETS["sm90"], parse_server(f"sglang=={version}"), 1, False)
    has_tower = any(x.stack.is_tower for x in read_original(source)[1].linears.values())
    failing, anyway = defaultdict(set), None
    for scheme in TRIED:
        with patch.object(Sglang, "loads", lambda *_: True):
            plan = make_plan(source, scheme, deployment, quantize_vision=has_tower)
        if anyway is None:
            declared = {"quantization_config": plan.config["quantization_config"]}
            anyway = _excused(build(folder, with_published_keys(config | declared)), source.specs)
        try:
            built = build(folder, with_published_keys(plan.config), in_16_bits=False)
        except (AttributeError, NotImplementedError, ValueError) as error:
            if not isinstance(error, ValueError):  # which may be about a tiny model's odd shape
                failing[WHOLE].add(scheme.name)
            print(f"{folder.name} in {scheme.name}: {in_a_line(error)}", file=sys.stderr)
            continue
        unfilled = _unfilled(built, plan.arrangement.stored_specs(plan.outputs))[0] - anyway
        for module in modules.leading_modules(plan.layout):
            lookup = modules.lookup_of(plan.layout, module)
            if plan.schemes.get(module) == scheme and lookup and lookup.name in unfilled:
                failing[modules.key_of(plan.layout, module)].add(scheme.name)
    return {key: sorted(names) for key, names in failing.items()}


def emptied(built: Built) -> dict[str, list[Tensor]]:
    """The bytes of each layer's weights and scales, by the name that it asks under."""
    found = defaultdict(list)
    for module, (name, _) in built.asked.items():
        for key, x in module.named_parameters(recurse=False):
            if isinstance(module, LinearBase | FusedMoE) and "bias" not in key:
                found[name].append(x.data.view(-1).view(torch.uint8).fill_(EMPTY))
    return found


def _excused(built: Built, specs: Mapping[str, TensorSpec]) -> set[str]:
    """What stays unfilled in 16 bits too, for which the tiny model may be to blame.

    It is not if the loader takes all else, and passes over the experts without an error.
    """
    unfilled, has_raised = _unfilled(built, specs)
    experts = {name for module, (name, _) in built.asked.items() if isinstance(module, FusedMoE)}
    return unfilled if has_raised or unfilled - experts else set()


def _unfilled(built: Built, specs: Mapping[str, TensorSpec]) -> tuple[set[str], bool]:
    """Also whether the loader raised an error."""
    layers = emptied(built)
    tensors = {name: _filled(spec) for name, spec in specs.items()}
    lacking, has_raised = set(), False
    with torch.no_grad(), OnCpu():
        for respelled in SPELLINGS:
            errors = load_all(built.model, {respelled(name): x for name, x in tensors.items()})
            has_raised |= bool(errors)
            # A class may read a layer's `weight` afterwards, which a packed one does not have.
            owners = [x.obj for x in errors if isinstance(x, AttributeError)]
            lacking |= {x for k, (x, _) in built.asked.items() if any(k is y for y in owners)}
            left = {k for k, each in layers.items() if any(x.max() == EMPTY for x in each)}
            if not left:
                break
    return left | lacking, has_raised


def _filled(spec: TensorSpec) -> Tensor:
    raw = torch.full([spec.nbytes], _FILLED, dtype=torch.uint8)
    return raw.view(TORCH_DTYPES[spec.dtype]).reshape(spec.shape)
