from typing import Any

import qconvert
from qconvert import options
from qconvert.cli.flags import Json, with_flags
from qconvert.cli.output import print_json
from qconvert.reports.text import printable


@with_flags(options.AdaptOptions)
def adapt(*, as_json: Json = False, **given: Any) -> None:
    """Rewrite a LoRA adapter of the original for a checkpoint that was balanced or padded."""
    report = qconvert.adapt(**given)
    if as_json:
        return print_json(report.to_dict())
    for x in report.findings:
        cure = f"\n  fix: {x.fix}" * (x.severity != "note")
        print(printable(f"{x.severity}: {x.where}: {x.message}{cure}"))
