"""`--target-kl`."""

import json
import math
import random
import re
from itertools import pairwise

import pytest
import tiny
import torch
from test_mixed import schemes_in
from test_pooling import encoder
from test_resume import counting

import qconvert
from qconvert.adapters.folds import read_folds
from qconvert.batch.jobs import load_jobs
from qconvert.calibration import held_out
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import calibration_rows
from qconvert.calibration.tokens import tokenize
from qconvert.checkpoint.loader_files import FOLDS_FILE
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.forward.sample_kls import confirmed
from qconvert.commands import quantize as quantizing
from qconvert.commands import verify_forward
from qconvert.formats.schemes import FP8_DYNAMIC, NVFP4
from qconvert.methods.refine import backward_pass, block_rounding
from qconvert.methods.target_kl.mixes import Mix, ranked_mixes
from qconvert.methods.target_kl.search import MOST_TRIALS, next_mix, smallest_met
from qconvert.reports.text import describe_trial
from scripts.check_kills import contents
from scripts.sweep.sounds import write_sounds

sweep = pytest.mark.sweep
SETTINGS = {"target": "sm120", **tiny.QUICK}
FAST = {**SETTINGS, "no_verify": True}


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr(held_out, "_BUNDLED_TOKENS", 32)


def trials_of(report):
    return report.plan["target_kl"]["trials"]


def searched(measure, limit, count=200):
    mixes = [Mix({}, 1000 + 10 * at, 0.97**at - 0.97**count) for at in range(count)]
    measured, mix = {}, mixes[0]
    while mix:
        assert mix not in measured
        measured[mix] = measure(mix.loss)
        mix = next_mix(mixes, measured, limit)
    return mixes, measured


@pytest.mark.parametrize("limit", [0.9, 0.3, 0.1, 0.05])
@pytest.mark.parametrize(
    "measure",
    [lambda x: x, lambda x: 3 * x + 0.03, lambda x: x**1.5 + 0.01, lambda x: x**0.7],
    ids=["exact", "with a floor", "convex", "concave"],
)
def test_the_search_ends_near_the_smallest_that_meets_it(measure, limit):
    mixes, measured = searched(measure, limit)
    best = next(x for x in mixes if measure(x.loss) <= limit)
    assert len(measured) <= MOST_TRIALS
    assert smallest_met(measured, limit).nbytes <= 1.03 * best.nbytes


@pytest.mark.parametrize("limit", [0.8, 0.6, 0.4, 0.2])
def test_the_search_does_not_creep_where_the_estimates_are_wrong(limit):
    def measure(loss):  # it falls with the size, long after the estimate is all but 0
        return 1 - math.log(loss + 0.97**200, 0.97) / 200

    mixes, measured = searched(measure, limit)
    best = next(x for x in mixes if measure(x.loss) <= limit)
    assert smallest_met(measured, limit).nbytes <= 1.05 * best.nbytes


def test_the_search_gives_up_only_after_the_largest_mix():
    dice = random.Random(0)
    for measure in (lambda x: x + 0.2, lambda _: 0.1 + dice.random(), lambda _: math.inf):
        mixes, measured = searched(measure, 0.1)
        assert list(measured)[-1] is mixes[-1] and len(measured) <= MOST_TRIALS


def test_the_search_gets_past_outputs_that_are_not_finite():
    _, measured = searched(lambda x: math.inf if x > 0.5 else x, 0.2)
    assert 0.15 < measured[smallest_met(measured, 0.2)] <= 0.2


@pytest.mark.parametrize("can_mix", [True, False])
def test_each_mix_is_larger_and_better_and_quantizes_something(can_mix):
    choices = NVFP4, FP8_DYNAMIC, None
    sizes = {unit: dict(zip(choices, (9, 16, 32), strict=True)) for unit in "abcd"}
    losses = {
        k: dict(zip(choices, (x, x / 10, 0), strict=True))
        for k, x in zip("abcd", range(1, 5), strict=True)
    }
    mixes = ranked_mixes(sizes, losses, can_mix, ())
    assert all(a.nbytes < b.nbytes and a.loss > b.loss for a, b in pairwise(mixes))
    used = [set(x.units.values()) for x in mixes]
    assert (used[0], used[-1]) == ({NVFP4}, {FP8_DYNAMIC, None}) and {FP8_DYNAMIC} in used
    assert any(x >= {NVFP4, FP8_DYNAMIC} for x in used) == can_mix


