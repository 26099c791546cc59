"""Options that several commands take."""

import os
from pathlib import Path
from typing import Annotated

from typer import CallbackParam, Option

from qconvert.checks.thresholds import SMALL_KL
from qconvert.errors import QconvertError

MODEL_HELP = "A folder, or a Hub id: org/name or org/name@revision."
TARGET_HELP = "The GPU to serve on: sm120, 12.0, h100, mi300x, cpu, or auto for this machine's."


def _writable(option: CallbackParam, path: Path | None) -> Path | None:
    """Checked before the work, whose report would be lost at its end."""
    if path is not None:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
            raise QconvertError(f"--{option.name} cannot write {path}", "choose another path")
    return path


Target = Annotated[str, Option(help=TARGET_HELP)]
Scheme = Annotated[str, Option(help="The number format: one of the schemes below.")]
Tp = Annotated[int, Option(help="The tensor-parallel size: how many GPUs will share the model.")]
RecordedTp = Annotated[
    int | None, Option(help="How many GPUs will share the model; by default the recorded number.")
]
Server = Annotated[str | None, Option(help="The release to be served with, such as vllm==0.11.2.")]
GpuMemory = Annotated[
    str | None, Option(help="The memory of one GPU, such as 96GB; by default the named card's.")
]
KvCache = Annotated[
    str,
    Option(
        help="How the server keeps past tokens' keys and values: fp8, with calibrated scales; "
        "none, for 16 bits; or auto, for fp8 where the target serves it."
    ),
]
Method = Annotated[str, Option(help="How the weights are rounded: one of the methods below.")]
MaxSize = Annotated[
    str | None, Option(help="Mix precisions to lose least within this size, such as 18GB.")
]
Calibration = Annotated[
    str | None,
    Option(help="A file of rows or text, a folder of texts or images, or a Hub data set."),
]
Tokenizer = Annotated[
    str | None,
    Option(
        metavar="MODEL",
        help="A folder or Hub id with the tokenizer, chat template and processor that the "
        "source lacks.",
    ),
]
Columns = Annotated[
    str | None,
    Option(metavar="A,B", help="The columns of your data that hold the text, in order."),
]
CalibrationSamples = Annotated[
    int | None, Option(help="Calibrate on this many rows; 48 by default.")
]
Ignore = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Modules to leave in 16 bits: a name, a glob or re:REGEX."),
]
QuantizeVision = Annotated[
    bool, Option("--quantize-vision", help="Quantize the vision tower's blocks too.")
]
NoVerify = Annotated[
    bool, Option("--no-verify", help="Do not run the result; only check its files.")
]
NoReference = Annotated[
    bool, Option("--no-reference", help="Run the checkpoint alone, with no comparison.")
]
Endpoint = Annotated[
    str | None,
    Option(metavar="URL", help="Also judge this running server. Its key goes in QCONVERT_API_KEY."),
]
Verbose = Annotated[bool, Option("--verbose", help="Print the detail too.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
Junit = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also write JUnit XML.", dir_okay=False, callback=_writable),
]
Html = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also write one HTML page.", dir_okay=False, callback=_writable),
]
Device = Annotated[str, Option(help="Where to compute: auto, cpu, cuda, or cuda:0,cuda:1.")]
SeqLen = Annotated[int | None, Option(help="Cut each row to this many tokens; 512 by default.")]
MaxKl = Annotated[
    float | None,
    Option(
        help="Fail if the mean KL, the distance from the original's predictions, is above this. "
        f"Up to {SMALL_KL} is small."
    ),
]
Strict = Annotated[bool, Option("--strict", help="Fail on warnings too.")]
RequireNative = Annotated[
    bool, Option("--require-native", help="Exit with 2 unless run on the target's own hardware.")
]
PushTo = Annotated[
    str | None, Option(metavar="REPO", help="If it passes, upload it to this Hub repository.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an earlier output, once the new one is whole.")
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
]
