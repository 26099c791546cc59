"""How each server finds a class and calls its constructor, on one GPU with default settings."""

import copy
import enum
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from ...source import Source, Unreadable
from .importer import Importer
from .stand_ins import (
    ANYTHING,
    Classes,
    Config,
    Having,
    Layer,
    Module,
    Parameter,
    default_weight_loader,
    returning,
    strict_getattr,
    torch_modules,
)
from .tiny import Tiny

PLAINEST = "LlamaForCausalLM"
_KV_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
# By dialect: the module and class of its config, and what a checkpoint with KV scales declares.
DIALECTS: Mapping[str, tuple[str, str, dict[str, Any]]] = {
    "compressed-tensors": (
        "compressed_tensors.compressed_tensors",
        "CompressedTensorsConfig",
        {"config_groups": {}, "format": "float-quantized", "ignore": ["lm_head"]}
        | {"kv_cache_scheme": _KV_SCHEME | {"dynamic": False}},
    ),
    "fp8": ("fp8", "Fp8Config", {"quant_method": "fp8", "activation_scheme": "static"}),
    "modelopt": (
        "{modelopt}",
        "ModelOptFp8Config",
        {
            "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
            | {"exclude_modules": ["lm_head"]}
        },
    ),
}
_Strategy = enum.StrEnum("_Strategy", "TENSOR CHANNEL GROUP BLOCK TOKEN TENSOR_GROUP ATTN_HEAD")
_SIZE, _RANK = re.compile(r"(^|_)size$"), re.compile(r"(^|_)rank(_in_group)?$")


class _OneRank(Having):
    """A group of processes, or the settings of parallelism."""

    is_first_rank = is_last_rank = True
    device_group = cpu_group = ANYTHING

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_group") and not _RANK.search(name):
            return self
        return 1 if _SIZE.search(name) else 0 if _RANK.search(name) else super().__getattr__(name)


class _Distributed(Having):
    def __getattr__(self, name: str) -> Any:
        if name.endswith("_rank_size"):
            return returning((0, 1))
        return returning(getattr(_OneRank(), name)) if name.startswith("get_") else ANYTHING


class _LinearMethod(Having):
    def __bool__(self) -> bool:
        return True

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        for name in ("weight", "weight_scale"):
            setattr(layer, name, Parameter(weight_loader=None))


def _unchanged(name: str, *args: Any, **kwargs: Any) -> tuple[str, None]:
    return name, None


def is_a(value: object, *classes: str) -> bool:
    return any(x.__name__ in classes for x in type(value).__mro__)


