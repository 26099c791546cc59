"""Has a release of vLLM build a linear layer or experts in a scheme, on a pretended machine."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

from qconvert.formats.base import Arguments
from qconvert.formats.schemes import Scheme
from qconvert.targets.gpus import BLACKWELL, ROCM, Target

from ...source import Source, Unreadable
from ..backends.lazy_import import Importer, Placeholder, constant
from ..backends.machine import Module, packages_on, torch_on
from ..backends.settings import Settings

_PACKAGE = "model_executor.layers.quantization.compressed_tensors"
_MOE = "model_executor.layers.fused_moe"
_METHODS = f"{_PACKAGE}.compressed_tensors_moe"
_PARAMETERS = (
    *("BasevLLM", "ChannelQuantScale", "GroupQuantScale", "PackedColumn", "PackedvLLM"),
    *("RowvLLM", "ModelWeight", "PerTensorScale", "BlockQuantScale"),
)
_ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 1, "float8_e4m3fn": 1}
_EXPERTS, _PER_TOKEN = 16, 2


def _words(name: str, words: str) -> Any:
    return StrEnum(name, {x.upper().replace("-", "_"): x for x in words.split()})


_Strategy = _words("Strategy", "tensor channel group block token tensor_group attn_head")
_Type = _words("Type", "int float")
_Order = _words("Order", "group weight dynamic static")
_Format = _words(
    "Format",
    "dense naive-quantized int-quantized float-quantized pack-quantized marlin-24 "
    "nvfp4-pack-quantized mxfp4-pack-quantized mixed-precision",
)
for _member in _Format:  # compressed-tensors spells these in lower case
    setattr(_Format, _member.name.lower(), _member)


@dataclass(frozen=True)
class _Arguments:
    """As compressed-tensors parses them."""

    num_bits: int
    type: str
    strategy: str
    group_size: int | None
    block_structure: tuple[int, ...] | None
    symmetric: bool
    dynamic: bool
    actorder = scale_dtype = zp_dtype = None


def _arguments(x: Arguments | None) -> _Arguments | None:
    if x is None:
        return None
    kinds = _Type(x.type), _Strategy(x.strategy)
    return _Arguments(x.bits, *kinds, x.group or None, x.block or None, x.symmetric, x.dynamic)


class Linear(Module):
    """The config's target matches the name of this class."""

    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    register_parameter = Module.register_buffer


class FusedMoE(Linear):
    pass


class RoutedExperts(Linear):
    pass


class _Release(Importer):
    def module(self, name: str) -> Any:
        if name == "bitblas":  # it is imported to see if it is there, and no image has it
            raise ImportError(name)
        return super().module(name)


