"""`compare`: several checkpoints on the same tokens, and the one to take."""

import json
import math
import os
import shutil
import string
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import peft_adapters
import pytest
import tiny
from fake_hub import serving_models
from scoring import choice_task, write_rows
from test_pooling import encoder, with_steps

import qconvert
from qconvert import QconvertError, rules
from qconvert.checks.accuracy import on_runtime, results
from qconvert.checks.accuracy.requests import Marked, Sheet
from qconvert.checks.forward import run
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.checks.statistics import margin
from qconvert.commands.compare.candidates import Candidate
from qconvert.commands.compare.choice import choose
from qconvert.options import CompareOptions
from qconvert.reports.compare.plot import size_against_loss
from qconvert.reports.compare.result import short_names
from qconvert.reports.compare.table import table_of
from qconvert.reports.compare.terminal import print_comparison
from qconvert.reports.html import render
from qconvert.reports.report import Report

QUICK = {"samples": 3, "seq_len": 48}
FLAGS = "--samples", 3, "--seq-len", 48

pytestmark = pytest.mark.usefixtures("spill_folder")


@pytest.fixture
def fp8(checkpoint_of):
    return checkpoint_of("fp8-dynamic")


@pytest.fixture
def fp4(checkpoint_of):
    return checkpoint_of("nvfp4")


@pytest.fixture
def reference_runs(monkeypatch):
    real, runs = ReferenceRun._run, []
    monkeypatch.setattr(ReferenceRun, "_run", lambda *given: runs.append(1) or real(*given))
    return runs


def as_json(report):
    return json.loads(json.dumps(report.to_dict())) | {"created": None}


def test_the_smallest_within_the_gate_is_taken_and_a_broken_one_fails_alone(
    fp8, fp4, command, reference_runs, spill_folder
):
    cut = shutil.copytree(fp4, Path("[bold]<b>&cut"))
    os.truncate(cut / "model.safetensors", 5000)
    alone = qconvert.verify(fp8, **QUICK)
    limit, reference_runs[:] = 2 * alone.metrics["kl_mean"], []
    pages = "--html", "page.html", "--junit", "page.xml"
    done = command("compare", cut, fp4, "absent", fp8, *FLAGS, "--max-kl", limit, "--json", *pages)
    result = json.loads(done.out)
    assert (done.status, result["format"], result["recommended"]) == (0, 1, str(fp8))
    assert [x["findings"][0]["code"] for x in result["candidates"][:3]] == [
        *("candidate-unjudged", "kl-above-limit", "candidate-unjudged")
    ]
    assert result["candidates"][3] | {"created": None} == as_json(alone)
    assert "does not exist" in result["standings"][2]["reason"]
    assert len(reference_runs) == 1 and not list(spill_folder.glob("qconvert-*"))
    (pair,) = result["pairs"]
    kls = [result["candidates"][at]["metrics"]["kl_mean"] for at in (1, 3)]
    assert pair["difference"] == pytest.approx(kls[1] - kls[0]) and pair["is_distinct"]

    page, suite = Path("page.html").read_text(), ElementTree.parse("page.xml").find("testsuite")
    assert page.count("<circle") == 2 and "&lt;b&gt;&amp;cut" in page and "<b>&cut" not in page
    assert (suite.get("failures"), len(suite.findall("*/skipped"))) == ("0", 3)
    assert suite[0].get("name") == str(cut)
    again = command("compare", cut, "absent", *pages)  # it knows the pages as its own
    assert again.status == 1 and "[bold]<b>&cut" in again.out and "does not exist" in again.out
    assert ElementTree.parse("page.xml").getroot().get("failures") == "2"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"endpoint": "http://localhost:8000"}, "use --serve"),
        ({"push_to": "a/b"}, "only recommends"),
        ({"server_command": "sh serve-other.sh --port {port}"}, "the same model for every"),
        ({"reference": "absent"}, "absent does not exist"),
        ({"data": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"target": "sm1"}, "unknown target"),
        ({"min_cosine": 0.9}, "is for embedders"),
    ],
)
def test_what_concerns_all_is_refused_before_any_work(fp8, fp4, given, said, reference_runs):
    with pytest.raises(QconvertError, match=said):
        qconvert.compare([fp8, fp4], **given)
    assert not reference_runs


