"""Build a release of vLLM's own attention layer on a pretended machine, and see what it does."""

import ast
import inspect
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from qconvert.servers.backends import SIXTEEN_BIT, Backend, Case, ScaleFault, SchemeEffect
from qconvert.targets.gpus import ROCM, TARGETS, Target

from ...source import Source, Unreadable
from .follow import Trace, follow, names_in
from .lazy_import import Importer, Placeholder, constant
from .machine import packages_on, tensor, torch_on
from .refusals import REFUSALS, first_words
from .settings import Settings, declared_defaults

_QUANTIZATION = "model_executor.layers.quantization"
_CT = f"{_QUANTIZATION}.compressed_tensors.compressed_tensors"
_LAYER = ("model_executor.layers.attention.attention:Attention", "attention.layer:Attention")
_SELECTOR = ("v1.attention.selector:get_attn_backend", "attention.selector:get_attn_backend")
_BASE = ("v1.attention.backend:AttentionBackend", "attention.backends.abstract:AttentionBackend")
# Outside `supports_head_size`, backends compare a head's size only with these, or divide it by 32.
_LANDMARKS = (64, 128, 192, 256, 320, 512, 576)
_NAMES = tuple(f"{x}.backends.registry:AttentionBackendEnum" for x in ("v1.attention", "attention"))
_METHODS = {
    "faults": f"{_CT}:CompressedTensorsKVCacheMethod",
    "other_faults": f"{_QUANTIZATION}.kv_cache:BaseKVCacheMethod",
}
_RESPELL = "model_executor.layers.attention.mla_attention:_canonicalize_sparse_mla_kv_cache_dtype"
_HOOKS = "model_executor/models/config.py"
_SECTIONS = ("attention", "cache", "compilation", "parallel", "scheduler")
_HEADS, _KV_HEADS, _SCALE = 32, 8, 0.25
_SCALE_ATTRIBUTE = re.compile(r"_([qkv])_scale(_float|_cpu)?")
# The sizes that backends ask a latent's config for, as DeepSeek V3 has them.
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_UNSET: dict[Path, Mapping[str, set[str]]] = {}


class _Strategy(StrEnum):
    TENSOR, ATTN_HEAD = "tensor", "attn_head"


@cache
def _defaults(package: Path) -> dict[str, dict[str, Any]]:
    files = [
        package / "config.py",
        *(package / "config" / f"{x}.py" for x in ("__init__", *_SECTIONS)),
    ]
    return declared_defaults(x for x in files if x.exists())


