"""Jobs whose shards would be the same bytes are built once."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
from runs import recipe

import qconvert
from qconvert.batch import run as running

pytest_plugins = ["runs"]


@pytest.fixture
def jobs(here, model_of, tmp_path):
    def jobs(entries, output="runs", model=None, **options):
        keys = {"model": str(model or model_of()), "no_verify": True, **tiny.QUICK, "jobs": entries}
        path = recipe(tmp_path, json.dumps(keys))
        return qconvert.run(path, output=tmp_path / output, **options).jobs

    return jobs


def first_steps(jobs):
    return [job.steps[0] if job.steps else None for job in jobs]


def files(job):
    return {path.name: x for path, x in tiny.snapshot(Path(job.output)).items()}


@pytest.mark.parametrize(
    ("keys", "targets"),
    [
        ({"scheme": "fp8-dynamic"}, ["h100", "l40s"]),
        ({"scheme": "int8", "kv_cache": "none"}, ["a100", "a10"]),
        ({"max_size": "400kB", "method": "nearest"}, ["b200", "sm120"]),
    ],
    ids=["cache", "int8", "mixed"],
)
def test_a_copy_is_what_the_job_would_have_built(jobs, keys, targets):
    _, copied = both = jobs([keys | {"target": targets}])
    assert first_steps(both) == ["quantize", "copy"]
    (alone,) = jobs([keys | {"target": targets[1]}], "alone")
    assert files(copied) == files(alone)
    assert (copied.report.plan, copied.report.verdict) == (alone.report.plan, "pass")
    assert tiny.by_code(copied.report).keys() == tiny.by_code(alone.report).keys()


@pytest.mark.parametrize(
    ("other", "step"),
    [
        ({"tp": 2}, "copy"),
        ({"target": "sm120", "kv_cache": "fp8"}, "copy"),
        ({"kv_cache": "none"}, "quantize"),
        ({"samples": 3}, "quantize"),
        ({"method": "refine"}, "quantize"),
        ({"ignore": "*down_proj"}, "quantize"),
        ({"scheme": "fp8-block"}, "quantize"),
    ],
)
def test_the_plan_decides(jobs, other, step):
    first = {"target": "sm120", "kv_cache": "fp8"}
    planned = jobs([first, first | other | {"name": "other"}], dry_run=True)
    assert first_steps(planned) == ["quantize", step]


def test_padding_for_one_job_keeps_it_apart(jobs, model_of):
    entry = {"scheme": "fp8-block", "target": "h100", "method": "nearest", "tp": [1, 2]}
    narrow, padded = planned = jobs([entry], model=model_of(intermediate_size=384), dry_run=True)
    assert padded.report.plan["padding"] and not narrow.report.plan["padding"]
    assert first_steps(planned) == ["quantize", "quantize"]


def test_damage_to_one_neither_spreads_nor_is_copied(jobs):
    entries = [{"target": ["h100", "l40s"], "kv_cache": "none"}]
    first, second = jobs(entries)
    sound = files(first)
    with Path(second.output, "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"??")
    assert files(first) == sound
    shutil.rmtree(first.output)
    again = jobs(entries)
    assert first_steps(again) == ["quantize", "copy"]
    assert [files(x)["model.safetensors"] for x in again] == [sound["model.safetensors"]] * 2
    assert first_steps(jobs(entries)) == [None, None]
    assert first_steps(jobs(entries, overwrite=True)) == ["quantize", "copy"]


def test_jobs_that_start_together_on_a_cluster_wait_for_one_build(jobs, monkeypatch):
    pytest.importorskip("ray")

    @contextmanager
    def cluster(address, shared, pool: ThreadPoolExecutor):
        with running.local_worker() as perform, pool:
            yield perform

    monkeypatch.setattr("qconvert.batch.cluster.ray_cluster", cluster)
    done = jobs([{"target": ["h100", "l40s", "sm120"], "kv_cache": "none"}], ray="stand-in")
    assert sorted(first_steps(done)) == ["copy", "copy", "quantize"]
    assert {x.report.verdict for x in done} == {"pass"}


def test_a_changed_tokenizer_is_built_again(jobs, model_of, tmp_path):
    bare = shutil.copytree(
        model_of(), tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "chat*")
    )
    entries = [{"target": "h100", "kv_cache": "none", "tokenizer": "words"}]
    steps = []
    for template in (tiny.TEMPLATE, tiny.TEMPLATE, tiny.TEMPLATE.replace("[", "<")):
        tiny.make_tokenizer(template).save_pretrained(tmp_path / "words")
        steps += first_steps(jobs(entries, model=bare))
    assert steps == ["quantize", None, "quantize"]
