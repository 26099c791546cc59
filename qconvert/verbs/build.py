"""The half of `quantize` that does the arithmetic: carries a plan out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.calibration.ranges import Ranges
from qconvert.calibration.rows import Row
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.record import Record, write_record
from qconvert.checkpoint.staging import staged
from qconvert.checkpoint.write import copy_side_files
from qconvert.errors import QconvertError
from qconvert.findings import Finding, merge
from qconvert.kernels.devices import parse_devices
from qconvert.methods.nearest import write_nearest
from qconvert.planning.needs import work_bytes
from qconvert.planning.plan import Plan


def build(
    plan: Plan,
    output: Path,
    record: Record,
    rows: Sequence[Row],
    device: str,
    overwrite: bool,
    trust_remote_code: bool,
) -> tuple[Plan, list[Finding]]:
    """Returns the plan as it was carried out, and the method's notes."""
    devices, notes, options = parse_devices(device), [], record.options
    tokens = (options.samples or 0) * (options.seq_len or 0)
    try:
        with staged(output, overwrite, work_bytes(plan, tokens)) as folder:
            if plan.needs_calibration:
                # Only a calibrated plan pays for importing transformers.
                from qconvert.methods.calibrate import Data
                from qconvert.methods.calibrated import write_calibrated
                from qconvert.runtime.model import Machine

                assert options.samples and options.seq_len
                data = Data(rows, options.samples, options.seq_len, options.calibration is None)
                machine = Machine(tuple(devices), trust_remote_code=trust_remote_code)
                plan, seen = write_calibrated(plan, data, machine, folder)
                record = replace(record, options=replace(options, samples=seen.samples))
                notes = seen.findings
            else:
                write_nearest(plan, Ranges(), devices[0], folder)
            copy_side_files(plan.source, folder)
            write_record(folder, record)
            # Last, since without it no loader takes the folder for a model.
            write_json(folder / "config.json", plan.config)
    except OSError as error:
        raise QconvertError(
            f"could not write {output}: {error}",
            "check the free space and the permissions, or choose another folder with -o",
        ) from error
    return plan, merge(notes)
