"""Known faults of server versions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.findings import Finding
from qconvert.targets.gpus import Target
from qconvert.targets.servers import Server


@dataclass(frozen=True)
class Situation:
    target: Target | None
    server: Server
    model_type: str
    quant_method: str | None
    schemes: frozenset[str]
    tower_schemes: frozenset[str]
    expert_schemes: frozenset[str]
    kv_cache_dtype: str
    has_kv_scales: bool
    tower_type: str | None = None
    quantization_config: Mapping[str, Any] | None = None


def check_faults(situation: Situation) -> Iterator[Finding]:
    yield from ()
