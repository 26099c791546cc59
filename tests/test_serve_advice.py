"""The serve command, and the releases named beside it, never go against a warning."""

import shlex

import pytest
from tiny import by_code

import qconvert
from qconvert import rules
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.record import read_record
from qconvert.checks.serve_advice import advise
from qconvert.checks.start import Start
from qconvert.checks.static.run import check_static
from qconvert.reports import serving
from qconvert.reports.card import model_card
from qconvert.reports.html import render
from qconvert.reports.report import Report
from qconvert.reports.summary import JobResult, Summary, print_summary
from qconvert.reports.terminal import print_report
from qconvert.servers.interface import tables_of
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS

FLAGS = ("--kv-cache-dtype", "--dtype", "--quantization")
WIDE_HEAD = {  # only FlashInfer has an e5m2 cache, and it takes no head of 32
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1),
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}


def flags_of(report):
    words = shlex.split(report.serve_command or "")
    return {x[2:].replace("-", "_"): words[words.index(x) + 1] for x in FLAGS if x in words}


def warnings(report):
    return {x.code for x in report.findings if x.severity == "warning"}


@pytest.mark.parametrize(
    ("made", "options", "code", "flags"),
    [
        (
            "qwen2_5_vl",
            {"kv_cache_dtype": "fp8_e5m2", "dtype": "float16"},
            "kv-e5m2-risk",
            {"dtype": "float16"},
        ),
        ("qwen2_5_vl", {"kv_cache_dtype": "fp8_e5m2", "target": "sm120,l40s"}, "kv-e5m2-risk", {}),
        (
            "qwen2_5_vl",
            {"kv_cache_dtype": "fp8", "quantization": "fp8"},
            "kv-scale-uncalibrated",
            {"quantization": "fp8"},
        ),
        ("qwen2_5_vl", {"kv_cache_dtype": "fp8", "server": "sglang"}, "kv-scale-uncalibrated", {}),
        ("int8", {"target": "mi250"}, "kv-cache-unsupported", {"kv_cache_dtype": "bfloat16"}),
        (
            "int8",
            {"kv_cache_dtype": "bfloat16", "server": "0.21", "target": "h100"},
            "server-fault-kv",
            {},
        ),
    ],
)
def test_a_flag_that_is_warned_against_is_not_in_the_command(
    family_of, checkpoint_of, made, options, code, flags
):
    folder = (
        checkpoint_of(made, kv_cache="fp8") if made == "int8" else family_of(made, text=WIDE_HEAD)
    )
    settings = {"target": "l40s", "static": True} | options
    report = qconvert.verify(folder, **settings)
    assert (report.verdict, flags_of(report)) == ("pass", flags)
    assert code in warnings(report) and code in report.serve_terms["changed"][0]["for"]
    as_printed = {x: settings[x] for x in settings.keys() & {"target", "static", "server"}} | flags
    assert warnings(qconvert.verify(folder, **as_printed)) == set()


@pytest.mark.parametrize(
    ("code", "cause", "asked", "flags"),
    [
        ("fp16-overflow", "weights", {"dtype": "float16"}, {"dtype": "bfloat16"}),
        ("loss-large", "kv_cache", {}, {"kv_cache_dtype": "bfloat16"}),
        ("loss-large", "kv_cache", {"release": parse_server("0.14")}, {}),
        ("loss-large", "weights", {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8"}),
        ("loss-large", "weights", {"quantization": "fp8"}, {}),
    ],
)
def test_nor_is_one_that_was_measured_to_harm(checkpoint_of, model_of, code, cause, asked, flags):
    folder = model_of() if "quantization" in asked else checkpoint_of("int8", kv_cache="fp8")
    settings = {"target": TARGETS["sm90"], "release": parse_server("vllm"), "tp": 1} | asked
    start = Start(check_static(open_checkpoint(folder), "auto"), **settings)
    found = rules.finding(code, "here", "measured", severity="warning")
    report = Report(findings=[found], schemes=["some"], breakdown={"causes": {cause: 1.0}})
    advise(report, start, without_audio=False)
    assert flags_of(report) == flags


@pytest.mark.parametrize(
    ("scheme", "cache", "target", "server", "named"),
    [
        ("int8", "none", "sm120", "vllm", "vLLM 0.22.0 or later"),  # older ones lack its flag
        ("int8", "none", "sm120", "0.16", "vLLM 0.16.0"),  # later ones pass over its variable
        ("int8", "fp8", "h100", "vllm", "vLLM 0.15.0 or later"),
        ("fp8-dynamic", "none", "sm121", "0.20", "vLLM 0.22.0 or later"),  # 0.20 is doubted
        ("fp8-block", "none", "sm120", "vllm", ""),  # and here the newest is
    ],
)
def test_the_releases_named_take_this_very_command(
    checkpoint_of, scheme, cache, target, server, named
):
    folder = checkpoint_of(scheme, kv_cache=cache)
    report = qconvert.verify(folder, target=target, server=server, static=True)
    assert (serving.releases(report.serve_terms), report.verdict) == (named, "pass")
    assert ("may not run" in serving.heading(report.serve_terms)) == (not named)
    if named.endswith("later"):
        first = report.serve_terms["release"]
        for release in (first, str(tables_of(parse_server(first)).releases[-1])):
            there = qconvert.verify(
                folder, target=target, server=release, static=True, **flags_of(report)
            )
            assert there.serve_command == report.serve_command
            assert not [x for x in by_code(there) if x.startswith("server-fault")]


def test_every_form_of_report_says_the_same(checkpoint_of, capsys):
    folder = checkpoint_of("int8", kv_cache="fp8")
    report = qconvert.verify(folder, target="mi250", static=True)
    print_report(report)
    terminal = capsys.readouterr().out
    print_summary(Summary([JobResult("job", str(folder), report, 0)]))
    record = read_record(open_checkpoint(folder).location)
    card = model_card(type(record)(**vars(record) | {"report": report.to_dict()}), "name", None)
    for text in (terminal, capsys.readouterr().out, render({"job": report}), card):
        text = text.replace("\\", "")
        assert "--kv-cache-dtype bfloat16" in text and serving.releases(report.serve_terms) in text
        assert "because of the warning kv-cache-unsupported" in text
    assert "fp8 KV cache on" not in terminal
