"""Writes the errors of docs/troubleshooting.md from the table of rules, below the page's guide.

.venv/bin/python scripts/troubleshooting_page.py
"""

import argparse
import re
from pathlib import Path

from qconvert import rules
from qconvert.checks.logs.cures import filled
from qconvert.checks.logs.facts import Setup
from qconvert.checks.logs.patterns import shown
from qconvert.reports.explanation import blamed

PAGE = Path(__file__).parent.parent / "docs/troubleshooting.md"
MARK = "<!-- scripts/troubleshooting_page.py writes the rest from qconvert/error_texts/. -->\n"


def _sentence(text: str) -> str:
    text = re.sub(r"(`.*?`)|--[\w-]+", lambda found: found[1] or f"`{found[0]}`", text)
    return f"{text}." if text.startswith("vLLM") else f"{text[0].upper()}{text[1:]}."


def _row(row: rules.LoggedError) -> str:
    texts = "<br>".join(f"`{x}`" for x in dict.fromkeys(map(shown, row.texts)))
    cause, cure = filled(row, Setup(), None)
    cells = (
        texts + f"<br>({row.case})" * bool(row.case),
        f"{_sentence(cause)} At fault: {blamed(row.blame)}. Code: `{row.code}`",
        _sentence(cure.replace(" --target auto", " --target GPU")),
    )
    return "| " + " | ".join(x.replace("|", r"\|") for x in cells) + " |"


def page() -> str:
    parts = [PAGE.read_text("utf-8").partition(MARK)[0] + MARK.rstrip()]
    for topic in rules.error_topics():
        rows = [_row(rules.LoggedError(**row)) for row in topic["error"]]
        table = ["| The log says | Cause | Cure |", "|---|---|---|", *rows]
        parts += [f"### {topic['title']}", topic.get("intro", ""), "\n".join(table)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(page(), encoding="utf-8")
