"""What each tensor of an adapter does to a model. One that is not understood is refused."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from qconvert.adapters.names import Model
from qconvert.adapters.read import Adapter
from qconvert.adapters.settings import MERGE_WITH_PEFT
from qconvert.errors import QconvertError
from qconvert.formats.schemes import DTYPE_BYTES, FLOAT_DTYPES
from qconvert.models.names import split_block_name

_PREFIX = "base_model.model."
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<inner>(\.base_layer)*)\."
    r"(?P<kind>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)(\.default)?"
    r"(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_delta(\.default)?")
_WRAPPER = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
# peft keeps these to undo a change, and saves them if they lie in an embedding or are a bias.
_SUPERSEDED = re.compile(r"\.(original_module|trainable_tokens_original)(\.|$)")
_KINDS = {"lora_A": "a", "lora_B": "b", "lora_embedding_A": "a", "lora_embedding_B": "b"}


@dataclass(frozen=True)
class Lora:
    """`scale` times B A is added to the tensor `name`, or to each of its `experts`.

    `a`, `b`, DoRA's `magnitude` and B's `bias` are keys of the adapter. If it `is_swapped`, peft
    took the experts' inputs for their outputs, so that `a` is its lora_B and `b` its lora_A.
    """

    module: str  # as the adapter spells it
    name: str
    scale: float
    is_transposed: bool  # the tensor is `[in, out]`, as an embedding is
    experts: int
    is_swapped: bool
    a: str
    b: str
    magnitude: str | None = None
    bias: str | None = None

    def own_a(self, a: np.ndarray, item: int | None) -> np.ndarray:
        """A view of A as the matrix `[rank, in]`, of expert `item` if there are any."""
        return self._columns(a, item).T if self.is_swapped else self._rows(a, item)

    def own_b(self, b: np.ndarray, item: int | None) -> np.ndarray:
        return self._rows(b, item).T if self.is_swapped else self._columns(b, item)

    def _rows(self, x: np.ndarray, item: int | None) -> np.ndarray:
        """In lora_A, an expert's rows lie together."""
        return (
            x.reshape(len(x), -1) if item is None else x.reshape(self.experts, -1, x.shape[1])[item]
        )

    def _columns(self, x: np.ndarray, item: int | None) -> np.ndarray:
        """In lora_B, the experts' columns alternate."""
        return x.reshape(len(x), -1) if item is None else x[:, item :: self.experts]


@dataclass(frozen=True)
class Saved:
    """A tensor that replaces the model's, or only its `rows`. If it `is_copy`, not a tied one."""

    key: str
    is_copy: bool = False
    rows: list[int] | None = None
    again: list[str] = field(default_factory=list)  # other keys of the same values


@dataclass
class Changes:
    """By the neutral name of the model's tensor. `vocabulary` is set if it was resized."""

    loras: dict[str, Lora] = field(default_factory=dict)
    saved: dict[str, Saved] = field(default_factory=dict)
    tokens: dict[str, Saved] = field(default_factory=dict)
    vocabulary: int | None = None


def another_base(adapter: Adapter, model: str, why: str, remedy: str = "") -> QconvertError:
    named = adapter.settings.base_model_name_or_path
    which = f", {named:.200}" if named and named != model else ""
    return QconvertError(
        f"the adapter {adapter.name} is for another base model than {model}: {why}",
        f"use the model that it was trained on{which}{remedy}",
    )


def read_changes(adapter: Adapter, model: Model) -> Changes:
    changes, whole = Changes(), []
    factors: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for key, spec in adapter.specs.items():
        name = key.removeprefix(_PREFIX)
        found = _FACTOR.fullmatch(name)
        if spec.dtype not in (FLOAT_DTYPES if found or _TOKENS.match(name) else DTYPE_BYTES):
            raise _refusal(adapter, key, f"has the type {spec.dtype}", "save it in fp32 or bf16")
        if found and (not found["bias"] or found["kind"] == "lora_B"):
            kind = "bias" if found["bias"] else _KINDS.get(found["kind"], "magnitude")
            own = factors[found["module"], found["inner"].count(".")]
            if own.setdefault(kind, key) != key:
                raise _refusal(adapter, key, f"is a second {own[kind]}")
        elif not _SUPERSEDED.search(name):
            whole.append((key, name))
    for key, name in sorted(whole, key=lambda x: bool(_TOKENS.match(x[1]))):
        (_add_tokens if _TOKENS.fullmatch(name) else _add_saved)(changes, adapter, model, key, name)
    for (module, depth), keys in factors.items():
        lora = _lora(changes, adapter, model, module, depth, keys)
        if changes.loras.setdefault(lora.name, lora) is not lora:
            raise _refusal(adapter, lora.a, f"is a second {changes.loras[lora.name].a}")
    _check_whole(changes, adapter, model)
    return changes


