"""Plan a tiny model in several ways, and give vLLM's loader the tensors that each plan has."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qconvert.checkpoint.quantization.dialects import parse
from qconvert.checkpoint.tensors import TORCH_DTYPES
from qconvert.commands.plan import decide
from qconvert.errors import QconvertError
from qconvert.findings import has_error
from qconvert.options import PlanOptions
from qconvert.planning.plan import Plan
from qconvert.servers.vllm.modules import architecture_of, declared_schemes

from ...child import in_a_line
from .build import Built, build, load
from .published import as_published

_MATRICES = (".weight", ".weight_packed")


def try_model(folder: Path) -> dict[str, Any]:
    try:
        first = decide(PlanOptions(model=str(folder), target="h100", scheme="fp8-dynamic"))
    except QconvertError as error:
        return {"outcome": "refused", "why": str(error)[:200]}
    for finding in first.findings:
        if finding.severity == "error" or finding.code == "names-unpublished":
            outcome = "refused" if finding.severity == "error" else "warned"
            return {"outcome": outcome, "why": finding.message}
    if not architecture_of(first.layout).is_seen:
        return {"outcome": "not built", "why": "vLLM's class cannot be built from the tiny config"}
    for label, plan in {"default": first, **dict(_other_plans(folder, first))}.items():
        if fault := next(_faults(folder, plan), None):
            return {"outcome": "wrong", "why": f"{label}: {fault}"}
    return {"outcome": "loads"}


def _other_plans(folder: Path, first: Plan) -> Iterator[tuple[str, Plan]]:
    """Half of the kinds of layer are left out, in one block each, and towers are quantized too."""
    units = {first.layout.linears[x].path: x for x in reversed(first.schemes)}
    has_tower = any(x.stack.is_tower for x in first.layout.linears.values())
    for scheme, start in (("nvfp4", 0), ("int8", 1)):
        ignore = tuple(list(units.values())[start::3])
        options: dict[str, Any] = {
            "scheme": scheme,
            "ignore": ignore,
            "quantize_vision": has_tower and not start,
        }
        try:
            plan = decide(PlanOptions(model=str(folder), target="h100", **options))
        except QconvertError:  # nothing is left
            continue
        if not has_error(plan.findings):
            yield scheme, plan


def _faults(folder: Path, plan: Plan) -> Iterator[str]:
    if declared_schemes(plan.padded, parse(plan.config)) != plan.schemes:
        yield "verify would read other schemes from the config than were planned"
    original = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    changed = {key: x for key, x in plan.config.items() if plan.source.config.get(key) != x}
    try:
        built = build(folder, as_published(original | changed))
    except Exception as error:
        yield in_a_line(error)
        return
    specs = plan.arrangement.stored_specs(plan.outputs)
    tensors = {x: torch.ones(y.shape, dtype=TORCH_DTYPES[y.dtype]) for x, y in specs.items()}
    matrices = {x: y for x, y in tensors.items() if y.ndim > 1 or x.endswith("_scale")}
    loaded = load(built, matrices.items())
    for name, tensor in matrices.items():
        # Another tensor may have stopped it.
        own = load(built, [(name, tensor)]) if loaded.error and not loaded.places[name] else loaded
        for fault in _misplaced(built, plan, name, tensor, list(own.places[name])):
            yield f"{fault} {own.error}"


def _misplaced(
    built: Built, plan: Plan, name: str, tensor: Tensor, places: list[str]
) -> Iterator[str]:
    is_narrow = tensor.element_size() == 1
    is_quantized = is_narrow or name.endswith("weight_scale")
    if not places and (name in plan.kv_scales or is_quantized) and _is_known(plan, name):
        yield f"{name} is not loaded"
    for place in places:
        held = dict(built.owner(place).named_parameters(recurse=False)).values()
        if is_narrow != any(x.element_size() == 1 for x in held) and name.endswith(_MATRICES):
            yield f"{name} is {tensor.dtype}, which vLLM does not build for {place}"


def _is_known(plan: Plan, name: str) -> bool:
    """Whether vLLM loads the original's tensor of this name at all."""
    architecture, module = architecture_of(plan.layout), name.rpartition(".")[0]
    stack = plan.layout.stack_of(name)
    if stack and stack.prefix in architecture.row.get("saved_roots", ()):
        return False
    if stack and stack.is_tower and f".{stack.layers - 1}." in name:  # some never build the last
        return False
    is_scale = name in plan.kv_scales
    is_expert = ".experts." in name and "experts" in architecture.row
    return is_scale or is_expert or architecture.module(module).is_seen


def report(results: Iterable[tuple[str, dict[str, Any]]]) -> bool:
    counts = Counter[str]()
    for name, result in results:
        outcome = result.get("outcome", "wrong")
        counts[outcome] += 1
        if outcome != "loads":
            print(f"{outcome:9} {name}: {result.get('why') or result['error']}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return not counts["wrong"]
