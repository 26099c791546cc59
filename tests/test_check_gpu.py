"""`scripts/check_gpu`: its runner against stand-ins for the steps, and its steps on the CPU."""

import ast
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from qconvert.checks.self_test import run as self_test
from qconvert.checks.self_test import worker
from scripts.gpu_check import runner, steps

SCRIPT = Path(__file__).parents[1] / "scripts/check_gpu"
STAND_INS = """
import json, os, signal, sys
name, scratch = sys.argv[1:3]
result = {"status": "passed", "summary": os.environ["HF_HUB_OFFLINE"]}
%s
with open(f"{scratch}/{name}.json", "w") as file:
    json.dump(result, file)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "STEPS_FILE", tmp_path / "steps.py")

    def run(code="", *arguments):
        runner.STEPS_FILE.write_text(STAND_INS % code)
        status = runner.main(arguments)
        return status, json.loads(Path("qconvert-gpu-check.json").read_text())

    return run


def statuses(report):
    return {name: step["status"] for name, step in report["steps"].items()}


def test_the_limits_add_up_to_less_than_ten_minutes():
    assert runner.SECONDS.keys() == steps.STEPS.keys()
    assert sum(runner.SECONDS.values()) + len(runner.SECONDS) * runner._EXIT_SECONDS < 590


@pytest.mark.parametrize(
    ("word", "expected"), [("passed", 0), ("failed", 1), ("blocked", 3), ("cut-short", 3)]
)
def test_the_exit_status(check, word, expected):
    status, report = check(f"if name == 'verify': result['status'] = '{word}'", "--rehearse")
    assert (status, report["rehearsal"], report["format"]) == (expected, True, 1)
    assert statuses(report) == dict.fromkeys(runner.SECONDS, "passed") | {"verify": word}
    assert report["steps"]["tests"]["summary"] == "1"  # offline


def test_it_goes_on_after_a_crash_and_a_hang(check, tmp_path, monkeypatch):
    lock, ready, wait = tmp_path / "held", tmp_path / "ready", subprocess.Popen.wait

    def impatient(child, timeout=None):
        """The limit is short only once the step hangs, so a slow start cannot fail this test."""
        while "verify" in child.args and not ready.exists():
            time.sleep(0.01)
        return wait(child, 0 if "verify" in child.args else timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", impatient)
    status, report = check(f"""
if name == "self-test":
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)
if name == "verify":
    import fcntl
    fcntl.flock(held := open({str(lock)!r}, "w"), fcntl.LOCK_EX)
    os.fork()
    open({str(ready)!r}, "w")
    signal.pause()
""")
    odd = {"self-test": "failed", "verify": "timed-out"}
    assert (status, statuses(report)) == (1, dict.fromkeys(runner.SECONDS, "passed") | odd)
    assert report["steps"]["self-test"]["log"] == ["last words"]
    with FileLock(lock, timeout=30):  # the step's own child has gone too
        pass


def test_the_report_is_safe_to_send(check, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/data/people/ada")
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    private = ["/data/people/ada/x", "/home/bob/y", "0123456789abcdef", "hf_" + "a" * 30]
    private += ["https://eve:pw@host/", str(runner.ROOT), sys.prefix]
    _, report = check(f"""
