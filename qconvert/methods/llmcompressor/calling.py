"""Silences llmcompressor's log, and turns what matters in it into findings and errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llmcompressor.logger import LoggerConfig, configure_logger, logger

from qconvert import rules
from qconvert.errors import QconvertError, first_line, is_out_of_memory
from qconvert.findings import Finding
from qconvert.planning.plan import Plan


@contextmanager
def calling(plan: Plan, findings: list[Finding]) -> Iterator[None]:
    def watch(entry: Any) -> None:
        if "hessian" in (text := entry.record["message"]).lower():
            fix = "calibrate on more data, or use --method refine"
            message = f"llmcompressor: {text:.300}"
            findings.append(rules.finding("hessian-singular", "llmcompressor", message, fix))

    configure_logger(LoggerConfig(console_log_level=None))
    handler = logger.add(watch, level="WARNING")
    try:
        yield
    except Exception as error:
        if isinstance(error, QconvertError) or is_out_of_memory(error):
            raise
        recipe, cause = plan.method.recipe, error
        while isinstance(cause.__cause__, Exception):  # it wraps the errors of traced code
            cause = cause.__cause__
        raise QconvertError(
            f"llmcompressor's {recipe.path if recipe else plan.method.name} failed on "
            f"{plan.source.name}: {' '.join(str(cause).split())[:300] or first_line(cause)}",
            f"{'correct the recipe, or ' if recipe else ''}use --method refine",
        ) from error
    finally:
        logger.remove(handler)