class Vllm:
    """One release on one machine."""

    def __init__(self, source: Source, target: Target) -> None:
        self.source, self.target, self.torch = source, target, torch_on(target)
        self.config: Any = None
        self._behaviours: dict[Any, Backend] = {}
        self._alike: dict[object, list[int]] = {}
        strategies = Placeholder("quantization", QuantizationStrategy=_Strategy)
        replaced = {
            "torch": self.torch,
            "compressed_tensors": Placeholder("compressed_tensors", quantization=strategies),
            "platform": Placeholder("platform", machine=constant("x86_64")),
            "vllm.logger": Placeholder("logger"),
            "vllm.third_party.pynvml": Placeholder("pynvml"),
            "vllm.triton_utils": Placeholder("triton_utils", HAS_TRITON=True),
            "vllm.utils.flashinfer.has_nvidia_artifactory": constant(True),
            f"vllm.{_QUANTIZATION}.input_quant_fp8.QuantFP8": constant(object()),
            "vllm.config.get_current_vllm_config": lambda: self.config,
            "vllm.config.get_current_vllm_config_or_none": lambda: self.config,
        }
        self.release = Importer(source.package, replaced, packages_on(target))
        kind = "rocm:RocmPlatform" if target.is_in(ROCM) else "cuda:NonNvmlCudaPlatform"
        kind = "cpu:CpuPlatform" if target.generation == "cpu" else kind
        self.platform = replaced["vllm.platforms.current_platform"] = self._need(
            f"platforms.{kind}"
        )()

    def _need(self, *paths: str) -> Any:
        if (found := self.release.find(*paths)) is None:
            raise Unreadable(f"it has no {paths[0]}")
        return found

    @cached_property
    def _sixteen_bit(self) -> str:
        """As --kv-cache-dtype names it. Older releases know no `float16`."""
        name = str(self.torch.get_default_dtype()).removeprefix("torch.")
        is_known = self.source.has(path := "config/cache.py") and f'"{name}"' in self.source.text(
            path
        )
        return name if is_known or self.target.has_bf16 else "auto"

    def _configure(self, case: Case, size: int = 128) -> None:
        declared = _defaults(self.source.package)
        sections = {f"{x}_config": Settings(declared.get(f"{x.title()}Config")) for x in _SECTIONS}
        sizes = {**_LATENT, "kv_lora_rank": size - 64} if case.latent else {}
        hf_config = SimpleNamespace(**sizes, **({"index_topk": 2048} if case.sparse else {}))
        model = Settings(
            dtype=self.torch.get_default_dtype(),
            use_mla=case.latent,
            is_mm_prefix_lm=case.images,
            hf_config=hf_config,
            hf_text_config=hf_config,
            get_num_attention_heads=constant(_HEADS),
            get_num_kv_heads=constant(1 if case.latent else _KV_HEADS),
            get_head_size=constant(size),
        )
        self.config = config = Settings(sections, model_config=model)
        # A kv_cache_scheme asks for plain `fp8`, and some backends take only that spelling.
        spellings = {SIXTEEN_BIT: self._sixteen_bit, "fp8_e4m3": "fp8"}
        config.cache_config.cache_dtype = spellings.get(case.cache, case.cache)
        config.cache_config.enable_prefix_caching = True
        config.compilation_config.static_forward_context = {}
        config.scheduler_config.max_num_seqs = 128
        envs = self.release.module("vllm.envs")
        envs.VLLM_ATTENTION_BACKEND = case.forced or None
        if names := self.release.find(*_NAMES):
            config.attention_config.backend = names[case.forced] if case.forced else None

    def _start(self, case: Case) -> Backend:
        """What happens before a model is built: the choice of engine, and the platform's say."""
        self._configure(case._replace(cache=case.cache.replace(SIXTEEN_BIT, "auto")))
        envs, config = self.release.module("vllm.envs"), self.config
        envs.VLLM_USE_V1 = True
        if "_is_v1_supported_oracle" in self.source.text("engine/arg_utils.py"):
            envs.VLLM_USE_V1 = self._takes_new_engine(config.cache_config.cache_dtype)
        asked = config.cache_config.cache_dtype
        check = self.platform.check_and_update_config
        error = follow(check, cls=type(self.platform), vllm_config=config).error
        used = config.cache_config.cache_dtype
        return Backend(
            refusal=first_words(error),
            cache="" if used == asked else used.replace("auto", SIXTEEN_BIT),
        )

    def _takes_new_engine(self, cache: str) -> bool:
        module = self.release.module("vllm.engine.arg_utils")
        oracle = self.release.method(module, "EngineArgs", "_is_v1_supported_oracle")
        given = SimpleNamespace(kv_cache_dtype=cache)
        model = SimpleNamespace(use_mla=self.config.model_config.use_mla)
        last = follow(oracle, self=given, model_config=model).reached[-1][0]
        return ast.unparse(last) != "return False"

    def backends(self, case: Case, sizes: tuple[int, ...]) -> list[Backend]:
        start = self._start(case)
        block_size = self.config.cache_config.block_size or 16
        if start.refusal or start.cache:
            return [start] * len(sizes)

        @cache
        def answer(size: int) -> Backend:
            self._configure(case, size)
            self.config.cache_config.block_size = block_size
            try:
                return self._latent(case, size) if case.latent else self._plain(case, size)
            except REFUSALS as error:
                return Backend(refusal=first_words(error, size))
            except TypeError as error:
                if not str(error).endswith("unexpected keyword argument 'sinks'"):
                    raise
                return Backend(refusal=str(error))

        answer(sizes[0])  # this imports the candidates
        return [answer(x) for x in self._stand_ins(sizes)]

    def _stand_ins(self, sizes: tuple[int, ...]) -> list[int]:
        """For each size, the first that no backend tells from it. That saves most of the work."""
        base = self.release.find(*_BASE)
        if not hasattr(base, "supports_head_size"):
            return list(sizes)
        kinds, first = list(_descendants(base)), dict[object, int]()

        def likeness(size: int) -> object:
            place = bisect_left(_LANDMARKS, size), size in _LANDMARKS, size % 32 == 0
            return place, *(x.supports_head_size(size) for x in kinds)

        if (key := (sizes, len(kinds))) not in self._alike:
            self._alike[key] = [first.setdefault(likeness(x), x) for x in sizes]
        return self._alike[key]

    def _layer(self, size: int, scheme: str | None, method: str, sinks: bool = False) -> Any:
        """`scheme` is the strategy of a kv_cache_scheme."""
        fields = {"type": "float", "num_bits": 8, "strategy": scheme, "symmetric": True}
        quantization = Settings(kv_cache_scheme=fields if scheme else None)
        quantization.get_quant_method = lambda *_, **__: self._need(method)(quantization)  # type: ignore[attr-defined]
        quantization.get_kv_cache_dtype = constant(None)  # type: ignore[attr-defined]
        layer = self._need(*_LAYER)
        extra = {"sinks": tensor([0.0] * _HEADS)} if sinks and self._knows_sinks else {}
        return layer(
            *(_HEADS, size, 1.0, _KV_HEADS),
            cache_config=self.config.cache_config,
            quant_config=quantization if method else None,
            prefix="model.layers.0.self_attn.attn",
            **extra,
        )

    @cached_property
    def _knows_sinks(self) -> bool:
        return "has_sink" in inspect.signature(self._need(*_SELECTOR)).parameters

    def _plain(self, case: Case, size: int) -> Backend:
        """Only scales for each head need a checkpoint here, since they narrow the choice."""
        scheme, method = ("attn_head", _METHODS["faults"]) if case.per_head else (None, "")
        layer = self._layer(size, scheme, method, case.sinks)
        name = _spelled(getattr(layer.backend, "name", None) or layer.attn_backend.get_name())
        if case.cache == SIXTEEN_BIT:
            return Backend(name)
        key = type(layer.impl), case.cache, getattr(layer, "query_quant", None) is None
        if key not in self._behaviours:
            self._behaviours[key] = self._behaviour(layer)
        return replace(self._behaviours[key], name=name)

    def _latent(self, case: Case, size: int) -> Backend:
        """The layer needs its projections, so this asks the selector, and follows what it chose."""
        select, cache = self._need(*_SELECTOR), self.config.cache_config
        if case.sparse and cache.cache_dtype == "fp8" and self._packs_sparse_caches:
            cache.cache_dtype = "fp8_ds_mla"
        known = {
            **{"head_size": size, "num_heads": _HEADS, "dtype": self.config.model_config.dtype},
            **{"kv_cache_dtype": cache.cache_dtype, "block_size": cache.block_size},
            **{"is_attention_free": False, "use_mla": True, "use_sparse": case.sparse},
        }
        wanted = inspect.signature(select).parameters
        backend = select(**{key: x for key, x in known.items() if key in wanted})
        respell = self.release.find(_RESPELL) or (lambda _, asked: asked)
        impl = SimpleNamespace(kv_cache_dtype=respell(backend, cache.cache_dtype))
        error = follow(backend.get_impl_cls().__init__, self=impl, head_size=size).error
        return Backend(_spelled(backend.get_name()), first_words(error, size))

    @cached_property
    def _packs_sparse_caches(self) -> bool:
        """Whether the sparse models' hook renames the cache before any backend is chosen."""
        if self.release.find(_RESPELL):  # the layer does so itself, once it has a backend
            return False
        return self.source.has(_HOOKS) and 'cache_dtype = "fp8_ds_mla"' in self.source.text(_HOOKS)

    def _forward(self, layer: Any, q_scale: float) -> list[Trace]:
        """The layer's own pass, and then that of each backend that it may hand over to."""
        layer._q_scale, layer._q_scale_float = tensor(q_scale), q_scale
        query = SimpleNamespace(dtype=self.config.model_config.dtype)
        outer = follow(layer.forward, self=layer, query=query)
        if _rounds_queries(outer):
            query = SimpleNamespace(dtype=self.platform.fp8_dtype())
        impls = getattr(layer.impl, "get_impl_variants", lambda: [layer.impl])()
        given = {"layer": layer, "query": query, "output_scale": None, "output_block_scale": None}
        return [outer, *(follow(x.forward, self=x, **given) for x in impls)]

    def _behaviour(self, layer: Any) -> Backend:
        traces = self._forward(layer, 1.0)
        if error := next((x.error for x in traces if x.error), ""):
            return Backend(refusal=first_words(error))
        rounds = any(map(_rounds_queries, traces))
        asserts = any(x.error for x in self._forward(layer, _SCALE))
        used = (x for trace in traces[1:] for x in trace.statements())
        kept = (x for x in used if not isinstance(x, ast.Assert) and not _is_rounding(x))
        reads = {name for x in kept for name in names_in(x) if _SCALE_ATTRIBUTE.fullmatch(name)}
        faults: dict[str, Any] = {
            key: tuple(_scale_faults(reads, unset, rounds, asserts))
            for key, unset in _unset_scales(self.source).items()
        }
        return Backend(rounds_queries=rounds, **faults)

    def unset_scales(self, method: str) -> set[str]:
        """The layer's copies of a scale that still hold 1.0 after this method has loaded it."""
        layer = self._bare_layer("fp8_e4m3", "tensor", method)
        for kind in "qkv":
            getattr(layer, f"{kind}_scale").fill_(_SCALE)
        names = [x for x in vars(layer) if _SCALE_ATTRIBUTE.fullmatch(x)]
        layer.quant_method.process_weights_after_loading(layer)
        return {x for x in names if getattr(layer, x) == 1}

    def _bare_layer(self, cache: str, scheme: str | None, method: str) -> Any:
        """With a placeholder for its backend, so that no machine refuses it."""
        backend = Placeholder("backend", get_name=constant("FLASH_ATTN"))
        vars(self.release.module(self._need(*_LAYER).__module__))["get_attn_backend"] = constant(
            backend
        )
        self._configure(Case(cache))
        return self._layer(128, scheme, method)

    def facts(self) -> dict[str, Any]:
        """Those that hold on any machine. This leaves the release unfit for other questions."""
        method = _METHODS["faults"]
        e5m2 = {"scheme": ("tensor", method), "no scheme": (None, method)}
        e5m2["other"] = (None, _METHODS["other_faults"])
        return {
            "scheme": self._effect(),
            "per_head scheme": self._effect(),
            **{f"e5m2 refusal, {key}": self._refusal("fp8_e5m2", *x) for key, x in e5m2.items()},
            "images": dict(_image_models(self.source)) or None,
        }

    def _effect(self) -> SchemeEffect:
        by_default, when_refused = (
            self._bare_layer(x, "tensor", _METHODS["faults"]).kv_cache_dtype.startswith("fp8")
            for x in ("auto", SIXTEEN_BIT)
        )
        return "forced" if when_refused else "optional" if by_default else "flag"

    def _refusal(self, cache: str, scheme: str | None, method: str) -> str | None:
        try:
            self._bare_layer(cache, scheme, method)
        except REFUSALS as error:
            return first_words(error)
        return None

    def forced(self) -> dict[str, str]:
        """The architectures whose hook names a backend, where two kinds of layer differ in size."""
        if not self.source.has(_HOOKS) or "attention_config.backend" not in self.source.text(
            _HOOKS
        ):
            return {}
        found = {}
        for name, hook in self._need("model_executor.models.config:MODELS_CONFIG_MAP").items():
            self._configure(Case("fp8_e4m3"))
            self.config.model_config = _two_head_sizes(name)
            follow(hook.verify_and_update_config, vllm_config=self.config)
            with suppress(AttributeError):
                found[name] = self.config.attention_config.backend.name
        return found