def made(size, losses=(), verdict="pass", right=None, code="kl-above-limit"):
    rows = [{"digest": str(at), "tokens": 100, "kl_mean": x} for at, x in enumerate(losses)]
    report = Report(verdict, sizes={"checkpoint": size}, breakdown={"samples": rows})
    report.findings = [rules.finding(code, "here", "it is off")] * (verdict == "fail")
    report.skipped = ["the forward pass"] * (verdict == "incomplete")
    report.model_task, report.server = "generate", "vllm"
    if right:
        accuracy = right.count("1") / len(right)
        report.task = {"right": right, "accuracy": accuracy, "reference_accuracy": 1.0}
        report.task |= {"answered_by": "runtime", "parts": [], "changed": []}
    return report


def chosen(*reports, names="abcd", **options):
    paths = list(names[: len(reports)])
    return choose(list(map(Candidate, paths)), reports, None, CompareOptions(paths, **options))


def test_only_a_pass_is_recommended_and_a_tie_goes_to_the_lower_loss():
    small = made(1, verdict="incomplete"), made(2, [0.01] * 4, "fail", code="layer-damaged")
    result = chosen(*small, made(3, [0.05] * 4), made(3, [0.04] * 4))
    assert (result.recommended, result.verdict) == ("d", "pass")
    assert [x.reason for x in result.standings[:3]] == [
        "it was not checked in full; skipped the forward pass",
        "error[layer-damaged]: it is off",
        "it passes and is as large as d, but its KL is higher",
    ]
    assert result.notes[0].startswith("No quality gate") and "a is smaller" in result.notes[-1]
    assert (chosen(*small).recommended, chosen(*small).verdict) == (None, "fail")
    assert (chosen(small[0]).recommended, chosen(small[0]).verdict) == (None, "incomplete")


def test_errors_are_paired_by_sample():
    losses = [0.01, 0.2, 0.05, 0.4]  # each mean's own error is far larger than the difference
    steady = [x + y for x, y in zip(losses, (0.010, 0.011, 0.009, 0.010), strict=True)]
    noisy = [x + y for x, y in zip(losses, (0.03, -0.02, 0.04, -0.01), strict=True)]
    result = chosen(made(1, losses), made(2, steady), made(3, noisy), max_kl=10)
    first, second, _ = result.pairs
    assert first.difference == pytest.approx(0.01) == second.difference
    assert second.stderr == pytest.approx(0.01472, rel=1e-3)  # their deviation over the root of 4
    assert first.is_distinct and not second.is_distinct
    assert result.notes[0].startswith("a and c cannot be told apart by KL")
    assert "one sample" in chosen(made(1, [0.1]), made(2, [0.5]), max_kl=10).notes[-1]
    assert "not paired" in chosen(made(1, losses), made(2, losses[:3]), max_kl=10).notes[-1]


@pytest.mark.parametrize(("samples", "t"), [(2, 12.706), (5, 2.776), (7, 2.447), (31, 2.042)])
def test_the_margin_is_students(samples, t):
    assert margin(1.0, samples) == pytest.approx(t, rel=0.01)


def test_a_figure_within_its_error_of_a_gate_is_said_to_be():
    near, far = made(2, [0.07, 0.11, 0.08, 0.1]), made(2, [0.02, 0.03, 0.02, 0.03])
    over = made(1, [0.09, 0.13, 0.1, 0.12], "fail")
    notes = chosen(near, over, max_kl=0.1).notes
    assert [x.partition(",")[0] for x in notes] == ["a meets the gate", "b misses the gate"]
    assert not chosen(far, max_kl=0.1).notes


def test_accuracy_is_shown_and_paired_within_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rights = "1" * 40, "1" * 39 + "0", "1" * 20 + "0" * 20
    reports = [made(10**10 * (at + 1), [at + 0.5] * 3, right=x) for at, x in enumerate(rights)]
    names = ["x/" + "long-" * 12, "one/out", "two/out"]
    result = chosen(*reports, names=names, score="exact", data="rows.jsonl", max_drop=0.01)
    assert [x.accuracy["is_distinct"] for x in result.pairs] == [False, True, True]
    print_comparison(result)
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80 and "two/out: pass" in out and "97.5%" in out
    assert "of 40 rows, only the first gets 1 right" in " ".join(out.split())


def test_accuracies_are_paired_without_a_kl_but_not_told_of_a_broken_candidate():
    broken = made(1, verdict="fail", right="1111", code="layer-damaged")
    result = chosen(broken, made(2, right="1110"), made(3, right="1111"))
    assert (result.pairs[2].difference, result.pairs[2].accuracy["gained"]) == (None, 1)
    assert [x[:7] for x in result.notes if "told apart" in x] == ["b and c"]
    assert "vs pick" not in table_of(result).titles


