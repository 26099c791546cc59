"""No earlier result looks like that of a command which did not get to its own."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tiny
from filelock import FileLock

import qconvert

pytest_plugins = ["runs"]

RELEASED = Path(__file__).parent / "released"
SUMMARIES = [Path("runs", x) for x in ("summary.json", "summary.md", "junit.xml")]
PAGES = "--junit report.xml --html report.html"


@pytest.fixture(autouse=True)
def _after_a_green_night(here, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True))
    Path("static.yaml").write_text("checkpoint: checkpoint\nverify: {static: true}")
    Path("faulty.yaml").write_text("modle: source")
    assert all(map(Path.exists, SUMMARIES)) and not are_void()


def are_void():
    has_error = ElementTree.parse("report.xml").getroot().get("errors") == "1"
    return has_error and "<title>INCOMPLETE" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "words",
    [
        *("faulty.yaml", "absent.yaml", "static.yaml --baseline absent.json"),
        *("static.yaml --set tp", "static.yaml --no-such-flag", ""),
    ],
)
def test_a_run_that_cannot_start_leaves_nothing_green(command, words):
    assert command("run", *f"{words} -o runs {PAGES}".split()).status == 2
    assert are_void() and not any(map(Path.exists, SUMMARIES))


def test_nor_does_one_that_is_stopped(monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("qconvert.batch.run.run_job", stop)
    with pytest.raises(KeyboardInterrupt):
        qconvert.run("static.yaml", output="runs", junit="report.xml", html="report.html")
    assert are_void() and not any(map(Path.exists, SUMMARIES))


@pytest.mark.parametrize(
    "words",
    [
        "verify absent",
        "verify checkpoint --tp many",
        "quantize source",
        "plan absent --target h100",
    ],
)
def test_nor_does_another_command(command, words):
    assert command(*f"{words} {PAGES}".split()).status == 2 and are_void()


@pytest.mark.parametrize("words", ["faulty.yaml --dry-run", "--dry-run --no-such-flag", "--help"])
def test_a_dry_run_changes_nothing(command, words):
    before = tiny.snapshot(Path.cwd())
    command("run", *f"{words} -o runs {PAGES}".split())
    assert tiny.snapshot(Path.cwd()) == before


@pytest.mark.parametrize("baseline", ["runs", "runs/summary.json"])
def test_the_baseline_and_the_users_files_stay(command, baseline):
    Path("runs/summary.md").write_text("My notes.")
    assert command("run", "faulty.yaml", "-o", "runs", "--baseline", baseline).status == 2
    assert list(map(Path.exists, SUMMARIES)) == [True, True, False]


def test_a_folder_that_another_run_holds_is_left_alone(command):
    with FileLock("runs/.state/run.lock"):
        before = tiny.snapshot(Path("runs"))
        result = command("run", "static.yaml", "-o", "runs", *PAGES.split())
        assert "another `qconvert run`" in result.err
        assert tiny.snapshot(Path("runs")) == before and are_void()


def test_reports_say_when_and_from_what_and_a_reused_one_keeps_its_date(command):
    Path("new.yaml").write_text("model: source\ntarget: sm120\nkv_cache: none\nno_verify: true")
    began = datetime.now(UTC).replace(microsecond=0)
    line = f"run new.yaml -o new {PAGES} --json".split()
    report = json.loads(command(*line).out)["jobs"][0]["report"]
    digest = json.loads(Path(report["checkpoint"], "qconvert.json").read_text())["fingerprint"]
    assert datetime.fromisoformat(report["created"]) >= began
    assert report["source"] == {"model": str(Path("source").resolve()), "digest": digest}

    (state,), long_ago = Path("new/.state").glob("*.json"), "2020-02-03T04:05:06Z"
    state.write_text(state.read_text().replace(report["created"], long_ago))
    summary = json.loads(command(*line).out)
    assert summary["jobs"][0]["report"]["created"] == long_ago
    assert datetime.fromisoformat(summary["created"]) >= began
    for file in ("report.xml", "report.html", "new/junit.xml", "new/summary.md"):
        assert all(x in Path(file).read_text() for x in (long_ago, summary["created"], digest))
