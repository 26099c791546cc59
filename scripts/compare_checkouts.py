"""This checkout beside another, on one machine: the same bytes and figures, and as quick?

.venv/bin/python scripts/compare_checkouts.py OTHER

OTHER is a checkout of any commit, as `git worktree add` makes one. Calibrated bytes differ between
CPUs, so no test can hold them. The cases are those of tests/pinned.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench_plan import QWEN_72B, write_headers

ROOT = Path(__file__).resolve().parent.parent
SMALL_MODEL = QWEN_72B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "vocab_size": 32768,
}
ROUNDS = 7


def cpu_seconds(checkout: Path, work: Path, *words: str | Path) -> float:
    settings = {"PYTHONPATH": str(checkout), "QCONVERT_CACHE_GB": "0", "OMP_NUM_THREADS": "1"}
    line, before = [sys.executable, *words], os.times()
    ended = subprocess.run(line, cwd=work, env=os.environ | settings, capture_output=True)
    if ended.returncode:
        sys.exit((ended.stdout + ended.stderr).decode()[-3000:])
    after = os.times()
    return sum(getattr(after, x) - getattr(before, x) for x in ("children_user", "children_system"))


def differences(then: Any, now: Any, place: str = "") -> Iterator[str]:
    if isinstance(then, list) and isinstance(now, list):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then | now:
            yield from differences(then.get(key), now.get(key), f"{place}/{key}")
    elif then != now:
        yield f"{place}: {then!r:.200} is now {now!r:.200}"


def observed(checkout: Path, work: Path) -> dict[str, Any]:
    cpu_seconds(checkout, work, ROOT / "tests/pinned.py", "found.json")
    return json.loads((work / "found.json").read_text())


def compare_times(other: Path, work: Path) -> None:
    large = write_headers(work / "large", QWEN_72B)
    small = write_headers(work / "small", SMALL_MODEL)
    for file in (ROOT / "tests/released/source").glob("tokenizer*"):
        for model in (large, small):
            (model / file.name).write_bytes(file.read_bytes())
    data_free = "--target", "h200", "--kv-cache", "none", "--no-verify", "-o", "out", "--overwrite"
    lines: list[list[str | Path]] = [
        ["--help"],
        ["plan", large, "--target", "h200"],
        ["quantize", small, *data_free],
    ]
    for line in lines:  # in turns, so that a busy moment meets both
        rounds = [
            [cpu_seconds(x, work, "-m", "qconvert", *line) for x in (other, ROOT)]
            for _ in range(ROUNDS)
        ]
        then, now = map(min, zip(*rounds, strict=True))
        print(f"{line[0]}: {now:.2f} s of CPU, {now / then:.2f} times the other's {then:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    other = parser.parse_args().other.resolve()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        compare_times(other, work)
        then, now = observed(other, work), observed(ROOT, work)
    changes = list(differences(then, now))
    print("\n".join([*changes, f"{len(changes)} values differ, in {len(now)} cases"]))
    sys.exit(1 if changes else 0)


if __name__ == "__main__":
    main()
