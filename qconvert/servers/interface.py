"""What qconvert asks of a server. Each answers in its folder's `tables.py` and `server.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from qconvert.checkpoint.quantization.declared import Quantization
    from qconvert.checkpoint.read import Checkpoint
    from qconvert.findings import Finding
    from qconvert.formats.schemes import Scheme
    from qconvert.models.layout import Layout
    from qconvert.servers.base import (
        CacheRules,
        Fault,
        KernelRow,
        Launch,
        Release,
        ServedModel,
    )
    from qconvert.targets.gpus import Target


@dataclass(frozen=True)
class Tables:
    """What holds whatever the model is, for all of a server's releases.

    `releases` are those whose code was read, oldest first. Of the `kernel_rows` for a scheme, in
    dense layers or experts, the first that fits a target and a release is the one in use.
    `examples` change a plain Llama, and between them meet each fault that no scheme meets alone.
    """

    releases: Sequence[Release]
    kernel_rows: Callable[[Scheme, bool], Sequence[KernelRow]]
    faults: Sequence[Fault]
    examples: Sequence[Mapping[str, Any]]
    caches: CacheRules
    why_no_kernel: Callable[[Scheme, Target, Release, bool], str] = lambda *_: ""


@dataclass(frozen=True)
class Server(ABC):
    """What one release does with a model."""

    release: Release

    context_flag: ClassVar[str]  # limits the length of a sequence
    memory_flag: ClassVar[str] = ""  # gives back what it sets aside by default, if that is much
    pads_adapters: ClassVar[bool]  # whether a LoRA adapter may be narrower than its matrix
    unread_sampling: ClassVar[tuple[str, ...]] = ()  # keys of generation_config.json
    wants_equal_scales: ClassVar[bool] = False  # whether a fault depends on `has_unequal_scales`

    @abstractmethod
    def module_schemes(self, layout: Layout, declared: Quantization) -> dict[str, Scheme]:
        """The stored modules that the config quantizes, matched as this server matches them."""

    def check_entries(
        self, layout: Layout, declared: Quantization, schemes: Mapping[str, Scheme]
    ) -> Iterable[Finding]:
        """Where its matching stops it, or gives a module another scheme than the stored one."""
        return ()

    @abstractmethod
    def asked_name(self, layout: Layout, module: str) -> str | None:
        """The name under which it was seen to look a module up in the config. Not of experts."""

    def asked_texts(self, layout: Layout) -> Mapping[str, Iterable[str]]:
        """By stored module, the names that an entry must match, beyond those of the layout."""
        return {}

    def renamed_entry(self, layout: Layout, entry: str) -> str:
        """An entry as it is tried on the `asked_texts`."""
        return entry

    @abstractmethod
    def is_always_16_bit(self, layout: Layout, module: str, only_if_sure: bool = False) -> bool:
        """Whether it builds the module without asking the config."""

    @abstractmethod
    def needs_no_entry(self, layout: Layout, module: str) -> bool:
        """Whether a 16-bit module may be absent from `ignore`."""

    def can_quantize(self, layout: Layout, module: str) -> bool:
        """Whether a config of qconvert's can give the module a scheme."""
        return not self.is_always_16_bit(layout, module)

    def loads(self, layout: Layout, module: str, scheme: Scheme) -> bool:
        """False if it was seen to refuse the module in this scheme, or to load it wrongly."""
        return True

    def tower_multiple(self, layout: Layout) -> int:
        """It builds the tower's MLP in 16 bits unless both its sizes divide by this."""
        return 1

    def breaks_tower_multiple(self, layout: Layout) -> bool:
        return any(size % self.tower_multiple(layout) for size in layout.tower_sizes)

    @abstractmethod
    def online_scheme(self, target: Target | None, experts: bool) -> Scheme:
        """What `--quantization fp8` makes of 16-bit weights."""

    def as_built(self, layout: Layout) -> Layout:
        """A 16-bit model with the widths that the server gives it, if it pads any itself."""
        return layout

    def overrides_flag(self, method: str) -> bool:
        """Whether a config of this method takes the place of `--quantization`, with no error."""
        return False

    def takes_modelopt_cache(self, target: Target) -> bool:
        """Whether KV scales beside 16-bit weights may be declared as ModelOpt declares them."""
        return False

    def kv_cache(self, served: ServedModel) -> str:
        """The type that the cache has, which is not always the one that was asked for."""
        from qconvert.servers.cache_faults import served_cache  # it needs this module's tables

        return served_cache(served)

    @abstractmethod
    def dtype(self, config: Mapping[str, Any], target: Target | None, pools: bool = False) -> str:
        """What `--dtype auto` gives. `pools` tells of an embedder whose class does not show it."""

    @abstractmethod
    def check_dtype(
        self, config: Mapping[str, Any], target: Target | None, dtype: str, is_quantized: bool
    ) -> Iterable[Finding]:
        """Whether it takes `--dtype` with this value."""

    def check_float16(self, schemes: Iterable[Scheme]) -> Iterable[Finding]:
        """Whether these schemes can be served in that type."""
        return ()

    def refuses_float16(self, config: Mapping[str, Any]) -> bool:
        return any(self.check_dtype(config, None, "float16", is_quantized=False))

    @abstractmethod
    def was_seen_to_load(self, names: Sequence[str]) -> bool:
        """Whether it loaded a tiny model with these `architectures`, if only by transformers."""

    @abstractmethod
    def check_loader(
        self, layout: Layout, schemes: Mapping[str, Scheme], kv_cache: bool
    ) -> Iterable[Finding]:
        """Whether that class takes these schemes, and a kv_cache_scheme, in compressed-tensors."""

    @abstractmethod
    def check_tensors(
        self, checkpoint: Checkpoint, layout: Layout, is_compressed_tensors: bool
    ) -> Iterable[Finding]:
        """Whether its loader takes the tensors under their stored names."""

    def check_stored_experts(self, names: Container[str], layout: Layout) -> Iterable[Finding]:
        """Whether it finds experts under these names, if `check_loader` does not tell."""
        return ()

    @abstractmethod
    def tower_flags(self, layout: Layout, tp: int) -> tuple[str, ...]:
        """Those that put a whole tower on each rank, if it cannot be split and they exist."""

    def scheme_flags(self, layout: Layout, schemes: Mapping[str, Scheme]) -> tuple[str, ...]:
        """Those without which it cannot serve this mix of schemes."""
        return ()

    @abstractmethod
    def static_bytes(self, memory: int, tp: int) -> float:
        """How much of a card's memory it gives to weights and cache by default."""

    @abstractmethod
    def serve_command(self, launch: Launch) -> str: ...


@cache
def tables_of(release: Release) -> Tables:
    """Apart from `server_of`, which imports the code that reads models: `targets` needs none."""
    tables: Tables = import_module(f"qconvert.servers.{release.name}.tables").TABLES
    return tables


@cache
def server_of(release: Release) -> Server:
    """Imports a server's rules only when it is named. They, in turn, import the shared modules."""
    made: Server = import_module(f"qconvert.servers.{release.name}.server").SERVER(release)
    return made
