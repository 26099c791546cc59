"""Write the table of how one release of vLLM builds and loads each architecture.

.venv/bin/python -m scripts.vllm_models VLLM TINY_MODELS

It needs no GPU. Whatever it could not build or load is listed on stderr.
"""

import argparse
import tempfile
from pathlib import Path

from qconvert.servers.vllm.architectures.table import FOLDER

from .no_gpu import add_arguments, import_vllm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("models", type=Path, help="a folder with a tiny model of each type")
    parser.add_argument("--resume", type=Path, help="a folder that keeps each model's result")
    parser.add_argument("--output", type=Path, default=FOLDER, help="the folder for the table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        import_vllm(args.vllm, args.packages, Path(scratch))
        from .table import as_text, make_table

        table = make_table(args.models, args.resume)
    file = args.output / f"{table['vllm']}.json"
    file.write_text(as_text(table), encoding="utf-8")
    print(file)


if __name__ == "__main__":
    main()
