"""A draw's results as Markdown."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from .draw import read_rows
from .faults import GROUPS
from .scoring import Row


def _print_table(header: list[object], lines: Iterable[list[object]]) -> None:
    rule: list[object] = ["---"] * len(header)
    for line in (header, rule, *lines):
        print(f"| {' | '.join(map(str, line))} |")
    print()


def _counts(faults: list[Row]) -> list[object]:
    return [len(faults), *(sum(x[key] for x in faults) for key in ("caught", "traced"))]


def table(results: Path) -> None:
    settings, *rows = read_rows(results)
    sound = {x["case"]: x for x in rows if "maker" in x}
    faults = [x for x in rows if "kind" in x]
    print(settings, end="\n\n")
    groups = {title: [x for x in faults if x["kind"] in kinds] for title, kinds in GROUPS.items()}
    lines = ([title, *_counts(own)] for title, own in (groups | {"**All**": faults}).items())
    _print_table(["Faults", "Count", "Caught", "Traced"], lines)

    def of_model(model: str) -> list[object]:
        own = {case: x for case, x in sound.items() if x["model"] == model}
        inside = [x for x in faults if x["case"].partition(".")[0] in own]
        return [
            model,
            len(own),
            sum(x["verdict"] == "pass" for x in own.values()),
            *_counts(inside),
        ]

    models = sorted({x["model"] for x in sound.values()})
    _print_table(["Model", "Sound", "Passed", "Faults", "Caught", "Traced"], map(of_model, models))
    in_scales = [x for title, own in groups.items() if title.startswith("Scales") for x in own]
    named = sum(x["to_tensor"] for x in in_scales)
    print(f"Of {len(in_scales)} faults in scales and zero points, {named} name the very tensor.")
    print(f"{sum(x['harmless'] for x in faults)} edits were harmless, and so drawn again.")
    print(f"{sum(x['verdict'] == 'refused' and x['caught'] for x in faults)} gave status 2.")
    print(dict(Counter(f"{x['maker']} {x['method']}" for x in sound.values())))
    print(dict(Counter(x["scheme"] for x in sound.values())))
    print(dict(Counter(y for x in sound.values() for y in (*x["before"], *x["after"]))), end="\n\n")
    for x in rows:
        if not x.get("traced", x["verdict"] == "pass"):
            base = sound[x["case"].partition(".")[0]]
            what = f"{x['kind']}, {x['how']}, in {x['places'][0]}" if "kind" in x else "sound"
            made = f"{base['scheme']}, {base['method']}, {', '.join(base['before'])}".rstrip(", ")
            print(f"- {x['case']} ({made}): {what}: {x['verdict']} {x['where']} {x['message']}")
