"""The rows of a server's table of faults whose releases are found by running its parser."""

from collections.abc import Iterator
from functools import partial

from qconvert.servers.base import Fault
from qconvert.servers.generated import part

# Keys of the part config_keys.
ONE_FORMAT = "reads one format"
REFUSES_GROUP_ORDER = "refuses actorder group"

_SOURCE = "layers/quantization/compressed_tensors/compressed_tensors.py"


def parser_faults(server: str) -> Iterator[Fault]:
    table = part(server, "config_keys")
    for evidence in table.runs(partial(table.get, key=ONE_FORMAT), _SOURCE):
        yield Fault(
            "server-fault",
            "mixed-precision",
            lambda s: (s.quantization_config or {}).get("format") == "mixed-precision",
            evidence,
            "{server} reads one format for a whole checkpoint, and this one mixes several",
        )
    for evidence in table.runs(partial(table.get, key=REFUSES_GROUP_ORDER), _SOURCE):
        before = [x for x in table.releases if evidence.since and x < evidence.since]
        older = f"serve and verify it with --server {before[-1]}, or " if before else ""
        yield Fault(
            "server-fault",
            "actorder",
            lambda s: s.is_compressed_tensors and s.has_group_index,
            evidence,
            "{server} no longer loads weights with a group index: `actorder='group' has been "
            "removed`, or `is no longer supported`",
            f"{older}quantize with actorder `weight`",
        )
