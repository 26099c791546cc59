"""A checkpoint on a server, and the row that says which such pairs meet a known fault."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.findings import Severity, Subject
from qconvert.servers.versions import Evidence, Release
from qconvert.targets.gpus import Target

UPGRADE = "upgrade to vLLM {until} or later"
REPORTED = "it is known from public reports alone"


@dataclass(frozen=True)
class Situation:
    """`schemes` holds those of towers and experts too. `kv_cache_dtype` is never `auto`.

    Of q, k and v, `kv_stored` are those with a tensor named as `self_attn.q_scale` is, and
    `kv_scaled` those with a scale other than 1.0 under any name. A latent has no `head_size`.
    """

    target: Target | None
    server: Release
    model_type: str
    quant_method: str | None
    schemes: frozenset[str]
    tower_schemes: frozenset[str]
    expert_schemes: frozenset[str]
    kv_cache_dtype: str
    has_kv_scales: bool
    tower_type: str | None = None
    quantization_config: Mapping[str, Any] | None = None
    text_type: str = ""
    head_size: int | None = None
    is_tied: bool = False
    has_experts_apart: bool = False  # some are not in the scheme of the target `Linear`
    kv_stored: frozenset[str] = frozenset()
    kv_scaled: frozenset[str] = frozenset()

    @property
    def family(self) -> str:
        """The decoder's: `qwen2` in a LLaVA that is built on it, `gemma3` for `gemma3_text`."""
        return (self.text_type or self.model_type).removesuffix("_text")

    @property
    def is_compressed_tensors(self) -> bool:
        """Other formats have loaders of their own. A plan has schemes, and may name no method."""
        method = self.quant_method
        return method == "compressed-tensors" or (not method and bool(self.schemes))

    @property
    def kv_scheme(self) -> Mapping[str, Any] | None:
        if self.quantization_config is None:
            return {} if self.has_kv_scales else None
        scheme = self.quantization_config.get("kv_cache_scheme")
        return scheme if isinstance(scheme, Mapping) else None


@dataclass(frozen=True)
class Fault:
    """`message` and `fix` may name {server}, {target}, {model_type}, {head_size} and {until}.

    `targets` are names with spaces between; none means any target, or no target. `severity` is
    that of the confirmed fault: an unconfirmed one is a warning.
    """

    code: str
    where: str
    targets: str
    applies: Callable[[Situation], bool]
    rule: Evidence
    message: str
    fix: str = UPGRADE
    severity: Severity = "error"
    subject: Subject = "server"
