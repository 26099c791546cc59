"""A job's plan, as `quantize` will make it."""

from inspect import signature
from typing import Any

from qconvert.batch.jobs import Job
from qconvert.commands import options
from qconvert.commands.plan import decide, plan, report_on
from qconvert.planning.plan import Plan
from qconvert.reports.report import Report


def with_defaults(job: Job) -> dict[str, Any]:
    """Its options of `quantize`, but for the model."""
    _, *keywords = signature(plan).parameters.values()
    sizes = {"samples": options.CALIBRATION_SAMPLES, "seq_len": options.DEFAULT_SEQ_LEN}
    return {x.name: x.default for x in keywords} | sizes | (job.quantize or {})


def plan_of(job: Job, model: str) -> Plan:
    given, (_, *keywords) = with_defaults(job), signature(decide).parameters
    return decide(model, **{key: given[key] for key in keywords})


def plan_report(job: Job, made: Plan) -> Report:
    given = with_defaults(job)
    tokens = given["samples"] * given["seq_len"]
    return report_on(made, tokens, not job.verify.get("static"), job.limits.strict)
