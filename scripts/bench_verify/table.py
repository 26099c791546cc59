"""The results as Markdown."""

from collections.abc import Iterable
from pathlib import Path

from .cases import Row, read_rows
from .catalogue import FAULTS, GROUPS
from .corpus import LLMC, SOUND
from .scoring import caught, named, pinpointed


def print_table(header: list[object], lines: Iterable[list[object]]) -> None:
    rule: list[object] = ["---"] * len(header)
    for line in (header, rule, *lines):
        print(f"| {' | '.join(map(str, line))} |")
    print()


def fault_line(title: str, rows: list[Row], plain: dict[str, Row]) -> list[object]:
    outcomes = [plain.get(row["name"], {}).get("revealed") for row in rows]
    tried = [revealed for revealed in outcomes if revealed is not None]
    counts = (sum(map(test, rows)) for test in (caught, named, pinpointed))
    return [title, len(rows), *counts, f"{sum(tried)} of {len(tried)}" if tried else ""]


def sound_line(title: str, rows: list[Row]) -> list[object]:
    verdicts = [row["verdict"] for row in rows]
    passed, failed = verdicts.count("pass"), verdicts.count("fail")
    return [title, len(rows), passed, failed, len(rows) - passed - failed]


def is_reworked(base: str) -> bool:
    """By another tool, so that its bytes are not those of nearest rounding."""
    return SOUND[base].maker == LLMC and SOUND[base].method != "nearest"


def table(results: Path, plain: Path | None) -> None:
    rows, plain_rows = read_rows(results), read_rows(plain) if plain else {}
    faults = [rows[name] for name in FAULTS if name in rows]
    groups = {k: [rows[x.name] for x in group if x.name in rows] for k, group in GROUPS.items()}
    print_table(
        ["Faults", "Count", "Caught", "Named", "To the module or file", "Revealed by transformers"],
        (fault_line(k, v, plain_rows) for k, v in (groups | {"**All**": faults}).items() if v),
    )
    reworked = sum(is_reworked(row["base"]) for row in faults)
    print(f"{reworked} of the {len(faults)} are in others' GPTQ or smoothed checkpoints.")
    refused = sum(row["verdict"] == "refused" and caught(row) for row in faults)
    print(f"{refused} were caught as unreadable, with status 2.\n")

    sound = [rows[name] for name in SOUND if name in rows]
    makers: dict[str, list[Row]] = {}
    for row in sound:
        makers.setdefault(SOUND[row["name"]].maker, []).append(row)
    print_table(
        ["Sound checkpoints by", "Count", "Passed", "False alarms", "No verdict"],
        (sound_line(k, v) for k, v in (makers | {"**All**": sound}).items()),
    )

    wrong = [row for row in faults if not (caught(row) and named(row))]
    wrong += [row for row in sound if row["verdict"] != "pass"]
    for row in wrong:
        errors = "".join(f", `{error['code']}` at `{error['where']}`" for error in row["errors"])
        print(f"- `{row['name']}`: {row['verdict']}{errors}")
    if left := len(FAULTS) + len(SOUND) - len(faults) - len(sound):
        print(f"\n{left} cases have not been run.")
