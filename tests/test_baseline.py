"""`--baseline`: which jobs and samples are paired, and what happens where none can be."""

import json
import math
import shutil
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import pytest
from runs import errors, recipe

import qconvert
from qconvert import Finding, Report
from qconvert.checks.replies import check_reference
from qconvert.reports.summary import JobResult, Summary

pytest_plugins = ["runs"]

pytestmark = pytest.mark.usefixtures("here")


def test_a_loss_is_seen_though_the_model_is_renamed_and_the_data_grows(run, tmp_path):
    def write_rows(numbers):
        rows = (json.dumps({"text": f"{x} words of row {x * x}. " * 3}) for x in numbers)
        (tmp_path / "rows.jsonl").write_text("\n".join(rows))

    run = partial(run, target="gfx942")  # no NVIDIA backend has e5m2 for such small heads
    write_rows(range(1, 6))
    data = {"data": "rows.jsonl"}
    (tmp_path / "tiny").rename(tmp_path / "checkpoint-500")
    first = run(data, model="checkpoint-500", kv_cache="none")
    against = {"baseline": shutil.copy(tmp_path / "runs/summary.json", tmp_path / "main.json")}
    (tmp_path / "checkpoint-500").rename(tmp_path / "checkpoint-600")
    write_rows(range(6))
    same = run(data, against, model="checkpoint-600", kv_cache="none")
    assert (same.report.verdict, same.baseline["compared"]) == ("pass", True)
    assert (same.baseline["job"], same.baseline["samples"]) == (first.name, 5)
    worse = run(
        data | {"kv_cache_dtype": "fp8_e5m2"}, against, model="checkpoint-600", kv_cache="none"
    )
    assert errors(worse) == ["kl-regressed"]


def measured(kls, digests="abcdef", source=100, **execution):
    samples = [
        {"digest": x, "tokens": 10, "kl_mean": kl} for x, kl in zip(digests, kls, strict=False)
    ]
    where = {"device": "cpu", "native": False, "kernels": "", **execution}
    return Report("pass", execution=where, breakdown={"samples": samples}, sizes={"source": source})


BEFORE, WORSE = measured([1.0, 5.0, 9.0]), measured([2.0, 6.0, 10.0])


@pytest.fixture
def judge(checkpoint_of, tmp_path, monkeypatch):
    """Runs jobs of these names, whose verification gives `now`, against the `earlier` ones."""

    def judge(names, now, earlier, recipe_then="recipe.yaml", **verify):
        monkeypatch.setattr("qconvert.batch.steps.verify", lambda **arguments: now)
        jobs = [JobResult(x, "", then, 1, recipe=recipe_then) for x, then in earlier.items()]
        (tmp_path / "main.json").write_text(json.dumps(Summary(jobs).to_dict()))
        keys = {"checkpoint": str(checkpoint_of()), "jobs": [{"name": x} for x in names]}
        path = recipe(tmp_path, json.dumps(keys | {"verify": verify}))
        return qconvert.run(path, output=tmp_path / "runs", baseline=tmp_path / "main.json").jobs

    return judge


@pytest.mark.parametrize(
    ("now", "before", "verdict"),
    [
        # Differences of d - 0.1, d and d + 0.1 have a standard error of 0.0577, which the spread
        # between the samples would hide.
        (measured([1.02, 5.12, 9.22]), BEFORE, "fail"),
        (measured([1.01, 5.11, 9.21]), BEFORE, "pass"),
        (measured([0.5, 4.5, 8.5]), BEFORE, "pass"),
        (measured([2.0, 6.0]), BEFORE, "fail"),
        (measured([9.0, 99.0, 1.0, 5.0], "cxab"), BEFORE, "pass"),
        (measured([10.0, 0.0, 2.0, 6.0], "cxab"), BEFORE, "fail"),
        (measured([1.0, 5.0, 9.0], device="cuda:0"), BEFORE, "incomplete"),
        (measured([1.0, 5.0, 9.0], native=True), BEFORE, "incomplete"),
        (measured([1.0, 5.0, 9.0], "xyz"), BEFORE, "incomplete"),
        (measured([1.0, 5.0, 9.0], "ayz"), BEFORE, "incomplete"),
        (measured([1.0, 1.0], "aa"), measured([1.0, 1.0], "aa"), "incomplete"),
        (Report("pass"), BEFORE, "incomplete"),
        (BEFORE, Report("fail"), "incomplete"),
        (Report("pass"), Report("pass"), "pass"),
    ],
)
def test_a_regression_is_over_two_standard_errors_of_the_shared_samples(
    judge, now, before, verdict
):
    (job,) = judge(["job"], now, {"job-verify": before})
    assert (job.report.verdict, errors(job)) == (verdict, ["kl-regressed"] * (verdict == "fail"))
    assert bool(job.report.skipped) == (verdict == "incomplete")


