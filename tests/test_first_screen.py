"""What a newcomer reads first: the report's opening, --help, and what scripts/run installs."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from qconvert.findings import Finding
from qconvert.formats.schemes import SCHEMES
from qconvert.planning.method import LLMCOMPRESSOR_METHODS, OWN_METHODS
from qconvert.reports.report import Report
from qconvert.reports.terminal import print_report

ROOT = Path(__file__).parent.parent
DETAIL = ("+-", "p99", "bf16 floor", "due to", "by kind", "by place", "fp16 headroom", "ran as")


def test_the_verdict_loss_size_and_command_lead_and_the_detail_is_asked_for(checkpoint_of, command):
    line = "verify", checkpoint_of(), "--samples", "4", "--seq-len", "200"
    short, long = command(*line).out, command(*line, "--verbose").out
    assert short.startswith("PASS for sm120") and len(short.splitlines()) <= 24
    places = [short.index(x) for x in ("\nloss ", "\nsize ", "vllm serve", "--verbose")]
    assert places == sorted(places)
    assert [x for x in DETAIL if x in short] == [x for x in DETAIL if x not in long] == []


def shown(capsys, kl, findings=(), verbose=False):
    metrics = {"kl_mean": kl, "top1_agreement": 0.891, "confident_agreement": 0.982}
    print_report(Report(metrics=metrics if kl else {}, findings=list(findings)), verbose)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("kl", "word"),
    [
        (0.0099, "very small"),
        (0.0101, "small"),
        (0.049, "small"),
        (0.051, "moderate"),
        (0.149, "moderate"),
        (0.151, "large"),
    ],
)
def test_the_loss_is_graded_in_words(capsys, kl, word):
    assert re.search(rf"^loss +{word}: KL {kl},.*\n.* 89\.1% .* 98\.2%", shown(capsys, kl), re.M)


def test_a_small_loss_does_not_excuse_an_error(capsys):
    error = Finding("layer-damaged", "error", "model.layers.1", "it is off", "quantize again")
    assert "small on the text tried, but see the errors" in shown(capsys, 0.02, [error])


def test_verbose_lists_every_place_of_a_finding(capsys):
    finding = Finding("a-code", "note", "a", "message", "fix", count=5, also=tuple("bcde"))
    assert "--> a, b, c and 2 more" in shown(capsys, None, [finding])
    assert "--> a, b, c, d, e\n" in shown(capsys, None, [finding], verbose=True)


def test_a_plan_leads_with_the_command_that_carries_it_out(command, model_of, tmp_path):
    given = ["--target", "RTX PRO 6000", "--kv-cache", "none", "--strict"]
    given[4:4] = "--ignore", "*.0.mlp.*", "--ignore", "re:.*o_proj$"
    lines = command("plan", model_of(), *given, "--junit", "plan.xml").out.splitlines()
    assert lines[0].startswith("PASS for sm120") and " MB into " in lines[2]
    assert shlex.split(lines[4]) == ["qconvert", "quantize", str(model_of()), *given]
    assert command(*shlex.split(lines[4])[1:], "--no-verify").status == 0
    refused = command("plan", model_of(), "--target", "gfx90a", "--scheme", "fp8-dynamic").out
    assert refused.startswith("FAIL") and "qconvert quantize" not in refused


@pytest.mark.parametrize("verb", [(), ("quantize",), ("plan",)])
def test_help_defines_each_scheme_and_method_in_a_line(command, verb):
    schemes, methods = command(*verb, "--help").out.split("Schemes:")[1].split("Methods:")
    for text, names in ((schemes, SCHEMES), (methods, OWN_METHODS + LLMCOMPRESSOR_METHODS)):
        defined = re.findall(r"^ +(\S+)  +\S+ \S+ \S+", text, re.M)
        assert {"auto", *names} <= set(defined) and len(defined) == len(text.strip().splitlines())


def test_run_installs_no_test_tools_and_each_extra_only_once(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name, body in (("python", 'echo "${@: -1}" >> installed'), ("qconvert", "")):
        (tmp_path / ".venv/bin" / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    lines = ["run --help", "run plan", "run run x --ray=auto", "run run x --ray auto", "setup"]
    for line in lines:
        words = f"scripts/{line}".split()
        subprocess.run(words, cwd=tmp_path, env=os.environ | {"PYTHON": "true"}, check=True)
    installed = (tmp_path / "installed").read_text().replace(str(tmp_path), ".").split()
    assert installed == [".", ".[ray]", ".[dev]"]


def test_a_plans_command_has_the_tokenizer_that_it_needs(command, model_of):
    shutil.copytree(model_of(), "bare", ignore=shutil.ignore_patterns("tok*", "chat*"))
    shutil.copytree(model_of(), "BASE_MODEL")
    shown = command("plan", "bare", "--target", "sm120", "--kv-cache", "none").out.splitlines()[4]
    assert command(*shlex.split(shown)[1:], "--no-verify", "-o", "out").status == 0
    assert Path("out/tokenizer.json").exists()