assert "WANDB_API_KEY" not in os.environ
sys.exit(" ".join([scratch, *{private!r}]))
""")
    (line,) = report["steps"]["bench"]["log"]
    assert line.startswith("<scratch> ~/x ~/y <secret> <secret> https://host/ <checkout> <")


@pytest.mark.parametrize("content", ["my notes", '{"format": 1}', "[]"])
def test_only_its_own_report_is_replaced(check, tmp_path, content):
    check()
    assert statuses(check("", "--only", "bench")[1]) == {"machine": "passed", "bench": "passed"}
    (path := tmp_path / "mine.json").write_text(content)
    for output in (path, tmp_path, tmp_path / "absent/report.json"):
        assert runner.main(["-o", str(output)]) == 2
    assert path.read_text() == content and len(list(tmp_path.iterdir())) == 3


def launch(folder, python, *arguments, **variables):
    env = os.environ | {"PYTHON": str(python), **variables}
    done = subprocess.run([SCRIPT, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    return done, json.loads((folder / "qconvert-gpu-check.json").read_text())


def test_with_no_gpu_it_says_so(tmp_path):
    done, report = launch(tmp_path, sys.executable, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, report["verdict"]) == (2, "not-started")
    assert "sees no GPU" in done.stdout and "--rehearse" in done.stdout
    assert statuses(report) == dict.fromkeys(runner.SECONDS, "not-run") | {"machine": "no-gpu"}


def test_a_bare_python_is_told_what_blocks_each_step(tmp_path):
    (python := tmp_path / "bare/bin/python").parent.mkdir(parents=True)
    python.symlink_to(Path(sys.executable).resolve())
    settings = f"home = {python.resolve().parent}\ninclude-system-site-packages = false\n"
    (tmp_path / "bare/pyvenv.cfg").write_text(settings)
    done, report = launch(tmp_path, python, PYTHONPATH="")
    assert (done.returncode, set(statuses(report).values())) == (3, {"blocked"})
    assert report["steps"]["tests"]["missing"] == ["torch", "pytest", "triton"]
    assert "transformers" in report["steps"]["quantize"]["missing"]


@pytest.mark.parametrize(
    ("error", "status"),
    [(ModuleNotFoundError("", name="xxhash"), "blocked"), (ImportError("bad symbol"), "failed")],
)
def test_a_library_that_is_missed_in_mid_step(error, status, tmp_path, monkeypatch):
    def step(setting):
        raise RuntimeError("wrapped") from error

    monkeypatch.setitem(steps.STEPS, "bench", (step, (), False))
    assert steps.carry_out("bench", steps.Setting(tmp_path, 0, True))["status"] == status


def test_the_steps_run_on_the_cpu(tmp_path, monkeypatch):
    def in_this_process(device, tests):
        return [worker.judge_here(test, device) for test in tests]

    shapes = steps._shapes
    monkeypatch.setattr(self_test, "run_tests", in_this_process)
    monkeypatch.setattr(steps, "_options", lambda _: {"device": "cpu", "samples": 2, "seq_len": 32})
    monkeypatch.setattr(steps, "_shapes", lambda setting: shapes(setting)[:1])
    monkeypatch.setattr(steps, "_CUT", 32)
    # The kernels' own tests run every kind.
    kinds = self_test.all_kinds()[:5]
    monkeypatch.setattr(self_test, "all_kinds", lambda: kinds)
    monkeypatch.setattr("qconvert.kernels.timing._LEAST_SECONDS", 0)
    setting = steps.Setting(tmp_path, 0, rehearse=True)
    found = {name: steps.carry_out(name, setting) for name in steps.STEPS if name != "tests"}
    assert {x["status"] for x in found.values()} == {"passed"}, found
    assert found["verify"]["report"]["metrics"]["kl_mean"] > 0 and found["bench"]["timings"]
    assert found["machine"]["libraries"]["torch"] in torch.__version__


def run_tests(tmp_path, folder, **variables):
    code = "import sys, time; from pathlib import Path; from scripts.gpu_check import steps as s\n"
    code += "own = s.Setting(Path('.'), time.time() + 600, True, Path(sys.argv[1]))\n"
    code += "own.save('tests', s.carry_out('tests', own))"
    env = runner._environment(tmp_path, rehearse=True) | variables
    subprocess.run([sys.executable, "-c", code, folder], cwd=tmp_path, env=env, capture_output=True)
    return json.loads((tmp_path / "tests.json").read_text())


@pytest.mark.parametrize(
    ("body", "status", "counts"),
    [
        ("pass", "passed", {"passed": 2}),
        ("assert 1 == 2", "failed", {"passed": 1, "failed": 1}),
        ("import no_such_library", "blocked", {"passed": 1, "blocked": 1}),
        ("pass\nimport no_such_library", "blocked", {"blocked": 1}),
        ("pass\npytestmark = pytest.mark.skip", "failed", {"skipped": 2}),
        ("time.time = lambda: 1e12", "cut-short", {"passed": 1, "not-run": 1}),
        ("os._exit(1)", None, {"not-run": 2}),
    ],
)
def test_the_tests_are_counted(tmp_path, body, status, counts):
    (folder := tmp_path / "cases").mkdir()
    text = f"import os, pytest, time\ndef test_a():\n    {body}\ndef test_b():\n    pass\n"
    (folder / "test_some.py").write_text(text)
    found = run_tests(tmp_path, folder)
    assert (found.get("status"), found["counts"]) == (status, counts)
    assert found["missing"] == ["no_such_library"] * (status == "blocked")
    assert status or found["running"].endswith("test_a")


def test_the_few_slow_cases_do_not_keep_the_many_quick_ones_waiting(tmp_path):
    items = [SimpleNamespace(function=name) for name in "ssqqqqqq"]
    steps._Tally(steps.Setting(tmp_path, 0, True)).pytest_collection_modifyitems(items)
    assert "".join(item.function for item in items) == "sqqqsqqq"


def test_a_rehearsal_runs_the_gpu_tests_and_does_not_skip_them(tmp_path):
    chosen = "-k 'int8 and (test_ties or test_a_nan)'"
    found = run_tests(tmp_path, runner.ROOT / "tests/gpu/test_kernels.py", PYTEST_ADDOPTS=chosen)
    assert found["counts"]["passed"] >= 2 and found["status"] == "passed", found


@pytest.mark.parametrize("file", [steps.__file__, *(runner.ROOT / "tests/gpu").glob("*.py")])
def test_what_only_a_gpu_would_import_exists(file):
    for node in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("qconvert"):
            exec(ast.unparse(node), {})
