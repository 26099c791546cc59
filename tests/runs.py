"""Fixtures for `run`, whose steps take place in this process: it has imported torch already.

PYTEST_DONT_REWRITE, since the tests import it before they name it as a plugin.
"""

import json
import shutil
from contextlib import nullcontext
from dataclasses import asdict

import pytest
import tiny

import qconvert
from qconvert.batch import steps


def recipe(folder, text, name="recipe.yaml"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def errors(job):
    return [x.code for x in job.report.findings if x.severity == "error"]


@pytest.fixture
def here(monkeypatch):
    def perform(step):
        sent = steps.Step(**json.loads(json.dumps(asdict(step))))
        return steps.report_in(json.loads(json.dumps(steps.answer(sent))))

    monkeypatch.setattr("qconvert.batch.run.local_worker", lambda: nullcontext(perform))


@pytest.fixture
def run(here, model_of, tmp_path):
    """Runs a recipe for one job, with these keys added."""
    shutil.copytree(model_of(), tmp_path / "tiny")
    (tmp_path / "text.txt").write_text("some words " * 50)

    def run(verify=None, options=None, **keys):
        given = {
            "model": "tiny",
            "target": "sm120",
            "calibration": "text.txt",
            **tiny.QUICK,
            **keys,
        }
        given["verify"] = {"samples": 6, "seq_len": 48, **(verify or {})}
        path = recipe(tmp_path, json.dumps(given))
        (job,) = qconvert.run(path, output=tmp_path / "runs", **options or {}).jobs
        return job

    return run
