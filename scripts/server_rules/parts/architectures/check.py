"""Check that vLLM's own classes and matcher load what qconvert writes for each tiny model.

.venv/bin/python -m scripts.server_rules.parts.architectures.check VLLM TINY_MODELS

It needs no GPU, and runs no model. A checkpoint passes if vLLM builds the class, quantizes exactly
the modules that were written so, and finds a place for each of their tensors and each KV scale.
"""

import argparse
import sys
import tempfile
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from .no_gpu import add_arguments, import_vllm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("models", type=Path, help="a folder with a tiny model of each type")
    parser.add_argument("--only", action="append", help="a glob, such as 'gemma*'")
    args = parser.parse_args()
    folders = [x.parent for x in sorted(args.models.glob("*/config.json"))]
    folders = [x for x in folders if any(fnmatchcase(x.name, glob) for glob in args.only or "*")]
    with tempfile.TemporaryDirectory() as scratch:
        import_vllm(args.vllm, args.packages, Path(scratch))
        from ...child import in_child
        from .trial import report, try_model

        is_sound = report((x.name, in_child(partial(try_model, x))) for x in folders)
    sys.exit(0 if is_sound else 1)


if __name__ == "__main__":
    main()
