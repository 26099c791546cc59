"""One start of a server on a checkpoint: what its flags make of the files, and what goes wrong."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from qconvert.checkpoint.quantization.quantized_source import holds_codes
from qconvert.checks.compatibility import Candidate, check_release, check_target, read_candidate
from qconvert.checks.contents import Contents
from qconvert.checks.qweight import check_kernels, method_flag
from qconvert.checks.static.run import StaticResult
from qconvert.findings import Finding
from qconvert.planning.gpu_memory import Loaded, capacity, load_in_16_bits, measure_load
from qconvert.planning.servability import check_input_type, member_kernels, server_needs
from qconvert.planning.shapes import check_split
from qconvert.planning.unquantized.flag import (
    as_online,
    check_flag,
    command_for,
    online_load,
    online_schemes,
    with_cure,
)
from qconvert.servers.backends import turns_cache_on
from qconvert.servers.base import Launch, Release
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import server_of
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.targets.fleet import Member
from qconvert.targets.gpus import Target

_LACK_SCALES = ("kv-e5m2-risk", "kv-scale-uncalibrated", "kv-scale-unused")


@dataclass(frozen=True)
class Start:
    """The last three fields are the server's flags of those names, as `verify` takes them."""

    static: StaticResult
    target: Target | None
    release: Release
    tp: int
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None

    @cached_property
    def contents(self) -> Contents | None:
        """With the schemes that the server computes in, which may not be stored."""
        stored = self.static.contents
        if not (stored and self.quantization) or self.static.method:
            return stored
        return replace(stored, schemes=online_schemes(stored.layout, self.target, self.release))

    @cached_property
    def served_dtype(self) -> str:
        """With any `--dtype` that its kernels need."""
        return "bfloat16" if self.dtype == "auto" and self._type_faults else self._usual_dtype

    @cached_property
    def _type_faults(self) -> list[Finding]:
        if not (self.contents and self.target):
            return []
        deployment = Deployment(self.target, self.release, self.tp, False)
        used = self.contents.layout, self.contents.schemes, deployment
        return list(check_input_type(*used, self._usual_dtype, is_asked=self.dtype != "auto"))

    @cached_property
    def _usual_dtype(self) -> str:
        checkpoint = self.static.files.checkpoint
        if self.dtype != "auto":
            return self.dtype
        return server_of(self.release).dtype(checkpoint.config, self.target, is_pooling(checkpoint))

    @cached_property
    def candidate(self) -> Candidate:
        stored = self.static.contents
        has_scales = stored and turns_cache_on(
            self.release, stored.kv_strategy, stored.dialect.name
        )
        resolved = {"auto": "fp8_e4m3" if has_scales else self.served_dtype, "fp8": "fp8_e4m3"}
        cache = resolved.get(self.kv_cache_dtype, self.kv_cache_dtype)
        found = read_candidate(self.static.files, self.contents, cache, self.release)
        return replace(found, is_float16=self.served_dtype == "float16", tp=self.tp)

    @property
    def served_cache(self) -> str:
        return server_of(self.release).kv_cache(replace(self.candidate.served, target=self.target))

    @cached_property
    def findings(self) -> list[Finding]:
        checkpoint, contents = self.static.files.checkpoint, self.contents
        found = list(check_release(self.candidate, self.target, self.release))
        if self.quantization:
            found += check_flag(self.static.method, holds_codes(checkpoint), self.release)
        if contents is None:
            return found
        server, is_quantized = server_of(self.release), bool(contents.schemes)
        found += server.check_dtype(checkpoint.config, self.target, self.dtype, is_quantized)
        if self.target is None:
            return [*found, *check_split(contents.layout, contents.schemes, self.tp, self.release)]
        return [*found, *self.on_kernels(self.target), *self._type_faults]

    def with_scales_cure(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """`repair` takes no plain 16-bit model, so that gets the command for its KV scales."""
        checkpoint = self.static.files.checkpoint
        for finding in findings:
            if finding.code in _LACK_SCALES and self.target and not self.static.method:
                deployment = Deployment(self.target, self.release, self.tp, True)
                command = command_for(
                    "quantize", checkpoint, deployment, scheme="none", kv_cache="fp8"
                )
                fix = f"serve with a 16-bit cache, or add calibrated e4m3 scales with `{command}`"
                finding = replace(finding, fix=fix)
            yield finding

    def on_kernels(self, target: Target) -> Iterable[Finding]:
        contents, deployment = self.contents, Deployment(target, self.release, self.tp, False)
        found: Iterable[Finding] = check_target(self.candidate, target, self.release, self.tp)
        if contents:
            dtype = replace(self, target=target).served_dtype
            found = [*found, *check_kernels(contents, target, self.release, dtype)]
        if not contents or self.static.method or contents.layout.blueprint.draft:
            return found
        if contents.is_online:
            found = as_online(found, contents.layout, contents.schemes, deployment)
        return with_cure(
            found, contents.checkpoint, contents.layout, deployment, contents.is_online
        )

    def needs(self, release: Release) -> tuple[list[str], list[str]]:
        """The variables and the flags that its kernels need in a release."""
        if self.contents is None:
            return [], []
        layout, schemes = self.contents.layout, self.contents.schemes
        if self.target is None:
            server = server_of(release)
            return [], [*server.tower_flags(layout, self.tp), *server.scheme_flags(layout, schemes)]
        here = Deployment(self.target, release, self.tp, False)
        return server_needs(layout, schemes, replace(here, is_float16=self.candidate.is_float16))

    @property
    def _deployment(self) -> Deployment:
        assert self.target
        is_fp8, is_float16 = self.served_cache.startswith("fp8"), self.candidate.is_float16
        return Deployment(self.target, self.release, self.tp, is_fp8, is_float16=is_float16)

    def kernels(self) -> list[dict[str, Any]]:
        assert self.contents
        return member_kernels(self.contents.layout, self.contents.schemes, self._deployment)

    def capacity(self, cards: Sequence[Member], widths: Mapping[str, Any]) -> list[dict[str, Any]]:
        """On those of `cards` that are its target's. `widths` are a record's, before padding."""
        assert self.contents and self.target
        contents, layout, schemes = self.contents, self.contents.layout, self.contents.schemes
        stored = (contents.unviewed or contents.checkpoint).specs
        load = (online_load if contents.is_online else measure_load)(layout, schemes, stored)
        original = layout.with_widths(
            {k: x for k, x in widths.items() if type(x) is int and 0 < x < layout.widths.get(k, 0)}
        )
        before = Loaded(original, {}, load_in_16_bits(original, schemes, stored))
        own = [x for x in cards if x.target == self.target]
        return [
            entry
            for card in own or [Member(self.target, self.target.name, None)]
            for entry in capacity(before, Loaded(layout, schemes, load), card, self._deployment)
        ]

    @property
    def needs_cache_flag(self) -> bool:
        """Whether the release leaves the checkpoint's fp8 cache off unless it is told."""
        return any(finding.code == "kv-flag-needed" for finding in self.findings)

    def launch(self, without_audio: bool = False) -> Launch:
        checkpoint = self.static.files.checkpoint
        is_needed = self.kv_cache_dtype == "auto" and self.needs_cache_flag
        dtype = self.served_dtype if self._type_faults else self.dtype
        return Launch(
            checkpoint,
            self.contents.layout if self.contents else None,
            self.tp,
            *self.needs(self.release),
            dtype="auto" if dtype == "float32" else dtype,  # it is only for measuring
            kv_cache_dtype="fp8" if is_needed else self.kv_cache_dtype,
            quantization=self.quantization
            or (method_flag(self.contents) if self.contents else None),
            trust_remote_code=checkpoint.is_trusted,
            without_audio=without_audio,
        )