class Server:
    """`inner` is the model type of the decoder that the last model took from its config."""

    layers: str
    modelopt: str
    unneeded: str
    configs: str

    def __init__(self, source: Source, models: Mapping[str, Tiny]) -> None:
        self.source, self.models = source, models
        self.by_type = {x.config["model_type"]: k for k, x in models.items() if "ForCausalLM" in k}
        self.inner: str | None = None
        self.tree: Tiny | None = None
        self.kv_methods: dict[Module, object] = {}
        auto = Having(from_config=self._transformers_model)
        transformers = Having(PretrainedConfig=Config, PreTrainedConfig=Config, AutoModel=auto)
        modules = torch_modules() | {
            "transformers": transformers,
            "transformers.configuration_utils": transformers,
            "transformers.core_model_loading": Having(rename_source_key=_unchanged),
            "compressed_tensors.quantization": Having(QuantizationStrategy=_Strategy),
        }
        names = {"default_weight_loader": default_weight_loader} | self.names()
        cache_folder = source.settings.cache / "definitions"
        unneeded = re.compile(self.unneeded)
        self.importer = Importer(
            source.root, cache_folder, modules | self.modules(), names, unneeded
        )

    def modules(self) -> dict[str, Any]:
        return {}

    def names(self) -> dict[str, Any]:
        return {}

    def classes(self) -> dict[str, Any]:
        """The class that each architecture is registered with. Drafts are left out."""
        raise NotImplementedError

    def construct(self, cls: Any, config: Config, quantization: Any) -> Module:
        raise NotImplementedError

    def build(self, cls: Any, values: Mapping[str, Any], dialect: str | None) -> Module:
        self.inner, self.kv_methods = None, {}
        self.tree = self.models.get(values["architectures"][0], self.models.get(PLAINEST))
        quantization = self._quantization(dialect) if dialect else None
        self.importer.failures.clear()
        config = self._config(copy.deepcopy(dict(values)))
        if dialect:
            config.update({"quantization_config": {"quant_method": dialect}})
        model = self.construct(cls, config, quantization)
        model.freeze()
        return model

    def _config(self, values: dict[str, Any]) -> Config:
        """As the server's own class for that model type reads them, if it has one."""
        own = self._config_class(values.get("model_type"))
        config: Config = own(**values) if own and issubclass(own, Config) else Config()
        for key, value in values.items():
            if isinstance(value, dict) and "model_type" in value:
                config.update({key: self._config(value)})
            elif vars(config).get(key, ANYTHING) is ANYTHING:
                config.update({key: value})
        return config

    @cache  # noqa: B019
    def _config_class(self, model_type: str | None) -> Any:
        for module, text in self._config_files().items():
            if f'model_type = "{model_type}"' in text:
                names = re.findall(r"^class (\w+)", text, re.MULTILINE)
                classes = (getattr(self.importer.module(module), x) for x in names)
                return next((x for x in classes if vars(x).get("model_type") == model_type), None)
        return None

    @cache  # noqa: B019
    def _config_files(self) -> dict[str, str]:
        files = sorted(self.source.root.joinpath(*self.configs.split(".")).glob("*.py"))
        return {f"{self.configs}.{x.stem}": x.read_text(encoding="utf-8") for x in files}

    def _quantization(self, dialect: str) -> Any:
        """The release's own config, but every linear layer that asks it is quantized."""
        module, name, declared = DIALECTS[dialect]
        module = f"{self.layers}.quantization.{module.format(modelopt=self.modelopt)}"
        made = getattr(self.importer.module(module), name).from_config(copy.deepcopy(declared))
        own = made.get_quant_method

        def get_quant_method(layer: Module, prefix: str, **more: Any) -> Any:
            if is_a(layer, "LinearBase"):
                return _LinearMethod()
            if is_a(layer, "VocabParallelEmbedding"):
                return own(layer, prefix) if dialect == "modelopt" else None
            self.kv_methods[layer] = ANYTHING  # which stays if it fails
            self.kv_methods[layer] = own(layer, prefix, **more)
            return self.kv_methods[layer]

        made.get_quant_method = get_quant_method
        return made

    def _transformers_model(self, /, *args: Any, **kwargs: Any) -> Any:
        """The tiny model's tree, for a server that runs transformers' code."""
        matrices = self.tree.matrices if self.tree else []
        roots = {x.partition(".")[0] for x in matrices if ".0." in x}
        if len(roots) != 1 or "text_config" in (self.tree.config if self.tree else ()):
            return ANYTHING
        model: Any = _TransformersModel()
        model.base_model_prefix = root = roots.pop()
        for name in (x for x in matrices if x.startswith(f"{root}.")):
            owner, (*path, leaf) = model, name.split(".")[1:]
            for word in path:
                owner = vars(owner).setdefault(word, Module())
            setattr(owner, leaf, TransformersLayer())
        return model


class TransformersLayer(Layer):
    """The server would put one of its own in this one's place."""


class _TransformersModel(Module):
    _keys_to_ignore_on_load_unexpected = None

    tp_plan = supports_pp_plan = get_input_embeddings = ANYTHING

    def get_decoder(self) -> Module:
        return self


