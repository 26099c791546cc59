"""Read releases of vLLM or SGLang, and merge what each part finds into qconvert's tables.

.venv/bin/python -m scripts.server_rules vllm==0.37.0 [--only PART]

It needs no GPU. Some parts run the release's code, so give it only wheels that you would install.
"""

import argparse
import multiprocessing
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from packaging.version import Version

from qconvert.servers.generated import FOLDER, file_of

from . import parts, store
from .source import Settings, Source, Unreadable, open_source

PARTS = sorted(module.name for module in pkgutil.iter_modules(parts.__path__))


def generate(name: str, sources: Sequence[Source], output: Path) -> Iterator[str]:
    """Yields each failure. A release that fails keeps what the file had for it."""
    part = import_module(f"{parts.__name__}.{name}")
    for server in part.SERVERS:
        data = dict(store.stored(server, file := file_of(server, name, output)))
        # Of two builds that count as one release, the later one stands.
        wanted = sorted((x for x in sources if x.name == server), key=lambda x: x.exact_version)
        if is_single := getattr(part, "NEWEST_ONLY", False):
            wanted = [x for x in wanted[-1:] if all(Version(x.version) >= Version(y) for y in data)]
        for source in wanted:
            label = f"{name} of {server} {source.exact_version}"
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                    found = child.submit(part.read, source).result()
            except Exception as error:
                if not isinstance(error, Unreadable):
                    traceback.print_exc()
                yield f"{label}: {error}"
                continue
            data = ({} if is_single else data) | {source.version: found}
            store.write(file, data)
            print(label, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("releases", nargs="+", help="wheels, folders with an unpacked one, or NAME==VERSION")
    add("--only", action="append", choices=PARTS, help="a part to run, in place of all")
    add("--models", type=Path, help="a folder with a tiny model of each type")
    about = "a folder with the packages that the server needs, if they are not beside it"
    add("--packages", type=Path, action="append", default=[], help=about)
    add("--cache", type=Path, help="a folder that keeps downloads and results between runs")
    add("--output", type=Path, default=FOLDER, help="a folder to take the place of servers/")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(args.cache or Path(scratch, "cache"), args.models, args.packages)
        try:
            sources = [open_source(x, settings, Path(scratch)) for x in args.releases]
        except Unreadable as error:
            parser.error(str(error))
        failures = [x for name in args.only or PARTS for x in generate(name, sources, args.output)]
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