@pytest.mark.parametrize(
    ("names", "earlier", "paired"),
    [
        (["final"], ["step-500-verify"], ["step-500-verify"]),
        (["a", "b"], ["a-verify"], ["a-verify", None]),
        (["b-600", "a-600"], ["a-500-verify", "b-500-verify"], ["b-500-verify", "a-500-verify"]),
        (["a-600", "c"], ["a-500-verify"], ["a-500-verify", None]),
        (["a-600"], ["a-500-verify-sm90", "a-500-nvfp4-sm120"], [None]),
        (["a"], [], [None]),
    ],
)
def test_a_renamed_job_is_compared_and_a_new_one_passes(judge, names, earlier, paired):
    jobs = judge(names, WORSE, dict.fromkeys(earlier, BEFORE))
    assert [x.baseline.get("job") for x in jobs] == paired
    assert [x.report.verdict for x in jobs] == ["fail" if x else "pass" for x in paired]


def test_a_job_is_not_taken_for_another_model_or_for_one_that_was_left_out(judge, tmp_path):
    (larger,) = judge(["m-70"], measured([2.0, 6.0, 10.0], source=900), {"m-8-verify": BEFORE})
    (moved,) = judge(["b"], WORSE, {"a-verify": BEFORE}, "other.yaml")
    recipe(tmp_path, "", "other.yaml")
    (beside,) = judge(["b"], WORSE, {"a-verify": BEFORE}, "other.yaml")
    (doubtful,) = judge(["c"], WORSE, {"a-verify": BEFORE, "b-verify": BEFORE})
    verdicts = [x.report.verdict for x in (larger, moved, beside, doubtful)]
    assert verdicts == ["pass", "fail", "pass", "incomplete"]


@pytest.mark.parametrize("gate", [{"max_kl": 1}, {"min_top1": 0.5}, {"max_size": "1GB"}])
def test_a_limit_without_its_figure_is_incomplete(judge, gate):
    (job,) = judge(["job"], Report("pass"), {}, **gate)
    assert job.report.verdict == "incomplete" and next(iter(gate)) in job.report.skipped[0]


SOUND, LOOP = "Rome is the capital of Italy, and lies on the Tiber.", "Or " * 20


def model(perplexity, digests="abc", loops=0, released=False, has_kl=True, **execution):
    """Its KL never changes. Release 0.2.0 stored no sample's perplexity, and counted no loops."""
    report = measured([1.0] * 3 * has_kl, digests, **execution)
    each = perplexity if isinstance(perplexity, list) else [perplexity] * 3
    report.metrics = {"perplexity": geometric_mean(each), "tokens": 30, "samples": 3}
    report.replies = [{"prompt": "", "reply": LOOP if x < loops else SOUND} for x in range(6)]
    if not released:
        report.metrics["degenerate_replies"] = loops
        pairs = zip(digests, each, strict=True)
        report.breakdown["perplexities"] = [
            {"digest": x, "tokens": 10, "perplexity": own} for x, own in pairs
        ]
    return report


def failed(report, code):
    return replace(report, verdict="fail", findings=[Finding(code, "error", "", "", "")])


RISEN, LOOPING = ["perplexity-regressed"], ["replies-regressed"]


