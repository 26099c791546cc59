"""The text that checkpoints are judged on."""

import inspect
import json
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

KINDS = ("evaluation", "other")
ROWS = 8
MODULES = ("argparse", "fractions", "tarfile", "asyncio.base_events")
TOPICS = ("formatstrings", "specialnames", "execmodel", "debugger")
CHARACTERS = 6000


def other_texts() -> list[str]:
    """From the Python that runs this: source code from the middle of modules, and its manual."""
    sources = [inspect.getsource(import_module(name)) for name in MODULES]
    code = [source[source.index("\n    def ", len(source) // 2) + 1 :] for source in sources]
    pairs = zip(code, (topics[name] for name in TOPICS), strict=True)
    return [text[:CHARACTERS] for pair in pairs for text in pair]


def write_texts(path: Path, evaluation: Path) -> Path:
    lines = evaluation.read_text(encoding="utf-8").splitlines()[:ROWS]
    texts = [json.loads(line)["text"] for line in lines], other_texts()
    rows = ({"kind": k, "text": x} for k, some in zip(KINDS, texts, strict=True) for x in some)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path