class _VllmConfig(Having):
    lora_config = speculative_config = kv_transfer_config = None

    def with_hf_config(self, config: Config, architectures: Any = None) -> "_VllmConfig":
        return _VllmConfig(**vars(self) | {"model_config": _model_config(config, architectures)})


def _model_config(config: Config, architectures: Any = None) -> Having:
    images = Having(get_limit_per_prompt=returning(1), mm_encoder_tp_mode="weights")
    return Having(
        hf_config=config,
        hf_text_config=config.get_text_config(),
        architectures=architectures,
        multimodal_config=images,
        get_multimodal_config=returning(images),
        use_mla=bool(strict_getattr(config.get_text_config(), "kv_lora_rank", None)),
        runner_type="generate",
        pooler_config=None,
    )


class Vllm(Server):
    layers, modelopt = "vllm.model_executor.layers", "modelopt"
    configs = "vllm.transformers_utils.configs"
    unneeded = (
        r"^vllm\.(config|compilation|logger|multimodal|lora|distributed|forward_context|platforms)"
        r"|^vllm\.(_\w+_ops|triton_utils|third_party|tokenizers|ir|kernels|tracing|vllm_flash_attn)"
        r"|^vllm\.model_executor\.(kernels|offloader|warmup|layers\.(fused_moe|rotary_embedding))"
        r"|\.(selector|ops|fla|pooler)\b|^vllm\.v1\.(worker|attention\.backends\.(?!utils))"
    )

    def modules(self) -> dict[str, Any]:
        platform = Having(is_cuda=returning(True), is_cuda_alike=returning(True))
        return {
            "vllm.distributed": _Distributed(),
            "vllm.distributed.parallel_state": _Distributed(),
            "vllm.distributed.utils": Having(get_pp_indices=lambda count, *_: (0, count)),
            "vllm.platforms": Having(current_platform=platform),
            "vllm.model_executor.parameter": Classes(Parameter),
        }

    def names(self) -> dict[str, Any]:
        return {
            **dict.fromkeys(
                ["get_current_vllm_config", "get_current_vllm_config_or_none"],
                lambda: self._current,
            ),
            "VllmConfig": _VllmConfig,
            "initialize_model": self._inner_model,
            "convert_model_cls": lambda cls, *_: cls,
            "get_offloader": returning(Having(wrap_modules=lambda x, *_, **__: list(x))),
            "maybe_offload_to_cpu": lambda module: module,
            "direct_register_custom_op": ANYTHING,
            "CustomOp": type("CustomOp", (Module,), {"register": ANYTHING, "enabled": ANYTHING}),
            "PluggableLayer": type("PluggableLayer", (Module,), {"register": ANYTHING}),
        }

    @cache  # noqa: B019
    def _registry(self) -> dict[str, tuple[str, str]]:
        registry = self.importer.module("vllm.model_executor.models.registry")
        if not isinstance(listed := strict_getattr(registry, "_VLLM_MODELS", None), dict):
            raise Unreadable("its registry has no _VLLM_MODELS")
        drafts = strict_getattr(registry, "_SPECULATIVE_DECODING_MODELS", {})
        return {name: x for name, x in listed.items() if name not in drafts}

    def _class(self, architecture: str) -> Any:
        module, name = self._registry()[architecture]
        module = module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}"
        return strict_getattr(self.importer.module(module), name, ANYTHING)

    def classes(self) -> dict[str, Any]:
        return {name: self._class(name) for name in self._registry()}

    def construct(self, cls: Any, config: Config, quantization: Any) -> Module:
        self._current = _VllmConfig(
            model_config=_model_config(config),
            quant_config=quantization,
            cache_config=Having(cache_dtype="auto", sliding_window=None),
            parallel_config=_OneRank(),
            compilation_config=Having(static_forward_context={}),
        )
        return self._made(cls, self._current, "")

    def _made(self, cls: Any, vllm_config: Any, prefix: str) -> Module:
        model: Module = cls(vllm_config=vllm_config, prefix=prefix)
        if strict_getattr(model, "attention_fusers", None) == {}:
            self._attach_attention(model)
        return model

    def _attach_attention(self, model: Any) -> None:
        """The Transformers backend finds attention by tracing, which a stand-in does not allow."""
        paths = [x for x, _ in model.named_modules() if re.search(r"\.\d+\.\w*att\w*$", x)]
        model.attention_fusers = dict.fromkeys(
            range(model.text_config.num_hidden_layers), (paths[0], ANYTHING)
        )
        model.pp_group = _OneRank()
        model._get_attn_cls = returning(self.importer.module(f"{self.layers}.attention").Attention)
        model._create_attention_instances()

    def _inner_model(
        self, vllm_config: Any, prefix: str = "", model_class: Any = None, **more: Any
    ) -> Any:
        config, named = vllm_config.model_config.hf_config, vllm_config.model_config.architectures
        if not named:
            self.inner = config.model_type
            named = config.architectures or [self.by_type[config.model_type]]
        self.tree = self.models.get(named[0])
        return self._made(model_class or self._class(named[0]), vllm_config, prefix)


