"""SGLang's answers to the Server interface."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import ONLINE_BY_CHANNEL, ONLINE_BY_TENSOR, Scheme
from qconvert.models.layout import Layout
from qconvert.servers.base import Evidence, Launch
from qconvert.servers.interface import Server
from qconvert.servers.sglang.launch import serve_command
from qconvert.servers.vllm import dtypes, modules
from qconvert.targets.gpus import NVIDIA, Target


class Sglang(Server):
    def module_schemes(self, layout: Layout, declared: Quantization) -> dict[str, Scheme]:
        return modules.declared_schemes(layout, declared)

    def online_scheme(self, target: Target | None, experts: bool) -> Scheme:
        """Its CUTLASS and Marlin kernels want a scale for each row (layers/quantization/fp8.py)."""
        is_by_channel = not experts and (target is None or target.is_in(NVIDIA))
        return ONLINE_BY_CHANNEL if is_by_channel else ONLINE_BY_TENSOR

    def dtype(self, config: Mapping[str, Any], target: Target | None, pools: bool = False) -> str:
        return dtypes.serving_dtype(config, target, pools)

    def check_dtype(
        self, config: Mapping[str, Any], target: Target | None, dtype: str, is_quantized: bool
    ) -> Iterable[Finding]:
        return dtypes.check_dtype(config, target, dtype, is_quantized)

    def check_architecture(self, names: Sequence[str], layout: Layout | None) -> Iterable[Finding]:
        return ()

    def check_loader(
        self, layout: Layout, schemes: Mapping[str, Scheme], kv_cache: bool
    ) -> Iterable[Finding]:
        return ()

    def check_tensors(
        self, checkpoint: Checkpoint, layout: Layout, is_compressed_tensors: bool
    ) -> Iterable[Finding]:
        return ()

    def misread_spellings(
        self, checkpoint: Checkpoint, read_json: Callable[[str], Mapping[str, Any]]
    ) -> Iterable[tuple[Evidence, Finding]]:
        return ()

    def spelled(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return dict(config)

    @property
    def has_transformers_4(self) -> bool:
        return False

    def tower_flags(self, layout: Layout, tp: int) -> tuple[str, ...]:
        return ()

    def serve_command(self, launch: Launch) -> str:
        return serve_command(launch)


SERVER = Sglang