def test_the_margin_covers_the_error_and_the_probes():
    def bound(kls, probes, own):
        return confirmed([(x, 100) for x in kls], held_out.HeldOut([], probes, own, None)).bound

    assert bound([0.01, 0.1, 0.1, 0.1, 0.1], 1, 4) == pytest.approx(0.1)
    for own, t in ((4, 2.353), (16, 1.753)):  # Student's, from a table
        above = bound([0.01, *[0.05, 0.15] * (own // 2)], 1, own) - 0.1
        assert above == pytest.approx(t * 0.05 / (own - 1) ** 0.5, rel=0.005)
    assert bound([0.05, 0.15] * 2, 1, 0) == pytest.approx(0.1 + 1.645 * 0.05 / 3**0.5)
    assert 0.3 < bound([0.3, 0.1, 0.1, 0.1, 0.1], 1, 4) < 0.31
    assert confirmed([(0.1, 9), (math.nan, 9)], held_out.HeldOut([], 0, 2, None)) is None


@pytest.mark.parametrize(("probe", "said"), [(0.3, "0.306 on the bundled probes"), (0.01, "0.1")])
def test_a_trial_says_when_the_probes_decide(probe, said):
    found = confirmed([(x, 9) for x in (probe, *[0.1] * 4)], held_out.HeldOut([], 1, 4, None))
    trial = found._asdict() | {"bytes": 1, "kv_cache": "fp8", "meets": False}
    assert f"has KL 0.1, or {said} with the margin" in describe_trial(trial)


def texts(count):
    return [Row(text=f"{at} is a row, and {at * at} is its square.") for at in range(count)]


@pytest.mark.parametrize(
    ("rows", "count", "calibrated", "own"),
    [
        (texts(64), 48, 48, 16),
        (texts(32), 48, 24, 8),
        (texts(15), 48, 15, 0),
        (texts(8), 4, 4, 4),
        (texts(4) * 8, 48, 32, 0),
        ([Row(text=" ".join(map(str, range(999))), continuous=True)], 8, 8, 16),
        (calibration_rows(None, 80), 80, 80, 0),
    ],
    ids=["plenty", "no more", "too few", "just enough", "repeats", "one text", "bundled"],
)
def test_calibration_sees_nothing_that_is_held_out(rows, count, calibrated, own, model_of):
    source = open_checkpoint(model_of())
    split = held_out.hold_out(source, rows, count, 32, False)
    seen = tokenize(split.rows, split.held.tokenizer, source, split.samples, 32)
    assert (len(seen), split.held.own) == (calibrated, own)
    if rows[0].is_bundled:  # they may open alike
        assert len(split.held.samples) == split.held.probes + 4
    else:
        assert not [x for x in split.held.samples if x in seen]
    is_noted = not (own or rows[0].is_bundled)
    assert [x.code for x in split.findings] == ["kl-rows-few"] * is_noted


@pytest.mark.parametrize(
    ("given", "said"),
    [
        *(({"target_kl": x}, "above 0") for x in (0, -1, math.nan, math.inf, "10%", True)),
        ({"max_size": "400kB"}, "--max-size cannot be used with --target-kl"),
        ({"scheme": "none"}, "rounds none"),
        ({"method": "gptq"}, "--method auto, refine or nearest"),
    ],
)
def test_what_makes_no_sense_is_refused_before_any_work(given, said, model_of, tmp_path):
    with pytest.raises(qconvert.QconvertError, match=said):
        qconvert.quantize(model_of(), output=tmp_path / "out", **FAST | {"target_kl": 0.1} | given)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "schemes", "can_mix"),
    [
        ({"target": "sm120"}, ["nvfp4", "fp8-dynamic"], True),
        ({"target": "a100"}, ["nvfp4a16", "int8"], True),
        ({"target": "cpu"}, ["w4a16-g128", "int8"], True),
        ({"target": "h100", "scheme": "fp8-dynamic"}, ["fp8-dynamic"], False),
        ({"target": "sm100", "server": "vllm==0.10.0"}, ["nvfp4", "fp8-dynamic"], False),
    ],
)
def test_the_plan_names_the_ladder(settings, schemes, can_mix, model_of):
    plan = qconvert.plan(model_of(), target_kl=1, **settings).plan
    found = plan["target_kl"]
    assert (found["schemes"], found["can_mix"], found["trials"]) == (schemes, can_mix, [])
    assert plan["max_size"] is None and plan["fits_adapters"]


def test_a_list_in_a_recipe_is_a_matrix(tmp_path):
    def jobs(keys):
        (tmp_path / "recipe.yaml").write_text(f"model: org/m\ntarget: sm120\n{keys}")
        return {x.name: x.options().target_kl for x in load_jobs([tmp_path / "recipe.yaml"])}

    assert jobs("target_kl: 1e-2") == {"m-mixed-sm120": 0.01}
    both = jobs("target_kl: [0.05, 0.1, 0.2]\nexclude: {target_kl: 0.2}")
    assert both == {"m-mixed-sm120-kl0.05": 0.05, "m-mixed-sm120-kl0.1": 0.1}
    for value in ("0", ".nan", ".inf", "10%", "true", "0.1\nmax_size: 1GB"):
        with pytest.raises(qconvert.QconvertError, match="target_kl"):
            jobs(f"target_kl: {value}")


def test_it_meets_the_target_and_says_so(model_of, tmp_path):
    output, limit = tmp_path / "out", 0.0012
    report = qconvert.quantize(model_of(), output=output, target_kl=limit, **SETTINGS)
    found, trials = report.plan["target_kl"], trials_of(report)
    assert report.verdict == "pass" and limit / 3 < report.metrics["kl_mean"] <= limit
    assert set(schemes_in(output).values()) == {"nvfp4", "fp8"} and report.plan["fits_adapters"]
    assert not trials[0]["meets"] and found["met"]["kl"] < found["met"]["bound"] <= limit
    assert report.sizes["checkpoint"] == min(x["bytes"] for x in trials if x["meets"])
    record = json.loads((output / "qconvert.json").read_text())
    assert record["search"] == found and record["options"]["target_kl"] == limit
    card = (output / "README.md").read_text()
    assert "KL 0.0012 is met" in card and "target_kl: 0.0012" in card and "max_size" not in card
    assert [x.name for x in tmp_path.iterdir()] == ["out"]


@sweep
@pytest.mark.parametrize("method", ["auto", "nearest", "refine"])
def test_a_loose_target_gives_just_the_smallest_scheme(method, model_of, checkpoint_of, tmp_path):
    output = tmp_path / "out"
    report = qconvert.quantize(model_of(), output=output, target_kl=1, method=method, **FAST)
    plain = checkpoint_of("nvfp4", method=method)
    assert len(trials_of(report)) == 1
    assert contents(output)["model.safetensors"] == contents(plain)["model.safetensors"]
    assert tiny.read_config(output) == tiny.read_config(plain)
    assert "KL 1 is met" in (output / "README.md").read_text()


@sweep
def test_a_target_out_of_reach_says_what_is_within_it(model_of, command, tmp_path, monkeypatch):
    line = "quantize", model_of(), "--target", "sm120", "--samples", 2, "-o", "out", "--target-kl"
    refused = command(*line, 1e-9)
    assert refused.status == 1 and re.search(r"lowest KL measured is \S+, at 0.7 MB", refused.out)
    assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("config.json"))
    rounded = counting(monkeypatch, block_rounding, "round_parts")
    least = re.search(r"--target-kl (\S+) or more", refused.out)[1]
    result = command(*line, least, "--max-kl", least)
    assert result.status == 0 and "kv-cache-kept" in result.out and not rounded
    assert not [x for x in tiny.read_tensors(tmp_path / "out") if x.endswith("k_scale")]


