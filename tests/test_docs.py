"""The manual: its commands, recipes and code run on tiny models, and its links and paths hold."""

import argparse
import gzip
import importlib
import json
import os
import re
import runpy
import shlex
import sys
import textwrap
import tomllib
from pathlib import Path

import logs
import peft_adapters
import pytest
import scoring
import tiny
from fake_hub import taking_uploads
from fake_server import Engine, Fake, serving

import qconvert
from qconvert import options, rules
from qconvert.commands import bench
from qconvert.kernels.shapes import Shape
from scripts.gpu_check import runner

ROOT = Path(__file__).parent.parent
README, CHANGELOG = ROOT / "README.md", ROOT / "CHANGELOG.md"
PAGES = {x: x.read_text("utf-8") for x in [README, CHANGELOG, *sorted(ROOT.glob("docs/*.md"))]}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER = "http://localhost:8000"
RECIPE = """
model: ../MODEL
target: sm120
samples: 4
seq_len: 64
verify: {samples: 2, seq_len: 32}
"""
LLMCOMPRESSOR_RECIPE = """
quant_stage:
  quant_modifiers:
    GPTQModifier: {targets: [Linear], scheme: W8A8, ignore: [lm_head]}
"""
# What this shows is the reason for a failure.
FAILING = {"--server vllm==0.9.1": "server-fault"}


def blocks(language, page="*"):
    """Also those that are indented, in a list."""
    fence = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
    found = (x for file, text in PAGES.items() if file.match(page) for x in fence.findall(text))
    return [textwrap.dedent(block) for kind, block in found if kind == language]


def commands(*starts):
    """Each once. A line that runs a model costs seconds, so pages share theirs if they can."""
    text = re.sub(r"^scripts/run ", "qconvert ", "".join(blocks("sh")), flags=re.M)
    lines = (shlex.split(x, comments=True) for x in text.splitlines())
    return list(dict.fromkeys(shlex.join(x) for x in lines if x and x[0] in starts))


@pytest.fixture
def readers_folder(model_of, checkpoint_of, tmp_path, monkeypatch):
    """Holds all that the pages name."""
    monkeypatch.chdir(tmp_path)
    model = model_of(num_key_value_heads=4, num_hidden_layers=1)
    for name in ("MODEL", SMALL_MODEL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(model)
    Path("ORIGINAL").symlink_to(model_of())
    Path("CHECKPOINT").symlink_to(checkpoint_of())
    Path("recipes").mkdir()
    Path("recipes/smoke.yaml").write_text(RECIPE)
    turns = [{"role": "user", "content": "Is it far?"}, {"role": "assistant", "content": "No."}]
    Path("chats.jsonl.gz").write_bytes(gzip.compress(json.dumps({"messages": turns}).encode()))
    Path("tickets.csv").write_text("id,subject,body\n1,Late parcel,It has not come yet.\n")
    scoring.write_rows(Path("questions.jsonl"), [{"prompt": "Is it far?", "answer": "No"}])
    scoring.choice_task(Path("my-tasks"))
    Path("server.log").write_text(logs.crash("RuntimeError: Error Internal"))
    Path("recipe.yaml").write_text(LLMCOMPRESSOR_RECIPE)
    monkeypatch.setattr(options, "CALIBRATION_SAMPLES", tiny.QUICK["samples"])
    monkeypatch.setattr(options, "DEFAULT_SEQ_LEN", tiny.QUICK["seq_len"])
    monkeypatch.setattr(bench, "SHAPES", [Shape("decode", 2, 128, 128)])
    # The kernels' own tests compile and run every kind.
    monkeypatch.setattr(bench, "BUNDLED_GEMMS", {"fp8": bench.BUNDLED_GEMMS["fp8"]})
    monkeypatch.setattr(bench, "all_kinds", lambda: [("fp8", None)])


def test_no_command_is_overlooked():
    known = {"qconvert", "scripts/run", ".venv/bin/python", "python", "scripts/test", "export"}
    known.add("scripts/check_gpu")
    assert {x.split()[0] for block in blocks("sh") for x in block.splitlines()} <= known
    assert not [x for x in blocks("") if re.search(r"^(qconvert|scripts/run) \w", x, re.M)]


@pytest.mark.parametrize("line", commands("qconvert"))
def test_a_command_runs(line, readers_folder, command, model_of, checkpoint_of, request):
    if "NVFP4" in line:
        Path("FP8").symlink_to(checkpoint_of())
        Path("NVFP4").symlink_to(checkpoint_of("nvfp4"))
    if "--compile-only" in line:
        pytest.importorskip("triton")
    if "--tasks" in line:
        pytest.importorskip("lm_eval")
        request.getfixturevalue("local_data_sets")
    if "--max-drop" in line:  # which needs a row that the original gets right
        answer = scoring.chat_reply(Engine(model_of()), "Is it far?", 3)
        scoring.write_rows(Path("questions.jsonl"), [{"prompt": "Is it far?", "answer": answer}])
    if "ADAPTER" in line:
        peft_adapters.trained(model_of(), Path("ADAPTER"))
    with taking_uploads() as hub, serving(Fake(Engine(model_of()), max_length=512)) as url:
        # test_ray.py has a cluster.
        typed = line.replace("--ray ADDRESS", "--ray ADDRESS --dry-run")
        typed = typed.replace(SERVER, url).replace("18GB", "300kB")
        result = command(*shlex.split(typed)[1:])
    code = next((code for part, code in FAILING.items() if part in line), None)
    assert result.status == (1 if code else 0), result.out + result.err
    assert (code or "") in result.out and result.out
    assert hub.commits == ("--push-to" in line)


@pytest.mark.parametrize("line", [x for x in commands(".venv/bin/python") if "scripts" in x])
def test_a_script_takes_its_arguments(line, monkeypatch):
    """They run for hours, need vLLM, or write into the checkout."""

    class Parsed(Exception):
        pass

    def parse_and_stop(parser):
        assert not parser.parse_known_args()[1]
        raise Parsed

    words = shlex.split(line)[1:]
    is_module = words[0] == "-m"
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", words[is_module:])
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.syspath_prepend(ROOT if is_module else ROOT / "scripts")
    with pytest.raises(Parsed):
        if is_module:
            runpy.run_module(words[1], run_name="__main__")
        else:
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")


@pytest.mark.parametrize("line", commands("scripts/check_gpu"))
def test_the_gpu_check_takes_its_arguments(line):
    assert not runner._parser().parse_known_args(shlex.split(line)[1:])[1]


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.partition(":")[0])
def test_a_recipe_can_start(text, readers_folder):
    Path("example.yaml").write_text(text)
    summary = qconvert.run("example.yaml", dry_run=True)
    assert summary.verdict == "pass" and len(summary.jobs) > 1