def test_a_small_loss_keeps_its_digits_and_no_limit_is_no_gate():
    reports = made(1, [3e-5, 5e-5]), made(2, [1.2e-4, 1.6e-4]), made(3, [1e6, 2e6], "fail")
    result = chosen(*reports, max_kl=math.inf)
    assert [(x.cells["KL"], x.cells["vs pick"]) for x in table_of(result).rows] == [
        *(("0.000040", "-"), ("0.00014", "+0.00010+-0.00001"), ("1.5e+06", "+1.5e+06+-5e+05"))
    ]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["gates"] == {}


def test_the_picks_changed_answers_and_its_caches_loss_are_shown(capsys):
    report = made(1, [0.04, 0.04])
    sheets = ([Sheet("data", "exact", [Marked("line 1", "Q", "A", x, x == "A")])] for x in "BA")
    report.task, report.metrics = results.task_of(*sheets, "runtime"), {"kl_mean": 0.04}
    report.breakdown["causes"] = {"weights": 0.01, "kv_cache": 0.03}
    print_comparison(chosen(report))
    out = capsys.readouterr().out
    assert "lost: line 1: Q" in out and "--kv-cache none would leave a KL of about 0.01" in out


def test_a_fall_that_the_token_limit_may_have_caused_is_said_to_be():
    reports = [made(1, verdict="fail", right="01", code="accuracy-below-limit") for _ in "ab"]
    for report, is_cut in zip(reports, (False, True), strict=True):
        report.task["changed"] = [{"change": "lost", "is_cut": is_cut}]
    assert chosen(*reports).notes[0].startswith("In rows that b lost, the token limit cut")


def test_a_bad_row_blames_no_candidate_and_a_bad_candidate_stops_no_other(fp8, tmp_path, capsys):
    row = {"prompt": "Why?", "answer": "So"}
    data = write_rows(tmp_path / "a.jsonl", [row, row | {"prompt": "a" * 600}])
    given = {"data": data, "score": "exact", "max_new_tokens": 2, "samples": 1}
    heads = {"architectures": ["LlamaForSequenceClassification"]}
    other = tiny.altered(fp8, tmp_path / "other", config=lambda x: x.update(heads))
    with pytest.raises(QconvertError, match="line 2 has a prompt"):
        qconvert.compare([other, fp8], **given)
    later = shutil.copytree(fp8, tmp_path / "later") / "qconvert.json"
    later.write_text(later.read_text().replace('"sm120"', '"sm999"'))
    capsys.readouterr()
    result = qconvert.compare([other, later.parent, fp8], no_reference=True, limit=1, **given)
    assert [x.verdict == "fail" for x in result.candidates[:2]] == [True, True]
    assert "sm999" in result.standings[1].reason and result.candidates[2].task["rows"] == 1
    assert capsys.readouterr().err.count("To score by") == 1


@pytest.mark.sweep
def test_a_broken_reference_is_not_hidden_by_a_broken_candidate(fp8, fp4, model_of, tmp_path):
    norm = "model.layers.1.input_layernorm.weight"
    reference = tiny.altered(model_of(), tmp_path / "reference", lambda x: x[norm].fill_(3e38))
    broken = tiny.altered(fp8, tmp_path / "broken", lambda x: x.pop(norm))
    with pytest.raises(QconvertError, match="the reference itself"):
        qconvert.compare([broken, fp8, fp4], reference=reference, **QUICK)


def test_the_plot_holds_the_original_and_a_wrecked_candidate():
    reports = made(4, [0, 0]), made(2, [0.02, 0.04]), made(1, [9, 11], "fail")
    result = chosen(*reports, max_kl=0.1)
    plot = size_against_loss(result)
    assert all(0 <= x.low <= x.y <= x.high <= 100 and 0 < x.x <= 100 for x in plot.points)
    assert plot.points[1].y < plot.gate < plot.points[2].y and "logarithmic" in plot.caption
    assert render(result.reports, None, result).count("<circle") == 3
    assert plot.y_ticks[0] == (0, "\u22640.01")  # the original's loss is not 0.01


@pytest.mark.parametrize("count", [7, 20])
def test_the_plots_labels_stay_apart_and_inside(count):
    reports = [made(9, [0.039, 0.039]) for _ in range(count)]
    plot = size_against_loss(chosen(*reports, names=string.ascii_letters))
    heights = [x.label_y * plot.pixels / 100 for x in plot.points]
    assert all(b - a > 16 for a, b in pairwise([-16.5, *heights, plot.pixels + 16.5]))


def test_names_are_as_short_as_tells_them_apart():
    paths = ["/a/x/out", "/a/y/out", "org/fp8", "int8/", "./int8"]
    assert short_names(paths) == ["x/out", "y/out", "fp8", "int8/", "./int8"]


