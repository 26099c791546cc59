"""A report replaces only an earlier report, and is refused before the work otherwise."""

import shutil
from pathlib import Path

import pytest
import tiny

from qconvert.reports.files import SUMMARIES

pytest_plugins = ["runs"]

RELEASED = Path(__file__).parent / "released"
RECIPE = """
jobs:
  - {model: source, target: sm120, no_verify: true, kv_cache: none}
  - {checkpoint: checkpoint, verify: {static: true}}
"""
COMMANDS = {
    "plan": "plan source --target sm120",
    "quantize": "quantize source --target sm120 -o out",
    "verify": "verify checkpoint",
    "repair": "repair checkpoint --target sm120 --reference source -o out",
    "run": "run recipe.yaml -o runs",
}
PYTEST_XML = (
    '<?xml version="1.0"?><testsuites name="pytest tests">'
    '<testsuite name="qconvert" errors="0" failures="0" tests="1" /></testsuites>'
)


@pytest.fixture(autouse=True)
def _among_the_releases_files(here, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    record = tmp_path / "checkpoint/qconvert.json"
    record.write_text(record.read_text().replace("/models/", f"{tmp_path}/"))
    (tmp_path / "recipe.yaml").write_text(RECIPE)


def assert_refused(command, *words):
    def others():
        """A run that cannot start removes the last one's summaries."""
        ours = (Path(RELEASED, "runs", x).read_bytes() for x in SUMMARIES.values())
        stale = set(ours) if words[0] == "run" else set()
        files = tiny.snapshot(Path.cwd()).items()
        return {path: x for path, x in files if not (path.parent.name == "runs" and x in stale)}

    before = others()
    result = command(*words)
    assert result.status == 2 and "Plan for" not in result.err, (words, result.err)
    assert others() == before


@pytest.mark.parametrize("line", COMMANDS.values(), ids=COMMANDS)
def test_no_other_file_is_replaced_and_no_model_is_written_into(command, line):
    Path("mine.html").write_text("<!DOCTYPE html><html>My page on qconvert</html>")
    Path("mine.xml").write_text(PYTEST_XML)
    Path("link.html").symlink_to("mine.html")
    Path("dangling.html").symlink_to("source/new.html")
    Path("linked").symlink_to("source")
    others = "mine.html", "mine.xml", "link.html", "report.json", "checkpoint/config.json"
    inside = "source/model.safetensors", "source/new.html", "linked/new.html", "dangling.html"
    for flag in ("--html", "--junit"):
        for path in (*others, *inside):
            assert_refused(command, *line.split(), flag, path)
    assert_refused(command, *line.split(), "--html", "report.xml")
    assert_refused(command, *line.split(), "--html", "both", "--junit", "both")


def test_earlier_reports_and_empty_files_are_replaced(command):
    Path("empty.xml").touch(0o600)
    Path("latest.html").symlink_to("report.html")
    for junit in ("report.xml", "empty.xml", "runs/junit.xml", "/dev/null"):
        result = command(*COMMANDS["run"].split(), "--junit", junit, "--html", "latest.html")
        assert result.status == 0, result.err
    for file in ("report.xml", "empty.xml", "report.html"):
        assert "checkpoint-verify" in Path(file).read_text()
    assert Path("latest.html").is_symlink() and Path("empty.xml").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "file", ["summary.md", "summary.json", "junit.xml", "checkpoint-verify/report.json"]
)
def test_run_leaves_a_users_file_of_its_own_name(command, file):
    path = Path("runs", file)
    for text in ('{"format": 1, "jobs": []}', f"{path.read_text()}\nMy own remarks."):
        path.write_text(text)
        assert_refused(command, *COMMANDS["run"].split())


@pytest.mark.parametrize(
    "path", ["new", "new/summary.md", "new/junit.xml", "new/source-fp8-dynamic-sm120/config.json"]
)
def test_a_page_does_not_take_the_place_of_what_the_run_will_write(command, path):
    assert_refused(command, "run", "recipe.yaml", "-o", "new", "--html", path)