def vocabulary_tensors(model: Model) -> set[str]:
    modules = model.naming.blueprint.modules
    return {f"{modules.embeddings}.weight", f"{modules.head}.weight", f"{modules.head}.bias"}


def _refusal(adapter: Adapter, key: str, what: str, hint: str = MERGE_WITH_PEFT) -> QconvertError:
    return QconvertError(f"{key} in {adapter.name} {what}", hint)


def _found(adapter: Adapter, model: Model, key: str, name: str) -> str:
    if found := model.find(name):
        return found
    task = adapter.config.get("task_type")
    if task in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") and not split_block_name(name):
        raise _refusal(adapter, key, f"is of a head for {task}, which {model.name} does not have")
    why = f"{key} has no place in it"
    raise another_base(adapter, model.name, why, f"; if this is that model, {MERGE_WITH_PEFT}")


def _shape(changes: Changes, model: Model, name: str) -> tuple[int, ...]:
    shape = model.shape(name) or ()
    is_resized = changes.vocabulary and name in vocabulary_tensors(model)
    return (changes.vocabulary or 0, *shape[1:]) if is_resized else shape


def _check_shape(adapter: Adapter, model: Model, key: str, wanted: tuple[int, ...]) -> None:
    if (shape := adapter.specs[key].shape) != wanted:
        why = f"{key} has the shape {list(shape)}, where {list(wanted)} would fit"
        raise another_base(adapter, model.name, why)


def _add_saved(changes: Changes, adapter: Adapter, model: Model, key: str, spelled: str) -> None:
    spelled = _WRAPPER.sub("", spelled)
    name, shape = _found(adapter, model, key, spelled), adapter.specs[key].shape
    if name in vocabulary_tensors(model) and shape[:1] != (model.shape(name) or ())[:1]:
        changes.vocabulary = changes.vocabulary or (shape[0] if shape else None)
    _check_shape(adapter, model, key, _shape(changes, model, name))
    is_copy = adapter.settings.saves(spelled.rpartition(".")[0])
    if (first := changes.saved.setdefault(name, Saved(key, is_copy)).key) == key:
        return
    if not np.array_equal(adapter.words(first), adapter.words(key)):  # peft saves some twice
        raise _refusal(adapter, key, f"differs from {first}, which is the same tensor")
    changes.saved[name].again.append(key)


def _add_tokens(changes: Changes, adapter: Adapter, model: Model, key: str, spelled: str) -> None:
    module = spelled.partition(".token_adapter.")[0]
    name = _found(adapter, model, key, f"{module}.weight")
    count, *rest = _shape(changes, model, name)
    if (rows := adapter.settings.tokens_of(module)) is None:
        raise _refusal(adapter, key, "has no entry in trainable_token_indices", "restore that")
    if not all(0 <= row < count for row in rows):
        why = f"trainable_token_indices goes beyond the {count:,} rows of {name}"
        raise another_base(adapter, model.name, why, ", or save it with save_embedding_layers=True")
    _check_shape(adapter, model, key, (len(rows), *rest))
    changes.tokens[name] = Saved(key, rows=rows)