class Machine:
    """One release on one GPU. It has the packages that the release's own image has."""

    def __init__(self, source: Source, target: Target) -> None:
        self.torch = torch = torch_on(target)
        for name, size in _ITEM_SIZES.items():
            getattr(torch, name).itemsize = size
        vars(torch).update({x: Placeholder(x) for x in ("ones", "full", "tensor")})
        vars(torch.nn).update(Parameter=Placeholder("Parameter"))
        self.usual = "bfloat16" if target.has_bf16 else "float16"
        self.config = Settings(
            kernel_config=Settings(moe_backend="auto", linear_backend="auto"),
            compilation_config=Placeholder("compilation_config"),
            model_config=Settings(dtype=getattr(torch, self.usual)),
        )
        enums = {"QuantizationStrategy": _Strategy, "QuantizationType": _Type}
        enums |= {"ActivationOrdering": _Order, "QuantizationArgs": _Arguments}
        quantization = Placeholder("quantization", quant_args=Placeholder("", **enums), **enums)
        formats = Placeholder("config", CompressionFormat=_Format)
        replaced = {
            "torch": torch,
            "compressed_tensors": Placeholder(
                "", quantization=quantization, config=formats, CompressionFormat=_Format
            ),
            "platform": Placeholder("platform", machine=constant("x86_64")),
            **{x: __import__(x) for x in ("fractions", "struct")},
            "vllm.logger": Placeholder("logger"),
            "vllm.third_party.pynvml": Placeholder("pynvml"),
            "vllm.triton_utils": Placeholder("triton_utils", HAS_TRITON=True),
            "vllm.utils.flashinfer.has_nvidia_artifactory": constant(True),
            "vllm.model_executor.layers.quantization.input_quant_fp8.QuantFP8": Placeholder("q"),
            "vllm.model_executor.utils.set_weight_attrs": constant(None),
            "vllm.distributed.get_tensor_model_parallel_world_size": constant(1),
            "vllm.config.get_current_vllm_config": lambda: self.config,
            "vllm.config.get_current_vllm_config_or_none": lambda: self.config,
            **{f"vllm.model_executor.parameter.{x}Parameter": Placeholder(x) for x in _PARAMETERS},
        }
        installed = (*packages_on(target), *["conch"] * target.is_in(ROCM))
        installed += ("humming",) * any(x.startswith("humming") for x in source.requirements)
        self.release = _Release(source.package, replaced, installed)
        kind = "rocm:RocmPlatform" if target.is_in(ROCM) else "cuda:NonNvmlCudaPlatform"
        kind = "cpu:CpuPlatform" if target.generation == "cpu" else kind
        replaced["vllm.platforms.current_platform"] = self._need(f"platforms.{kind}")()
        if target.is_in(BLACKWELL):  # its int8 is served with CUTLASS turned off
            names = ("CutlassScaledMMLinearKernel", "CutlassInt8ScaledMMLinearKernel")
            disabled = ",".join((*names, "CutlassInt8LinearKernel"))
            self.release.module("os").environ["VLLM_DISABLED_KERNELS"] = disabled
        self._config_for = cache(self._quantization)

    def _need(self, *paths: str) -> Any:
        if (found := self.release.find(*paths)) is None:
            raise Unreadable(f"it has no {paths[0]}")
        return found

    @contextmanager
    def setting(self, variable: str) -> Iterator[None]:
        variables = self.release.module("vllm.envs")
        setattr(variables, variable, True)
        yield
        setattr(variables, variable, False)

    def _quantization(self, scheme: Scheme) -> Any:
        stored = "float" if scheme.weights.type == "float" else "int"
        format = f"{'pack' if scheme.format.is_packed_in_words else stored}-quantized"
        group = {"weights": _arguments(scheme.weights), "format": format}
        group["input_activations"] = _arguments(scheme.inputs)
        kind = self._need(f"{_PACKAGE}.compressed_tensors:CompressedTensorsConfig")
        known: dict[str, Any] = {
            "sparsity_scheme_map": {},
            "sparsity_ignore_list": [],
            "ignore": [],
        }
        return _called(
            kind, known | {"target_scheme_map": {"Linear": group}, "quant_format": format}
        )

    def dense(self, scheme: Scheme, rows: int, columns: int, dtype: str) -> str:
        """The class of the kernel, or else of the scheme. Raises what vLLM raises."""
        held = getattr(self.torch, dtype)
        layer = Linear(input_size=columns, output_size=rows, has_bias=False, tp_size=1, bias=None)
        layer.__dict__.update(input_size_per_partition=columns, output_size_per_partition=rows)
        made = self._config_for(scheme).get_scheme(layer, "mlp.down_proj")
        made.create_weights(
            layer=layer,
            input_size=columns,
            output_size=rows,
            input_size_per_partition=columns,
            output_partition_sizes=[rows],
            params_dtype=held,
            weight_loader=None,
        )
        kernels = (x for x in vars(made).values() if type(x).__name__.endswith("Kernel"))
        return type(next(kernels, made)).__name__

    def experts(self, scheme: Scheme, hidden: int, width: int, dtype: str) -> str:
        """The class of the experts' kernel, or else of their method."""
        held = getattr(self.torch, dtype)
        sizes = {"num_experts": _EXPERTS, "hidden_size": hidden, "params_dtype": held}
        sizes["intermediate_size_per_partition"] = width
        layer = self._experts_class(
            **sizes,
            **{f"ckpt_{x}_proj_name": f"{x}_proj" for x in ("gate", "up", "down")},
            moe_config=self._moe_config(hidden, width, held),
            activation=self._silu,
            apply_router_weight_on_input=False,
        )
        choose = self._need(
            f"{_METHODS}.compressed_tensors_moe:CompressedTensorsMoEMethod.get_moe_method",
            f"{_METHODS}:CompressedTensorsMoEMethod.get_moe_method",
        )
        known = {"quant_config": self._config_for(scheme), "layer": layer}
        method = _called(choose, known | {"layer_name": "mlp.experts"})
        method.create_weights(layer, **sizes, intermediate_size_full=width, weight_loader=None)
        return str((getattr(method, "experts_cls", None) or type(method)).__name__)

    @cached_property
    def _experts_class(self) -> type[Linear]:
        is_routed = self.release.find(f"{_MOE}.routed_experts:__name__")
        return RoutedExperts if is_routed else FusedMoE

    @cached_property
    def _silu(self) -> Any:
        return self.release.find(f"{_MOE}.activation:MoEActivation.SILU") or "silu"

    @cached_property
    def _parallel(self) -> Any:
        kind = self._need(f"{_MOE}.config:FusedMoEParallelConfig")
        sizes = {f"{x}_size": 1 for x in ("tp", "dp", "ep", "pcp", "sp")}
        ranks = {f"{x}_rank": 0 for x in ("tp", "dp", "ep", "pcp")}
        others = {"use_ep": False, "enable_eplb": False, "all2all_backend": "naive"}
        others["is_sequence_parallel"] = False
        return _called(kind, sizes | ranks | others)

    def _moe_config(self, hidden: int, width: int, dtype: Any) -> Any:
        if not (kind := self.release.find(f"{_MOE}.config:FusedMoEConfig")):
            return SimpleNamespace()
        known = dict.fromkeys(("num_experts", "num_local_experts", "num_logical_experts"), _EXPERTS)
        known |= {"intermediate_size": width, "intermediate_size_per_partition": width}
        known |= {"experts_per_token": _PER_TOKEN, "hidden_dim": hidden, "max_num_tokens": 256}
        routing = self.release.find(f"{_MOE}.config:RoutingMethodType.Renormalize")
        others = {"activation": self._silu, "device": "cuda", "routing_method": routing}
        others |= {"moe_parallel_config": self._parallel, "in_dtype": dtype}
        return _called(kind, known | others)


_signature = cache(inspect.signature)


def _called(function: Any, known: dict[str, Any]) -> Any:
    """With those of the arguments that this release's takes."""
    wanted = _signature(function).parameters
    return function(**{key: x for key, x in known.items() if key in wanted})
