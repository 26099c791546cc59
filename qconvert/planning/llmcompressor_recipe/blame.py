"""Finds the key of a recipe that makes its plan fail, by planning again without it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from qconvert.checkpoint.quantization import transforms
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme, scheme_for
from qconvert.planning.llmcompressor_recipe.formats import Group
from qconvert.planning.llmcompressor_recipe.recipe import (
    ROTATORS,
    LlmcompressorRecipe,
    Step,
    refusal,
)
from qconvert.planning.llmcompressor_recipe.rotations import rotations_of
from qconvert.planning.plan import Plan, make_plan


def with_keys_at_fault(plan: Plan, override: Scheme | None, usual: Scheme) -> Plan:
    """A setting that the server refuses raises. A scheme fails the plan, as under --scheme."""
    recipe = plan.method.recipe
    if recipe is None or not _errors(plan):
        return plan
    for key, fix, simpler in _without_each_setting(recipe):
        for error in _cured(plan, simpler, override):
            why = f"{plan.deployment.server.title} cannot serve what {key} asks for"
            raise refusal(recipe.path, f"{why}: {error.message}", f"{fix}; or, {error.fix}")
    findings = plan.findings
    for group in () if override else recipe.groups:
        cured = _cured(plan, _with_scheme(recipe, group, usual), override)
        fix = f"change {group.key} in the recipe; or, "
        findings = [replace(x, fix=fix + x.fix) if x in cured else x for x in findings]
    return replace(plan, findings=findings)


def _without_each_setting(
    recipe: LlmcompressorRecipe,
) -> Iterator[tuple[str, str, LlmcompressorRecipe]]:
    if (cache := recipe.cache) and cache.is_per_head:
        shared = replace(recipe, cache=cache._replace(is_per_head=False))
        yield f"{cache.key}.strategy", "make it tensor", shared
    for step in (x for x in recipe.steps if x.modifier in ROTATORS):
        for key, fix, arguments in _simpler_rotations(step):
            steps = (replace(x, arguments=arguments) if x is step else x for x in recipe.steps)
            yield f"{step.modifier}.{key}", fix, replace(recipe, steps=tuple(steps))
    in_order, keys = recipe, [x.order_key for x in recipe.groups if x.order_key]
    for group in recipe.groups:
        if group.scheme and group.order_key:
            plain = scheme_for(replace(group.scheme.weights, reordered=False), None)
            in_order = _with_scheme(in_order, group, plain)
    if keys:
        yield keys[0], "make it weight, which needs no index of groups", in_order


def _simpler_rotations(step: Step) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """A saved recipe also spells out what its settings stand for."""
    given = {key: x for key, x in step.arguments.items() if key != transforms.KEY}
    also = ""
    if step.arguments.get(transforms.KEY):
        yield transforms.KEY, "remove it", given
        also = f", and remove {transforms.KEY}"
    kind = "random-hadamard"
    yield "transform_type", f"make it {kind}{also}", given | {"transform_type": kind}
    names = rotations_of(step)
    for name in names if len(names) > 1 else ():
        others = [x for x in names if x != name]
        yield "rotations", f"remove {name}{also}", given | {"rotations": others}
    yield "rotations", "remove the modifier", given | {"rotations": []}


def _with_scheme(recipe: LlmcompressorRecipe, group: Group, scheme: Scheme) -> LlmcompressorRecipe:
    def changed(groups: tuple[Group, ...]) -> tuple[Group, ...]:
        return tuple(replace(x, scheme=scheme) if x is group else x for x in groups)

    return replace(recipe, steps=tuple(replace(x, groups=changed(x.groups)) for x in recipe.steps))


def _errors(plan: Plan) -> list[Finding]:
    return [x for x in plan.findings if x.severity == "error"]


def _cured(plan: Plan, simpler: LlmcompressorRecipe, override: Scheme | None) -> list[Finding]:
    try:
        other = make_plan(
            plan.source.stored,
            override or simpler.scheme,
            plan.deployment,
            list(plan.ignored),
            plan.quantize_vision,
            replace(plan.method, recipe=simpler),
            lambda layout: simpler.choices(layout, override),
        )
    except QconvertError:  # then the change is no cure
        return []
    left = {(x.code, x.where) for x in _errors(other)}
    return [x for x in _errors(plan) if (x.code, x.where) not in left]
