"""Runs qconvert on the simulated device, and counts what it asks of it.

.venv/bin/python -m scripts.simulated COUNTS.json quantize MODEL ... --device sim:0
"""

import json
import sys
from pathlib import Path

from qconvert import cli
from scripts.simulated.backend import NAME, install
from scripts.simulated.counts import COUNTS


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    path = Path(sys.argv.pop(1))
    install()
    try:
        cli.main()
    finally:
        counted = COUNTS.as_dict()
        path.write_text(json.dumps({"device": NAME, **counted}, indent=1))
        totals = (f"{key} {x:,}" for key, x in counted.items() if isinstance(x, int))
        print(f"On {NAME}: {', '.join(totals)}", file=sys.stderr)


if __name__ == "__main__":
    main()