@pytest.mark.sweep
def test_the_original_a_copy_and_a_repeat_are_candidates_too(
    fp8, model_of, tmp_path, reference_runs
):
    copy = tiny.foreign(shutil.copytree(fp8, tmp_path / "copy"))
    result = qconvert.compare(model_of(), fp8, copy, f"{fp8}/", **QUICK)
    assert result.recommended == str(fp8) and len(reference_runs) == 1
    assert [(x.verdict, x.target) for x in result.candidates] == [("pass", "sm120")] * 4
    assert result.candidates[0].metrics["kl_mean"] == 0
    assert "same checkpoint" in result.standings[3].reason
    assert any("and copy cannot be told apart" in x for x in result.notes)
    one = qconvert.compare(fp8, **QUICK)
    assert one.candidates == [qconvert.verify(fp8, **QUICK)] and one.recommended == str(fp8)


@pytest.mark.sweep
def test_other_originals_and_targets_are_not_compared(fp8, checkpoint_of, model_of, tmp_path):
    settings = {"target": "sm120", "kv_cache": "none", "method": "nearest", "no_verify": True}
    qconvert.quantize(model_of("qwen2"), output=tmp_path / "other", **settings)
    adapter = peft_adapters.trained(model_of(), tmp_path / "adapter") and tmp_path / "adapter"
    qconvert.quantize(model_of(), adapter=adapter, output=tmp_path / "tuned", **settings)
    for other, said in (("other", "different originals"), ("tuned", "adapters that were merged")):
        with pytest.raises(QconvertError, match=said):
            qconvert.compare([fp8, tmp_path / other])
    unrun = qconvert.compare([fp8, tmp_path / "other"], static=True)
    assert unrun.notes[-1].startswith("Their records name different originals")
    result = qconvert.compare([tmp_path / "other", fp8], reference=model_of(), **QUICK)
    assert result.recommended == str(fp8) and "another model" in result.standings[0].reason
    bare = tiny.foreign(shutil.copytree(tmp_path / "tuned", tmp_path / "bare"))
    merged = qconvert.compare([bare], reference=model_of(), adapter=adapter, **QUICK)
    assert merged.verdict == "pass"
    with pytest.raises(QconvertError, match="original is not known"):
        qconvert.compare([bare])

    both = [fp8, checkpoint_of("int8", "sm80")]
    with pytest.raises(QconvertError, match=r"for sm120, and .* for sm80"):
        qconvert.compare(both)
    fleet = qconvert.compare(both, target="h100,l4", server="sglang", **QUICK)
    alone = qconvert.verify(both[1], target="h100,l4", server="sglang", **QUICK)
    assert fleet.candidates[1] == alone and "For L4:" in render(fleet.reports, None, fleet)


@pytest.mark.sweep
def test_another_template_does_not_change_the_tokens(fp8, tmp_path):
    copy = tiny.foreign(shutil.copytree(fp8, tmp_path / "copy"))
    (copy / "chat_template.jinja").write_text(
        "{% filter replace('miles', 'km') %}" + tiny.TEMPLATE + "{% endfilter %}"
    )
    turns = [[{"role": "user", "content": f"Is it {x} miles?"}] for x in range(3)]
    data = tmp_path / "chats.jsonl"
    data.write_text("\n".join(json.dumps({"messages": x}) for x in turns))
    first, second = qconvert.compare([fp8, copy], data=data).candidates
    assert "tokenizer-differs" in tiny.by_code(second)
    assert first.breakdown["samples"] == second.breakdown["samples"]
    assert qconvert.verify(copy, reference=first.reference, data=data).metrics != first.metrics

    settings = {"target": "sm120", "method": "nearest", "no_verify": True}
    qconvert.quantize(first.reference, calibration=data, output=tmp_path / "seen", **settings)
    notes = qconvert.compare([fp8, tmp_path / "seen"], data=data).notes
    assert "calibration of seen may have seen the rows" in notes[-1]


