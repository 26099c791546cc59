"""Quantize a Hugging Face model for a target GPU, and verify it before serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.reports.report import Report
from qconvert.version import __version__

if TYPE_CHECKING:
    from qconvert.batch.run import run
    from qconvert.commands.adapt import adapt
    from qconvert.commands.compare import compare
    from qconvert.commands.explain import explain
    from qconvert.commands.plan import plan
    from qconvert.commands.quantize import quantize
    from qconvert.commands.repair import repair
    from qconvert.commands.verify import verify

__all__ = [
    "Finding",
    "QconvertError",
    "Report",
    "__version__",
    "adapt",
    "compare",
    "explain",
    "plan",
    "quantize",
    "repair",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    """A command is imported on first use, so `--help` is quick and the kernels need only torch."""
    if name not in __all__:
        raise AttributeError(f"module 'qconvert' has no attribute {name!r}")
    package = "batch" if name == "run" else "commands"
    return getattr(import_module(f"qconvert.{package}.{name}"), name)