def _lora(
    changes: Changes, adapter: Adapter, model: Model, module: str, depth: int, keys: dict[str, str]
) -> Lora:
    settings, first = adapter.settings, next(iter(keys.values()))
    is_lookup = ".lora_embedding_" in keys.get("a", "")
    wanted = {"a": True, "b": True, "magnitude": settings.use_dora, "bias": settings.lora_bias}
    names = {"a": "lora_A", "b": "lora_B", "magnitude": "use_dora", "bias": "lora_bias"}
    for kind in (x for x in wanted if wanted[x] != (x in keys)):
        what = f"lacks its tensor for {names[kind]}" if wanted[kind] else f"needs {names[kind]}"
        hint = "the adapter is incomplete, or its config is another's: copy or save it again"
        raise _refusal(adapter, keys.get(kind, first), what, hint)
    # peft wraps a module once for each parameter that it adapts, so the first lies deepest.
    leaves = model.parameters(module) if settings.target_parameters else []
    targeted = [x for x in (f"{module}.{y}" for y in leaves) if settings.targets_parameter(x)]
    if depth >= max(len(targeted), 1):
        raise _refusal(adapter, first, "is of no parameter that target_parameters names")
    owner = targeted[-1 - depth] if targeted else module
    name = _found(adapter, model, first, owner if targeted else f"{module}.weight")
    shape, form, rank = _shape(changes, model, name), model.stack(name), settings.rank(owner)
    experts, matrix = (shape[0], shape[1:]) if form else (0, shape)
    a, b = (adapter.specs[keys[x]].shape for x in "ab")
    if min(len(matrix), len(a), len(b)) < 2 or (form and form.identities):
        raise _refusal(adapter, keys["a"], f"is no factor of a matrix that {model.name} has")
    is_transposed = form.is_transposed if form else is_lookup or model.is_transposed(name)
    if is_transposed is None:
        is_square = matrix[0] == matrix[1]
        is_transposed = settings.fan_in_fan_out if is_square else (a[1], b[0]) == matrix
        is_transposed &= name not in vocabulary_tensors(model) and not model.expert(name)
    rows, *columns = reversed(matrix) if is_transposed else matrix
    inner = rank * max(experts, 1)
    if a[0] == b[1] != inner and not form:
        message = f"has the rank {a[0]}, and its config says {rank}, so its scale is not known"
        raise _refusal(adapter, keys["a"], message, "restore the config that it was saved with")
    is_swapped = bool(form) and (a[1], b[0]) == (rows, columns[0])
    if is_swapped and rows == columns[0]:
        is_swapped = settings.swaps_experts and not is_transposed
    if is_swapped:
        keys, rows, columns = keys | {"a": keys["b"], "b": keys["a"]}, columns[0], [rows]
    _check_shape(adapter, model, keys["ab"[is_swapped]], (inner, *columns))
    _check_shape(adapter, model, keys["ba"[is_swapped]], (rows, inner, *[1] * (len(columns) - 1)))
    for key in (keys[x] for x in ("magnitude", "bias") if x in keys):
        if form or math.prod(adapter.specs[key].shape) != rows:
            raise _refusal(adapter, key, f"is not one value for each of {rows} outputs")
    is_listed = isinstance(settings.target_modules, list) and not settings.target_parameters
    if is_listed and not settings.targets(module) and name not in vocabulary_tensors(model):
        what = "is of a module that target_modules leaves out, so peft would pass it over"
        raise _refusal(adapter, first, what, "restore the config that it was saved with")
    return Lora(
        module, name, settings.scale(owner), bool(is_transposed), experts, is_swapped, **keys
    )


def _check_whole(changes: Changes, adapter: Adapter, model: Model) -> None:
    """An adapter for a model with fewer layers would fit this one's first."""
    settings, blueprint = adapter.settings, model.naming.blueprint
    if not settings.takes_every_layer:
        return
    kinds = {}
    for lora in changes.loras.values():
        ours, built = split_block_name(lora.module), split_block_name(lora.name)
        if ours and built and not model.expert(lora.name) and settings.targets(lora.module):
            kinds[ours.prefix, ours.path] = built
    for (prefix, path), built in kinds.items():
        stack = next((x for x in blueprint.stacks if x.prefix == built.prefix), None)
        for layer in range(len(stack.kinds) if stack else 0):
            module, name = f"{prefix}.{layer}.{path}", f"{built.prefix}.{layer}.{built.path}"
            if name in blueprint.tensors and name not in changes.loras and settings.targets(module):
                why = f"its target_modules cover {module}, for which it has no tensors"
                raise another_base(adapter, model.name, why, ", or list only the trained modules")