class Sglang(Server):
    layers, modelopt = "sglang.srt.layers", "modelopt_quant"
    configs = "sglang.srt.configs"
    unneeded = (
        r"^sglang\.(?!srt)|^sglang\.srt\.(distributed|eplb|managers|mem_cache|compilation|lora)"
        r"|^sglang\.srt\.(runtime_context|server_args|multimodal|model_executor|speculative)"
        r"|^sglang\.srt\.(two_batch|batch_|platforms|hardware_backend|debug_utils|observability)"
        r"|\.layers\.(moe|rotary_embedding|layer_boundary|communicat|logits_processor|pooler|cp\b)"
        r"|\.(fla|triton_ops|deep_gemm_wrapper)\b"
    )

    def modules(self) -> dict[str, Any]:
        ranks = _Distributed(get_pp_indices=lambda count, *_, **__: (0, count))
        inner = ("distributed", "distributed.parallel_state", "distributed.utils")
        return {
            **{f"sglang.srt.{x}": ranks for x in (*inner, "layers.dp_attention")},
            "sglang.srt.layers.parameter": Classes(Parameter),
        }

    def names(self) -> dict[str, Any]:
        return {
            "get_parallel": returning(_OneRank()),
            "is_cuda": returning(True),
            "get_offloader": returning(Having(wrap_modules=lambda x, *_, **__: list(x))),
            "maybe_offload_to_cpu": lambda module: module,
            "direct_register_custom_op": ANYTHING,
        }

    @cache  # noqa: B019
    def classes(self) -> dict[str, Any]:
        found = {}
        for file in sorted((self.source.package / "srt/models").glob("*.py")):
            if re.search(r"nextn|mtp|eagle|dflash|dspark|draft", file.stem):
                continue
            module = self.importer.module(f"sglang.srt.models.{file.stem}")
            entry = strict_getattr(module, "EntryClass", [])
            for cls in entry if isinstance(entry, list) else [entry]:
                if isinstance(cls, type):
                    found[cls.__name__] = cls
        if not found:
            raise Unreadable("no file in srt/models has an EntryClass")
        return found

    def construct(self, cls: Any, config: Config, quantization: Any) -> Module:
        if hasattr(cls, "_get_sgl_model_cls"):  # it would ask transformers
            cls._get_sgl_model_cls = staticmethod(self._inner_class)
        model: Module = cls(config=config, quant_config=quantization)
        return model

    def _inner_class(self, config: Config, *args: Any) -> Any:
        if decoder := self.by_type.get(config.model_type):
            self.inner = config.model_type
            return self.classes()[decoder]
        wanted = config.model_type.partition("_")[0] + "visionmodel"
        return next(x for name, x in self.classes().items() if name.lower() == wanted)
