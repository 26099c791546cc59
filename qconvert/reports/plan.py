"""A plan in a few lines."""

from qconvert.planning.plan import Plan
from qconvert.reports.text import printable, size
from qconvert.targets.serving import serving_kernel


def describe_plan(plan: Plan) -> str:
    target, tp = plan.deployment.target, plan.deployment.tp
    kernel = serving_kernel(plan.scheme, target)
    weights = sum(plan.source.specs[f"{module}.weight"].size for module in plan.schemes)
    share = weights / sum(spec.size for spec in plan.source.specs.values())
    served_by = f"{kernel.name}, {kernel.mode}" if kernel else "none"
    lines = [
        f"Plan for {plan.source.name} on {target.name}, tp {tp}",
        f"  scheme    {plan.scheme.name}, nearest rounding (vLLM's kernel: {served_by})",
        f"  layers    {len(plan.schemes)} linears, {share:.0%} of the parameters",
        *(
            f"  ignore    {pattern}: {len(modules)} linears, with those fused to them"
            for pattern, modules in plan.ignored.items()
        ),
        f"  KV cache  {'fp8, calibrated' if plan.kv_scales else '16-bit'}",
    ]
    if padding := plan.padding:
        widths = f"{padding.width} to {padding.padded_width}"
        lines.append(f"  padding   MLP width {widths}: {padding.reason}")
    lines.append(f"  size      {size(plan.source.nbytes)} to {size(plan.output_bytes)}")
    return printable("\n".join(lines))