@sweep
def test_what_stays_in_16_bits_is_not_smoothed(model_of, tmp_path):
    settings = {"output": tmp_path / "out", "method": "refine", "kv_cache": "none", **SETTINGS}
    largest = trials_of(qconvert.quantize(model_of(), target_kl=1e-9, **settings))[-1]
    report = qconvert.quantize(model_of(), target_kl=largest["bound"], **settings)
    assert report.verdict == "pass" and report.plan["shares"]["16-bit"] > 0.8
    found, original = (tiny.read_tensors(x) for x in (tmp_path / "out", model_of()))
    rounded = [x for x, scheme in schemes_in(tmp_path / "out").items() if scheme != "16-bit"]
    parts = tuple(x.rpartition(".")[0] for x in rounded)  # attention, or an MLP
    changed = [x for x in original if not torch.equal(found[x].float(), original[x].float())]
    assert all(x.startswith(parts) for x in changed if "norm" not in x)
    folded = read_folds(tmp_path / "out" / FOLDS_FILE)
    assert {f"{x}.weight" for x in folded} == {x for x in changed if x.endswith("weight")}


@sweep
def test_a_cache_that_was_asked_for_is_kept(model_of, tmp_path):
    settings = {"kv_cache": "fp8", "method": "nearest", "target_kl": 1e-9, **FAST}
    report = qconvert.quantize(model_of(), output=tmp_path / "out", **settings)
    assert report.verdict == "fail" and {x["kv_cache"] for x in trials_of(report)} == {"fp8"}
    assert "drop --kv-cache fp8" in tiny.by_code(report)["kl-unreachable"].fix


