"""Check qconvert on this machine's GPU, offline and within ten minutes, and write one JSON file.

Exit status: 0 if all passed, 1 if a step failed or hung, 2 if it could not start (as with no
GPU), and 3 if nothing failed but something did not run.
"""

# Only the standard library, and nothing that an older Python cannot parse: it must say what lacks.
from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
STEPS_FILE = Path(__file__).with_name("steps.py")
KIND, FORMAT = "qconvert-gpu-check", 1
# The seconds that each step is sure of. What one does not use goes to the next.
SECONDS = {"machine": 60, "self-test": 90, "quantize": 90, "verify": 80, "bench": 110, "tests": 130}
EXIT_STATUS = {"pass": 0, "fail": 1, "not-started": 2, "incomplete": 3}

_LEAST_PYTHON = (3, 11)
_EXIT_SECONDS = 3
_LOG_LINES = 40
_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|KEY|AUTH", re.IGNORECASE)
_PRIVATE = {
    r"\bhf_[A-Za-z0-9]{20,}": "<secret>",
    r"(?<=://)[^/\s@]+@": "",
    r"/(home|Users)/[^/\s'\"]+": "~",
}


def main(argv: Sequence[str]) -> int:
    given = _parser().parse_args(argv)
    output = given.output.expanduser().resolve()
    if sys.version_info < _LEAST_PYTHON:
        return _refuse("qconvert needs Python 3.11 or newer; set PYTHON to the path of one")
    names = [x for x in SECONDS if x == "machine" or x in (given.only or SECONDS)]
    steps: dict[str, dict[str, Any]] = {name: {"status": "not-run"} for name in names}
    report = {
        "kind": KIND,
        "format": FORMAT,
        "made": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "commit": _commit(),
        "rehearsal": given.rehearse,
        "verdict": "incomplete",
        "steps": steps,
    }
    try:
        if output.exists() and not _is_report(output):
            return _refuse(f"{output} is not a report of this check; name another with --output")
        with tempfile.TemporaryDirectory(prefix="qconvert-", ignore_cleanup_errors=True) as scratch:
            _run_all(report, output, Path(scratch), given.rehearse)
    except OSError as error:
        return _refuse(f"{error}; check --output, TMPDIR and the free space")
    _conclude(report, output)
    return EXIT_STATUS[report["verdict"]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/check_gpu", description=__doc__)
    add = parser.add_argument
    add("--rehearse", action="store_true", help="run every step on the CPU, at small sizes")
    add("-o", "--output", type=Path, default=Path(f"{KIND}.json"), help="default: %(default)s")
    add("--only", action="append", choices=SECONDS, help="give this step all the time; repeatable")
    return parser


def _refuse(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return EXIT_STATUS["not-started"]


def _commit() -> str | None:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=5
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _read(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def _is_report(path: Path) -> bool:
    is_small = path.is_file() and path.stat().st_size < 1 << 24
    return is_small and _read(path).get("kind") == KIND


def _run_all(report: dict[str, Any], output: Path, scratch: Path, rehearse: bool) -> None:
    """The file is written before and after each step, so that even a frozen machine leaves one."""
    steps = report["steps"]
    names, deadline = list(steps), time.monotonic() + sum(SECONDS.values())
    _write(report, output, scratch)
    with suppress(KeyboardInterrupt):
        for at, name in enumerate(names):
            limit = deadline - time.monotonic() - sum(SECONDS[x] for x in names[at + 1 :])
            print(f"{name:<10} ", end="", flush=True)
            steps[name] = _run(name, limit, scratch, rehearse)
            print(_line(steps[name]), flush=True)
            _write(report, output, scratch)
            if steps[name]["status"] == "no-gpu":
                break
    report["verdict"] = _verdict({step["status"] for step in steps.values()})
    _write(report, output, scratch)


def _verdict(statuses: set[str]) -> str:
    if "no-gpu" in statuses:
        return "not-started"
    if statuses & {"failed", "timed-out"}:
        return "fail"
    return "pass" if statuses == {"passed"} else "incomplete"


def _run(name: str, limit: float, scratch: Path, rehearse: bool) -> dict[str, Any]:
    """In a process of its own, which gives the GPU back however the step ends."""
    log, started = scratch / f"{name}.log", time.monotonic()
    with log.open("wb") as sink:
        child = subprocess.Popen(
            [sys.executable, "-P", str(STEPS_FILE), name, str(scratch), str(time.time() + limit)],
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=subprocess.STDOUT,
            cwd=scratch,
            env=_environment(scratch, rehearse),
            start_new_session=True,
        )
    try:
        status = child.wait(limit)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        unfinished = {"status": "failed", "summary": f"its process died ({how})"}
    except subprocess.TimeoutExpired:
        unfinished = {"status": "timed-out", "summary": f"it was stopped after {limit:.0f} s"}
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)  # with the self-test's child
        with suppress(subprocess.TimeoutExpired):  # it may be stuck inside the driver
            child.wait(_EXIT_SECONDS)
    step = unfinished | _read(scratch / f"{name}.json")
    step["seconds"] = round(time.monotonic() - started, 1)
    if step["status"] in ("failed", "timed-out"):
        step["log"] = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    return step


def _environment(scratch: Path, rehearse: bool) -> dict[str, str]:
    """Offline, and without the user's credentials, caches or options for pytest."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not _SECRET_NAME.search(name) and not name.startswith(("QCONVERT_", "PYTEST_"))
    }
    theirs = [os.path.realpath(x) for x in kept.get("PYTHONPATH", "").split(os.pathsep) if x]
    own = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), *theirs]),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "QCONVERT_CACHE": str(scratch / "cache"),
        "XDG_STATE_HOME": str(scratch / "state"),
        "TMPDIR": str(scratch),
    }
    on_cpu = {"QCONVERT_REHEARSE": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return kept | own | (on_cpu if rehearse else {})


def _line(step: dict[str, Any]) -> str:
    return f"{step['status']:<10} {step['seconds']:>4.0f} s  {step['summary']}"


def _public(value: Any, scratch: Path) -> Any:
    """Without secrets, and without the paths that would name a user or a project."""
    if isinstance(value, dict):
        return {key: _public(x, scratch) for key, x in value.items()}
    if isinstance(value, list):
        return [_public(x, scratch) for x in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if _SECRET_NAME.search(name) and len(secret) >= 8:
            value = value.replace(secret, "<secret>")
    places = {sys.base_prefix: "<python>", sys.prefix: "<python>", str(scratch): "<scratch>"}
    places |= {str(ROOT): "<checkout>", os.path.expanduser("~"): "~"}  # noqa: PTH111
    places |= {os.path.realpath(path): label for path, label in places.items()}
    for path in sorted(places.keys() - {"/", "/usr"}, key=len, reverse=True):
        value = re.sub(rf"{re.escape(path)}(?![\w-])", places[path], value)
    for pattern, instead in _PRIVATE.items():
        value = re.sub(pattern, instead, value)
    return value


def _write(report: dict[str, Any], output: Path, scratch: Path) -> None:
    text = json.dumps(_public(report, scratch), indent=1) + "\n"
    unfinished = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        unfinished.write_text(text)
        unfinished.replace(output)
    finally:
        unfinished.unlink(missing_ok=True)


def _conclude(report: dict[str, Any], output: Path) -> None:
    if report["verdict"] == "not-started":
        print("\nNo GPU can be used here, so nothing was checked.")
        print("--rehearse runs every step on the CPU, and PYTHON names another Python.")
    elif report["rehearsal"]:
        print(
            f"\n{report['verdict'].upper()}: a rehearsal on the CPU, which proves nothing of GPUs."
        )
    else:
        print(f"\n{report['verdict'].upper()}")
    print(f"The report is {output}. It is meant to be sent to qconvert's maintainers.")


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # or a step's process would keep the GPU
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
