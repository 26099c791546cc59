"""A fleet in a plan or a report: what each member runs it on, and what that costs the member."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qconvert.reports.text import table_lines
from qconvert.targets.fleet import label_of, listing

Members = Sequence[Mapping[str, Any]]

COSTS_TITLE = "What each member gives up, against a checkpoint of its own:"

_COSTS = {"kv_cache": "KV cache", "cache_tokens": "memory"}
_FIGURES = {"kl_mean": ("KL", ".4f"), "cosine_mean": ("cosine", ".4f")}


def label(member: Mapping[str, Any]) -> str:
    return label_of(member["name"], member["target"])


def describe_kernels(member: Mapping[str, Any]) -> list[str]:
    told = [
        f"{x['scheme']}{' experts' * (x['layers'] == 'experts')}: "
        + (f"{x['kernel']}, {x['mode']}" if x["kernel"] else "no kernel")
        for x in member["kernels"]
    ]
    is_known = member.get("dtype", True)  # a report has none if the files were not understood
    return told or ["not quantized"] * bool(is_known)


def describe_costs(member: Mapping[str, Any]) -> list[str]:
    """`member` is of a plan."""
    if member["alone"] is None:
        return ["not known, since its plan would fail even alone"]
    costs = member["alone"]["costs"].items()
    return [f"{_COSTS.get(what, what)}: {how}" for what, how in costs] or ["nothing"]


def planned_lines(members: Members) -> Iterator[str]:
    for member in members:
        facts = [("runs", describe_kernels(member)), ("costs", describe_costs(member))]
        if member["fits"] is not None:
            room = f"fits, with room for {member['cache_tokens']:,} tokens of cache"
            told = room if member["fits"] else "does not fit"
            facts.insert(1, ("memory", [f"{member['gpu_memory'] / 2**30:.3g} GiB: {told}"]))
        yield from ("", label(member))
        for name, lines in facts:
            yield from (f"  {'' if at else name:<8}{line}" for at, line in enumerate(lines))


def members_table(members: Members) -> tuple[list[str], list[list[str]]]:
    """`members` are of a report."""
    figures = {key: x for key, x in _FIGURES.items() if any(key in m["metrics"] for m in members)}
    rows = [
        [
            *(label(x), x["verdict"], "; ".join(describe_kernels(x)) or "-", x["dtype"] or "-"),
            *(
                format(x["metrics"][key], form) if key in x["metrics"] else "-"
                for key, (_, form) in figures.items()
            ),
        ]
        for x in members
    ]
    return ["member", "verdict", "runs", "dtype", *(name for name, _ in figures.values())], rows


def cost_lines(plan: Mapping[str, Any] | None) -> list[str]:
    members = (plan or {}).get("fleet") or []
    return [f"{label(x)}: {'; '.join(describe_costs(x))}" for x in members]


def report_lines(members: Members, plan: Mapping[str, Any] | None) -> list[str]:
    """Empty for a single GPU."""
    lines = [*table_lines(*members_table(members), 4), ""] if members else []
    if costs := cost_lines(plan):
        lines += [COSTS_TITLE, *(f"  {x}" for x in costs), ""]
    return lines


def serve_commands(members: Members, command: str | None) -> list[tuple[str, str]]:
    """Each different command, after the members that it is for, unless one is for all."""
    who: dict[str, list[str]] = {}
    for member in (x for x in members if x["serve_command"]):
        who.setdefault(member["serve_command"], []).append(label(member))
    if len(who) > 1:
        return [(listing(names), own) for own, names in who.items()]
    return [("", command)] if command else []


def command_lines(members: Members, command: str | None) -> Iterator[str]:
    for who, own in serve_commands(members, command):
        yield from [f"  # on {who}"] * bool(who)
        yield f"  {own}"