@pytest.mark.sweep
@pytest.mark.parametrize("mishap", ["overflow", "crash", "full disk"])
def test_a_mishap_in_one_run_leaves_the_next_as_it_would_be(
    fp8, fp4, tmp_path, monkeypatch, spill_folder, mishap
):
    alone, first = qconvert.verify(fp8, **QUICK), fp4
    if mishap == "overflow":
        norm = "model.layers.1.input_layernorm.weight"
        first = tiny.altered(fp4, tmp_path / "broken", lambda x: x[norm].fill_(3e38))
    elif mishap == "crash":
        real = run.find_damage
        crash = lambda *_: monkeypatch.setattr(run, "find_damage", real) or 1 / 0  # noqa: E731
        monkeypatch.setattr(run, "find_damage", crash)
    else:
        write, room = Path.write_bytes, iter(range(4))

        def write_some(path, content):
            if path.is_relative_to(spill_folder) and next(room, None) is None:
                write(path, content[:10])
                raise OSError(28, "No space left on device")
            return write(path, content)

        monkeypatch.setattr(Path, "write_bytes", write_some)
    result = qconvert.compare([first, fp8], **QUICK)
    assert result.candidates[0].verdict == ("pass" if mishap == "full disk" else "fail")
    assert result.candidates[1] == alone and not list(spill_folder.glob("qconvert-*"))


@pytest.mark.sweep
def test_what_is_not_checked_in_full_gives_status_3(fp8, fp4, command):
    done = command("compare", fp8, fp4, "--samples", 60, "--seq-len", 8)
    assert done.status == 3 and done.out.startswith("INCOMPLETE for sm120: none of the 2")
    static = command("compare", fp8, fp4, "--static", "--verbose")
    assert static.status == 0 and "No loss was measured" in static.out
    assert static.out.count("PASS for sm120, tp 1") == 2
    assert f"take {fp4}" in static.out


@pytest.mark.sweep
def test_hub_ids_are_candidates(fp8, fp4, model_of, tmp_path):
    with serving_models(tmp_path / "hub") as hub:
        hub.repos["org/fp4"] = {x.name: x.read_bytes() for x in fp4.iterdir()}
        result = qconvert.compare([fp8, "org/fp4"], reference=model_of(), **QUICK)
    assert result.recommended == "org/fp4" and result.pairs[0].is_distinct


@pytest.mark.sweep
def test_embedders_are_compared_by_cosine(tmp_path, command):
    model = with_steps(encoder(tmp_path / "model"))
    for scheme in ("fp8-dynamic", "nvfp4a16"):
        settings = {"target": "h100", "method": "nearest", "no_verify": True}
        qconvert.quantize(model, scheme=scheme, output=scheme, **settings)
    done = command("compare", "fp8-dynamic", "nvfp4a16", "--min-cosine", 0.5, *FLAGS)
    assert done.status == 0 and "take nvfp4a16" in done.out and "1 - cosine" in done.out
    assert "cache" not in done.out


@pytest.mark.sweep
def test_accuracy_gates_the_choice_and_the_reference_answers_once(
    fp8, fp4, model_of, tmp_path, monkeypatch, command
):
    def write(answers):
        rows = ({"prompt": chr(65 + at) * (20 + at), "answer": x} for at, x in enumerate(answers))
        data.write_text("\n".join(map(json.dumps, rows)))

    data = tmp_path / "rows.jsonl"
    given = {"data": data, "score": "exact", "max_new_tokens": 4, "samples": 2}
    monkeypatch.setattr(results, "_MISSED_ROWS", 100)
    write(["unsaid"] * 30)
    missed = qconvert.verify(fp8, **given).task["missed"]
    write([x["reference_reply"].strip() or "unsaid" for x in missed])
    alone = [qconvert.verify(x, **given).task for x in (fp4, fp8)]
    assert alone[0]["accuracy"] < alone[1]["accuracy"]
    limit = -(alone[0]["difference"] + alone[1]["difference"]) / 2

    real, asked = on_runtime.generate, []
    monkeypatch.setattr(on_runtime, "generate", lambda *x, **k: asked.append(x[0]) or real(*x, **k))
    result = qconvert.compare([fp4, fp8], max_drop=limit, **given)
    assert result.recommended == str(fp8) and [x.task for x in result.candidates] == alone
    assert sum("quantization_config" not in x.checkpoint.config for x in asked) == 1
    assert "accuracy-below-limit" in result.standings[0].reason
    assert any("meets --max-drop, but is within its error" in x for x in result.notes)
    assert result.pairs[0].accuracy["difference"] > 0
    data.write_text('{"prompt": "It has no answer."}')
    assert command("compare", fp8, "--data", data, "--score", "exact").status == 2


@pytest.mark.sweep
@pytest.mark.usefixtures("local_data_sets")
def test_tasks_that_are_loaded_once_ask_each_candidate_alike(fp8, fp4, tmp_path):
    pytest.importorskip("lm_eval")
    given = {"tasks": choice_task(tmp_path), "num_fewshot": 2, "samples": 1, "seq_len": 16}
    first, second = qconvert.compare([fp8, fp4], **given).candidates
    assert second.task == qconvert.verify(fp4, **given).task
    assert first.task["reference_right"] == second.task["reference_right"]
