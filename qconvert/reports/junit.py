"""JUnit XML, with one test case for each checkpoint."""

from collections.abc import Mapping
from xml.etree import ElementTree

from qconvert.reports.accuracy.lines import sentences
from qconvert.reports.compare.result import Comparison
from qconvert.reports.fleet import report_lines
from qconvert.reports.report import Report, now
from qconvert.reports.text import describe_evidence, finding_lines, printable

# An incomplete verification is an error, not a skip: CI must not go green on it.
_ELEMENT = {"fail": "failure", "incomplete": "error"}


def junit_xml(
    reports: Mapping[str, Report], created: str | None = None, comparison: Comparison | None = None
) -> bytes:
    """Once `compare` has a pick, its other candidates are skipped, and do not turn CI red."""
    is_settled = bool(comparison and comparison.recommended)
    reasons = {x.path: x.reason for x in reversed(comparison.standings)} if comparison else {}
    verdicts = [] if is_settled else [report.verdict for report in reports.values()]
    counts = {
        "tests": str(len(reports)),
        "failures": str(verdicts.count("fail")),
        "errors": str(verdicts.count("incomplete")),
    }
    root = ElementTree.Element("testsuites", counts)
    attributes = {"name": "qconvert", **counts, "timestamp": created or now()}
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for name, report in reports.items():
        case = ElementTree.SubElement(suite, "testcase", classname="qconvert", name=printable(name))
        details = [line for finding in report.findings for line in finding_lines(finding)]
        details += [f"skipped: {skipped}" for skipped in report.skipped]
        if report.verdict != "pass":
            headline = printable(details[0] if details else report.verdict)
            kind = "skipped" if is_settled else _ELEMENT[report.verdict]
            problem = ElementTree.SubElement(case, kind, message=headline)
            problem.text = printable("\n".join(details))
        figures = [f"{metric}: {value:.6g}" for metric, value in report.metrics.items()]
        figures += [f"accuracy: {line}" for line in sentences(report.task)]
        origin = [f"{label}: {value}" for label, value in report.origin.items()]
        origin.append(f"evidence: {describe_evidence(report.evidence)}")
        output = [f"kernels: {report.execution['kernels']}", *origin, *figures]
        if comparison:
            is_pick = name == comparison.recommended
            output.insert(0, f"{'recommended' if is_pick else 'not recommended'}: {reasons[name]}")
        output += [*report_lines(report.fleet, report.plan), *details]
        ElementTree.SubElement(case, "system-out").text = printable("\n".join(output))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
