"""Carries out a plan that needs data, by its method."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from qconvert.checkpoint.write import writing
from qconvert.methods.calibrate import Calibration, Data, calibration_samples, measure
from qconvert.methods.mixed import mix
from qconvert.methods.nearest import write_nearest
from qconvert.methods.refine.run import refine
from qconvert.planning.plan import Plan
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import Weights


def write_calibrated(
    plan: Plan, data: Data, machine: Machine, folder: Path
) -> tuple[Plan, Calibration]:
    """Writes the shards. Under a budget, the plan that it returns has the mix that was chosen."""
    result = Calibration()
    samples = calibration_samples(plan.source, data, machine.trust_remote_code, result)
    # Beside the output, since the system's temporary folder may be small, or in memory.
    with TemporaryDirectory(dir=folder, prefix=".scratch-") as name:
        scratch = Path(name)
        if plan.budget:
            plan = mix(plan, samples, machine, scratch)
        if plan.method.name == "refine":
            with writing(folder, plan.outputs) as put:
                refine(plan, samples, machine, scratch, result, put)
        elif plan.method.is_peer:
            with redirect_stdout(sys.stderr):  # llmcompressor prints, even as it is imported
                from qconvert.methods.peer.run import write_by_peer

                write_by_peer(plan, samples, machine, scratch, result, folder)
        else:
            if points := plan.calibrated_points:
                measure(Weights(plan.source), plan.layout, points, samples, machine, result)
            write_nearest(plan, result.ranges, machine.devices[0], folder)
    return plan, result
