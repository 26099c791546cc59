"""The harness's tasks as an exam, which each model takes with the same seeds."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
from lm_eval import evaluator
from lm_eval.api import task as task_module
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from qconvert.checks.accuracy.harness.catalog import load_named
from qconvert.checks.accuracy.harness.consent import templates
from qconvert.checks.accuracy.harness.files import words_of
from qconvert.checks.accuracy.harness.model import HarnessModel
from qconvert.checks.accuracy.harness.sheets import sheets_of
from qconvert.checks.accuracy.requests import Prompting, Respondent, Sheet
from qconvert.checks.endpoint.client import RequestError
from qconvert.errors import QconvertError, first_line, is_out_of_memory
from qconvert.options import VerifyOptions
from qconvert.progress import say
from qconvert.reports.text import printable


@dataclass(frozen=True)
class HarnessTasks:
    """`loaded` has the harness's tasks and groups, for each name that was asked for."""

    loaded: Mapping[str, Any]
    options: VerifyOptions

    def check(self, prompting: Prompting) -> None:
        if self.options.apply_chat_template and not prompting.tokenizer.chat_template:
            message = f"{prompting.checkpoint.name} has no chat template"
            raise QconvertError(message, "drop --apply-chat-template")

    def take(self, respondent: Respondent, prompting: Prompting) -> list[Sheet]:
        self.check(prompting)
        options, sheets = self.options, []
        for name, loaded in self.loaded.items():
            model = HarnessModel(respondent, prompting, options)
            for task in loaded["tasks"].values():
                task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            with _failing_as(name), _as_the_harness(), templates(options.trust_remote_code):
                results = evaluator.evaluate(
                    lm=model,
                    task_dict=loaded,
                    limit=options.limit,
                    bootstrap_iters=0,
                    apply_chat_template=options.apply_chat_template,
                    fewshot_as_multiturn=True,
                    confirm_run_unsafe_code=options.trust_remote_code,
                )
                sheets += sheets_of(name, loaded["tasks"], results, model)
        return sheets


def load_tasks(options: VerifyOptions) -> HarnessTasks:
    if not (given := words_of(options.tasks)):
        raise QconvertError("--tasks names no task", "give some, such as gsm8k,arc_easy")
    holders: dict[str, str] = {}
    # `datasets` would report even the reading of a local file to its counter of downloads.
    with _as_the_harness(), patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
        loaded = load_named(given, options.trust_remote_code)
        for name, own in loaded.items():
            for key, task in own["tasks"].items():
                if holders.setdefault(key, name) != name:
                    message = f"the task {key} is in both {holders[key]} and {name}"
                    raise QconvertError(message, "drop one of them, or its rows would count twice")
                _prepare(key, task, options)
            counts = (len(x.eval_docs) for x in own["tasks"].values())
            rows = sum(min(x, options.limit or x) for x in counts)
            say(printable(f"To score by lm-evaluation-harness: {rows:,} rows of {name}"))
    return HarnessTasks(loaded, options)


def _prepare(name: str, task: Any, options: VerifyOptions) -> None:
    if getattr(task, "MULTIMODAL", False):
        message = f"the task {name} has images or audio, which --tasks does not take"
        raise QconvertError(message, "drop it; --score takes rows with images")
    stated = task.get_config("num_fewshot")
    if stated == 0 and options.num_fewshot:
        say(f"{name} takes no examples, so --num-fewshot does not apply to it")
    elif options.num_fewshot is not None or stated is None:
        task.set_config("num_fewshot", options.num_fewshot or 0)
    settings = task.get_config("generation_kwargs") or {}
    if settings.get("do_sample", bool(settings.get("temperature"))):
        say(f"{name} asks for sampled replies. They are greedy here, so that they can be paired")


@contextmanager
def _as_the_harness() -> Iterator[None]:
    """With its seeds, without its bars, and with stdout left to the report."""
    states = random.getstate(), np.random.get_state()
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        with patch.object(task_module, "tqdm", lambda rows, **_: rows), redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _failing_as(name: str) -> Iterator[None]:
    """A task's templates, filters and metrics may raise anything."""
    try:
        yield
    except (QconvertError, RequestError):
        raise
    except Exception as error:
        if is_out_of_memory(error):  # the caller tries again with smaller batches
            raise
        message = f"the task {name} failed: {type(error).__name__}: {first_line(error)}"
        raise QconvertError(message, "check its YAML; QCONVERT_DEBUG=1 shows where") from error
