"""Options that several commands take."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from qconvert.errors import QconvertError

TARGET_HELP = "The GPU to serve on: sm120, 12.0, h100, mi300x, cpu, or auto for this machine's."


def _writable(path: Path | None) -> Path | None:
    """Checked before the work, whose report would be lost at its end."""
    if path is not None:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
            raise QconvertError(f"--junit cannot write {path}", "choose another path")
    return path


Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
Junit = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also write JUnit XML.", dir_okay=False, callback=_writable),
]
Device = Annotated[str, Option(help="Where to compute: auto, cpu, cuda, or cuda:0,cuda:1.")]
SeqLen = Annotated[int | None, Option(help="Cut each row to this many tokens; 512 by default.")]
MaxKl = Annotated[float | None, Option(help="Fail if the mean KL is above this.")]
Strict = Annotated[bool, Option("--strict", help="Fail on warnings too.")]
RequireNative = Annotated[
    bool, Option("--require-native", help="Exit with 2 unless run on the target's own hardware.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an earlier output, once the new one is whole.")
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
]
