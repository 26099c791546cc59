"""Writes docs/findings.md from qconvert/rules.toml.

.venv/bin/python scripts/findings_page.py
"""

import argparse
import re
from pathlib import Path

from qconvert import rules

PAGE = Path(__file__).parent.parent / "docs/findings.md"
OPENING = """<!-- scripts/findings_page.py writes this page from qconvert/rules.toml. -->
# Findings

Use this page to look up a code in a report, such as `error[layer-damaged]`. To get a report:

```sh
qconvert verify CHECKPOINT
```

Each finding has a stable code, a place, a message and a fix. The fix in a report is often more
exact than the general one below. An error fails the checkpoint, a warning fails it only under
`--strict`, and a note never does. If the same fault occurs in many places, it is reported once,
with a count. The [glossary](glossary.md) defines the terms."""

_VALUE = (
    r"(?:auto|none|refine|b?float16|fp8[\w-]*|\d+)"  # of a flag, which a fix gives as plain text
)


def _row(code: str, rule: rules.Rule) -> str:
    *others, last = rule.severity
    severities = " or ".join(filter(None, (", ".join(others), last)))
    fix = re.sub(
        rf"(`.*?`)|--[\w-]+(?: {_VALUE}\b)?", lambda found: found[1] or f"`{found[0]}`", rule.fix
    )
    return f"| `{code}` | {severities} | {rule.meaning} | {fix[0].upper()}{fix[1:]} |"


def page() -> str:
    parts = [OPENING]
    for section in rules.sections():
        rows = [_row(code, rule) for code, rule in rules.rules_in(section).items()]
        table = ["| Code | Severity | Meaning | What to do |", "|---|---|---|---|", *rows]
        parts += [f"## {section['title']}", section.get("intro", ""), "\n".join(table)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(page(), encoding="utf-8")
