"""Which layers a `transform_config` surrounds, and what a server makes of that.

vLLM's rules are in model_executor/layers/quantization/compressed_tensors/transform/. SGLang never
reads the key. Transforms that lie wholly in the weights need nothing of either.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from qconvert import rules
from qconvert.checkpoint.quantization.declared import Quantization, matches
from qconvert.checkpoint.quantization.transform_tensors import (
    LARGEST_SYLVESTER,
    Use,
    shared_matrices,
    stored_matrices,
)
from qconvert.checkpoint.quantization.transforms import (
    AROUND_LINEAR,
    IN_ATTENTION,
    KEY,
    RANDOM_MATRIX,
    SYLVESTER,
    Transform,
)
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.nvfp4 import NVFP4_GROUP
from qconvert.formats.schemes import NVFP4, Scheme
from qconvert.models.layout import Layout
from qconvert.servers.base import Release
from qconvert.servers.vllm.modules import is_always_16_bit, is_table, served_module
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import BLACKWELL, NVIDIA, Target

_APPLIES = Release(0, 10, 2)
_BLOCKS_AND_HADACORE = Release(0, 11)
_RUNS_QUTLASS = Release(0, 27)  # until then that class only raised NotImplementedError
_HUMMING, _HUMMING_BLOCKS = Release(0, 34), (16, 32, 64, 128)
_HADACORE_TARGETS = NVIDIA.removeprefix("turing ")
_OFFLINE = "quantize with transforms that lie in the weights, such as SpinQuant's R1 and R2"


class _Refusal(NamedTuple):
    """In `cause`, `{}` stands for `where`."""

    where: str
    cause: str
    fix: str = _OFFLINE


class _Layer(NamedTuple):
    use: Use
    scheme: Scheme | None
    has_bias: bool
    is_fused: bool


def find_uses(layout: Layout, declared: Quantization, stored: Checkpoint | None) -> list[Use]:
    """As the tool that wrote the config applied them. A plan has nothing `stored` yet."""
    around = [x for x in declared.transforms if x.location in AROUND_LINEAR]
    matrices = stored_matrices(stored.specs, around) if stored else {}
    shared = {}
    if stored:
        shared = shared_matrices(stored, stored_matrices(stored.specs, declared.transforms))
    found = []
    for module in (*layout.linears, *layout.other_matrices) if around else ():
        if len(shape := layout.shape_of(module)) != 2 or is_table(layout, module):
            continue
        for transform in around:
            own = f"{module}.{transform.child}.weight"
            # Most routers are no linear layers, to the tool or to the server.
            is_linear = module in layout.linears or module == layout.head or own in matrices
            is_linear = is_linear or not is_always_16_bit(layout, module)
            if _matches(transform, {module, *layout.spellings(module)}, is_linear):
                width = shape[transform.location == "input"]
                alike = shared.get((transform.group, transform.block or width), [])
                same_place = (x for x in alike if x.endswith(f".{transform.child}.weight"))
                tensor = own if own in alike else next(same_place, alike[0] if alike else None)
                found.append(Use(module, transform, width, tensor))
    return found


def _matches(transform: Transform, names: Collection[str], is_linear: bool = True) -> bool:
    def any_of(entries: Sequence[str]) -> bool:
        by_name = (matches(x, name) for x in entries for name in names)
        return (is_linear and "Linear" in entries) or any(by_name)

    return any_of(transform.targets) and not any_of(transform.ignore)


@dataclass(frozen=True)
class Survey:
    """What a config's online transforms ask of a server, found once for all releases.

    `lasting` holds what no vLLM does, by cause. `kinds` has one layer for all that are alike.
    `in_attention` names the stored matrices for queries and keys. Without any, a server leaves out
    both rotations, which cancel.
    """

    lasting: Mapping[str, _Refusal]
    kinds: Sequence[_Layer]
    in_attention: Sequence[str]


def survey(
    layout: Layout,
    declared: Quantization,
    schemes: Mapping[str, Scheme],
    uses: Sequence[Use],
    stored: Checkpoint | None,
) -> Survey:
    in_attention = [x for x in declared.transforms if x.location in IN_ATTENTION]
    names = (
        stored_matrices(stored.specs, in_attention) if stored else (x.child for x in in_attention)
    )
    lasting: dict[str, _Refusal] = {}
    for refusal in _of_layers(layout, declared, uses) if uses else ():
        lasting.setdefault(refusal.cause, refusal)
    kinds: dict[object, _Layer] = {}
    for use in uses:
        has_bias = any(f"{x}.bias" in layout.stored for x in layout.spellings(use.module))
        traits = schemes.get(use.module), has_bias, len(_fused_with(layout, use.module)) > 1
        kinds.setdefault((use.transform, use.width, traits), _Layer(use, *traits))
    return Survey(lasting, list(kinds.values()), list(names))


def check_transforms(
    found: Survey, server: Release, target: Target | None, tp: int
) -> Iterator[Finding]:
    refusals = []
    if found.in_attention:
        why = "rotates no queries or keys, and its loader has no place for {}"
        refusals.append(_Refusal(found.in_attention[0], why, "quantize without SpinQuant's R3"))
    if found.kinds and (refusal := _of_release(server, target, tp)):
        refusals.append(refusal)
    else:
        of_kinds = (x for kind in reversed(found.kinds) for x in _of_kind(kind, server, target))
        refusals += [*found.lasting.values(), *{x.cause: x for x in of_kinds}.values()]
    for where, cause, fix in refusals:
        message = f"{server.title} {cause.replace('{}', where)}"
        yield rules.finding("format-unserved", where, message, fix)


def _of_release(server: Release, target: Target | None, tp: int) -> _Refusal | None:
    unread = "does not read {}, so it stops at its tensors or runs the layers without them"
    if server.name != NEWEST.name:
        return _Refusal(KEY, unread, f"serve it with {NEWEST.product}, or {_OFFLINE}")
    if server < _APPLIES:
        return _Refusal(KEY, unread, f"upgrade to {_BLOCKS_AND_HADACORE.title} or later")
    if target and target.is_in("cpu"):
        why = "has no kernel for {} on a CPU: `'HadamardTransform' object has no attribute "
        return _Refusal(KEY, why + "'cpu_linear'`", f"serve it on a GPU, or {_OFFLINE}")
    if tp > 1:
        why = (
            "runs {} on one GPU only: `Online transforms with tensor parallelism is not supported`"
        )
        return _Refusal(KEY, why, f"serve it with --tp 1, or {_OFFLINE}")
    return None


def _fused_with(layout: Layout, module: str) -> list[str]:
    linear = layout.linears.get(module)
    return [x.name for x in layout.fused_groups[linear.fused_name]] if linear else [module]


def _of_layers(layout: Layout, declared: Quantization, uses: Sequence[Use]) -> Iterator[_Refusal]:
    meant: dict[tuple[str, str], list[Transform]] = {}
    for use in uses:
        meant.setdefault((use.module, use.transform.location), []).append(use.transform)
    for (module, location), own in meant.items():
        linear = layout.linears.get(module)
        fused = (meant.get((x, location)) for x in _fused_with(layout, module))
        if linear and linear.expert is not None:
            yield _Refusal(module, "runs no transform around experts, and {} needs one")
        elif not all(_is_applied(layout, module, x) for x in own):
            fix = f"quantize with that layer in the transform's `ignore`, or {_OFFLINE}"
            yield _Refusal(module, "gives {} no transform, though its weights need one", fix)
        elif len(own) > 1:
            yield _Refusal(
                module, f"keeps only the last of the transforms at the {location} of {{}}"
            )
        elif location == "input" and any(x != own for x in fused):
            yield _Refusal(module, "needs one transform for {} and all that is fused with it")
    for transform in (x for x in declared.transforms if x.location in AROUND_LINEAR):
        others = (
            x for x in layout.linears if transform not in meant.get((x, transform.location), ())
        )
        if wrong := next((x for x in others if _is_applied(layout, x, transform)), None):
            why = "knows {} by another name, and gives it a transform that it was not made for"
            yield _Refusal(wrong, why, f"add the server's name for it to `ignore` in {KEY}")


def _is_applied(layout: Layout, module: str, transform: Transform) -> bool:
    """vLLM tries a transform's entries on its own names, and does not rename them."""
    linear = layout.linears.get(module)
    if (linear and linear.expert is not None) or module == layout.head:
        return False
    found = served_module(layout, module)
    name = f"{found.name.rpartition('.')[0]}.{module.rpartition('.')[2]}"
    is_asked = not is_always_16_bit(layout, module)
    return is_asked and _matches(transform, [name if found.fused else found.name])


