"""The command that starts SGLang on a checkpoint: its flags, and their defaults."""

import json
import shlex
from collections.abc import Mapping

from qconvert.formats.schemes import Scheme
from qconvert.models import roles
from qconvert.models.drafts import drafted_model, drafted_tokens
from qconvert.models.layout import Layout
from qconvert.servers.base import Launch, Release
from qconvert.servers.sglang.kernels import has
from qconvert.servers.sglang.modules import seen_class

_WHOLE_TOWER = "--mm-enable-dp-encoder"
_LIMIT = "--limit-mm-data-per-request"
_DRAFT_REVISION = "--speculative-draft-model-revision"
# It has no name for float16, which `auto` gives where the model computes in that.
_CACHE_TYPES = {"fp8": "fp8_e4m3", "bfloat16": "bf16", "float16": "auto"}
# For cards below so many GiB: the tokens of a prefill, and the largest batch of a CUDA graph.
_BATCHES = ((20, 2048, 8), (60, 4096, 160), (160, 8192, 512))


def serve_command(launch: Launch, release: Release) -> str:
    """The model follows a flag: by itself, `sglang serve MODEL` would start a guide."""
    place, layout = launch.checkpoint.location, launch.layout
    draft = layout.blueprint.draft if layout else None
    program = "sglang serve" if has(release, "sglang serve") else "python -m sglang.launch_server"
    model = drafted_model(launch.checkpoint.config) if draft else place.name
    words = [*launch.variables, *program.split(), "--model-path", model]
    words += ["--revision", place.revision] if place.revision and not draft else []
    words += ["--tp-size", str(launch.tp)] * (launch.tp > 1)
    words += launch.flags
    if draft:
        return shlex.join(words + _draft_flags(launch, draft, release))
    words += ["--is-embedding"] * bool(layout and not layout.generates)
    words += ["--quantization", launch.quantization] if launch.quantization else []
    words += ["--dtype", launch.dtype] * (launch.dtype != "auto")
    cache = _CACHE_TYPES.get(launch.kv_cache_dtype, launch.kv_cache_dtype)
    words += ["--kv-cache-dtype", cache] * (cache != "auto")
    words += ["--trust-remote-code"] * launch.trust_remote_code
    words += [_LIMIT, json.dumps({"audio": 0})] * (launch.without_audio and has(release, _LIMIT))
    return shlex.join(words)


def _draft_flags(launch: Launch, method: str, release: Release) -> list[str]:
    """Its count of draft tokens includes the one that the target gives."""
    place, tokens = launch.checkpoint.location, drafted_tokens(launch.checkpoint.config, method)
    words = [
        "--speculative-algorithm",
        method.upper(),
        "--speculative-draft-model-path",
        place.name,
    ]
    if place.revision and has(release, _DRAFT_REVISION):
        words += [_DRAFT_REVISION, place.revision]
    if method != "dflash":
        words += ["--speculative-num-steps", str(tokens), "--speculative-eagle-topk", "1"]
    return [*words, "--speculative-num-draft-tokens", str(tokens + 1)]


def tower_flags(layout: Layout, tp: int, release: Release) -> tuple[str, ...]:
    """Only some classes can serve a whole tower on each rank."""
    cannot_split = layout.tower is not None and layout.tower.heads % tp != 0
    can_copy = "whole_tower" in seen_class(layout.architectures) and has(release, _WHOLE_TOWER)
    return (_WHOLE_TOWER,) if cannot_split and can_copy else ()


def scheme_flags(layout: Layout, schemes: Mapping[str, Scheme]) -> tuple[str, ...]:
    """Some classes load a shared expert as one more routed one, whatever `targets` gives it."""
    leaders = [group[0] for group in layout.served_groups.values()]
    routed = {x.block: schemes.get(x.name) for x in leaders if x.expert is not None}
    shared = (x for x in leaders if x.role.group == roles.SHARED_EXPERTS and x.block in routed)
    differs = any(schemes.get(x.name) != routed[x.block] for x in shared)
    return ("--disable-shared-experts-fusion",) * differs


def static_bytes(memory: int, tp: int) -> float:
    """What the default of --mem-fraction-static leaves for weights and cache.

    After arg_groups/memory_hook.py, which reckons in MiB.
    """
    gib = memory / 2**30
    tokens, batch = next((x[1:] for x in _BATCHES if gib < x[0]), (16384, 512))
    reserved = 512 + 1.5 * tokens + 2 * batch + 128 * tp
    return memory - max(reserved, 10 * 1024 if gib > 60 else 0) * 2**20
