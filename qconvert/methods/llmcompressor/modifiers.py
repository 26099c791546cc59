"""llmcompressor's modifiers for a plan. The method gives the steps, and the plan their targets."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from compressed_tensors.registry import standardize_lookup_name
from compressed_tensors.utils import match_modules_set, match_name
from llmcompressor.modeling.offset_norm import NormCalibrationModule
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import (
    AWQModifier,
    QuIPModifier,
    SmoothQuantModifier,
    SpinQuantModifier,
)
from llmcompressor.modifiers.transform.awq.dynamic_mappings import AWQ_DYNAMIC_MAPPING_REGISTRY
from llmcompressor.modifiers.transform.awq.mappings import (
    AWQ_MAPPING_REGISTRY,
    AWQMapping,
    default_mappings,
)
from llmcompressor.modifiers.transform.spinquant.mappings import infer_mapping_from_model
from llmcompressor.modifiers.transform.spinquant.norm_mappings import infer_norm_mapping_from_model
from torch import nn

from qconvert import rules
from qconvert.checkpoint.quantization import transforms
from qconvert.findings import Finding
from qconvert.methods.llmcompressor.model import Loaded
from qconvert.methods.llmcompressor.reordering import ReorderingGPTQ
from qconvert.methods.llmcompressor.schemes import check_observers, library_scheme
from qconvert.methods.refine.fold_sites import FoldSite, norm_guesses, reaches_other_blocks
from qconvert.models import roles
from qconvert.planning.llmcompressor_recipe.formats import Group, preset_of
from qconvert.planning.llmcompressor_recipe.recipe import (
    AUTOROUND,
    AWQ,
    GPTQ,
    QUANTIZERS,
    ROTATORS,
    SPINQUANT,
    Step,
)
from qconvert.planning.llmcompressor_recipe.rotations import transform_config
from qconvert.planning.plan import Plan


def modifiers(plan: Plan, loaded: Loaded, on_cpu: bool, findings: list[Finding]) -> list[Any]:
    recipe = plan.method.recipe
    groups = recipe.groups_of(plan.layout) if recipe else {}
    made = []
    for step in steps_of(plan):
        arguments = dict(step.arguments)
        if step.modifier in QUANTIZERS:
            units = {module: plan.layout.linears[module].unit for module in plan.schemes}
            own = {
                module: groups[unit][1] if recipe else None
                for module, unit in units.items()
                if not recipe or groups[unit][0] is step
            }
            if not own:
                continue
            arguments |= _targets(plan, loaded, own, step.modifier)
        elif step.modifier in ROTATORS:
            arguments |= _rotating(step, plan, loaded.network)
        elif step.modifier != AWQ and not arguments.get("mappings"):
            arguments["mappings"] = list(_smoothed(plan, loaded, findings))
        elif not (arguments.get("mappings") or _suits_awq(plan, loaded)):
            sites = _smoothed(plan, loaded, findings)
            arguments["mappings"] = [AWQMapping(norm, readers) for readers, norm in sites]
        if arguments.get("mappings") == []:  # it would take its own instead
            continue
        made.append(_create(step.modifier, arguments, on_cpu))
    return made


def _rotating(step: Step, plan: Plan, network: Any) -> dict[str, Any]:
    """Once SpinQuant is given its transforms, it no longer looks up the norms to fold."""
    found = {transforms.KEY: transform_config(step, plan.padded)}
    if step.modifier == SPINQUANT:
        found["mappings"] = infer_mapping_from_model(network)
        found["norm_mappings"] = infer_norm_mapping_from_model(network)
    return found


def check_arguments(plan: Plan) -> None:
    """Raises what llmcompressor would, before the model is loaded."""
    for step in steps_of(plan):
        if step.modifier not in QUANTIZERS:
            _create(step.modifier, dict(step.arguments), on_cpu=True)
            continue
        for group in step.groups or [None]:
            scheme = library_scheme((group and group.scheme) or plan.scheme, group)
            arguments = {**step.arguments, "config_groups": {"group": scheme}}
            check_observers(_create(step.modifier, arguments, on_cpu=True), step.modifier)


def steps_of(plan: Plan) -> tuple[Step, ...]:
    """A named method has llmcompressor's defaults, and the strength of its example for int8."""
    if plan.method.recipe:
        return plan.method.recipe.steps
    strength = 0.8 if plan.scheme.integer_inputs else 0.5
    gptq = Step(GPTQ, {})
    # Its second factor needs more than one scale for a matrix.
    awq = Step(AWQ, {"duo_scaling": not any(x.per_tensor for x in plan.schemes.values())})
    return {
        "gptq": (gptq,),
        "smoothquant": (Step("SmoothQuantModifier", {"smoothing_strength": strength}), gptq),
        "awq": (awq, Step("QuantizationModifier", {})),
        "autoround": (Step(AUTOROUND, {}),),
    }[plan.method.name]


