"""The half of `quantize` that does the arithmetic: carries a plan out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from qconvert.calibration.ranges import Ranges
from qconvert.calibration.rows import Row
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.record import Options, Record, write_record
from qconvert.checkpoint.staging import staged
from qconvert.checkpoint.write import ShardWriter, copy_side_files
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.kernels.devices import parse_devices
from qconvert.layout.names import in_order
from qconvert.methods.nearest import quantized_tensors
from qconvert.planning.plan import Plan
from qconvert.progress import progress

if TYPE_CHECKING:
    from qconvert.methods.calibrate import Calibration


def build(
    plan: Plan,
    output: Path,
    record: Record,
    rows: Sequence[Row],
    device: str,
    overwrite: bool,
    trust_remote_code: bool,
) -> list[Finding]:
    """Returns calibration's notes."""
    devices = parse_devices(device)
    try:
        with staged(output, overwrite, plan.output_bytes) as folder:
            ranges, notes = Ranges(), []
            if plan.needs_calibration:
                seen = _calibrate(plan, rows, record.options, devices, trust_remote_code)
                ranges, notes = seen.ranges, seen.findings
                record = replace(record, options=replace(record.options, samples=seen.samples))
            writer = ShardWriter(folder, in_order(plan.outputs))
            with progress("Quantizing", plan.output_bytes) as advance:
                for name, tensor in quantized_tensors(plan, ranges, devices[0]):
                    writer.put(name, tensor)
                    advance(tensor.nbytes)
                    del tensor  # or the head would be read while the embeddings are still held
            writer.finish()
            copy_side_files(plan.source, folder)
            write_record(folder, record)
            # Last, since without it no loader takes the folder for a model.
            write_json(folder / "config.json", plan.config)
    except OSError as error:
        raise QconvertError(
            f"could not write {output}: {error}",
            "check the free space and the permissions, or choose another folder with -o",
        ) from error
    return notes


def _calibrate(
    plan: Plan,
    rows: Sequence[Row],
    options: Options,
    devices: Sequence[torch.device],
    trust_remote_code: bool,
) -> "Calibration":
    # Only a calibrated plan pays for importing transformers.
    from qconvert.methods.calibrate import Data, calibrate
    from qconvert.runtime.model import Machine
    from qconvert.runtime.weights import Weights

    assert options.samples and options.seq_len
    data = Data(rows, options.samples, options.seq_len, options.calibration is None)
    machine = Machine(tuple(devices), trust_remote_code=trust_remote_code)
    return calibrate(Weights(plan.source), plan.layout, plan.calibrated_points, data, machine)
