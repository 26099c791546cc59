"""One step of `scripts/check_gpu`: `steps.py NAME SCRATCH DEADLINE` writes SCRATCH/NAME.json.

Every library is imported inside the step that needs it, so that its absence blocks no other.
"""

import json
import os
import platform
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Result = dict[str, Any]

_LIBRARIES = ("torch", "triton", "transformers", "numpy", "llmcompressor", "vllm", "pytest")
_CARD_FACTS = "name,memory.total,memory.used,compute_mode,mig.mode.current,driver_version"
# Two of Llama-3-8B's blocks. A rehearsal cuts every width to a sixteenth.
_WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 2}
_CUT = 16
_EMULATED_TARGET = "sm120"
_SECONDS_FOR_A_TEST = 45
_MOST_FAILURES = 40


@dataclass(frozen=True)
class Setting:
    """`deadline` is when the step will be killed."""

    scratch: Path
    deadline: float
    rehearse: bool
    tests: Path = Path(__file__).resolve().parents[2] / "tests/gpu"

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda:0"

    def save(self, name: str, result: Result) -> None:
        unfinished = self.scratch / f"{name}.unfinished"
        unfinished.write_text(json.dumps(result, default=str))
        unfinished.replace(self.scratch / f"{name}.json")


def machine(setting: Setting) -> Result:
    facts: Result = {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": os.cpu_count(),
        "libraries": {name: _version(name) for name in _LIBRARIES},
        "nvidia_smi": _nvidia_smi(),
    }
    setting.save("machine", facts)
    if _missing("torch"):
        facts |= _blocked(["torch"])
        if not (setting.rehearse or facts["nvidia_smi"] or Path("/dev/kfd").exists()):
            facts["summary"] += ", and no GPU was found"
        return facts
    import torch

    from qconvert.kernels import devices, readiness

    (device,) = devices.parse_devices("cpu" if setting.rehearse else "auto")
    if device.type == "cpu" and not setting.rehearse:
        why = readiness.unusable_gpu() or f"torch {torch.__version__} sees no GPU"
        return facts | {"status": "no-gpu", "summary": str(why)}
    name, architecture = devices.device_name(device), devices.architecture_name(device)
    facts |= {"device_name": name, "architecture": architecture, "gpus": torch.cuda.device_count()}
    facts["versions"] = devices.machine_versions(device)
    facts["missing_build_tools"] = readiness.missing_build_tools()
    setting.save("machine", facts)
    torch.ones(1, device=device).item()
    if not setting.rehearse:
        facts["free_bytes"], facts["total_bytes"] = torch.cuda.mem_get_info(device)
    return facts | _judged(True, f"{name} ({architecture}), torch {torch.__version__}")


def self_test(setting: Setting) -> Result:
    import torch

    from qconvert.checks.self_test import run
    from qconvert.checks.self_test.child_process import Candidate
    from qconvert.thresholds import KERNEL_ERROR

    target, candidates = _target(setting), run.gpu_candidates
    if setting.rehearse:
        from qconvert.kernels import cpu

        ours = Candidate("qconvert's CPU kernel", cpu.linear, True, KERNEL_ERROR)
        candidates = lambda *case: [ours]  # noqa: E731
    shapes, kinds = _shapes(setting), run.served_kinds([target])
    cases: list[run.Case] = [(x, s.n, s.k) for s in shapes for x, variant in kinds if not variant]
    # Each width is compiled anew, so one must do for the variants.
    cases += [(x, shapes[0].n, shapes[0].k, variant) for x, variant in kinds if variant]
    dtype = torch.bfloat16 if target.has_bf16 else torch.float16
    test = run.self_test(torch.device(setting.device), cases, dtype, candidates)
    summary = f"{len(set(cases))} products of Llama-3-8B's shapes were right"
    if not test.trusted:
        summary = "qconvert has no kernels for this GPU"
    return _judged(test.trusted and not test.findings, summary, test.findings)


def quantize(setting: Setting) -> Result:
    """By `refine`, which gives a GPU the most to do: rounding to nearest may not use it at all."""
    report, measured = _timed(setting, _quantizing(setting, "quantized", method="refine"))
    summary = f"2 blocks refined to {', '.join(report.schemes)} in {measured['work_seconds']:.0f} s"
    errors = [x for x in report.findings if x.severity == "error"]
    return _judged(report.verdict == "pass", summary, errors) | measured


