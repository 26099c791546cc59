"""Which candidate to take, why not the others, and what the user should know before trusting it."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from qconvert.calibration.evaluation import bundled_rows_seen
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.accuracy.tally import tally
from qconvert.checks.statistics import margin, mean_and_error
from qconvert.commands.compare.candidates import Candidate
from qconvert.options import CompareOptions, flag
from qconvert.reports.compare.result import LOSSES, Comparison, Loss, Pair, Standing, short_names
from qconvert.reports.report import LEAVE_OPEN, Report
from qconvert.reports.serving import card_label, on_cards
from qconvert.reports.text import size
from qconvert.targets.fleet import listing

_GATES = ("max_kl", "min_cosine", "max_drop")
_OVER_A_LOSS = {"kl-above-limit", "cosine-below-limit"}
_OVER_A_GATE = {*_OVER_A_LOSS, "accuracy-below-limit"}
_AS_LARGE = 0.01  # a share of the size that changes nothing on a card
_PAIRS_TOLD = 6


def choose(
    candidates: Sequence[Candidate],
    reports: Sequence[Report],
    original: Checkpoint | None,
    options: CompareOptions,
) -> Comparison:
    names = short_names([x.path for x in candidates])
    identities = [x.identity for x in candidates]
    standings = [
        Standing(x.path, name, _loss(report), identities.index(x.identity))
        for x, name, report in zip(candidates, names, reports, strict=True)
    ]
    distinct = [at for at, x in enumerate(standings) if x.same_as == at]

    def rank(at: int) -> tuple[int, float]:
        loss = standings[at].loss
        return reports[at].sizes["checkpoint"], loss.mean if loss else 0.0

    result = Comparison(
        candidates=list(reports),
        standings=standings,
        pick=min((x for x in distinct if reports[x].verdict == "pass"), key=rank, default=None),
        pairs=[x for two in combinations(distinct, 2) if (x := _pair(reports, *two))],
        gates={x: limit for x in _GATES if (limit := getattr(options, x)) not in (None, math.inf)},
        reference=original.name if original else None,
        reference_bytes=original.nbytes if original else None,
    )
    for at, standing in enumerate(standings):
        standing.reason = _reason(result, at)
    result.notes = [
        *_of_gates(result, distinct),
        *_of_cut_replies(result, distinct),
        *_of_pairs(result),
        *_of_the_pick(result, distinct),
        *_of_fairness(result, distinct),
        *_of_sources(candidates, original),
        *_of_calibration(candidates, result, distinct, options),
    ]
    return result


def _samples(report: Report) -> tuple[str, dict[str, tuple[float, int]]]:
    """The loss's key, and by a sample's digest its mean and tokens. Identical samples are one."""
    rows = report.breakdown.get("samples") or []
    key = next((x for x in LOSSES if rows and x in rows[0]), "")
    found: dict[str, tuple[float, int]] = {}
    for row in (x for x in rows if x["tokens"]):
        found[row["digest"]] = row[key], row["tokens"] + found.get(row["digest"], (0, 0))[1]
    return key, found


def _loss(report: Report) -> Loss | None:
    key, found = _samples(report)
    if not (samples := list(found.values())):
        return None
    mean, error = mean_and_error(samples)
    return Loss(key, report.metrics.get(key, mean), error, margin(error, len(samples)))


def _pair(reports: Sequence[Report], first: int, second: int) -> Pair | None:
    (key, ours), (their_key, theirs) = _samples(reports[first]), _samples(reports[second])
    accuracy = _accuracies(reports[first], reports[second])
    if not ours or key != their_key or ours.keys() != theirs.keys():
        return Pair(first, second, 0, None, None, False, accuracy) if accuracy else None
    difference, error = mean_and_error([(theirs[x][0] - mean, n) for x, (mean, n) in ours.items()])
    reach = margin(error, len(ours))
    is_distinct = reach is not None and abs(difference) > reach
    return Pair(first, second, len(ours), difference, error, is_distinct, accuracy)


def _accuracies(first: Report, second: Report) -> dict[str, Any] | None:
    ours, theirs = ((x.task or {}).get("right") for x in (first, second))
    if not (ours and theirs and len(ours) == len(theirs)):
        return None
    found = tally(theirs, ours)
    kept = {x: found[x] for x in ("difference", "interval", "lost", "gained", "rows")}
    return kept | {"is_distinct": not found["interval"][0] <= 0 <= found["interval"][1]}


def _errors(report: Report) -> set[str]:
    return {x.code for x in report.findings if x.severity == "error"}


def _reason(result: Comparison, at: int) -> str:
    report, standing, pick = result.candidates[at], result.standings[at], result.pick
    if standing.same_as != at:
        return f"it is the same checkpoint as {result.standings[standing.same_as].name}"
    if report.verdict != "pass":
        return _why_not_passed(report)
    if at == pick or pick is None:
        return "it is the smallest that " + ("meets every gate" if result.gates else "is sound")
    excess = report.sizes["checkpoint"] - result.candidates[pick].sizes["checkpoint"]
    amount = size(excess) if excess >= 10**5 else f"{excess:,} bytes"
    name, theirs = result.standings[pick].name, result.standings[pick].loss
    if excess:
        return f"it passes, but is {amount} larger than {name}"
    if standing.loss and theirs and standing.loss.mean > theirs.mean:
        return f"it passes and is as large as {name}, but its {standing.loss.label} is higher"
    return f"it passes and is as large as {name}, which was given first"


def _why_not_passed(report: Report) -> str:
    if report.verdict == "incomplete":
        doubts = [x.message for x in report.findings if x.code in LEAVE_OPEN]
        skipped = [f"skipped {x}" for x in report.skipped]
        return "; ".join(["it was not checked in full", *doubts, *skipped])
    first, *others = report.findings  # the gravest come first
    codes = [x.code for x in others if x.severity == first.severity]
    more = f" (also {', '.join(codes)})" * bool(codes)
    return f"{first.severity}[{first.code}]: {first.message}{more}"


def _of_gates(result: Comparison, distinct: Sequence[int]) -> Iterator[str]:
    if result.pick is not None and not result.gates:
        loss = result.standings[result.pick].loss
        gates = "--min-cosine" if loss and loss.key == "cosine_distance" else "--max-kl"
        gates += ", or --max-drop with --score," * (result.model_task == "generate")
        told = "No quality gate was given, so the pick is only the smallest that is not broken."
        yield f"{told} {gates} says how much may be lost." if loss else told
        yield from ["No loss was measured."] * (not loss)
    for at in distinct:
        report, standing = result.candidates[at], result.standings[at]
        is_close_miss = set() < _errors(report) <= _OVER_A_LOSS
        if not (standing.loss and (at == result.pick or is_close_miss)):
            continue
        loss, limit = standing.loss, result.loss_limit
        if limit is not None and (loss.margin is None or abs(loss.mean - limit) <= loss.margin):
            how = "meets" if at == result.pick else "misses"
            error = "one sample gives no error" if loss.stderr is None else "is within its error"
            yield (
                f"{standing.name} {how} the gate, but {error}: its {loss.label} is {loss}, and the "
                f"limit {limit:g}. More --samples may decide otherwise."
            )
    findings = result.candidates[result.pick].findings if result.pick is not None else []
    if any(x.code == "accuracy-too-few-rows" for x in findings):
        yield "The pick meets --max-drop, but is within its error. More rows may decide otherwise."


def _of_cut_replies(result: Comparison, distinct: Sequence[int]) -> Iterator[str]:
    """A wordier reply is lost if it is cut before its answer, and only the pick's are shown."""

    def may_be_why(report: Report) -> bool:
        lost = (x for x in (report.task or {}).get("changed", ()) if x["change"] == "lost")
        return _errors(report) == {"accuracy-below-limit"} and any(x["is_cut"] for x in lost)

    if names := [result.standings[x].name for x in distinct if may_be_why(result.candidates[x])]:
        yield (
            f"In rows that {listing(names)} lost, the token limit cut a reply. A higher "
            "--max-new-tokens may decide otherwise."
        )