def _create(name: str, arguments: dict[str, Any], on_cpu: bool) -> Any:
    if name == AUTOROUND:
        from llmcompressor.modifiers.autoround import AutoRoundModifier  # it loads slowly

        logging.getLogger("autoround").setLevel(logging.ERROR)  # it names data that it never reads
        # On a CPU, torch.compile needs a C++ compiler.
        for_cpu = {"enable_torch_compile": False, "device_ids": None}
        return AutoRoundModifier(**arguments | (for_cpu if on_cpu else {}))
    if arguments.get("reordered"):
        return ReorderingGPTQ(**arguments)
    if device := arguments.get("offload_device"):
        arguments["offload_device"] = torch.device(device)
    if name == "LogarithmicEqualizationModifier":
        return SmoothQuantModifier(**arguments | {"algorithm": "log_equalization"})
    kinds = (AWQModifier, GPTQModifier, QuantizationModifier, SmoothQuantModifier)
    rotators = (QuIPModifier, SpinQuantModifier)
    return next(kind for kind in (*kinds, *rotators) if kind.__name__ == name)(**arguments)


def _targets(
    plan: Plan, loaded: Loaded, own: Mapping[str, Group | None], modifier: str
) -> dict[str, Any]:
    """The largest set is named by its class, which is the only name that AutoRound matches."""
    sets: dict[str, list[str]] = defaultdict(list)
    for module, group in own.items():
        sets[f"{plan.schemes[module].name} {group and group.tuning}"].append(module)
    ranked = sorted(sets.values(), key=len)
    chosen = set(map(loaded.module_name, own))
    linears = (name for name, x in loaded.network.named_modules() if isinstance(x, nn.Linear))
    found: dict[str, Any] = {"ignore": [name for name in linears if name not in chosen]}
    schemes = {plan.schemes[module] for module in own}
    # AutoRound has its own arithmetic for some presets, which it knows by name alone.
    if modifier == AUTOROUND and len(schemes) == 1 and (preset := preset_of(*schemes)):
        return found | {"scheme": preset}
    groups = {}
    for number, modules in enumerate(ranked):
        names = ["Linear"] if modules is ranked[-1] else list(map(loaded.module_name, modules))
        scheme, asked = plan.schemes[modules[0]], own[modules[0]]
        groups[f"group_{number}"] = library_scheme(scheme, asked, names)
    if reordered := {loaded.module_name(x) for x in own if plan.schemes[x].weights.reordered}:
        found["reordered"] = reordered
    return found | {"config_groups": groups}


def _smoothed(plan: Plan, loaded: Loaded, findings: list[Finding]) -> Iterator[list[Any]]:
    """Each norm and its readers. llmcompressor's own table takes the wrong norm in Gemma."""
    for block, linears in plan.layout.by_block.items():
        guesses = [x for _, x in norm_guesses(plan.layout, linears)]
        # In OLMo 2, norms follow their layers.
        sites = [x[0] for x in guesses if x and _is_foldable(plan, loaded, x[0])]
        # A router is no linear layer in transformers.
        usable = [x for x in sites if all(y.role.group != roles.EXPERTS for y in x.readers)]
        for site in usable:
            if any(x.name in plan.schemes for x in site.readers):
                readers = [loaded.module_name(x.name) for x in site.readers]
                yield [readers, loaded.module_name(str(site.writer))]
        if len(usable) < len(guesses) and any(x.name in plan.schemes for x in linears):
            part = "the experts" if len(sites) == len(guesses) else "some layers"
            message = f"llmcompressor's smoothing does not suit {part} of {block}"
            fix = "nothing; --method refine balances more kinds of layer"
            findings.append(rules.finding("balance-skipped", block, message, fix))


def _is_foldable(plan: Plan, loaded: Loaded, site: FoldSite) -> bool:
    """llmcompressor divides a norm's weight, unless it knows that its class stores that less 1."""
    norm = loaded.network.get_submodule(loaded.module_name(str(site.writer)))
    if reaches_other_blocks(plan.layout, site):
        return False
    known = {*NormCalibrationModule.registered_names(), *NormCalibrationModule.registered_aliases()}
    if standardize_lookup_name(type(norm).__name__) in known:
        return True
    zeros = {name: torch.zeros_like(x) for name, x in norm.named_parameters()}
    tokens = torch.arange(site.channels).to(norm.weight)[None, None]
    return not torch.func.functional_call(norm, zeros, tokens).any()


def _suits_awq(plan: Plan, loaded: Loaded) -> bool:
    """For a class that it has no mappings for, llmcompressor takes Llama's, right or wrong."""
    if (kind := type(loaded.network).__name__) in AWQ_DYNAMIC_MAPPING_REGISTRY:
        return True
    if kind in AWQ_MAPPING_REGISTRY:
        return all(_resolves(x, loaded.network) for x in AWQ_MAPPING_REGISTRY[kind])

    def is_mapped(site: FoldSite) -> bool:
        norm, *readers = map(loaded.module_name, site.modules)
        mapped = [x.balance_layers for x in default_mappings if match_name(norm, x.smooth_layer)]
        is_whole = all(any(match_name(x, y) for own in mapped for y in own) for x in readers)
        return is_whole and _is_foldable(plan, loaded, site)

    blocks = (x for x in plan.layout.by_block.values() if not x[0].stack.is_tower)
    guesses = (x for linears in blocks for _, x in norm_guesses(plan.layout, linears))
    return all(x and is_mapped(x[0]) for x in guesses)


def _resolves(mapping: AWQMapping, network: Any) -> bool:
    """Its mappings for experts stop at a model whose first blocks are dense, such as GLM-4.5."""
    found = match_modules_set(network, (mapping.smooth_layer, *mapping.balance_layers))
    try:
        return all(len(smoothed) == 1 for smoothed, *_ in found)
    except ValueError:  # a block has only some of the layers
        return False