def _unset_scales(source: Source) -> Mapping[str, set[str]]:
    if source.root not in _UNSET:
        machine = Vllm(source, TARGETS["sm90"])
        _UNSET[source.root] = {key: machine.unset_scales(x) for key, x in _METHODS.items()}
    return _UNSET[source.root]


class _TwoLayers(list[SimpleNamespace]):
    total_num_hidden_layers = 2


def _two_head_sizes(architecture: str) -> SimpleNamespace:
    text = SimpleNamespace(head_dim=256, global_head_dim=512, layer_types=["sliding", "full"])
    layers = _TwoLayers(SimpleNamespace(head_size=x) for x in (256, 512))
    return SimpleNamespace(architecture=architecture, hf_text_config=text, model_arch_config=layers)


def _descendants(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield from (each, *_descendants(each))


def _spelled(name: str) -> str:
    return name.upper().removesuffix("_VLLM_V1")


def _is_rounding(node: ast.stmt) -> bool:
    names = names_in(node)
    return "query" in names and not names.isdisjoint(("query_quant", "scaled_fp8_quant"))


def _rounds_queries(trace: Trace) -> bool:
    return any(map(_is_rounding, trace.statements(only_certain=True)))


def _scale_faults(
    reads: set[str], unset: set[str], rounds: bool, asserts: bool
) -> Iterator[ScaleFault]:
    """The cache and the queries are divided by `_k_scale` and its like, which loaders do set."""
    of_queries = {x for x in reads if x.startswith("_q")}
    if (reads - of_queries) & unset:
        yield "kv_misread"
    if "_q_scale" in unset:
        return
    if asserts and "_q_scale_float" not in unset:
        yield "q_asserted"
    elif rounds and not of_queries - unset:
        yield "q_misread"


def _image_models(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """The model types whose images attend both ways, each with what its config must then say."""
    paths = ("config/model.py", "transformers_utils/model_arch_config_convertor.py")
    for tree in (source.tree(x) for x in paths if source.has(x)):
        tables = (x.value for x in tree.body if isinstance(x, ast.Assign | ast.AnnAssign))
        rows = [
            (ast.literal_eval(key), ast.unparse(value))
            for x in tables
            if isinstance(x, ast.Dict)
            for key, value in zip(x.keys, x.values, strict=True)
            if isinstance(key, ast.Constant)
        ]
        for kind in (x for x in tree.body if isinstance(x, ast.ClassDef)):
            types = [name for name, owner in rows if owner == kind.name] or ["*"]
            tests = (x for x in kind.body if getattr(x, "name", "") == "is_mm_prefix_lm")
            for node in (x for test in tests for x in ast.walk(test)):
                match node:
                    case ast.Tuple(elts=names):
                        yield from (
                            (str(x.value), {}) for x in names if isinstance(x, ast.Constant)
                        )
                    case ast.Compare(
                        left=ast.Call(args=[_, ast.Constant(value=str(key)), *_]),
                        ops=[ast.Eq()],
                        comparators=[ast.Constant(value=value)],
                    ):
                        yield from ((name, {key: value}) for name in types)
