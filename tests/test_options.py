"""Each option is declared once, and the flags, keywords and recipe keys follow."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qconvert
from qconvert import QconvertError, options
from qconvert.commands.verify_output import passed_on
from qconvert.thresholds import SMALL_KL

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "tests/released/source"
USES = """
import json, sys
from pathlib import Path
import qconvert
from qconvert.cli import app
from qconvert.checkpoint.output.staging import Stage

def refusal(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except qconvert.QconvertError as error:
        return error.message

def steps(keys):
    Path("r.yaml").write_text(json.dumps({"model": source, **free, **keys}))
    return [job.steps[0] for job in qconvert.run("r.yaml", dry_run=True).jobs]

def stop(*_):
    raise KeyboardInterrupt

source, free = sys.argv[1], {"target": "h100", "kv_cache": "none", "no_verify": True}
print("keyword", qconvert.plan(source, target="h100", damping=3).plan["damping"])
print("default", qconvert.plan(source, target="h100").plan["damping"])
print("limit", refusal(qconvert.plan, source, target="h100", damping=0))
print("key", refusal(steps, {"damping": 0}))
for other in (1, 2):
    print("shared", steps({"jobs": [{"name": "a"}, {"name": "b", "damping": other}]}))
Stage.place = stop
for damping in (2, 3):
    try:
        qconvert.quantize(source, output="out", damping=damping, **free)
    except KeyboardInterrupt:
        pass
app(["plan", source, "--target", "h100", "--damping", "5", "--json"])
"""


def test_a_new_option_takes_its_declaration_and_the_code_that_reads_it(tmp_path):
    def insert(file, before, line):
        text = (tmp_path / "qconvert" / file).read_text()
        assert text.count(before) == 1
        (tmp_path / "qconvert" / file).write_text(text.replace(before, f"    {line}\n{before}"))

    shutil.copytree(ROOT / "qconvert", tmp_path / "qconvert")
    insert("options.py", "    scheme: str =", 'damping: int = option("New.", default=1, least=1)')
    insert("commands/plan.py", "    return conclude(", 'report.plan["damping"] = options.damping')
    line = [sys.executable, "-c", USES, SOURCE]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said, brace, report = done.stdout.partition("{")
    assert said.splitlines() == [
        "keyword 3",
        "default 1",
        "limit --damping cannot be 0",
        "key r.yaml, line 1: damping: Input should be greater than or equal to 1",
        "shared ['quantize', 'copy']",
        "shared ['quantize', 'quantize']",
    ]
    assert json.loads(brace + report)["plan"]["damping"] == 5
    assert "Resuming" not in done.stderr and "had another --damping" in done.stderr


def test_the_functions_show_their_keywords_and_name_a_slip():
    shown = inspect.signature(qconvert.quantize)
    assert (shown.parameters["tp"].default, shown.parameters["tp"].annotation) == (1, int)
    assert shown.parameters["target"].default is inspect.Parameter.empty
    assert shown.return_annotation is qconvert.Report
    with pytest.raises(TypeError, match=r"quantize\(\) .* 'shceme': did you mean scheme"):
        qconvert.quantize(SOURCE, target="h100", shceme="int8")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"dtype": "int8"}, "--dtype cannot be 'int8'"),
        ({"max_kl": float("nan")}, "--max-kl cannot be nan"),
        ({"seq_len": 1}, "--seq-len cannot be 1"),
        ({"samples": 2**31}, "--samples cannot be 2147483648"),
        ({"columns": "a"}, "--columns needs --data"),
        ({"static": True, "max_kl": 0}, "--max-kl cannot be used with --static"),
        ({"push_to": "a/b", "no_reference": True}, "--no-reference cannot be used with --push-to"),
    ],
)
def test_values_are_checked_before_any_work(given, said):
    with pytest.raises(QconvertError, match=said):
        qconvert.verify("absent", **given)


def test_verification_gets_the_gates_and_the_machine_but_not_the_calibration():
    given = {"max_kl": 1, "strict": True, "device": "cpu", "trust_remote_code": True}
    given |= {"min_cosine": 0.9}
    made = options.QuantizeOptions("a/b", target="h100", samples=3, push_to="c/d", **given)
    unasked = {"static": False, "require_native": False, "serve": False, "server_command": None}
    assert passed_on(made, []) == given | unasked | {"ray": None}


def test_the_help_quotes_the_limit_of_a_small_loss():
    assert f"Up to {SMALL_KL} is small" in options.GateOptions.declared()["max_kl"].help