def verify(setting: Setting) -> Result:
    import qconvert

    if not (checkpoint := setting.scratch / "quantized").exists():  # that step did not finish
        _quantizing(setting, "rounded", scheme="fp8-dynamic", kv_cache="none")()
        checkpoint = setting.scratch / "rounded"
    run, options = qconvert.verify, _options(setting)
    report, measured = _timed(setting, lambda: run(checkpoint, **options))
    is_native = report.execution.get("native", False)
    summary = f"{report.verdict} in {measured['work_seconds']:.0f} s"
    summary += ", natively" if is_native else ", by emulation"
    faults = [x for x in report.findings if x.severity == "error" or "kernel" in x.code.split("-")]
    is_sound = report.verdict == "pass" and (is_native or setting.rehearse)
    return _judged(is_sound, summary, faults) | measured


def bench(setting: Setting) -> Result:
    from qconvert.commands.bench import bench

    # Those of attention: with all the kinds and variants, the MLP's would not end in time.
    shapes = _shapes(setting)
    shapes = [x for x in shapes if x.n * x.k <= shapes[0].n * shapes[0].k]
    result = bench(setting.device, _target(setting).name, shapes)
    summary = f"{len(result.timings)} products were checked and timed"
    return asdict(result) | _judged(not result.findings, summary, result.findings)


def tests(setting: Setting) -> Result:
    import pytest

    tally = _Tally(setting)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    options += ["-o", "tmp_path_retention_policy=none"]
    status = pytest.main([str(setting.tests), *options], plugins=[tally])
    counts, facts = tally.counts(), tally.facts()
    summary = ", ".join(f"{count} {word}" for word, count in counts.items()) or "none was found"
    if tally.missing:
        summary += f"; this Python lacks {', '.join(facts['missing'])}"
    is_broken = status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    if counts["failed"] or is_broken or counts.keys() <= {"skipped"}:
        return facts | _judged(False, summary)
    if counts["not-run"]:
        summary += "; --only tests gives them more time"
    word = "blocked" if counts["blocked"] else "cut-short" if counts["not-run"] else "passed"
    return facts | {"status": word, "summary": summary}


