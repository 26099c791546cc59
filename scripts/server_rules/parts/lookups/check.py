"""Load checkpoints into SGLang's own classes, with their own configs, and say what goes wrong.

.venv/bin/python -m scripts.server_rules.parts.lookups.check SGLANG CHECKPOINT...

It needs no GPU, and computes nothing: it shows that the loader takes every tensor, and that
each layer's weights and scales are filled.
"""

import argparse
import json
import sys
import tempfile
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ...child import in_child
from ...source import Settings, open_source


def load(folder: Path) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    from ..architectures.no_gpu import OnCpu
    from .observe import build, with_published_keys
    from .schemes import EMPTY, emptied

    config = with_published_keys(json.loads((folder / "config.json").read_bytes()))
    built = build(folder, config, in_16_bits=False)
    tensors = {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}
    layers = emptied(built)
    # Some loaders end with a kernel, for which torch has no code on a CPU.
    with torch.no_grad(), OnCpu(), suppress(NotImplementedError):
        built.model.load_weights(iter(tensors.items()))
    empty = [name for name, each in layers.items() if any(x.min() == EMPTY for x in each)]
    return {"error": f"nothing reaches {empty[0]} and {len(empty) - 1} more"} if empty else {}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sglang", help="a wheel, a folder with an unpacked one, or sglang==VERSION")
    parser.add_argument("checkpoints", type=Path, nargs="+")
    about = "a folder with the packages that SGLang needs, if they are not beside it"
    parser.add_argument("--packages", type=Path, action="append", default=[], help=about)
    args = parser.parse_args()
    from .no_gpu import import_sglang

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source = open_source(args.sglang, Settings(scratch / "cache"), scratch)
        import_sglang(source.root, args.packages, scratch)
        import_module("sglang.srt.models.registry")  # once, and not in each child
        errors = {x: in_child(partial(load, x)).get("error") for x in args.checkpoints}
    for folder, error in errors.items():
        print(f"{folder}: {error or 'loads'}")
    return int(any(errors.values()))


if __name__ == "__main__":
    sys.exit(main())
