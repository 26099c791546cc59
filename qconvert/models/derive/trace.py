"""Follows a few tokens through a model without weights, and notes where each value came from.

A product with a weight is not computed: it is noted, and gives random values of the right shape.
Blocks that are built alike are followed once.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from qconvert.models.blueprint import Attention
from qconvert.models.derive.build import AttentionName, use_attention
from qconvert.models.derive.experts import is_stack

aten = torch.ops.aten

TOKENS, ENCODER_TOKENS = 11, 13  # primes, which no size of a model equals by chance
_TRACED = "qconvert_traced"
_LARGE = 1 << 16
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_CHOICES = {aten.topk, aten.argmax, aten.sort, aten.max}
_ACROSS_TOKENS = {*_PRODUCTS, aten.convolution, aten.cumsum, aten._softmax}
_COPIES = {aten.view, aten._unsafe_view, aten._to_copy, aten.clone, aten.alias, aten.detach}
_BY_CHANNEL = {*_COPIES, aten.split, aten.split_with_sizes, aten.expand}

Origin = frozenset[str]


class Use(NamedTuple):
    """What a matrix was multiplied with: the modules that it last came from, and which tensor."""

    origin: Origin
    source: Hashable


class Attended(NamedTuple):
    sizes: Attention
    q: Origin
    k: Origin
    v: Origin


@dataclass
class BlockTrace:
    """All by the full names of modules. Attention and experts are origins of their outputs.

    The sets hold the modules whose outputs: decide a choice, such as a top k; reach the block's
    output; are mixed over tokens; or are worked on otherwise than one channel at a time. `leaky`
    are the norms whose outputs something else than a linear layer reads.
    """

    name: str
    hidden: int
    uses: dict[str, Use] = field(default_factory=dict)
    attention: dict[str, Attended] = field(default_factory=dict)
    choosing: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    mixed: set[str] = field(default_factory=set)
    entangled: set[str] = field(default_factory=set)
    leaky: set[Hashable] = field(default_factory=set)
    output: Any = None
    shape: tuple[int, ...] = ()  # of its input


def _key(tensor: Tensor) -> StorageWeakRef:
    """Alike for views. It holds no data, yet keeps its address from being used again."""
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(*trees: Any) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


def _hollow(like: Tensor) -> Tensor:
    value = 0.02 if like.ndim > 1 else 1
    return torch.full((), value).to(like.dtype).expand(like.shape)


class Tracer(TorchDispatchMode):
    """`traces` is by block. `called` are the modules that ran, and `used` the parameters read."""

    def __init__(self, network: nn.Module, blocks: dict[str, nn.Module]) -> None:
        super().__init__()
        self.traces: dict[str, BlockTrace] = {}
        self.called: dict[str, None] = {}
        self.used: set[str] = set()
        self._by_build: dict[Hashable, BlockTrace] = {}
        self._now = BlockTrace("", 0)
        self._running: list[str] = []
        self._origins: dict[StorageWeakRef, Origin] = defaultdict(frozenset)
        self._sources: dict[StorageWeakRef, Hashable] = {}
        self._parameters: dict[StorageWeakRef, tuple[str, int]] = {}
        for name, module in network.named_modules():
            self._prepare(name, module)
        for name, block in blocks.items():
            build = name.rpartition(".")[0], _build_of(block)
            block.forward = partial(self._run_block, name, build, block.forward)
        use_attention(network, lambda _: AttentionName(_TRACED))

    def _prepare(self, name: str, module: Any) -> None:
        for table in (module._parameters, module._buffers):
            for leaf, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    table[leaf] = _hollow(tensor)
                    self._parameters[_key(table[leaf])] = f"{name}.{leaf}".lstrip("."), tensor.ndim
        module.qconvert_attend = partial(self._attend, name)
        if is_stack(module):
            module.forward = partial(self._route, name)
        module.register_forward_pre_hook(lambda *_: self._enter(name))
        module.register_forward_hook(partial(self._leave, name), always_call=True)

    def _enter(self, name: str) -> None:
        self.called[name] = None
        self._running.append(name)

    def _leave(self, name: str, module: nn.Module, given: Any, output: Any) -> None:
        self._running.pop()
        weight = module._parameters.get("weight")
        if weight is not None and weight.ndim == 1 and isinstance(output, Tensor):
            self._sources[_key(output)] = name

    def _run_block(self, name: str, build: Hashable, forward: Any, *args: Any, **rest: Any) -> Any:
        if build not in self._by_build:
            given = _tensors(args, rest)
            for tensor in given:
                self._origins[_key(tensor)] = frozenset()
            self._now = trace = BlockTrace(name, given[0].shape[-1], shape=given[0].shape)
            try:
                trace.output = forward(*args, **rest)
            finally:
                self._now = BlockTrace("", 0)
            trace.written |= self._origin(_tensors(trace.output)[:1])
            self._by_build[build] = trace
        self.traces[name] = self._by_build[build]
        return tree_map_only(Tensor, torch.clone, self.traces[name].output)

    def _origin(self, *trees: Any) -> Origin:
        return frozenset().union(*(self._origins[_key(x)] for x in _tensors(*trees)))

    def _source(self, tensor: Tensor) -> Hashable:
        return self._sources.get(_key(tensor), _key(tensor))

    def _made_by(self, name: str, *shape: int) -> Tensor:
        values = torch.randn(shape)
        self._origins[_key(values)] = frozenset([name])
        return values

    def _route(self, name: str, tokens: Tensor, *args: Any, **rest: Any) -> Tensor:
        self._now.uses[name] = Use(self._origin(tokens), self._source(tokens))
        self._now.choosing |= self._origin(args, rest)
        return self._made_by(name, *tokens.shape)

    def _attend(self, name: str, module: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        origins = [self._origin(x) for x in (q, k, v)]
        is_own = any(x.startswith(f"{self._now.name}.") for x in origins[1])
        sizes = Attention(
            *(q.shape[1], k.shape[1], k.shape[-1], v.shape[-1]),
            latent=k.shape[1] * k.shape[-1] if k is v else 0,
            is_shared=not is_own,
            is_cross=k.shape[2] == ENCODER_TOKENS and k is not v,
            is_causal=bool(getattr(module, "is_causal", True)),
        )
        self._now.attention[name] = Attended(sizes, *origins)
        return self._made_by(name, q.shape[0], q.shape[2], q.shape[1], v.shape[-1])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, kind, now = _tensors(args, kwargs), op.overloadpacket, self._now
        held = [self._parameters.get(_key(x)) for x in given]
        self.used.update(x[0] for x in held if x)
        if kind in _PRODUCTS and any(x and x[1] > 1 for x in held[-2:]):
            return self._multiply(given[-2], given[-1], held[-1] or held[-2])
        if given and all(held) and not op.is_view:
            return self._of_parameters(op, args, kwargs or {}, given, held[0])
        result, origin = op(*args, **kwargs or {}), self._origin(given)
        if kind is aten._softmax and given[0].shape[-2:] == (TOKENS, TOKENS):
            return self._attend_in_place(result, origin)
        is_pointwise = torch.Tag.pointwise in op.tags
        now.choosing |= origin if kind in _CHOICES else set()
        now.mixed |= origin if kind in _ACROSS_TOKENS else set()
        now.entangled |= set() if is_pointwise or kind in _BY_CHANNEL else origin
        is_passed_on = len(given) == 1 and (kind in _COPIES or kind in (aten.mul, aten.div))
        if not (is_passed_on or op.is_view or kind.__name__.endswith("_like")):
            now.leaky.update(map(self._source, given))
        for tensor in _tensors(result):
            self._origins[_key(tensor)] |= origin
            if is_passed_on:
                self._sources[_key(tensor)] = self._source(given[0])
        return result

    def _multiply(self, left: Tensor, right: Tensor, parameter: Any) -> Tensor:
        values = left if _key(right) in self._parameters else right
        name = parameter[0].removesuffix(".weight")
        if name == parameter[0] or name != self._running[-1]:  # it is no plain layer's
            self._now.leaky.add(self._source(values))
        self._now.uses.setdefault(name, Use(self._origin(values), self._source(values)))
        return self._made_by(name, *left.shape[:-1], right.shape[-1]).to(left.dtype)

    def _of_parameters(self, op: Any, args: Any, kwargs: Any, given: Any, first: Any) -> Any:
        """A cast or a multiple of a weight still counts as that weight, and takes no memory."""
        if given[0].numel() > _LARGE:
            shapes = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
            result = tree_map_only(Tensor, _hollow, op(*shapes[0], **shapes[1]))
        else:
            result = op(*args, **kwargs)
        for tensor in _tensors(result):
            if tensor.shape == given[0].shape:
                self._parameters[_key(tensor)] = first
        return result

    def _attend_in_place(self, weights: Tensor, scored: Origin) -> Tensor:
        """Older families compute attention themselves. The config tells their heads' sizes."""
        name, heads = self._running[-1], weights[..., 0, 0].numel()
        sizes = Attention(heads, 0, 0, 0, is_observable=False)
        self._now.attention[name] = Attended(sizes, scored, scored, frozenset())
        self._origins[_key(weights)] = frozenset([name])
        return weights


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **rest: Any) -> Any:
    return module.qconvert_attend(module, q, k, v), None


AttentionInterface.register(_TRACED, _attention)
AttentionMaskInterface.register(_TRACED, eager_mask)


def _build_of(block: nn.Module) -> tuple[object, ...]:
    """Equal for blocks that compute alike. Whole numbers are left out: one is the layer's own."""
    return tuple(
        (
            name,
            type(module),
            *((leaf, x.shape) for leaf, x in module.named_parameters(recurse=False)),
            *((k, x) for k, x in vars(module).items() if isinstance(x, bool | str | float | None)),
        )
        for name, module in block.named_modules()
    )


def tower_inputs(block: nn.Module, hidden: int) -> tuple[Tensor, dict[str, Any]]:
    """Made-up arguments for one block of a tower, since an image would need the processor."""
    asked = inspect.signature(type(block).forward).parameters
    turn = torch.ones(1, 1)  # it fits a head of any size
    known = {"cu_seqlens": torch.tensor([0, TOKENS]), "position_embeddings": (turn, turn)}
    needed = [key for key, x in asked.items() if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    rest = dict.fromkeys(needed[2:]) | {key: x for key, x in known.items() if key in asked}
    batch = () if "cu_seqlens" in asked else (1,)
    return torch.randn(*batch, TOKENS, hidden), rest
