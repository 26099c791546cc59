"""Writes tests/released/: small files as release 0.2.0 stored them, and the names in its docs.

It must run on that release's code, and never needs to run again unless a fixture is added:

    git worktree add ../released 57a278e
    PYTHONPATH=../released:../released/tests .venv/bin/python scripts/pin_release.py NEW_FOLDER

The folder that it worked in is called /models in what it keeps.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from inspect import signature
from pathlib import Path
from typing import Any
from unittest import mock

import qconvert

RELEASE = "0.2.0"
NEUTRAL = "/models"
SIZES = {
    **{"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2},
    **{"num_key_value_heads": 1, "attention_bias": False, "mlp_bias": False},
    "tie_word_embeddings": True,
}
TALKS = [
    ("What is a scale?", "The number that turns a code back into a weight."),
    ("Name a prime above ten.", "Eleven is one, and thirteen is the next."),
    ("How do bees find flowers?", "By their colour and smell, and from each other's dances."),
    ("Translate 'good night'.", "In French it is 'bonne nuit'."),
]
RECIPE = """\
defaults: {verify: {max_kl: 0.5, min_top1: 10%}}
jobs:
  - {model: source, scheme: fp8-dynamic, target: sm120, method: nearest, samples: 4, seq_len: 64}
  - {checkpoint: checkpoint, reference: source, verify: {data: chats.jsonl, samples: 4}}
"""


def command(*words: str) -> bytes:
    line = [sys.executable, "-P", "-m", "qconvert", *words]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout


def write_inputs() -> None:
    import tiny

    tiny.make_model(Path("source"), **SIZES)
    Path("source/README.md").write_text("---\nlicense: mit\n---\nA tiny random Llama.\n")
    Path("source/LICENSE").write_text("These random weights are free for any use.\n")
    rows = (
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in TALKS
    )
    Path("chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path("recipe.yaml").write_text(RECIPE)


def write_results() -> None:
    what = "source", "--target", "sm120", "--scheme", "fp8-dynamic", "--method", "nearest"
    Path("plan.json").write_bytes(command("plan", *what, "--json"))
    how = "--samples", "4", "--seq-len", "64", "-o", "checkpoint"
    reports = "--json", "--html", "report.html", "--junit", "report.xml"
    Path("report.json").write_bytes(command("quantize", *what, *how, *reports))
    command("run", "recipe.yaml", "-o", "runs")


def write_unfinished(name: str, last_note: str, **options: Any) -> None:
    """Stops as Ctrl-C would, once the work holds that note."""
    replace = Path.replace

    def replace_then_stop(path: Path, target: Path) -> Path:
        replace(path, target)
        if target.match(last_note):
            raise KeyboardInterrupt
        return target

    with mock.patch.object(Path, "replace", replace_then_stop), suppress(KeyboardInterrupt):
        qconvert.quantize("source", output=name, samples=4, seq_len=64, **options)
    Path(f"{name}.partial").rename(f"unfinished-{name}")  # git ignores *.partial


def keep_one_cache_entry() -> None:
    entries = sorted(Path("cache/v1").iterdir(), key=lambda x: x.stat().st_size)
    kept = next(x for x in entries if b'"dtype"' in x.read_bytes())  # the smallest with tensors
    for entry in set(entries) - {kept}:
        entry.unlink()


def interface() -> dict[str, Any]:
    from typer.main import get_command

    from qconvert.cli import app

    docs = Path(qconvert.__file__).parent.parent / "docs"
    commands: dict[str, Any] = vars(get_command(app))["commands"]
    firsts = re.findall(r"^\| (`[^|]+) \|", (docs / "findings.md").read_text(), re.M)
    schema = json.loads((docs / "recipe.schema.json").read_text())
    return {
        "flags": {
            name: [flag for x in each.params for flag in x.opts if flag.startswith("-")]
            for name, each in commands.items()
        },
        "names": qconvert.__all__,
        "keywords": {
            verb: list(signature(getattr(qconvert, verb)).parameters)
            for verb in ("plan", "quantize", "verify", "repair", "run")
        },
        "codes": sorted({code for cell in firsts for code in re.findall("`(.+?)`", cell)}),
        "recipe_keys": {
            name: list(section["properties"])
            for name, section in {"Recipe": schema, **schema["$defs"]}.items()
        },
        "report_words": sorted(set(re.findall(r"`(\w+)`", (docs / "report.md").read_text()))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output.resolve()
    if qconvert.__version__ != RELEASE:
        parser.error(f"this is qconvert {qconvert.__version__}: put {RELEASE} on PYTHONPATH")
    with tempfile.TemporaryDirectory() as made, chdir(made):
        os.environ["QCONVERT_CACHE"] = str(Path.cwd() / "cache")
        os.environ["PYTHONPATH"] = str(Path(qconvert.__file__).parent.parent)
        write_inputs()
        write_results()
        keep_one_cache_entry()
        write_unfinished("nearest", "scales.json", target="sm120", method="nearest")
        options = {"scheme": "int8", "method": "refine", "calibration": "chats.jsonl"}
        write_unfinished("refine", "bookmark*s", target="sm90", **options)
        Path("interface.json").write_text(f"{json.dumps(interface(), indent=1)}\n")
        for file in filter(Path.is_file, Path().rglob("*")):
            file.write_bytes(file.read_bytes().replace(bytes(Path.cwd()), NEUTRAL.encode()))
        Path(".gitattributes").write_text("* -text\n")  # digests depend on the line ends
        shutil.copytree(made, output)


if __name__ == "__main__":
    main()
