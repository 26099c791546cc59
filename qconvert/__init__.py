"""Quantize a Hugging Face model for a target GPU, and verify it before serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.reports.report import Report
from qconvert.version import __version__

if TYPE_CHECKING:
    from qconvert.batch.run import run
    from qconvert.commands.plan import plan
    from qconvert.commands.quantize import quantize
    from qconvert.commands.repair import repair
    from qconvert.commands.verify import verify

__all__ = [
    "Finding",
    "QconvertError",
    "Report",
    "__version__",
    "plan",
    "quantize",
    "repair",
    "run",
    "verify",
]

# Imported when first used, so that `--help` is quick and the kernels need only torch.
_COMMANDS = {name: f"commands.{name}" for name in ("plan", "quantize", "repair", "verify")} | {
    "run": "batch.run"
}


def __getattr__(name: str) -> Any:
    if name not in _COMMANDS:
        raise AttributeError(f"module 'qconvert' has no attribute {name!r}")
    return getattr(import_module(f"qconvert.{_COMMANDS[name]}"), name)
