"""Runs a release's code in a process of its own, and says in a line how it failed."""

import faulthandler
import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from typing import Any

_MOST_SECONDS = 60  # for one model; the slowest takes 20


def in_child(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Building a model changes classes and globals, so each gets a process of its own."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as file:

        def run() -> None:
            faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
            try:
                json.dump(work(), file)
            except Exception as error:
                json.dump({"error": in_a_line(error)}, file)
            file.flush()

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join()
        file.seek(0)
        return dict(json.loads(file.read() or '{"error": "its process died"}'))


def in_a_line(error: BaseException) -> str:
    text = re.sub(r"\S*/\S*/\S*", "...", f"{type(error).__name__}: {error}")
    return " ".join(text.partition(" The available")[0].split())[:200]
