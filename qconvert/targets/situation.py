"""A checkpoint on a server, and the row that says which such pairs meet a known fault."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.findings import Severity, Subject
from qconvert.targets.gpus import Target
from qconvert.targets.servers import Rule, Server


@dataclass(frozen=True)
class Situation:
    """`schemes` holds those of towers and experts too. `kv_cache_dtype` is never `auto`."""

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


@dataclass(frozen=True)
class Fault:
    """`message` and `fix` may name {server}, {target}, {model_type} and {until}.

    `targets` are names with spaces between; none means any target, or no target. `severity` is
    that of the confirmed fault: an unconfirmed one is a warning.
    """

    code: str
    where: str
    targets: str
    applies: Callable[[Situation], bool]
    rule: Rule
    message: str
    fix: str = "upgrade to vLLM {until} or later"
    severity: Severity = "error"
    subject: Subject = "server"
