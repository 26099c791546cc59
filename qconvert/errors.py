"""The exception that qconvert raises on purpose."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# As the driver, Triton and cuBLAS say it.
_NO_GPU_MEMORY = re.compile(r"(error|Triton Error \[\w+\]):.*out of memory|_STATUS_ALLOC_FAILED")
_BUSY_GPU = "busy or unavailable"
# As Triton fails with no compiler, and with one that finds no Python.h.
_NO_BUILD_TOOLS = re.compile(r"Failed to find C compiler|Command .*(cuda|hip)_utils.*non-zero exit")
_UNSUPPORTED_GPU = re.compile(
    r"no kernel image is available|invalid device function|with an unsupported toolchain"
)
TRUST_IT = "if you trust its code, pass --trust-remote-code"


class QconvertError(Exception):
    """The work could not run: says why, and what to do. The command exits with status 2."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} ({self.hint})"


class BadSource(QconvertError):
    """The model or its options must change, so the work that was done on it is of no more use."""


class UntrustedCode(QconvertError):
    """The model comes with code of its own, which the user has not allowed to run."""


def load_failure(error: Exception, message: str, hint: str) -> QconvertError:
    """For what transformers raised. It refuses a model's own code with a plain ValueError."""
    if "trust_remote_code" in str(error):
        return UntrustedCode(message, TRUST_IT)
    return QconvertError(message, hint)


def not_finite(tensor: str, model: str) -> BadSource:
    return BadSource(
        f"{tensor} in {model} holds NaN or infinity",
        "the original model is damaged: download it again, or use an earlier save",
    )


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextmanager
def failing_as(message: str, hint: str, *kinds: type[Exception]) -> Iterator[None]:
    """Another's error of these `kinds` becomes ours, and is quoted after `message`."""
    try:
        yield
    except QconvertError:
        raise
    except kinds as error:
        raise QconvertError(f"{message}: {first_line(error)}", hint) from error


def is_out_of_gpu_memory(error: Exception) -> bool:
    """Only torch's own allocator raises its own error. The other libraries raise plain ones."""
    return type(error).__name__ == "OutOfMemoryError" or bool(_NO_GPU_MEMORY.search(str(error)))


def is_out_of_memory(error: Exception) -> bool:
    on_cpu = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    return on_cpu or is_out_of_gpu_memory(error)


def explain(error: Exception) -> QconvertError:
    """Any exception as a cause and a remedy."""
    if isinstance(error, QconvertError):
        return error
    if is_out_of_memory(error):
        hint = "lower --samples or --seq-len, or use another --device"
        return QconvertError(f"out of memory: {first_line(error)}", hint)
    if isinstance(error, RuntimeError) and _BUSY_GPU in str(error):
        hint = "in exclusive mode a GPU admits one process: see nvidia-smi, or use another --device"
        return QconvertError(f"the GPU is taken: {first_line(error)}", hint)
    if isinstance(error, RuntimeError) and _UNSUPPORTED_GPU.search(str(error)):
        hint = "install a build of torch and a driver that support it, or use --device cpu"
        return QconvertError(f"torch has no code that this GPU can run: {first_line(error)}", hint)
    if _NO_BUILD_TOOLS.search(str(error)):
        hint = "install gcc and Python's headers, as with `apt-get install gcc python3-dev`"
        return QconvertError(f"Triton cannot build its launcher: {first_line(error)}", hint)
    if isinstance(error, OSError):
        return QconvertError(
            first_line(error), "check the path, its permissions and the free space"
        )
    return QconvertError(
        f"unexpected {type(error).__name__}: {first_line(error)}",
        "this is a fault in qconvert: please report it, with the output of QCONVERT_DEBUG=1",
    )
