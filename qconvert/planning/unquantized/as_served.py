"""A plan as `plan --quantization fp8` shows it: with what the server would make of the output."""

from dataclasses import replace

from qconvert.checkpoint.quantization.quantized_source import declared_method
from qconvert.findings import Finding, merge
from qconvert.formats.schemes import FP8_DYNAMIC
from qconvert.planning.gpu_memory import check_fit
from qconvert.planning.plan import Plan
from qconvert.planning.unquantized.flag import (
    check_flag,
    check_online,
    online_load,
    online_schemes,
    with_cure,
)
from qconvert.servers.deployment import Deployment
from qconvert.servers.fleet import on_each_member

_OF_16_BITS = ("weights-unquantized", "memory-insufficient", "memory-tight", "tp-indivisible")


def served_online(plan: Plan) -> Plan:
    """Only to be reported: its `schemes` are the server's, and none is ever written."""
    deployment, layout = plan.deployment, plan.padded
    if method := declared_method(plan.config):
        conflict = check_flag(method, bool(plan.schemes), deployment.server)
        return replace(plan, findings=merge([*conflict, *plan.findings]))

    def check_member(member: Deployment) -> list[Finding]:
        found = check_online(plan.config, layout, member)
        return with_cure(found, plan.source, plan.layout, member, is_online=True)

    schemes = online_schemes(layout, deployment.target, deployment.server)
    load = online_load(layout, schemes, plan.outputs)
    findings = [
        *on_each_member(deployment, check_member),
        *(x for x in plan.findings if x.code not in _OF_16_BITS),
        *check_fit(layout, FP8_DYNAMIC, load, deployment),
    ]
    return replace(plan, schemes=schemes, load=load, findings=merge(findings))
