"""The child process of `child_process.py`: compares each kernel with `plain.linear` on the CPU."""

import json
import os
import pickle
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.checks.self_test.child_process import CALLING, GIVING_UP, KernelTest, Outcome, Status
from qconvert.errors import first_line, is_out_of_memory
from qconvert.formats.base import Gemm
from qconvert.formats.schemes import Scheme
from qconvert.kernels import gpu, plain, samples
from qconvert.kernels.arranging import on_device
from qconvert.kernels.platform import NotInThisVersion
from qconvert.numerics import pinned_numerics

_sample_weight = lru_cache(maxsize=1)(samples.sample_weight)


def main(order: Path) -> None:
    # Keep the pipe for the reports: what kernels print goes to the log.
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def report(event: str, detail: str = "") -> None:
        print("\n" + json.dumps([event, detail]), file=pipe, flush=True)

    device, tests = pickle.loads(order.read_bytes())
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    _touch(device)
    for test in tests:
        try:
            report(*_judge(test, device, lambda: report(CALLING)))
        except Exception as error:
            report("not-run", _describe(error))
        try:
            _touch(device)
        except Exception:  # after a fault on a GPU, every later call in the process fails
            report(GIVING_UP)
            return


def judge_here(test: KernelTest, device: torch.device) -> Outcome:
    """In the calling process, for when no child can have the device."""
    try:
        with pinned_numerics():
            return Outcome(test, *_judge(test, device, lambda: None))
    except Exception as error:
        return Outcome(test, "not-run", _describe(error))
    finally:
        _sample_weight.cache_clear()
        _expected.cache_clear()


@lru_cache(maxsize=2)
def _expected(gemm: Gemm, scheme: Scheme, m: int, n: int, k: int, dtype: torch.dtype) -> Tensor:
    """It takes longer than any kernel, and all the kernels of a case share it."""
    x = samples.sample_input(m, k, dtype).float()
    return plain.linear(gemm, x, _sample_weight(scheme, n, k))


def _touch(device: torch.device) -> None:
    torch.ones(1, device=device).item()


def _judge(
    test: KernelTest, device: torch.device, announce: Callable[[], None]
) -> tuple[Status, str]:
    if test.kernel.linear is gpu.linear:
        try:
            gpu.start()
        except Exception as error:
            return "not-run", f"Triton cannot start here: {_describe(error)}"
    weight = _sample_weight(test.scheme, test.n, test.k)
    x = samples.sample_input(test.m, test.k, test.dtype)
    bias = samples.sample_bias(test.n, test.dtype) if test.with_bias else None
    distinct = x[: samples.INPUT_PERIOD].float()
    expected = _expected(test.gemm, test.scheme, len(distinct), test.n, test.k, test.dtype)
    expected = expected if bias is None else expected + bias
    size = expected.abs() + (0 if bias is None else bias.abs())
    typical = distinct.square().mean(1, keepdim=True).sqrt()
    rounding = thresholds.RESULT_STEPS * torch.finfo(test.dtype).eps * size
    allowed = test.kernel.tolerance * typical + rounding
    held = on_device(weight, device) if test.kernel.is_ours else weight.to(device)
    operands = x.to(device), held, None if bias is None else bias.to(device)
    announce()
    try:
        y = test.kernel.linear(test.gemm, *operands).cpu()
    except NotInThisVersion as error:
        return "absent", str(error)
    except Exception as error:
        return "not-run" if is_out_of_memory(error) else "refused", _describe(error)
    if y.shape != (test.m, test.n) or y.dtype != test.dtype:
        return "wrong", f"the result is {list(y.shape)} of {y.dtype}"
    return _compare(y, expected, allowed)


def _compare(y: Tensor, expected: Tensor, allowed: Tensor) -> tuple[Status, str]:
    """The rows of `expected` repeat down `y`, as those of the input do."""
    pieces = y.split(len(expected))
    wrong = ~torch.cat([(p - expected[: len(p)]).abs() <= allowed[: len(p)] for p in pieces])
    if not wrong.any():
        return "right", ""
    row, column = divmod(int(wrong.flatten().byte().argmax()), y.shape[1])
    return "wrong", (
        f"{int(wrong.sum()):,} of {y.numel():,} outputs are off, the first at [{row}, {column}]: "
        f"{y[row, column]:.4g} for {expected[row % len(expected), column]:.4g}"
    )


def _describe(error: BaseException) -> str:
    """Triton wraps the telling error once for each function that it passes through."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(error)}"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
