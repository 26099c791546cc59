"""vLLM's answers to the Server interface."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import ONLINE_BY_TENSOR, ONLINE_BY_TOKEN, Scheme
from qconvert.models.layout import Layout
from qconvert.servers.backends import misreads_only_ours
from qconvert.servers.base import Launch, Release
from qconvert.servers.interface import Server
from qconvert.servers.loaders.prefixes import check_names
from qconvert.servers.vllm import drafts, dtypes, loadable, modules
from qconvert.servers.vllm.architectures.table import LINEAR, architecture_named, table_release
from qconvert.servers.vllm.launch import serve_command, static_bytes, tower_flags
from qconvert.targets.gpus import BLACKWELL, NVIDIA, Target

# The first release whose `override_quantization_method` passes over the flag for this method.
_OVERRIDES_FLAG = {
    "modelopt": Release(0, 10),
    "auto-round": Release(0, 15),
    "mxfp4": Release(0, 20),
}


class Vllm(Server):
    context_flag, pads_adapters = "--max-model-len", True

    def module_schemes(self, layout: Layout, declared: Quantization) -> dict[str, Scheme]:
        return modules.declared_schemes(layout, declared, self.release)

    def asked_name(self, layout: Layout, module: str) -> str | None:
        served = modules.served_module(layout, module)
        return served.name if served.is_seen else None

    def is_always_16_bit(self, layout: Layout, module: str, only_if_sure: bool = False) -> bool:
        return modules.is_always_16_bit(layout, module, only_if_sure)

    def needs_no_entry(self, layout: Layout, module: str) -> bool:
        return modules.needs_no_entry(layout, module)

    def can_quantize(self, layout: Layout, module: str) -> bool:
        """Not a class that the target `Linear` does not match, nor a layer of uncertain name."""
        is_dense = layout.linears[module].expert is None
        served = modules.served_module(layout, module) if is_dense else None
        is_special = served is not None and (served.kind != LINEAR or bool(served.also))
        return not is_special and super().can_quantize(layout, module)

    def loads(self, layout: Layout, module: str, scheme: Scheme) -> bool:
        return modules.loads(layout, module, scheme) and modules.can_store(layout, module, scheme)

    def tower_multiple(self, layout: Layout) -> int:
        return modules.SIGLIP_MULTIPLE if modules.is_siglip(layout) else 1

    def online_scheme(self, target: Target | None, experts: bool) -> Scheme:
        """Only CUTLASS takes a scale for each token beside one for the whole weight."""
        is_by_token = not experts and (target is None or target.is_in(NVIDIA))
        return ONLINE_BY_TOKEN if is_by_token else ONLINE_BY_TENSOR

    def overrides_flag(self, method: str) -> bool:
        return method in _OVERRIDES_FLAG and self.release >= _OVERRIDES_FLAG[method]

    def takes_modelopt_cache(self, target: Target) -> bool:
        """In the releases that read its KV scales rightly, and misread compressed-tensors'.

        A config that names its FP8 is refused before sm89, even if it ignores every layer.
        """
        return misreads_only_ours(self.release) and target.is_in(f"ada hopper {BLACKWELL}")

    def dtype(self, config: Mapping[str, Any], target: Target | None, pools: bool = False) -> str:
        return dtypes.serving_dtype(config, target, pools)

    def check_dtype(
        self, config: Mapping[str, Any], target: Target | None, dtype: str, is_quantized: bool
    ) -> Iterable[Finding]:
        return dtypes.check_dtype(config, target, dtype, is_quantized)

    def check_float16(self, schemes: Iterable[Scheme]) -> Iterable[Finding]:
        return dtypes.check_float16(schemes)

    def was_seen_to_load(self, names: Sequence[str]) -> bool:
        return self.release >= table_release() and architecture_named(tuple(names)).is_seen

    def check_loader(
        self, layout: Layout, schemes: Mapping[str, Scheme], kv_cache: bool
    ) -> Iterable[Finding]:
        return loadable.check_loader(layout, schemes, kv_cache)

    def check_tensors(
        self, checkpoint: Checkpoint, layout: Layout, is_compressed_tensors: bool
    ) -> Iterable[Finding]:
        yield from check_names(checkpoint, layout, self.release)
        if is_compressed_tensors:  # other formats have loaders of their own
            yield from self.check_stored_experts(checkpoint.stored.specs, layout)

    def check_stored_experts(self, names: Container[str], layout: Layout) -> Iterable[Finding]:
        return loadable.check_stored_experts(names, layout)

    def tower_flags(self, layout: Layout, tp: int) -> tuple[str, ...]:
        return tower_flags(layout, tp)

    def static_bytes(self, memory: int, tp: int) -> float:
        return static_bytes(memory)

    def serve_command(self, launch: Launch) -> str:
        if launch.layout and launch.layout.blueprint.draft:
            return drafts.draft_command(launch)
        return serve_command(launch, self.release)


SERVER = Vllm
