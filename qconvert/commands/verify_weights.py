"""What `verify` does in place of a forward pass, for a model that cannot be run."""

from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.weights.without_run import compare_tensors
from qconvert.options import VerifyOptions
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


def judges_draft(report: Report, contents: Contents, options: VerifyOptions) -> bool:
    """Whether the weights tell all: vLLM's table has its class, and no scale depends on data."""
    if not contents.layout.blueprint.draft:
        return False
    report.skipped.append("how many of its tokens the target accepts: the server's metrics tell")
    schemes = contents.schemes.values()
    unchecked = {
        "its scales for inputs": any(x.calibrates_inputs for x in schemes),
        "its scales for the KV cache": contents.kv_strategy,
        "--max-kl": options.max_kl is not None,
    }
    report.skipped += [f"{x}: only a run could judge by that" for x in unchecked if unchecked[x]]
    return not any(unchecked.values())