class _Tally:
    """A plugin of pytest's. It saves as it goes, so that a test that hangs or crashes is named."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._outcomes: dict[str, str] = {}
        self._failures: dict[str, str] = {}
        self.missing: set[str] = set()

    def counts(self) -> Counter[str]:
        return Counter(self._outcomes.values())

    def facts(self) -> Result:
        failures = [{"test": test, "error": text} for test, text in self._failures.items()]
        found = {"counts": self.counts(), "failures": failures[:_MOST_FAILURES]}
        return found | {"missing": sorted(self.missing)}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """If time runs out, each function has had a case, and a like share of the rest."""
        cases = Counter(item.function for item in items)
        seen: Counter[Any] = Counter()

        def turn(item: Any) -> float:
            seen[item.function] += 1
            return (seen[item.function] - 1) / cases[item.function]

        items.sort(key=turn)

    def pytest_collection_finish(self, session: Any) -> None:
        self._outcomes |= {item.nodeid: "not-run" for item in session.items}

    def pytest_runtest_protocol(self, item: Any) -> bool | None:
        if time.time() > self._setting.deadline - _SECONDS_FOR_A_TEST:
            return True
        self._setting.save("tests", self.facts() | {"running": item.nodeid})
        return None

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._outcomes[report.nodeid] = report.outcome

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        if library := _lacking(call.excinfo.value):
            self._outcomes[node.nodeid] = "blocked"
            self.missing.add(library)
        else:
            self._outcomes[node.nodeid] = "failed"
            self._failures[node.nodeid] = "\n".join(call.excinfo.exconly().splitlines()[:12])


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _nvidia_smi() -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={_CARD_FACTS}", "--format=csv"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _target(setting: Setting) -> Any:
    import torch

    from qconvert.kernels.devices import device_target
    from qconvert.targets.gpus import TARGETS

    own = None if setting.rehearse else device_target(torch.device(setting.device))
    return own or TARGETS[_EMULATED_TARGET]


def _shapes(setting: Setting) -> list[Any]:
    """Llama-3-8B's four matrices, for one token and for a prompt."""
    from qconvert.kernels.shapes import SHAPES

    shapes = [x for x in SHAPES if "8B" in x.name and (x.m == 1 or not x.is_decode)]
    cut = _CUT if setting.rehearse else 1
    return [replace(x, m=max(1, x.m // cut), n=x.n // cut, k=x.k // cut) for x in shapes]


def _options(setting: Setting) -> Result:
    return {"device": setting.device} | ({"samples": 4, "seq_len": 64} if setting.rehearse else {})


def _quantizing(setting: Setting, name: str, **options: str) -> Callable[[], Any]:
    """Makes a random model, so that the call which it gives does nothing but quantize it."""
    import tiny

    import qconvert

    run, source, output = qconvert.quantize, setting.scratch / f"{name}-8b", setting.scratch / name
    widths = {key: x // _CUT if setting.rehearse else x for key, x in _WIDTHS.items()}
    plain = {"attention_bias": False, "mlp_bias": False, "initializer_range": 0.01}
    tiny.make_model(source, "llama", **widths, **_HEADS, **plain)
    given = {"target": _target(setting).name, "no_verify": True, **_options(setting), **options}
    return lambda: run(source, output=output, **given)


def _timed(setting: Setting, work: Callable[[], Any]) -> tuple[Any, Result]:
    import torch

    started = time.monotonic()
    report = work()
    seconds = round(time.monotonic() - started, 1)
    peak = None if setting.rehearse else torch.cuda.max_memory_allocated()
    return report, {"work_seconds": seconds, "peak_gpu_bytes": peak, "report": report.to_dict()}


def _judged(is_sound: bool, summary: str, findings: Any = ()) -> Result:
    if findings and not is_sound:
        summary = f"{findings[0].message} ({findings[0].fix})"
    found = {"findings": list(map(asdict, findings))} if findings else {}
    return {"status": "passed" if is_sound else "failed", "summary": summary, **found}


def _missing(*libraries: str) -> list[str]:
    return [name for name in libraries if find_spec(name) is None]


def _blocked(libraries: list[str]) -> Result:
    summary = f"this Python lacks {', '.join(libraries)}"
    return {"status": "blocked", "summary": summary, "missing": libraries}


def _lacking(error: BaseException | None) -> str | None:
    """The library whose absence led to `error`. One that is there but broken is a failure."""
    while error:
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            return error.name
        error = error.__cause__
    return None


# Each step, the libraries that it is known to need, and whether it runs our kernels.
_MODEL = ("torch", "numpy", "transformers", "safetensors", "accelerate", "greenlet")
STEPS: dict[str, tuple[Callable[[Setting], Result], tuple[str, ...], bool]] = {
    "machine": (machine, (), False),
    "self-test": (self_test, ("torch",), True),
    "quantize": (quantize, _MODEL, False),
    "verify": (verify, _MODEL, True),
    "bench": (bench, ("torch",), True),
    "tests": (tests, ("torch", "pytest"), True),
}


def carry_out(name: str, setting: Setting) -> Result:
    step, needs, has_kernels = STEPS[name]
    compiler = "llvmlite" if setting.rehearse else "triton"
    if missing := _missing(*needs, *[compiler] * has_kernels):
        return _blocked(missing)
    try:
        return step(setting)
    except Exception as error:
        if library := _lacking(error):
            return _blocked([library])
        traceback.print_exc()
        return _judged(False, f"{type(error).__name__}: {error}".partition("\n")[0])


def _borrow_platformdirs() -> None:
    """A GPU's image may lack only this of what `quantize` needs, and pip carries a copy."""
    if _missing("platformdirs"):
        with suppress(ImportError):
            sys.modules["platformdirs"] = import_module("pip._vendor.platformdirs")


if __name__ == "__main__":
    _borrow_platformdirs()
    own = Setting(Path(sys.argv[2]), float(sys.argv[3]), "QCONVERT_REHEARSE" in os.environ)
    own.save(sys.argv[1], carry_out(sys.argv[1], own))
    os._exit(0)  # after a fault, a GPU's library may hang as it is unloaded
