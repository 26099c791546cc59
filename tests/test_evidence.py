"""Every form of a report says how far its verdict was proved."""

import json
from pathlib import Path

import pytest

from qconvert.reports.github import summary_markdown
from qconvert.reports.report import Report, report_from
from qconvert.reports.summary import JobResult, Summary, print_summary
from qconvert.reports.terminal import print_report

EMULATED = {"device": "cpu", "native": False, "kernels": "plain"}
NATIVE = {"device": "cuda:0", "native": True, "kernels": "triton", "device_name": "H100"}


def server(verdict):
    return {"url": "http://x", "model": "m", "verdict": verdict, "files_verdict": "pass"}


@pytest.mark.parametrize(
    ("fields", "evidence"),
    [
        ({}, ["rules"]),
        ({"execution": EMULATED}, ["rules", "emulation"]),
        ({"execution": NATIVE}, ["rules", "native-kernels"]),
        (
            {"execution": NATIVE, "endpoint": server("pass")},
            ["rules", "native-kernels", "real-server"],
        ),
        ({"endpoint": server("fail")}, ["rules", "real-server"]),
        ({"endpoint": server("incomplete")}, ["rules"]),
    ],
)
def test_the_json_and_the_last_line_agree(capsys, fields, evidence):
    report = Report(server="vllm==0.32.0", **fields)
    assert report_from(report.to_dict()).to_dict()["evidence"] == evidence
    print_report(report)
    last = capsys.readouterr().out.splitlines()[-1]
    kinds = "rules", "emulation", "native-kernels", "real-server"
    assert [x for x in kinds if x in last] == evidence and "vLLM 0.32.0" in last


def test_a_report_of_an_earlier_release_gets_its_evidence():
    stored = json.loads((Path(__file__).parent / "released/report.json").read_text())
    assert "evidence" not in stored and report_from(stored).evidence == ["rules", "emulation"]


def test_a_summary_claims_only_what_all_its_jobs_have(capsys):
    reports = Report(server="vllm==0.32.0", execution=EMULATED), Report(server="vllm==0.32.0")
    summary = Summary([JobResult(f"job{n}", "out", x, 0) for n, x in enumerate(reports)])
    print_summary(summary)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last == "Evidence: rules, emulation for 1 job; rules for 1 job"
    assert summary.to_dict()["evidence"] == ["rules"]
    assert "evidence rules, emulation" in summary_markdown(summary)


def test_a_plan_and_its_pages_rest_on_the_rules(command, model_of):
    pages = "--html", "plan.html", "--junit", "plan.xml"
    shown = command("plan", model_of(), "--target", "h100", *pages).out
    assert shown.splitlines()[-1].startswith("Evidence: rules (vLLM")
    assert "<dt>evidence</dt><dd>rules</dd>" in Path("plan.html").read_text()
    assert "evidence: rules" in Path("plan.xml").read_text()
