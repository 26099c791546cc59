"""The package as users install it, run outside the checkout."""

import json
import os
import pty
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections import Counter
from pathlib import Path

import pytest
from marks import swept

import qconvert

ROOT = Path(__file__).parent.parent
PIP = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def call(*line, **options):
    ended = subprocess.run(line, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stderr[-3000:]
    return ended


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What git would hand out of this checkout."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "qconvert", folder / "qconvert")
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        call("git", *words, cwd=folder)
    return folder


@pytest.mark.parametrize("form", swept(["wheel", "git"], "git"))
def test_an_install_runs_the_main_job_on_its_bundled_data(repository, model_of, tmp_path, form):
    venv.create(tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/qconvert"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    # The dependencies are borrowed. The editable qconvert is not: its own .pth file is not read.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    wanted = f"git+{repository.as_uri()}"
    if form == "wheel":  # by way of a source distribution
        call(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path / "dist", repository)
        (wanted,) = tmp_path.glob("dist/*.whl")
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    call(python, *PIP, "--ignore-installed", wanted, **outside)

    def files(package):
        found = (x for x in package.rglob("*") if x.is_file() and x.suffix != ".pyc")
        return {x.relative_to(package) for x in found}

    assert files(packages / "qconvert") == files(ROOT / "qconvert") > {Path("py.typed")}
    assert str(packages) in call(python, "-c", "import qconvert; print(qconvert)", **outside).stdout
    assert call(command, "--version", **outside).stdout == f"qconvert {qconvert.__version__}\n"
    line = "quantize", model_of(), "--target", "sm120", "--samples", "4", "--html", "report.html"
    ended = call(command, *line, "--json", **outside)
    assert json.loads(ended.stdout)["metrics"]["kl_mean"] > 0
    assert "\x1b" not in ended.stderr and "\r" not in ended.stderr


def test_the_shell_can_complete_commands_and_options():
    def completions(words):
        asked = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        env = os.environ | asked | {"_QCONVERT_COMPLETE": "complete_bash"}
        return call(sys.executable, "-m", "qconvert", env=env, cwd=ROOT).stdout.split()

    assert completions("qconvert qu") == ["quantize"]
    assert completions("qconvert run --ba") == ["--baseline"]


@pytest.mark.parametrize(("no_colour", "is_green"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(checkpoint_of, no_colour, is_green):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "qconvert", "verify", checkpoint_of(), "--static"]
    env = os.environ | {"TERM": "xterm", "NO_COLOR": no_colour}
    subprocess.run(line, stdout=theirs, env=env, cwd=ROOT, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert (b"PASS" in shown, b"\x1b[" in shown) == (True, is_green)


def test_no_folder_of_the_package_has_over_20_python_files():
    counts = Counter(x.parent for x in Path(qconvert.__file__).parent.rglob("*.py"))
    assert counts and not {folder: count for folder, count in counts.items() if count > 20}