def _of_pairs(result: Comparison) -> Iterator[str]:
    """Those with the pick come first. A broken candidate is no choice, however little it loses."""
    told = []
    for pair in sorted(result.pairs, key=lambda x: result.pick not in (x.first, x.second)):
        if any(_errors(result.candidates[x]) - _OVER_A_GATE for x in (pair.first, pair.second)):
            continue
        ours, theirs = result.standings[pair.first], result.standings[pair.second]
        both = f"{ours.name} and {theirs.name} cannot be told apart"
        if ours.loss and pair.difference is not None and not pair.is_distinct:
            why = "one sample gives no error"
            if pair.stderr is not None:
                gap = f"{abs(pair.difference):.2g} +- {pair.stderr:.2g}"
                why = f"it differs by {gap} on {pair.samples} samples"
            told.append(f"{both} by {ours.loss.label}: {why}.")
        if (found := pair.accuracy) and not found["is_distinct"]:
            told.append(
                f"{both} by accuracy: of {found['rows']:,} rows, only the first gets "
                f"{found['lost']:,} right, and only the second {found['gained']:,}."
            )
    yield from told[:_PAIRS_TOLD]
    if told[_PAIRS_TOLD:]:
        yield f"{len(told) - _PAIRS_TOLD} more differences are within their error; see --json."