def test_the_python_example_runs(readers_folder, capsys):
    (code,) = blocks("python", "api.md")
    exec(code, {})
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("pass ") and lines[-1].startswith("pass ")
    assert any(x.startswith("warning scheme-fallback") for x in lines)


@pytest.mark.parametrize("code", blocks("python", "extending.md"), ids=lambda x: x.split("\n")[0])
def test_an_extension_fits_the_file_that_it_names(code):
    """It runs among that module's names, and copies of its tables."""
    file = re.match(r"# (qconvert/\S+)\.py\n", code)
    names = vars(importlib.import_module(file[1].replace("/", "."))) if file else {}
    exec(code, {k: dict(x) if type(x) is dict else x for k, x in names.items()})


def test_the_example_of_a_finding_is_a_rule():
    rule, error = map(tomllib.loads, blocks("toml", "extending.md"))
    assert len(rules.rules_in(rule["section"])) == 1
    assert rules.LoggedError(**error["error"][0]).code in rules.table()


def test_every_link_leads_somewhere_and_the_readme_has_every_page():
    linked = set()
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert not anchor or anchor in anchors, (page.name, file, anchor)
            linked |= {target} if page == README else set()
    assert linked >= PAGES.keys() - {README}


def test_every_path_that_a_page_names_exists():
    path = re.compile(r"(?<![\w./-])(?:qconvert|scripts|tests)/[\w/*-]*(?:\.\w+)?")
    named = {(page.name, x) for page, text in PAGES.items() for x in path.findall(text)}
    assert ("extending.md", "qconvert/options.py") in named
    assert sorted((page, x) for page, x in named if not any(ROOT.glob(x))) == []


def test_every_page_that_the_source_names_exists():
    patterns = "qconvert/**/*.py", "qconvert/*.toml", "scripts/**/*.py", "scripts/check_gpu"
    text = "".join(x.read_text("utf-8") for pattern in patterns for x in ROOT.glob(pattern))
    named = {ROOT / x for x in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert named and named <= PAGES.keys()


def test_the_table_of_packages_has_the_order_that_is_enforced():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    table = PAGES[ROOT / "docs/architecture.md"].split("| Under `qconvert/`")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)", x.split("|")[1]) for x in table.splitlines()[2:]]
    assert [" | ".join(x) for x in rows] == layers
