"""The result of `explain`, and its form for people. docs/explain.md describes its JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from qconvert.findings import Blame, Finding
from qconvert.reports.report import REPORT_FORMAT

Confirmation = Literal["confirmed", "refuted", "undecided"]

_BLAMED = {
    "checkpoint": "the checkpoint",
    "flags": "the flags",
    "release": "the server's release",
    "machine": "the machine",
}
_CONFIRMATIONS = {
    "confirmed": "its files confirm this",
    "refuted": "its files do not have this fault",
    "undecided": "its files neither confirm nor refute this",
}
_PLACEHOLDERS = {
    "ORIGINAL": "ORIGINAL stands for the 16-bit model that the checkpoint was made from.",
    "vllm serve": "Add your other flags to the server's command.",
    "sglang.launch_server": "Add your other flags to the server's command.",
}


@dataclass
class Explanation:
    """`findings` is empty if no fault was recognised. `at_fault` has the likeliest first.

    `is_general` says that the error's own text is not known, and only its kind was recognised.
    `unrelated` is what else is wrong with the checkpoint, if one was given.
    """

    findings: list[Finding] = field(default_factory=list)
    at_fault: list[Blame] = field(default_factory=list)
    first_error: str | None = None
    line: int | None = None
    is_cascade: bool = False
    is_general: bool = False
    server: str | None = None
    gpu: str | None = None
    target: str | None = None
    tp: int | None = None
    model: str | None = None
    flags: dict[str, str] = field(default_factory=dict)
    checkpoint: str | None = None
    confirmation: Confirmation | None = None
    unrelated: list[Finding] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"format": REPORT_FORMAT, **asdict(self)}


def blamed(at_fault: list[Blame]) -> str:
    return " or ".join(_BLAMED[x] for x in at_fault)


def print_explanation(explanation: Explanation, verbose: bool = False) -> None:
    from qconvert.reports.terminal import print_facts, print_findings, show

    if explanation.findings:
        show(f"AT FAULT: {blamed(explanation.at_fault)}\n", "fail")
        print_findings(explanation.findings, verbose)
    else:
        show("NO FAULT RECOGNISED\n", "incomplete")
        show(f"{_unrecognised(explanation)}\n")
    print_facts(_facts(explanation))
    fixes = " ".join(x.fix for x in explanation.findings)
    notes = [note for word, note in _PLACEHOLDERS.items() if word in fixes]
    if explanation.is_general:
        notes.append("qconvert does not know this very error, and goes by its wording and place.")
    if "--target" in fixes and not explanation.target:
        notes.append("The log names no GPU that qconvert knows, so check --target.")
    if notes:
        show("\n".join(notes))
    if explanation.unrelated:
        show("The checkpoint has these faults, which the log does not show:\n")
        print_findings(explanation.unrelated, verbose)


def _unrecognised(explanation: Explanation) -> str:
    if explanation.first_error is None:
        return (
            "The log shows no error. If the server answers wrongly, compare it with the files:\n\n"
            "  qconvert verify CHECKPOINT --endpoint URL"
        )
    quoted = f"  line {explanation.line}: {explanation.first_error}"
    if explanation.is_cascade:
        return (
            f"This error only follows from an earlier one, which is not in the log:\n\n{quoted}\n\n"
            "Give the whole log, with stderr. If it has no more, the system may have killed a\n"
            "worker for lack of memory, which `dmesg` would show."
        )
    advice = "" if explanation.checkpoint else "\n\nAdd --checkpoint to have the files checked too."
    return f"qconvert does not know the first error:\n\n{quoted}{advice}"


def _facts(explanation: Explanation) -> Iterator[tuple[str, str]]:
    gpus = dict.fromkeys(filter(None, (explanation.gpu, explanation.target)))
    facts = {
        "server": explanation.server,
        "GPU": ", ".join(gpus),
        "tp": explanation.tp,
        "model": not explanation.checkpoint and explanation.model,
        "flags": " ".join(f"{name} {x}" for name, x in explanation.flags.items()),
    }
    yield from ((label, str(x)) for label, x in facts.items() if x)
    if explanation.checkpoint and explanation.confirmation:
        yield "checkpoint", f"{explanation.checkpoint}: {_CONFIRMATIONS[explanation.confirmation]}"
    elif explanation.checkpoint:
        has_faults = explanation.unrelated or explanation.skipped
        yield "checkpoint", explanation.checkpoint + ": the static checks pass" * (not has_faults)
    yield from (("skipped", x) for x in explanation.skipped)
