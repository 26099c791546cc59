"""The types of a server's tables: releases, kernels and faults."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import total_ordering
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from qconvert.findings import Severity, Subject
from qconvert.formats.base import Gemm
from qconvert.servers.loaders.names import Tensors
from qconvert.targets.gpus import Target

if TYPE_CHECKING:
    from qconvert.checkpoint.read import Checkpoint
    from qconvert.models.layout import Layout

Mode = Literal["native", "weight-only", "dequantized"]

TITLES = {"vllm": "vLLM", "sglang": "SGLang"}

UPGRADE = "upgrade to {product} {until} or later"
REPORTED = "it is known from public reports alone"
NO_TRITON_E4M3 = "which Triton cannot compile: `type fp8e4nv not supported in this architecture`"


@total_ordering
@dataclass(frozen=True)
class Release:
    """A release of a server. A development build or release candidate counts as its number.

    The releases of two servers have no order, and comparing them raises TypeError.
    """

    major: int
    minor: int
    patch: int = 0
    is_preview: bool = field(default=False, compare=False)
    name: str = "vllm"
    post: int = 0  # SGLang ships features in post-releases

    @property
    def version(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}" + f".post{self.post}" * bool(self.post)

    @property
    def product(self) -> str:
        return TITLES[self.name]

    @property
    def title(self) -> str:
        return f"{self.product} {self.version}"

    @property
    def numbers(self) -> tuple[int, int, int, int]:
        return self.major, self.minor, self.patch, self.post

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"

    def __lt__(self, other: "Release") -> bool:
        if self.name != other.name:
            raise TypeError(f"{self} and {other} are releases of different servers")
        return self.numbers < other.numbers


@dataclass(frozen=True)
class Evidence:
    """Where a fact comes from, and the releases it holds for: `since` <= server < `until`.

    `source` names files of the package of `server`, or issues and pull requests (`#123`) of its
    repository. `doubt` says why the fact is unconfirmed, if it is. The releases from
    `unread_from` up to `until` were not read, so any of them may be the one that ended it.
    """

    source: str
    since: Release | None = None
    until: Release | None = None
    doubt: str = ""
    unread_from: Release | None = None
    server: str = "vllm"

    def holds(self, server: Release) -> bool:
        if server.name != self.server:
            raise TypeError(f"a fact about {TITLES[self.server]} says nothing of {server}")
        return (not self.since or self.since <= server) and (not self.until or server < self.until)

    def doubt_for(self, server: Release) -> str:
        """Empty where the rule is confirmed for `server`."""
        if self.unread_from and self.until and server >= self.unread_from and not self.doubt:
            return f"it ended in a release from {self.unread_from.version} to {self.until.version}"
        return self.doubt

    @property
    def versions(self) -> str:
        """As a pip specifier, or `all`."""
        bounds = ((">=", self.since), ("<", self.until))
        return ",".join(sign + server.version for sign, server in bounds if server) or "all"


@dataclass(frozen=True)
class ServingKernel:
    """Multiples apply to one rank's share, and a shape that misses a `needs_*` cannot run.

    Dense kernels state their needs for each fused matrix (rows, columns). Expert kernels state
    them for an expert's width and for the hidden size. `prefers` is the multiple to which a
    width is padded: it meets every need, and spares the server a slower kernel or a copy on each
    pass. `unconfirmed` says why the kernel may not run at all, and `shapes_unconfirmed` why its
    needs may not hold. `server_env` holds `NAME=value` settings that the server must be given.
    `in_float16` takes its place for a model that is served in that type, if that changes anything.
    """

    name: str
    gemm: Gemm
    mode: Mode = "native"
    needs_rows: int = 1
    needs_columns: int = 1
    prefers: int = 16
    server_flags: tuple[str, ...] = ()
    unconfirmed: str = ""
    source: str = ""
    needs_width: int = 1
    needs_hidden: int = 1
    shapes_unconfirmed: str = ""
    server_env: tuple[str, ...] = ()
    versions: str = "all"
    needs_either: int = 1  # of the rows or the columns, whichever meets it
    only_float16: bool = False
    reads_zero_points: bool = False  # even those of symmetric weights
    least_size: int = 0  # of both the rows and the columns
    needs_bf16: bool = False  # it has no code for inputs in float16
    in_float16: "ServingKernel | None" = None


@dataclass(frozen=True)
class KernelRow:
    """`targets` is a group for `Target.is_in`. The evidence's doubt is about the kernel's needs."""

    targets: str
    kernel: ServingKernel
    evidence: Evidence


@dataclass(frozen=True)
class KernelFault:
    """Of attention with an fp8 cache. `backends` has spaces between; none means any."""

    backends: str
    targets: str
    effect: str
    evidence: Evidence
    caches: tuple[str, ...] = ("fp8_e4m3", "fp8_e5m2")
    needs_per_head: bool = False  # it shows only with scales for each head


@dataclass(frozen=True)
class CacheRules:
    """What the generated table of backends leaves out. `source` names the files that it is from.

    `scales_queries` says whether a backend that rounds queries first divides them by `q_scale`.
    """

    source: str
    scales_queries: bool
    kernel_faults: Sequence[KernelFault]
    plain: tuple[str, ...] = ("bfloat16", "float16")  # that --kv-cache-dtype can name


class Attention(NamedTuple):
    """A model's attention, as far as the choice of a backend depends on it.

    `sizes` are those of its heads, or of its latent. `stated` has the texts in its config.
    """

    sizes: tuple[int, ...] = (128,)
    is_latent: bool = False
    is_sparse: bool = False
    has_sinks: bool = False
    per_head: bool = False  # each head has KV scales of its own
    model_type: str = ""
    architectures: tuple[str, ...] = ()
    stated: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class ServedModel:
    """A checkpoint on a server, as far as a known fault can depend on it.

    `schemes` holds those of towers and experts too. `kv_cache_dtype` is never `auto`.
    Of q, k and v, `kv_scaled` are those with a scale other than 1.0 under any name.
    """

    target: Target | None
    server: Release
    model_type: str
    quant_method: str | None = None
    schemes: frozenset[str] = frozenset()
    tower_schemes: frozenset[str] = frozenset()
    expert_schemes: frozenset[str] = frozenset()
    kv_cache_dtype: str = "float16"
    has_kv_scales: bool = False
    quantization_config: Mapping[str, Any] | None = None
    text_type: str = ""
    attention: Attention = field(default_factory=Attention)
    has_common_kv_loader: bool = False  # as ModelOpt and the native fp8 format have
    is_tied: bool = False
    has_mixed_experts: bool = False  # some are not in the scheme of the target `Linear`
    runs_transformers: bool = False  # the release has no code of its own for the architecture
    has_unequal_scales: bool = False  # some fused matrix's parts differ in their global scales
    tensors: Tensors = field(default_factory=Tensors)
    kv_scaled: frozenset[str] = frozenset()
    is_online: bool = False  # its weights are in 16 bits, and `--quantization fp8` rounds them
    has_group_index: bool = False  # some scheme gives each column its group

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

    def with_kv_scales(self, kinds: Collection[str]) -> "ServedModel":
        return replace(self, has_kv_scales=bool(kinds), kv_scaled=frozenset(kinds))


@dataclass(frozen=True)
class Launch:
    """What a serve command has to say. Each server spells it with flags of its own.

    `variables` and `flags` are those that the kernels need. The types are `verify`'s options.
    """

    checkpoint: "Checkpoint"
    layout: "Layout | None"  # None if the checkpoint is not understood
    tp: int = 1
    variables: Sequence[str] = ()
    flags: Sequence[str] = ()
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    trust_remote_code: bool = False
    without_audio: bool = False


@dataclass(frozen=True)
class Fault:
    """`message` and `fix` may name {server} (with its version), {product}, {target},
    {model_type} and {until}.

    `targets` is a group for `Target.is_in`; none means any target, or no target. `severity` is
    that of the confirmed fault: an unconfirmed one is a warning.
    """

    code: str
    where: str
    applies: Callable[[ServedModel], bool]
    evidence: Evidence
    message: str
    fix: str = UPGRADE
    targets: str = ""
    severity: Severity = "error"
    subject: Subject = "server"
