"""What llmcompressor's modifiers cannot make, known before the model is loaded."""

from collections.abc import Iterator

from qconvert.errors import QconvertError
from qconvert.formats.schemes import Scheme
from qconvert.planning.llmcompressor_recipe.formats import preset_of
from qconvert.planning.llmcompressor_recipe.recipe import AUTOROUND, AWQ, Step, refusal
from qconvert.planning.plan import Plan

# Its scales of other types than floats come out rightly only under these names.
_AUTOROUND_PRESETS = ("NVFP4", "MXFP4", "MXFP8")


def check_limits(plan: Plan) -> None:
    every = set(plan.schemes.values())
    if plan.method.name == "autoround":
        for why in _beyond_autoround(every | set(plan.budget.schemes if plan.budget else ())):
            raise QconvertError(why, "use --method refine or gptq, or another --scheme")
    if not (recipe := plan.method.recipe):
        return
    groups = recipe.groups_of(plan.layout)
    for step in recipe.steps:
        own = {x for name, x in plan.schemes.items() if groups[_unit(plan, name)][0] is step}
        for why, fix in _faults(step, own, every):
            raise refusal(recipe.path, why, fix)


def _unit(plan: Plan, module: str) -> str:
    return plan.layout.linears[module].unit


def _faults(step: Step, own: set[Scheme], every: set[Scheme]) -> Iterator[tuple[str, str]]:
    if step.modifier == AUTOROUND:
        for why in _beyond_autoround(own):
            yield f"{step.groups[0].key}: {why}", "use GPTQModifier, or another scheme"
    is_duo = step.modifier == AWQ and step.arguments.get("duo_scaling", True)
    if is_duo and not step.arguments.get("mappings") and any(x.per_tensor for x in every):
        yield f"{AWQ}.duo_scaling needs more than one scale for a matrix", "make it false"
    if step.weighs_columns and any(x.weights.reordered for x in own):
        key = next(x.order_key for x in step.groups if x.order_key)
        yield f"{key} cannot be combined with an imatrix observer", "make it weight"


def _beyond_autoround(schemes: set[Scheme]) -> Iterator[str]:
    for scheme in sorted(schemes, key=lambda x: x.name):
        has_small_scales = scheme.format.has_global_scale or scheme.format.has_e8m0_scales
        if has_small_scales and (len(schemes) > 1 or preset_of(scheme) not in _AUTOROUND_PRESETS):
            yield (
                "llmcompressor's AutoRound makes neither NVFP4 or MX weights with 16-bit inputs, "
                "nor a mix with those formats"
            )
        if not scheme.weights.symmetric:
            yield f"llmcompressor's AutoRound loses the zero points of {scheme.name}"
