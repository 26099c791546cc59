"""How vLLM serves a draft model: which it takes quantized, and what it calls their modules."""

import json
import re
import shlex
from collections.abc import Iterable

from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.errors import QconvertError
from qconvert.formats.schemes import Scheme
from qconvert.models.blueprint import Blueprint, UnsupportedLayout
from qconvert.models.drafts import AS_IT_IS, drafted_model, drafted_tokens
from qconvert.models.layout import Layout
from qconvert.servers.base import Launch
from qconvert.servers.vllm.architectures.table import LINEAR, Architecture, architecture_named

# vLLM's files for the drafts whose matrices are all known: the layers', and `fc`.
_KNOWN = (
    *("llama_eagle", "mistral_eagle", "cohere_eagle"),
    *("llama_eagle3", "qwen3_eagle3", "deepseek_eagle3", "qwen3_dflash"),
)
_TARGETS_LAYERS = 9999  # a draft's layers are numbered on from the target's, which is not known


def _file_of(blueprint: Blueprint) -> str:
    path = architecture_named((blueprint.architecture,)).row.get("class", "")
    return str(path.rpartition(".")[0].rpartition(".")[2])


def draft_architecture(blueprint: Blueprint) -> Architecture:
    """Raises UnsupportedLayout for one that is to be served as it is."""
    if _file_of(blueprint) not in _KNOWN:
        name = blueprint.architecture
        raise UnsupportedLayout(
            f"vLLM is not known to serve the draft {name} quantized; {AS_IT_IS}"
        )
    return architecture_named((blueprint.architecture,))


def draft_entries(layout: Layout, modules: Iterable[str]) -> list[str]:
    """For `ignore` or `targets`. They hold no layer's number, which depends on the target."""
    chosen, ends = set(modules), set[str]()
    for module in chosen:
        linear = layout.linears.get(module)
        alike = {k for k, x in layout.linears.items() if linear and _leaf(k) == _leaf(module)}
        if not alike <= chosen:
            message = f"{_leaf(module)} would differ between the draft's layers"
            raise QconvertError(message, "ignore it in all of them: vLLM numbers them anew")
        ends |= {_leaf(module), _leaf(linear.fused_name if linear else module)}
    return [rf"re:(.*\.)?{re.escape(end)}$" for end in sorted(ends)]


def _leaf(module: str) -> str:
    return module.rpartition(".")[2]


def draft_schemes(layout: Layout, declared: Quantization) -> dict[str, Scheme]:
    """The modules that the config quantizes. vLLM renames none of its entries."""
    found = {}
    for stored in (*layout.linears, *layout.other_matrices):
        if stored == layout.head:
            found[stored] = declared.scheme_of(stored, stored, "ParallelLMHead")
        elif linear := layout.linears.get(stored):
            owner = f"model.layers.{_TARGETS_LAYERS + linear.layer}"
            if not (
                _file_of(layout.blueprint) == "qwen3_eagle3" and linear.role.fused == "qkv_proj"
            ):
                owner += f".{stored.rsplit('.', 2)[1]}"
            names = (f"{owner}.{_leaf(x)}" for x in (stored, linear.fused_name))
            found[stored] = declared.scheme_of(next(names), next(names), LINEAR)
        elif stored != layout.embeddings:
            found[stored] = declared.scheme_of(f"model.{stored}", f"model.{stored}", LINEAR)
    return {name: scheme for name, scheme in found.items() if scheme}


def draft_command(launch: Launch) -> str:
    assert launch.layout and launch.layout.blueprint.draft
    method, tp = launch.layout.blueprint.draft, launch.tp
    config, place = launch.checkpoint.config, launch.checkpoint.location
    tokens = drafted_tokens(config, method)
    settings = {"method": method, "model": place.name, "num_speculative_tokens": tokens}
    settings |= {"revision": place.revision} if place.revision else {}
    words = [*launch.variables, "vllm", "serve", drafted_model(config)]
    words += ["--tensor-parallel-size", str(tp)] * (tp > 1)
    return shlex.join([*words, *launch.flags, "--speculative-config", json.dumps(settings)])