@pytest.mark.parametrize(
    ("now", "before", "expected"),
    [
        (model(29.9), model(20), "pass"),
        (model(30.1), model(20), RISEN),
        (model(1e304), model(20), RISEN),
        (model([20, 20, 9000], "abx"), model(20), "pass"),
        (model([40, 40, 2], "abx"), model(20), RISEN),
        (model(99, "xyz"), model(20), "incomplete"),
        (model(99, native=True), model(20), RISEN),
        (model(99, has_kl=False), model(20, has_kl=False), RISEN),
        (model(21, has_kl=False), model(20, has_kl=False), "pass"),
        (model(21, "xyz", has_kl=False), model(20, has_kl=False), "incomplete"),
        (model(99), model(20, released=True), RISEN),
        (model(21, "abx"), model(20, released=True), "pass"),
        (model(99, "abx"), model(20, released=True), "incomplete"),
        (model(99, has_kl=False), model(20, released=True, has_kl=False), RISEN),
        (model(20), model(math.nan, released=True), "incomplete"),
        (model(99), failed(model(99), "output-collapse"), "incomplete"),
        (model(99), failed(model(99), "size-above-limit"), "pass"),
        (model(20, loops=6), model(20), LOOPING),
        (model(20, "xyz", loops=4), model(20, loops=1), LOOPING),
        (model(20, loops=6), model(20, released=True), LOOPING),
        (model(20, loops=6), model(20, loops=6, released=True), "pass"),
        (model(20, loops=3), model(20), "pass"),
        (model(20, loops=4), model(20, loops=3), "pass"),
    ],
)
def test_the_model_itself_is_held_to_the_baseline(judge, now, before, expected):
    (job,) = judge(["job"], now, {"job-verify": before})
    assert (errors(job) or job.report.verdict) == expected


def test_a_recipe_changes_the_limit(judge):
    for limit, expected in ((1.1, RISEN), (3, [])):
        (job,) = judge(["job"], model(25), {"job-verify": model(20)}, max_perplexity_rise=limit)
        assert errors(job) == expected and job.baseline["perplexity_rise"] == pytest.approx(1.25)


def test_nights_that_fail_or_crash_do_not_lower_the_standard(judge, tmp_path, monkeypatch):
    def night(report):
        monkeypatch.setattr("qconvert.batch.steps.verify", lambda **arguments: report or 1 / 0)
        last = shutil.copy(tmp_path / "runs/summary.json", tmp_path / "main.json")
        options = {"output": tmp_path / "runs", "baseline": last, "overwrite": True}
        return errors(*qconvert.run(tmp_path / "recipe.yaml", **options).jobs)

    judge(["job"], model(900), {"job-verify": model(20)})
    nights = model(900), None, model(800), model(25), model(35), model(60)
    assert list(map(night, nights)) == [RISEN, ["job-error"], RISEN, [], [], RISEN]


@pytest.mark.parametrize(
    ("loops", "perplexity", "skill", "is_said"),
    [
        *((6, 5502, "poor", True), (4, 5502, "poor", True), (6, 23, "good", True)),
        *((0, 1e7, "chance", True), (4, 23, "good", False), (3, 5502, "poor", False)),
    ],
)
def test_a_degenerate_reference_is_a_warning(loops, perplexity, skill, is_said):
    replies = [[7] * 40] * loops + [list(range(1, 41))] * (6 - loops)
    found = check_reference(replies, perplexity, 49152, skill)
    assert [x.severity for x in found] == ["warning"] * is_said


@pytest.mark.parametrize(
    ("kl", "then", "digest", "verdict"),
    [
        *((0.029, 0.02, "same", "fail"), (0.029, 0.02, "other", "pass")),
        *((0.031, 0.02, "other", "fail"), (0.0009, 0.0001, "other", "pass")),
    ],
)
def test_another_fine_tune_may_round_a_little_worse(judge, kl, then, digest, verdict):
    now, before = (
        replace(measured([x] * 3), source={"model": "m", "digest": own})
        for x, own in ((kl, digest), (then, "same"))
    )
    (job,) = judge(["job"], now, {"job-verify": before})
    assert job.report.verdict == verdict


@pytest.mark.parametrize(("rise", "codes"), [(0.0, []), (0.2, ["kl-regressed"])])
def test_a_fleet_is_held_to_the_baseline_on_a_member_that_is_not_the_worst(judge, rise, codes):
    def fleet(rise):
        own = {"sm80": measured([x + rise for x in (0.1, 0.2, 0.3)]), "sm90": BEFORE}
        plain = vars(Report("pass")) | {"kernels": []}
        members = [{**plain, "name": x, "target": x, **own[x].breakdown} for x in own]
        return replace(BEFORE, fleet=members)

    (job,) = judge(["job"], fleet(rise), {"job-verify": fleet(0.0)})
    assert errors(job) == codes and job.baseline["kl_change"] == pytest.approx(rise)
    assert all(x.message.startswith("for sm80, ") for x in job.report.findings)