def _of_the_pick(result: Comparison, distinct: Sequence[int]) -> Iterator[str]:
    if (pick := result.pick) is None:
        return
    report, name = result.candidates[pick], result.standings[pick].name
    for at in (x for x in distinct if x != pick):
        other, standing, pair = result.candidates[at], result.standings[at], result.pair(pick, at)
        growth = other.sizes.get("checkpoint", 0) / report.sizes["checkpoint"] - 1
        is_better = pair and pair.is_distinct and (pair.difference or 0) < 0
        if other.verdict == "pass" and growth < _AS_LARGE and is_better:
            yield f"{standing.name} is less than {_AS_LARGE:.0%} larger, and loses clearly less."
        if other.verdict == "incomplete" and growth < 0:
            yield f"{standing.name} is smaller, and may win once it is checked in full."
    for entry in (x for x in report.capacity if not x["is_example"]):
        if str(report.tp) not in entry["after"]["by_tp"]:
            cards = entry["after"]["cards"]
            cure = f"It needs {on_cards(cards)}: compare again with --tp {cards}." if cards else ""
            yield f"{name} does not fit {card_label(entry)} at tp {report.tp}. {cure}".strip()


def _of_fairness(result: Comparison, distinct: Sequence[int]) -> Iterator[str]:
    judged = [at for at in distinct if result.candidates[at].server]
    measured = [at for at in judged if result.standings[at].loss]
    if apart := [x for x in measured[1:] if not result.pair(measured[0], x)]:
        names = listing([result.standings[x].name for x in apart])
        first = result.standings[measured[0]].name
        yield f"The tokens of {names} are not those of {first}, so their losses are not paired."
    for name in ("server", "tp"):
        values = list(dict.fromkeys(str(getattr(result.candidates[x], name)) for x in judged))
        if len(values) > 1:
            own = f"Each was judged with its own {flag(name)} ({listing(values)})"
            yield f"{own}; pass one to judge all alike."


def _of_sources(candidates: Sequence[Candidate], original: Checkpoint | None) -> Iterator[str]:
    """With no original, nothing else has held them to one model."""
    named = (x.record.source for x in candidates if x.record and x.record.has_original)
    models = {(x.revision or x.fingerprint or x.model, x.merged): x.model for x in named}
    if original is None and len(models) > 1:
        yield f"Their records name different originals: {listing(list(models.values()))}."


def _of_calibration(
    candidates: Sequence[Candidate],
    result: Comparison,
    distinct: Sequence[int],
    options: CompareOptions,
) -> Iterator[str]:
    """All are measured on the same rows, so one that was fitted to them has an edge."""

    def has_seen(at: int) -> bool:
        record = candidates[at].record
        if not (record and isinstance(record.options.samples, int) and result.standings[at].loss):
            return False
        if data := record.options.calibration:  # a record keeps only a file's name
            return options.data is not None and Path(str(data)).name == Path(options.data).name
        kinds = {x["name"] for x in result.candidates[at].breakdown.get("kinds", ())}
        is_joined = options.seq_len is not None and "long" in kinds
        measured = int(result.candidates[at].metrics["samples"])
        return not options.data and bundled_rows_seen(record.options.samples, measured, is_joined)

    if seen := [result.standings[x].name for x in distinct if has_seen(x)]:
        yield (
            f"The calibration of {listing(seen)} may have seen the rows that were measured, which "
            "flatters the loss. Give --data that no candidate was calibrated on."
        )