@sweep
def test_a_mix_must_fit_the_card(model_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.methods.target_kl.run.spare_bytes", lambda *_: 50_000)
    report = qconvert.quantize(model_of(), output=tmp_path / "out", target_kl=1e-4, **FAST)
    sizes = [x["bytes"] for x in trials_of(report)]
    assert sizes[0] < max(sizes) <= sizes[0] + 50_000
    assert "fits the card" in tiny.by_code(report)["kl-unreachable"].message


@sweep
def test_an_interrupted_search_repeats_nothing(model_of, tmp_path, monkeypatch):
    def run(name):
        return qconvert.quantize(model_of(), output=tmp_path / name, target_kl=0.0012, **FAST)

    count = len(trials_of(run("whole")))
    for stop in ((block_rounding, "round_parts", 11), (verify_forward, "sample_kls", 1)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            counting(patch, *stop)
            run("out")
        assert not (tmp_path / "out").exists()
    again = [
        counting(monkeypatch, *x)
        for x in (
            (backward_pass, "backward"),
            (block_rounding, "round_parts"),
            (verify_forward, "sample_kls"),
        )
    ]
    run("out")
    assert list(map(len, again)) == [0, 0, count - 1]
    whole, resumed = (contents(tmp_path / x) for x in ("whole", "out"))
    assert all(resumed[x] == whole[x] for x in ("model.safetensors", "config.json"))


@sweep
def test_workers_find_the_same_mix(model_of, tmp_path):
    from test_spread import on_copies  # it needs Ray's pickler

    alone = qconvert.quantize(model_of(), output=tmp_path / "alone", target_kl=0.0012, **FAST)
    with on_copies(2):
        spread = qconvert.quantize(model_of(), output=tmp_path / "out", target_kl=0.0012, **FAST)
    assert trials_of(spread) == trials_of(alone)
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


@sweep
def test_a_checkpoint_for_another_target_is_not_taken_over(model_of, tmp_path):
    settings = {"output": tmp_path / "out", "method": "nearest", **FAST}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        counting(patch, quantizing, "verify_written", 1)
        qconvert.quantize(model_of(), target_kl=1, **settings)
    with pytest.raises(qconvert.QconvertError, match="--overwrite"):
        qconvert.quantize(model_of(), target_kl=0.001, **settings)
    report = qconvert.quantize(model_of(), target_kl=0.001, overwrite=True, **settings)
    assert report.plan["target_kl"]["limit"] == 0.001
    assert "fp8" in schemes_in(tmp_path / "out").values()


@sweep
@pytest.mark.parametrize(
    ("family", "settings", "share"),
    (
        [
            ("llama", {"method": "refine"}, 0.03),
            ("llama", {"method": "nearest", "scheme": "fp8-dynamic", "target": "mi300x"}, 0.5),
            ("llama", {"target": "a100"}, 0.3),
            ("llama", {"target": "cpu"}, 0.3),
            ("llama", {"target": "t4"}, 0.3),
            ("llama", {"target": "sm120,a100"}, 0.3),
            ("llama", {"target": "sm100", "server": "vllm==0.10.0"}, 0.15),
            ("llama", {"target": "b200", "server": "sglang"}, 0.3),
            ("odd", {"target": "a100", "method": "refine", "tp": 2}, 0.3),
            ("qwen3_moe", {}, 0.3),
            ("gpt2", {"method": "nearest"}, 0.3),
            ("deepseek_v3", {"method": "nearest"}, 0.3),
            ("qwen2_5_vl", {"quantize_vision": True, "method": "nearest"}, 0.3),
        ]
    ),
    ids=str,
)
def test_verify_measures_what_the_search_did(
    family, settings, share, model_of, family_of, folder_of, tmp_path, monkeypatch
):
    widths = {"llama": {}, "odd": {"intermediate_size": 328}}
    model = (
        model_of(**widths[family])
        if family in widths
        else (folder_of if family == "gpt2" else family_of)(family)
    )
    given = {"output": tmp_path / "out", **SETTINGS, **settings}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        first = counting(patch, quantizing, "verify_written", 1)
        qconvert.quantize(model, target_kl=100, **given)
    limit = share * first[0][3]["target_kl"]["met"]["bound"]
    measured = counting(monkeypatch, verify_forward, "confirmed")
    report = qconvert.quantize(model, target_kl=limit, overwrite=True, **given)
    assert report.verdict == "pass", report.findings
    assert report.metrics["kl_mean"] <= limit and len(trials_of(report)) > 1
    probes = [torch.tensor(kls[: held.probes]) for kls, held in measured]
    of_probes = [(x.prod(1).sum() / x[:, 1].sum()).item() for x in probes]
    assert any(x == pytest.approx(report.metrics["kl_mean"], rel=0.01) for x in of_probes)
    assert report.plan["fits_adapters"] == (settings.get("method") != "refine")


@sweep
def test_a_recipe_confirms_it_on_the_users_rows(model_of, tmp_path):
    lines = (json.dumps({"text": row.text}) for row in texts(30))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    keys = "target: sm120\nmethod: nearest\ncalibration: rows.jsonl\nsamples: 4"
    (tmp_path / "r.yaml").write_text(f"model: {model_of()}\n{keys}\ntarget_kl: [1e-9, 0.002]")
    missed, met = qconvert.run(tmp_path / "r.yaml", output=tmp_path / "runs").jobs
    assert "kl-unreachable" in tiny.by_code(missed.report) and met.report.verdict == "pass"
    found = met.report.plan["target_kl"]
    assert (found["data"], found["samples"]) == ("calibration", 16)
    assert met.report.metrics["kl_mean"] <= 0.002


@sweep
def test_speech_is_confirmed_on_recordings(folder_of, tmp_path):
    settings = {"target": "sm120", "method": "nearest", "target_kl": 1, **tiny.QUICK}
    with pytest.raises(qconvert.QconvertError, match="give recordings"):
        qconvert.plan(folder_of("whisper"), **settings)
    settings |= {"calibration": write_sounds(tmp_path / "sounds", 8), "seq_len": 8}
    report = qconvert.quantize(folder_of("whisper"), output=tmp_path / "out", **settings)
    assert report.verdict == "pass" and report.plan["target_kl"]["samples"] == 4


@sweep
def test_a_model_that_generates_nothing_is_refused(tmp_path):
    with pytest.raises(qconvert.QconvertError, match="--min-cosine"):
        qconvert.plan(encoder(tmp_path / "model"), target="sm120", target_kl=0.1)
