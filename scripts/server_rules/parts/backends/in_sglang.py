"""Settle a release of SGLang's arguments on a pretended machine, and see what its backend does."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from qconvert.servers.backends import SIXTEEN_BIT, Backend, Case, SchemeEffect
from qconvert.targets.gpus import ROCM, Target

from ...source import Source, Unreadable
from .follow import Trace, follow, names_in, nodes_in
from .lazy_import import Importer, Placeholder, constant
from .machine import packages_on, tensor, torch_on
from .refusals import first_words
from .settings import Settings, declared_defaults

_CT = "srt.layers.quantization.compressed_tensors.compressed_tensors"
_RUNNER = "srt.model_executor.model_runner"
# The steps that settle the backend, in their order. A release has some of them.
_STEPS = (
    ("srt.arg_groups.platform_hook", "", "handle_cpu_backends"),
    ("srt.server_args", "ServerArgs", "_handle_cpu_backends"),
    ("srt.arg_groups.model_hook", "", "handle_model_specific_adjustments"),
    ("srt.server_args", "ServerArgs", "_handle_model_specific_adjustments"),
    ("srt.server_args", "ServerArgs", "model_specific_adjustments"),
    ("srt.arg_groups.attention_hook", "", "handle_attention_backend_compatibility"),
    ("srt.server_args", "ServerArgs", "_handle_attention_backend_compatibility"),
    (_RUNNER, "ModelRunner", "model_specific_adjustment"),
)
_ARCHITECTURE = re.compile(r'"([A-Z]\w+(?:ForCausalLM|ForConditionalGeneration))"')
# It knows latent and sparse attention by the architecture.
_PLAIN, _LATENT = "PlainForCausalLM", "DeepseekV3ForCausalLM"


class _Arguments(Settings):
    """ServerArgs, whose methods come from the release."""

    def __getattr__(self, name: str) -> Any:
        method = vars(self)["_method"](name)
        return partial(method, self) if method else super().__getattr__(name)


class _Struct:
    """As much of msgspec's as a record of flags needs."""

    def __init_subclass__(cls, **_: Any) -> None:
        pass

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class Sglang:
    """One release on one machine."""

    def __init__(self, source: Source, target: Target) -> None:
        self.source, self.target, self.torch = source, target, torch_on(target)
        self.is_cpu = target.generation == "cpu"
        self._behaviours: dict[Any, Backend] = {}
        self._functions: dict[tuple[str, ...], Any] = {}
        replaced: dict[str, Any] = {
            "torch": self.torch,
            "msgspec": Placeholder("msgspec", Struct=_Struct),
            "platform": Placeholder("platform", machine=constant("x86_64")),
            "sglang.srt.arg_groups.overrides.validate_declarations": constant(None),
            "sglang.srt.runtime_context.get_context": Placeholder("context"),
        }
        for module in ("utils", "utils.common", "utils.device"):
            replaced[f"sglang.srt.{module}.cpu_has_amx_support"] = constant(self.is_cpu)
        self.release = Importer(source.package, replaced, packages_on(target))
        kind = "cpu" if self.is_cpu else "rocm" if target.is_in(ROCM) else "cuda"
        platform = self.release.find(f"srt.platforms.{kind}:{kind.title()}SRTPlatform")
        replaced["sglang.srt.platforms.current_platform"] = (platform or Placeholder("platform"))()
        for path in self._override_files:
            if path.startswith("srt/arg_groups/"):
                self.release.run_all(f"sglang.{path.removesuffix('.py').replace('/', '.')}")

    @cached_property
    def _override_files(self) -> list[str]:
        """Those in which a model may be given a backend of its own."""
        package = self.source.package
        by_model = sorted(package.glob("srt/arg_groups/model_overrides/[!_]*.py"))
        paths = ("srt/server_args.py", "srt/utils.py", "srt/utils/common.py")
        others = (*paths, "srt/arg_groups/overrides.py")
        return [*filter(self.source.has, others), *(str(x.relative_to(package)) for x in by_model)]

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        package = self.source.package
        files = [
            package / "srt/server_args.py",
            *sorted(package.glob("srt/arg_groups/fields/*.py")),
        ]
        return {k: x for fields in declared_defaults(files).values() for k, x in fields.items()}

    def _function(self, path: str, owner: str, name: str) -> Any:
        if (key := (path, owner, name)) not in self._functions:
            module = self.release.module(f"sglang.{path}")
            self._functions[key] = None
            if not isinstance(module, Placeholder):
                self._functions[key] = (
                    self.release.method(module, owner, name)
                    if owner
                    else self.release.find(f"{path}:{name}")
                )
        return self._functions[key]

    def _runner(self, case: Case, size: int, architecture: str = "") -> Any:
        """A ModelRunner with its arguments and its model's config, before either is settled."""
        sparse = {"index_topk": 2048} if case.sparse else {}
        names = [architecture or (_LATENT if case.latent else _PLAIN)]
        hf_config = SimpleNamespace(architectures=names, model_type="", **sparse)
        kinds = self.release.find("srt.configs.model_config:AttentionArch")
        model = Settings(
            dict.fromkeys(("head_dim", "v_head_dim", "swa_head_dim", "swa_v_head_dim"), size),
            hf_config=hf_config,
            hf_text_config=hf_config,
            attention_arch=kinds.MLA if case.latent else kinds.MHA,
            has_attention_sinks=case.sinks,
            get_num_kv_heads=constant(8),
            context_len=4096,
        )
        arguments = _Arguments(
            self._defaults,
            _method=partial(self._function, "srt.server_args", "ServerArgs"),
            _model_config=model,
            _resolved_overrides=[],
            model_config=model,
            model_path="model",
            get_model_config=constant(model),
            get_hf_config=constant(hf_config),
            cuda_graph_config=Placeholder("cuda_graph_config"),
            device="cpu" if self.is_cpu else "cuda",
            attention_backend=case.forced or None,
            kv_cache_dtype="auto" if case.cache == SIXTEEN_BIT else case.cache,
        )
        return SimpleNamespace(
            server_args=arguments,
            model_config=model,
            use_mla_backend=case.latent,
            dtype=self.torch.get_default_dtype(),
            tp_size=1,
        )

    def _chosen(self, runner: Any) -> Backend:
        arguments = runner.server_args
        if self.is_cpu and not any(self._function(*x) for x in _STEPS[:2]):
            arguments.attention_backend = arguments.attention_backend or "intel_amx"
        failures = []
        for path, owner, name in _STEPS:
            if step := self._function(path, owner, name):
                own = runner if owner == "ModelRunner" else arguments
                trace = follow(step, **({"self": own} if owner else {"server_args": own}))
                if trace.error:
                    return Backend(refusal=first_words(trace.error))
                failures += trace.failures
        declared = (x for _, x in reversed(arguments._resolved_overrides))
        names = (x["attention_backend"] for x in declared if x.get("attention_backend"))
        if not (chosen := next(names, arguments.attention_backend)):
            raise Unreadable(f"no step chose a backend on {self.target.name}: {failures}")
        return Backend(chosen)

    def _cache(self, runner: Any, quantization: Any = None) -> tuple[Any, str]:
        """The cache's type, or the error that refuses it."""
        runner.model = SimpleNamespace(quant_config=quantization)
        asked = runner.server_args.kv_cache_dtype
        if function := self._function(
            "srt.mem_cache.kv_cache_dtype", "", "configure_kv_cache_dtype"
        ):
            known = {"model": runner.model, "quant_config": quantization, "is_draft_worker": False}
            trace = follow(
                function, server_args_kv_cache_dtype=asked, model_dtype=runner.dtype, **known
            )
            return (None, trace.error) if trace.error else (trace.result[1], "")
        names = ("configure_kv_cache_dtype", "init_memory_pool")
        method = next(filter(None, (self._function(_RUNNER, "ModelRunner", x) for x in names)))
        error = follow(method, self=runner).error
        return (None, error) if error else (runner.kv_cache_dtype, "")

    def backends(self, case: Case, sizes: tuple[int, ...]) -> Iterator[Backend]:
        case = case._replace(images=False, per_head=False)  # neither has a say in the choice
        for size in sizes:
            if (key := (case, size if self._reads_sizes else 0)) not in self._behaviours:
                self._behaviours[key] = self._backend(case, size)
            yield self._behaviours[key]

    @cached_property
    def _reads_sizes(self) -> bool:
        base = "srt/arg_groups/model_override_base.py"
        return self.source.has(base) and "head_dim" in self.source.text(base)

    def _backend(self, case: Case, size: int) -> Backend:
        runner = self._runner(case, size)
        if (chosen := self._chosen(runner)).refusal or case.cache == SIXTEEN_BIT:
            return chosen
        dtype, error = self._cache(runner)
        if error:
            return Backend(refusal=first_words(error))
        used = "fp8_e5m2" if "e5m2" in str(dtype) else "fp8_e4m3"
        chosen = replace(chosen, cache="" if used == case.cache else used)
        if case.latent:
            return chosen
        # No backend's own code tells smaller heads apart.
        if (key := (chosen, case.cache, max(size, 255))) not in self._behaviours:
            runner.kv_cache_dtype, runner.kv_cache_dtype_str = dtype, case.cache
            self._behaviours[key] = self._behaviour(chosen, runner, size)
        return self._behaviours[key]

    def _class_of(self, name: str, runner: Any) -> tuple[Any, Trace]:
        """A backend's class is the last that its factory imports."""
        runner.server_args.attention_backend = name
        if self.source.has("srt/layers/attention/attention_registry.py"):
            self.release.run_all("sglang.srt.layers.attention.attention_registry")
            factories = self.release.find(
                "srt.layers.attention.attention_registry:ATTENTION_BACKENDS"
            )
            trace = follow(factories[name], runner=SimpleNamespace(**vars(runner)))
        else:
            factory = self._function(_RUNNER, "ModelRunner", "_get_attention_backend_from_str")
            trace = follow(factory, self=SimpleNamespace(**vars(runner)), backend_str=name)
        imports = (x for x in trace.statements(True) if isinstance(x, ast.ImportFrom))
        paths = [f"{x.module}:{x.names[0].name}".removeprefix("sglang.") for x in imports]
        classes = (x for x in reversed(paths) if x.endswith("Backend"))
        return self.release.find(*classes), trace

    def _behaviour(self, chosen: Backend, runner: Any, size: int) -> Backend:
        kind, factory = self._class_of(chosen.name, runner)
        if factory.error:
            return replace(chosen, refusal=first_words(factory.error))
        if kind is None:
            raise Unreadable(f"no class is imported for the backend {chosen.name}")
        backend = object.__new__(kind)
        parameters = inspect.signature(kind.__init__).parameters.values()
        defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        keywords = (x for x in nodes_in(factory.reached[-1][0]) if isinstance(x, ast.keyword))
        defaults |= {
            x.arg: x.value.value for x in keywords if x.arg and isinstance(x.value, ast.Constant)
        }
        if error := follow(kind.__init__, self=backend, model_runner=runner, **defaults).error:
            return replace(chosen, refusal=first_words(error, size))
        layer = SimpleNamespace(head_dim=size, k_scale=tensor(0.25), v_scale=tensor(0.25))
        extend, decode = (
            follow(x, self=backend, layer=layer) for x in (kind.forward_extend, kind.forward_decode)
        )
        faults: Any = () if _reads_scale(extend) and _reads_scale(decode) else ("kv_unscaled",)
        rounds = _casts_queries(extend) and _casts_queries(decode)
        return replace(chosen, rounds_queries=rounds, faults=faults, other_faults=faults)

    def facts(self) -> dict[str, Any]:
        return {"scheme": self._effect("tensor"), "per_head scheme": self._effect("attn_head")}

    def _effect(self, strategy: str) -> SchemeEffect:
        fields = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True}
        own = SimpleNamespace(kv_cache_scheme=fields)
        algorithm = self._function(_CT, "CompressedTensorsConfig", "kv_cache_quant_algo")
        stated = SimpleNamespace(kv_cache_quant_algo=algorithm and algorithm.fget(own))
        runner = self._runner(Case(SIXTEEN_BIT), 128)
        if self._cache(runner, stated)[0] is self.torch.float8_e4m3fn:
            runner.server_args.kv_cache_dtype = "bfloat16"
            return "optional" if self._cache(runner, stated)[0] is self.torch.bfloat16 else "forced"
        method = self.release.find(f"{_CT}:CompressedTensorsKVCacheMethod")
        return "flag" if method and method.is_supported_scheme(fields) else "ignored"

    def forced(self) -> dict[str, str]:
        """The architectures that get another backend than one that the release does not name."""
        texts = (self.source.text(x) for x in self._override_files)
        names = sorted({name for text in texts for name in _ARCHITECTURE.findall(text)})
        usual = self._chosen(self._runner(Case("fp8_e4m3"), 128)).name
        chosen = {x: self._chosen(self._runner(Case("fp8_e4m3"), 128, x)).name for x in names}
        # Some backends are only for latents, whose case is not forced.
        others = set(chosen.values()) - {"", usual}
        classes = {x: self._class_of(x, self._runner(Case("fp8_e4m3"), 128)) for x in others}
        plain = {x for x, (kind, trace) in classes.items() if kind and not trace.error}
        return {name: x for name, x in chosen.items() if x in plain}


def _reads_scale(trace: Trace) -> bool:
    return any(names_in(x) & {"k_scale", "k_scale_float"} for x in trace.statements())


def _casts_queries(trace: Trace) -> bool:
    cast = re.compile(r"q = q\.to\(.*(float8|fp8|kv_cache_dtype)")
    assignments = (x for x in trace.statements() if isinstance(x, ast.Assign))
    return any(cast.match(ast.unparse(x)) for x in assignments if {"q", "to"} <= names_in(x))
