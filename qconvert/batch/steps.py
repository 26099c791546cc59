"""The two pieces of heavy work, as plain data that another process or machine can carry out."""

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from qconvert.commands.plan import decide
from qconvert.commands.quantize import check_device, quantize
from qconvert.commands.verify import verify
from qconvert.commands.verify_output import verify_written
from qconvert.errors import QconvertError, explain
from qconvert.findings import finding_from
from qconvert.options import QuantizeOptions
from qconvert.reports.report import Report, report_from


@dataclass(frozen=True)
class Step:
    """`target` names the GPUs on which it would run natively. `folder` is the job's."""

    job: str
    kind: Literal["quantize", "verify written", "verify"]
    folder: str
    target: str | None
    arguments: dict[str, Any]


# Raises QconvertError if the step could not run, however it ended.
Perform = Callable[[Step], Report]


def _quantize(folder: Path, require_native: bool = False, **arguments: Any) -> Report:
    if require_native:  # before the hours of work, not after
        options = QuantizeOptions(require_native=True, **arguments)
        check_device(decide(options), options)
    return quantize(output=folder, no_verify=True, overwrite=True, **arguments)


def _verify_written(folder: Path, notes: list[dict[str, Any]], **arguments: Any) -> Report:
    return verify_written(folder, notes=list(map(finding_from, notes)), **arguments)


_STEPS: dict[str, Callable[..., Report]] = {
    "quantize": _quantize,
    "verify written": _verify_written,
    "verify": lambda folder, **arguments: verify(**arguments),
}


def answer(step: Step) -> dict[str, Any]:
    """Does the step here. The answer is JSON, for `report_in`."""
    try:
        return {"report": _STEPS[step.kind](Path(step.folder), **step.arguments).to_dict()}
    except Exception as error:
        if os.environ.get("QCONVERT_DEBUG"):
            traceback.print_exception(error)
        problem = explain(error)
        return {"error": [problem.message, problem.hint], "is_expected": problem is error}


def report_in(answered: dict[str, Any]) -> Report:
    if "error" in answered:
        raise QconvertError(*answered["error"])
    return report_from(answered["report"])