def _of_kind(layer: _Layer, server: Release, target: Target | None) -> Iterator[_Refusal]:
    use, transform = layer.use, layer.use.transform
    refusal = partial(_Refusal, use.module, fix="quantize with the transform type random-hadamard")
    if transform.kind == RANDOM_MATRIX:
        yield refusal(
            "divides the random-matrix of {} by the root of its size, as its tool did not"
        )
    if transform.is_permuted:
        yield refusal("has no permutation for the transform of {}", fix="leave `randomize` out")
    if server < _BLOCKS_AND_HADACORE:
        if use.size != use.width:
            why = "ignores head_dim, and stops at the size of the transform of {}"
            yield refusal(why, fix=f"upgrade to {_BLOCKS_AND_HADACORE.title} or later")
    elif transform.kind == SYLVESTER and not use.is_computable:
        why = f"computes the type hadamard, for {{}}, only in powers of two to {LARGEST_SYLVESTER}"
        yield refusal(f"{why}, and reads no matrix that was learnt")
    elif transform.kind == SYLVESTER and target and not target.is_in(_HADACORE_TARGETS):
        why = "computes the transform of {} with hadacore_transform, which it has only for "
        yield refusal(why + f"NVIDIA's GPUs from sm80, and not for {target.name}")
    is_nvfp4 = layer.scheme == NVFP4 and transform.location == "input"
    is_unfinished = is_nvfp4 and transform.block == NVFP4_GROUP and not layer.is_fused
    if is_unfinished and _BLOCKS_AND_HADACORE <= server < _RUNS_QUTLASS:
        why = "gives NVFP4 with a transform in blocks of 16, as in {}, to an unfinished kernel"
        yield refusal(why, fix=f"upgrade to {_RUNS_QUTLASS.title} or later")
    # Only Humming, which rotates the inputs as it rounds them, adds a bias.
    suits_humming = is_nvfp4 and transform.kind == SYLVESTER and transform.block in _HUMMING_BLOCKS
    has_humming = server >= _HUMMING and (target is None or target.is_in(BLACKWELL))
    if layer.has_bias and not (suits_humming and has_humming):
        yield _Refusal(
            use.module, "asserts that a layer with a transform has no bias, and {} has one"
        )
