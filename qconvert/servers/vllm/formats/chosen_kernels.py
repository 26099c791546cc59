"""What each release answered when it was asked for a layer in a scheme: the part `kernels`.

The rows of packed integers and of weight-only fp8 are made from it. The other kinds of int8 and fp8
have the rows of their family, less the releases and GPUs that refuse them.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, get_args

from qconvert.formats.base import Arguments
from qconvert.formats.schemes import Scheme, scheme_for
from qconvert.servers.base import Evidence, KernelRow, Release, ServingKernel
from qconvert.servers.generated import Part, part
from qconvert.targets.gpus import NVIDIA, ROCM, Generation

TRIED_GROUPS = (0, 16, 32, 64, 128, 256)
Answer = Mapping[str, Any]

_SOURCES = {
    False: "model_executor/kernels/linear/",
    True: "model_executor/layers/fused_moe/oracle/int_wna16.py",
}
# Older releases choose some kernels where the wheel has no code for them. The first match counts.
_BUILT_FOR = {
    "Machete": "hopper",
    "Marlin|AllSpark|^W8A16Fp8$": NVIDIA,
    "Exllama|Conch|Triton|^WNA16MoE": f"{NVIDIA} {ROCM}",
}
_NAMES = {
    "Machete": "Machete",
    "Humming": "Humming",
    "Marlin|^W8A16Fp8$": "Marlin",
    "Triton|^WNA16MoE": "Triton",
    "TrtLlm": "FlashInfer TRT-LLM",
    "CPUWNA16": "CPU WNA16",
    "Torch": "torch",
}
# The stand-in for a CPU has AMX. These kernels are not chosen without it, or fail.
_NEEDS_AMX = re.compile("CPU.*(Experts|Fp8|FP8)")
_TILE = 64  # Marlin pads a narrower share on every pass, and Machete declines it


def key_of(scheme: Scheme, experts: bool) -> str:
    """Another tool's checkpoint, or one with a group index, goes to the same kernels."""
    weights = scheme.weights
    if scheme.format.is_packed_in_words:
        weights = replace(weights, group=_tried_group(weights), reordered=False)
    return scheme_for(weights, scheme.inputs).name + " experts" * experts


def _tried_group(weights: Arguments) -> int:
    if weights.group in TRIED_GROUPS:
        return weights.group
    return TRIED_GROUPS[-1] if weights.group % TRIED_GROUPS[-1] == 0 else TRIED_GROUPS[1]


def _table() -> Part:
    return part("vllm", "kernels")


@cache
def _answers(key: str, generation: str) -> dict[Release, Answer]:
    """Empty for a scheme that was not tried."""
    every = ((x, _table().get(x, key, {})) for x in _table().releases)
    return {
        release: _as_built(answer, generation)
        for release, by_group in every
        for group, answer in by_group.items()
        if generation in group.split()
    }


def _as_built(answer: Answer, generation: str) -> Answer:
    name = answer.get("kernel", "")
    built_for = _matching(_BUILT_FOR, name) or generation
    if generation not in built_for.split():
        return {"error": "", "why": f"it picks {_name(name)}, which has no code for that"}
    if "float16" in answer and "error" in _as_built(answer["float16"], generation):
        return {key: x for key, x in answer.items() if key != "float16"}
    return answer


def _matching(table: Mapping[str, str], name: str) -> str:
    return next((x for pattern, x in table.items() if re.search(pattern, name)), "")


def _name(kernel: str) -> str:
    plain = re.sub("(ScaledMM|Linear)*Kernel$|Experts.*|Fp8.*|FP8.*", "", kernel)
    return _matching(_NAMES, kernel) or plain


def why_refused(scheme: Scheme, generation: str, release: Release, experts: bool) -> str:
    answers = _answers(key_of(scheme, experts), generation)
    answer = answers.get(_table().nearest(release), {})
    error = answer.get("error", "")
    return str(answer.get("why", f"`{error}`" if " " in error else ""))


def _runs(holds: Callable[[Release], object], source: str) -> Iterator[Evidence]:
    """A patch release goes by its series, so none counts as unread."""
    return (replace(run, unread_from=None) for run in _table().runs(holds, source))


@cache
def chosen_rows(scheme: Scheme, experts: bool) -> tuple[KernelRow, ...]:
    """For a scheme whose inputs stay in 16 bits."""
    rows = []
    for generation in get_args(Generation):
        answers = _answers(key_of(scheme, experts), generation)
        kernels = {x: _kernel(scheme, experts, generation, own) for x, own in answers.items()}
        for kernel in filter(None, dict.fromkeys(kernels.values())):
            releases = {release for release, x in kernels.items() if x == kernel}
            runs = _runs(releases.__contains__, _SOURCES[experts])
            rows += [KernelRow(generation, kernel, run) for run in runs]
    return tuple(rows)


def _kernel(scheme: Scheme, experts: bool, generation: str, answer: Answer) -> ServingKernel | None:
    other = answer.get("float16")
    in_float16 = _kernel(scheme, experts, generation, other) if other else None
    if "kernel" not in answer:
        flags = "--dtype", "float16"
        return in_float16 and replace(in_float16, server_flags=flags, in_float16=in_float16)
    name, needs = answer["kernel"], {f"needs_{k}": x for k, x in answer.get("needs", {}).items()}
    if scheme.format.is_packed_in_words and not scheme.weights.group:  # a rank takes whole words
        needs.setdefault("needs_width" if experts else "needs_columns", 32 // scheme.weights.bits)
    doubt = "it runs only on CPUs with AMX" if _NEEDS_AMX.match(name) else ""
    if scheme.format.is_packed_in_words and scheme.weights.group not in TRIED_GROUPS:
        doubt = f"its kernels were not asked about groups of {scheme.weights.group}"
    tile = _TILE if generation in NVIDIA.split() else 1
    return ServingKernel(
        _name(name),
        scheme.gemm,
        "dequantized" if re.search("Emulation|Torch", name) else "weight-only",
        prefers=math.lcm(tile, *(x for key, x in needs.items() if key != "needs_hidden")),
        unconfirmed=doubt,
        server_env=(answer["variable"],) if "variable" in answer else (),
        in_float16=in_float16,
        **needs,
    )


def without_refusals(
    rows: Sequence[KernelRow], scheme: Scheme, family: Scheme, experts: bool
) -> tuple[KernelRow, ...]:
    """Where the `family` is refused too, its own rows and faults tell of that."""
    kept = []
    for row in rows:
        for generation in row.targets.split():
            own, usual = (_answers(key_of(x, experts), generation) for x in (scheme, family))
            refused = {x for x, answer in own.items() if "error" in answer}
            refused -= {x for x, answer in usual.items() if "error" in answer}
            taken = set(_table().releases) - refused
            for run in _runs(taken.__contains__, row.evidence.source):
                if evidence := _overlap(row.evidence, run):
                    kept.append(KernelRow(generation, row.kernel, evidence))
    return tuple(kept)


def _overlap(rule: Evidence, run: Evidence) -> Evidence | None:
    since = max(filter(None, (rule.since, run.since)), default=None)
    until = min(filter(None, (rule.until, run.until)), default=None)
    return None if since and until and since >= until else replace(rule, since=since, until=until)
