"""What `--method refine` would gain over the checkpoint that `auto` has made."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qconvert.options import MachineOptions, QuantizeOptions, command_line, listed
from qconvert.planning.plan import Plan
from qconvert.servers.vllm.lora import fused_widths


def refine_advice(
    plan: Plan, made: Mapping[str, Any], options: QuantizeOptions, output: str | Path
) -> dict[str, str]:
    """`made` is the plan as carried out."""
    is_mixed = not plan.budget and (plan.prices_int8 or plan.unpadded) and len(made["shares"]) > 1
    gain = f"keeps all in {plan.scheme.name}, and so runs faster" if is_mixed else "loses less"
    gain = "may meet the target in a smaller size" if plan.kl_target else gain
    is_moved = plan.scheme.format.gains_from_smoothing or made["kv_cache"] == "fp8"
    if is_moved or fused_widths(plan.layout, plan.deployment):
        advice = f"This {gain}; LoRA adapters of the original then need `qconvert adapt`:"
    else:
        advice = f"This takes longer to make, and {gain}:"
    kept = {x.name for x in options.declared().values() if x.in_shards}
    kept |= MachineOptions.declared().keys()
    given = {key: x for key, x in options.changed().items() if key in kept}
    given |= {"scheme": plan.scheme.name, "method": "refine", "ignore": plan.ignored}
    given |= {"columns": ",".join(listed(options.columns)) or None}
    command = command_line("quantize", options.model, given | {"output": f"{Path(output)}-refine"})
    return {"gain": advice, "command": command}
