"""Verifies the sound checkpoints and the faults."""

import time
import traceback
from pathlib import Path
from typing import Any

import qconvert

from .cases import Row, append_row, chosen, read_rows
from .catalogue import FAULTS
from .corpus import SOUND, reference_of
from .damaged import damaged
from .scoring import caught, named


def verify(folder: Path, **options: Any) -> Row:
    started = time.monotonic()
    row: Row = {"errors": [], "kl": None}
    try:
        report = qconvert.verify(folder, **options).to_dict()
    except qconvert.QconvertError as error:  # status 2, which is no verdict on the checkpoint
        row |= {"verdict": "refused", "message": error.message}
    except Exception:
        row |= {"verdict": "crashed", "message": traceback.format_exc()}
    else:
        row |= {key: report[key] for key in ("verdict", "skipped", "layers")}
        row["kl"] = report["metrics"].get("kl_mean")
        for severity in ("error", "warning"):
            row[f"{severity}s"] = [
                {key: finding[key] for key in ("code", "where", "message", "count")}
                for finding in report["findings"]
                if finding["severity"] == severity
            ]
    return row | {"seconds": round(time.monotonic() - started, 1)}


def run(
    corpus: Path,
    results: Path,
    only: list[str],
    shard: tuple[int, int],
    samples: int | None,
    seq_len: int | None,
    sound: bool,
    faults: bool,
) -> int:
    """Returns how many cases have no checkpoint in the corpus."""
    names = [*(SOUND if sound or not faults else ()), *(FAULTS if faults or not sound else ())]
    done, absent = read_rows(results), 0
    for name in chosen(names, only, shard):
        if name in done:
            continue
        fault = FAULTS.get(name)
        base = SOUND[fault.base if fault else name]
        if not (corpus / base.name).exists():
            print(f"{name}: skipped, as {base.name} has not been made", flush=True)
            absent += 1
            continue
        size = {"samples": samples, "seq_len": seq_len}
        options = {"reference": reference_of(base, corpus), "target": base.target, **size}
        row: Row
        if fault:
            with damaged(fault, corpus) as copy:
                row = verify(copy.folder, tp=fault.tp, **options) | {"places": copy.places}
            right = caught(row) and named(row)
        else:
            row = verify(corpus / name, tp=base.tp, **options)
            right = row["verdict"] == "pass"
        append_row(results, {"name": name, "base": base.name} | size | row)
        errors = "".join(f", {error['code']} at {error['where']}" for error in row["errors"])
        mark = "ok   " if right else "WRONG"
        print(f"{mark} {name}: {row['verdict']}{errors} ({row['seconds']} s)", flush=True)
    return absent
