"""What in a task runs code, and so needs --trust-remote-code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any
from unittest.mock import patch

from jinja2.sandbox import SandboxedEnvironment, SecurityError
from lm_eval import utils
from lm_eval.api import metrics as _fills_the_registry  # noqa: F401
from lm_eval.api.registry import metric_registry

from qconvert.checks.accuracy.harness.files import Function
from qconvert.errors import TRUST_IT, UntrustedCode, first_line

_UNPICKLING = ("pandas", "webdataset")  # these readers of `datasets` load pickles


def code_in(config: Any, is_installed: bool) -> Iterator[str]:
    """Why it runs code. The functions that were installed with the harness need no consent."""
    if isinstance(config, Function):
        yield f"it imports {config.name}"
    elif isinstance(config, list):
        for item in config:
            yield from code_in(item, is_installed)
    elif isinstance(config, Mapping):
        yield from code_in(list(config.values()), is_installed)
        yield from _by_its_keys(config, is_installed)


def _by_its_keys(config: Mapping[str, Any], is_installed: bool) -> Iterator[str]:
    if config.get("unsafe_code", False) is not False:
        yield "it is marked `unsafe_code`, as tasks are that run what the model writes"
    metrics = config.get("metric_list")
    if isinstance(metrics, list) and not (is_installed and config.get("process_results")):
        for metric in (x for x in metrics if isinstance(x, Mapping)):
            name = str(metric.get("metric"))
            is_function = is_installed and "." in name  # as the harness's index spells one
            if metric.get("hf_evaluate") or not (name in metric_registry or is_function):
                yield f"its metric {name} is not the harness's own, and would come as a script"
    if is_installed:
        return
    yield from (f"it has a `{key}`" for key in ("class", "use_prompt") if config.get(key))
    source, settings = str(config.get("dataset_path")), config.get("dataset_kwargs")
    if source.endswith(".py") or (isinstance(settings, dict) and settings.get("trust_remote_code")):
        yield "its data set is a script"
    elif PurePath(source).name in _UNPICKLING:
        yield f"`dataset_path: {source}` loads pickles"


@contextmanager
def templates(is_trusted: bool) -> Iterator[None]:
    """The harness renders a task's Jinja with all of Python in reach. Here that takes consent."""
    sandbox = SandboxedEnvironment(undefined=utils.env.undefined, keep_trailing_newline=True)
    sandbox.filters |= utils.env.filters
    try:
        with patch.object(utils, "env", utils.env if is_trusted else sandbox):
            yield
    except SecurityError as error:
        message = f"a template of --tasks runs code: {first_line(error)}"
        raise UntrustedCode(message, TRUST_IT) from error
