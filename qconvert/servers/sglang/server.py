"""SGLang's answers to the Server interface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import ONLINE_BY_CHANNEL, ONLINE_BY_TENSOR, Scheme
from qconvert.models.layout import TOWER_WIDTH, Layout
from qconvert.servers.base import Launch
from qconvert.servers.interface import Server
from qconvert.servers.loaders.prefixes import check_names
from qconvert.servers.sglang import dtypes, entries, modules
from qconvert.servers.sglang.launch import scheme_flags, serve_command, static_bytes, tower_flags
from qconvert.servers.sglang.schemes import check_schemes, may_take
from qconvert.servers.sglang.versions import evidence, sglang
from qconvert.targets.gpus import NVIDIA, Target

# This one class rounds its tower's width up to a multiple of 8, and loads zeros into the rest.
_PADS_TOWER = evidence("models/qwen2_5_vl.py, layers/linear.py", sglang(0, 5, 3))


class Sglang(Server):
    context_flag, pads_adapters = "--context-length", False
    memory_flag = "--mem-fraction-static"
    unread_sampling = ("max_new_tokens", "presence_penalty", "frequency_penalty")
    wants_equal_scales = True

    def module_schemes(self, layout: Layout, declared: Quantization) -> dict[str, Scheme]:
        return entries.declared_schemes(layout, declared, self.release)

    def check_entries(
        self, layout: Layout, declared: Quantization, schemes: Mapping[str, Scheme]
    ) -> Iterable[Finding]:
        return entries.check_entries(layout, declared, schemes, self.release)

    def asked_name(self, layout: Layout, module: str) -> str | None:
        lookup = modules.lookup_of(layout, module)
        return lookup.name if lookup and lookup.is_seen else None

    def asked_texts(self, layout: Layout) -> Mapping[str, Iterable[str]]:
        lookups = ((x, modules.lookup_of(layout, x)) for x in modules.leading_modules(layout))
        return {module: lookup.texts for module, lookup in lookups if lookup}

    def renamed_entry(self, layout: Layout, entry: str) -> str:
        return modules.renamed_entry(layout, entry) or ""

    def is_always_16_bit(self, layout: Layout, module: str, only_if_sure: bool = False) -> bool:
        return entries.is_always_16_bit(layout, module, self.release, only_if_sure)

    def needs_no_entry(self, layout: Layout, module: str) -> bool:
        return entries.needs_no_entry(layout, module)

    def loads(self, layout: Layout, module: str, scheme: Scheme) -> bool:
        return may_take(layout, module, scheme)

    def as_built(self, layout: Layout) -> Layout:
        width = layout.widths.get(TOWER_WIDTH)
        if width and layout.model_type == "qwen2_5_vl" and _PADS_TOWER.holds(self.release):
            return layout.with_widths({TOWER_WIDTH: width + -width % 8})
        return layout

    def online_scheme(self, target: Target | None, experts: bool) -> Scheme:
        """Its CUTLASS and Marlin kernels want a scale for each row (layers/quantization/fp8.py)."""
        is_by_channel = not experts and (target is None or target.is_in(NVIDIA))
        return ONLINE_BY_CHANNEL if is_by_channel else ONLINE_BY_TENSOR

    def dtype(self, config: Mapping[str, Any], target: Target | None, pools: bool = False) -> str:
        return dtypes.serving_dtype(config, target)

    def check_dtype(
        self, config: Mapping[str, Any], target: Target | None, dtype: str, is_quantized: bool
    ) -> Iterable[Finding]:
        return dtypes.check_dtype(target, dtype)

    def was_seen_to_load(self, names: Sequence[str]) -> bool:
        row = modules.seen_class(tuple(names))
        return modules.was_built(self.release) and "loads_by_fallback" in row

    def check_loader(
        self, layout: Layout, schemes: Mapping[str, Scheme], kv_cache: bool
    ) -> Iterable[Finding]:
        return check_schemes(layout, schemes, self.release)

    def check_tensors(
        self, checkpoint: Checkpoint, layout: Layout, is_compressed_tensors: bool
    ) -> Iterable[Finding]:
        return check_names(checkpoint, layout, self.release)

    def tower_flags(self, layout: Layout, tp: int) -> tuple[str, ...]:
        return tower_flags(layout, tp, self.release)

    def scheme_flags(self, layout: Layout, schemes: Mapping[str, Scheme]) -> tuple[str, ...]:
        return scheme_flags(layout, schemes)

    def static_bytes(self, memory: int, tp: int) -> float:
        return static_bytes(memory, tp)

    def serve_command(self, launch: Launch) -> str:
        return serve_command(launch, self.release)


SERVER = Sglang
