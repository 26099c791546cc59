"""What `verify` does in place of a forward pass, for a model that cannot be run."""

from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.weights.without_run import compare_tensors
from qconvert.reports.report import Report
from qconvert.runtime.weights import Serving
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS


def verify_weights(report: Report, contents: Contents, reference: Checkpoint) -> bool:
    """Fills in the report. Gives False if any tensor could not be judged."""
    serving = Serving(TARGETS.get(report.target or ""), parse_server(report.server), 1, None)
    findings, unjudged = compare_tensors(contents, reference, serving)
    report.findings += findings
    if unjudged:
        report.skipped.append(
            f"judging {len(unjudged)} tensors, such as {unjudged[0]}: they are not the "
            "reference's, and may have been smoothed or rotated"
        )
    return not unjudged
