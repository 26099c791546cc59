"""One draw: makes the sound checkpoints, puts faults into each, and verifies them all."""

import json
import shutil
import subprocess
import time
import traceback
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any

import qconvert

from .families import blocks_of, folder_of
from .faults import put_fault
from .scoring import Row, is_caught, is_traced
from .sound import DECK, Recipe, draw_recipe, make

SIZE: dict[str, Any] = {"samples": 2, "seq_len": 64}
FAULTS_EACH = 4
_RECIPES = 5  # that are tried for one place in the deck


def read_rows(results: Path) -> list[Row]:
    lines = results.read_text(encoding="utf-8").splitlines() if results.exists() else []
    return [json.loads(line) for line in lines]


def verify(folder: Path, **options: Any) -> Row:
    started = time.process_time()
    row: Row = {"code": "", "where": "", "message": ""}
    try:
        report = qconvert.verify(folder, **SIZE, **options)
    except qconvert.QconvertError as error:  # status 2, which is no verdict on the checkpoint
        row |= {"verdict": "refused", "message": error.message.replace(str(folder), "")}
    except Exception:
        row |= {"verdict": "crashed", "message": traceback.format_exc()}
    else:
        kl = report.metrics.get("kl_mean")
        row |= {"verdict": report.verdict, "kl": kl and float(f"{kl:.3g}")}
        if first := next((x for x in report.findings if x.severity == "error"), None):
            row |= {"code": first.code, "where": first.where, "message": first.message}
    return row | {"seconds": round(time.process_time() - started, 1)}


def judge_fault(rng: Random, base: Path, folder: Path, **options: Any) -> Row:
    fault = put_fault(rng, base, folder, options["reference"], options["target"])
    row = verify(folder, **options)
    caught = is_caught(row["verdict"], row["message"], fault.places)
    blocks = blocks_of(options["reference"])
    traced = caught and (not row["where"] or is_traced(row["where"], fault.places, blocks))
    scores = {"caught": caught, "traced": traced, "to_tensor": row["where"] in fault.tensors}
    # The lists may be long, and the seed gives them again.
    return asdict(fault) | {"places": fault.places[:2], "tensors": fault.tensors[:2]} | row | scores


def _commit() -> str:
    line = [
        "git",
        "-C",
        str(Path(__file__).parent),
        "describe",
        "--always",
        "--dirty",
        "--exclude=*",
    ]
    return subprocess.run(line, capture_output=True, text=True).stdout.strip()


def _make(
    rng: Random, slot: tuple[str, str, str], source: Path, base: Path, accuracy_work: Path | None
) -> tuple[Recipe, list[str]]:
    """Also the recipes that their maker refused."""
    refused = []
    for _ in range(_RECIPES):
        recipe = draw_recipe(rng, *slot, source)
        try:
            shutil.rmtree(base, ignore_errors=True)
            make(recipe, source, base, accuracy_work)
        except Exception as error:
            refused.append(f"{recipe.scheme}: {error!r}"[:200])
        else:
            return recipe, refused
    raise RuntimeError(f"no checkpoint could be made for {slot}: {refused}")


def draw(
    work: Path,
    results: Path,
    seed: int,
    accuracy_work: Path | None = None,
    deck: Mapping[tuple[str, str, str], int] = DECK,
    faults_each: int = FAULTS_EACH,
) -> None:
    """It goes on where `results` ends. Each case has its own stream of random numbers."""
    work.mkdir(parents=True, exist_ok=True)
    done = {row.get("case") for row in read_rows(results)}

    def keep(row: Row) -> None:
        with results.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, separators=(",", ":")) + "\n")

    if not done:
        keep({"seed": seed, "commit": _commit(), "reused": accuracy_work is not None, **SIZE})
    slots = [slot for slot, count in deck.items() for _ in range(count)]
    Random(seed).shuffle(slots)
    for number, slot in enumerate(slots):
        cases = [str(number), *(f"{number}.{x}" for x in range(faults_each))]
        if done >= set(cases):
            continue
        source = Path(slot[0]) if Path(slot[0]).is_dir() else folder_of(slot[0])
        base, started = work / f"{seed}-{number}", time.process_time()
        recipe, refused = _make(Random(f"{seed} {number}"), slot, source, base, accuracy_work)
        made = asdict(recipe) | {"refused": refused, "making": round(time.process_time() - started)}
        options = {"reference": source, "target": recipe.target}
        if cases[0] not in done:
            keep({"case": cases[0]} | made | verify(base, **options))
        for case in (x for x in cases[1:] if x not in done):
            rng = Random(f"{seed} {case}")
            keep({"case": case} | judge_fault(rng, base, work / "damaged", **options))
