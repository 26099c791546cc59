"""Tells the roles of a block's matrices from its trace."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from qconvert.models import roles
from qconvert.models.blueprint import Attention, BlockKind, Experts
from qconvert.models.derive.experts import computes_as_assumed, is_stack, read_experts
from qconvert.models.derive.trace import Attended, BlockTrace
from qconvert.models.names import is_within, split_expert
from qconvert.models.roles import GATES, Role, Split, Width

NARROW = 128  # a matrix with a shorter side, and no part in attention or an MLP, only steers
_CHANNELS_PER_GATE = 8  # a gate gives a number for each head, where a projection gives a vector


def is_plain_linear(module: Any) -> bool:
    """Some subclasses only spell the product otherwise. Others choose experts, or have groups."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    if not isinstance(module, nn.Linear):
        return False
    small, tokens = nn.Linear(4, 6, device="cpu", dtype=torch.float32), torch.ones(1, 3, 4)
    for x in small.parameters():  # transformers may have turned initialization off
        x.data = torch.linspace(-1, 1, x.numel(), dtype=x.dtype, device="cpu").view_as(x)
    try:
        return torch.allclose(type(module).forward(small, tokens), small(tokens), atol=1e-5)
    except (AttributeError, TypeError, RuntimeError):  # it needs more than a linear layer has
        return False


def block_kind(block: nn.Module, trace: BlockTrace, settings: dict[str, Any]) -> BlockKind:
    modules = dict(block.named_modules(prefix=trace.name))
    stacks = {name: read_experts(x) for name, x in modules.items() if is_stack(x)}
    experts = {name: x for name, x in stacks.items() if computes_as_assumed(modules[name], x)}
    reader = _Reader(trace, modules, settings)
    is_listed = any(split_expert(x)[1] is not None for x in modules)
    found = reader.read(has_experts=bool(stacks) or is_listed)
    for name, form in experts.items():
        found |= _expert_roles(name, form, trace)

    def path(name: str) -> str:
        return split_expert(name.removeprefix(f"{trace.name}."))[0]

    known = set(map(path, found))
    linears = (name for name, x in modules.items() if isinstance(x, nn.Linear | Conv1D))
    unknown = [path(x) for x in linears if path(x) not in known]
    unknown += [
        path(f"{name}.{leaf}")
        for name, module in modules.items()
        for leaf, x in module._parameters.items()
        if x is not None and x.ndim == 3 and leaf != "weight" and name not in experts
        if name in stacks or f"{name}.{leaf}" in trace.uses
    ]
    # What text does not reach may read any norm.
    has_idle = unknown or not stacks.keys() <= trace.uses.keys()
    firsts: dict[Hashable, str] = {}
    by_path: dict[str, Role] = {}
    for name, role in found.items():
        use = trace.uses.get(name) or trace.uses.get(name.partition(".E.")[0])
        source = use.source if use and (name in trace.uses or role.split == "rows") else name
        is_norm = source in modules and source != name and source not in trace.leaky
        by_path[path(name)] = role._replace(
            sublayer=path(f"{role.sublayer}.").removesuffix("."),
            source=firsts.setdefault(source, path(name)),
            norm=path(str(source)) if is_norm and not has_idle else "",
            is_transposed=isinstance(modules.get(name), Conv1D),
        )
    attention = {path(name): x for name, x in reader.attention.items()}
    return BlockKind(by_path, attention, {path(x): form for x, form in experts.items()}, unknown)


def _expert_roles(name: str, form: Experts, trace: BlockTrace) -> dict[str, Role]:
    *ins, out = (f"{name}.E.{leaf}" for leaf in roles.GATED[not form.has_gate :])
    role = Role(roles.EXPERTS, "rows", "mlp", sublayer=f"{name}.E")
    return {**dict.fromkeys(ins, role), out: role._replace(split="columns")}


class _Reader:
    """Each step gives roles to some of the matrices that are `left`."""

    def __init__(
        self, trace: BlockTrace, modules: dict[str, Any], settings: dict[str, Any]
    ) -> None:
        self.trace, self.modules, self.settings = trace, modules, settings
        self.found: dict[str, Role] = {}
        self.attention: dict[str, Attention] = {}
        weights = ((x, getattr(modules.get(x), "weight", None)) for x in trace.uses)
        self.shapes = {
            name: tuple(weight.shape)[:: -1 if isinstance(modules[name], Conv1D) else 1]
            for name, weight in weights
            if weight is not None and weight.ndim == 2
        }
        self.attended = {x for seen in trace.attention.values() for x in seen.q | seen.k | seen.v}
        self.outputs = {
            name
            for name, (rows, _) in self.shapes.items()
            if (name in trace.written and rows == trace.hidden)
            or not trace.uses[name].origin.isdisjoint(trace.attention)
        }

    def read(self, has_experts: bool) -> dict[str, Role]:
        self._read_routers()
        for name, seen in self.trace.attention.items():
            self._read_attention(name, seen)
        for name in self._left(self.outputs):
            self._read_sublayer(name, roles.SHARED_EXPERTS if has_experts else roles.MLP)
        for name in self._left(self.shapes):
            self.found[name] = Role(GATES if self._is_narrow(name) else roles.PROJECTIONS, "none")
        return {
            name: self.found[name]
            for name in self.shapes
            if self.found[name].group == GATES or is_plain_linear(self.modules[name])
        }

    def _left(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return [x for x in self.shapes if x in wanted and x not in self.found]

    def _inputs(self, name: str, within: str) -> list[str]:
        """The matrices whose outputs it reads, other than through the residual stream."""
        origin = self.trace.uses[name].origin - self.outputs
        return [x for x in self.shapes if x in origin and is_within(x, within)]

    def _upstream(self, names: Iterable[str], within: str) -> list[str]:
        direct = [x for name in names for x in self._inputs(name, within)]
        return direct + self._upstream(direct, within) if direct else []

    def _is_narrow(self, name: str) -> bool:
        return min(self.shapes[name]) < min(NARROW, self.trace.hidden)

    def _read_routers(self) -> None:
        """Those that decide a choice, and those that feed nothing but these, or nothing at all."""
        trace = self.trace
        for name in reversed(self.shapes):
            readers = [x for x, use in trace.uses.items() if name in use.origin]
            is_idle = name not in trace.written and all(x in self.found for x in readers)
            is_main = name in self.attended or name in self.outputs
            if not is_main and (name in trace.choosing or is_idle):
                self.found[name] = Role(GATES, "none")

    def _read_attention(self, name: str, seen: Attended) -> None:
        sizes, origins = seen.sizes, {"queries": seen.q, "keys": seen.k | seen.v}
        values = [x for x in self.shapes if x in seen.v]
        below = [self._inputs(x, name) for x in values]
        if values and all(below):
            sizes = sizes._replace(latent=sum(self.shapes[x][0] for x in below[0]))
        if not sizes.is_observable:
            size = self.settings.get("head_dim") or self.trace.hidden // sizes.heads
            kv_heads = self.settings.get("num_key_value_heads") or sizes.heads
            sizes = sizes._replace(kv_heads=kv_heads, key_size=size, value_size=size)
        self.attention[name] = sizes

        def give(member: str, split: Split, width: Width = "other", parts: int = 1) -> None:
            is_plain = sizes.is_observable and not sizes.latent
            role = Role(roles.ATTENTION, split, width if is_plain else "other", parts, name)
            self.found[member] = role._replace(heads=sizes.heads, kv_heads=sizes.kv_heads)

        attended = [x for x in self._left(seen.q | seen.k | seen.v) if is_within(x, name)]
        for member in self._left(self._upstream(attended, name)):
            give(member, "none")
        for member in self._left(attended):
            rows = self.shapes[member][0]
            kinds = [kind for kind, origin in origins.items() if member in origin]
            if len(kinds) == 1:
                give(member, "rows", "queries" if kinds == ["queries"] else "keys")
            elif rows == (sizes.heads + 2 * sizes.kv_heads) * sizes.key_size:
                give(member, "rows", "queries+keys", 3)
            else:
                give(member, "rows")
        for output in self._left(x for x, use in self.trace.uses.items() if name in use.origin):
            give(output, "columns", "queries")
            self._read_inputs(output, name, self.found[output])

    def _read_inputs(self, output: str, within: str, role: Role) -> None:
        """The rest of attention or of a mixer: projections, and the gates among them."""
        direct = self._inputs(output, within)
        upstream = self._upstream(direct, within)
        for name in self._left([*direct, *upstream]):
            is_low_rank = name in upstream or self._inputs(name, within)
            per_head = self.shapes[name][0] * _CHANNELS_PER_GATE <= self.shapes[output][1]
            is_gate = self._is_narrow(name) if is_low_rank else per_head
            self.found[name] = role._replace(
                group=GATES if is_gate else role.group,
                split="none" if name in upstream else "rows",
                width="other",
            )

    def _read_sublayer(self, output: str, mlp_group: str) -> None:
        inputs = self._left(self._inputs(output, ""))
        if not inputs:
            return
        width = self.shapes[output][1]
        parts = [self.shapes[x][0] / width for x in inputs]
        if parts in ([1], [2], [1, 1]) and self.trace.mixed.isdisjoint(inputs):
            group = roles.EXPERTS if split_expert(output)[1] is not None else mlp_group
            role = Role(group, "columns", "mlp", sublayer=output.rpartition(".")[0])
            self.found[output] = role
            for name, count in zip(inputs, parts, strict=True):
                self.found[name] = role._replace(split="rows", parts=int(count))
        elif not self.trace.mixed.isdisjoint(inputs):
            owner = output.rpartition(".")[0]
            self.found[output] = Role(roles.LINEAR_ATTENTION, "columns", sublayer=owner)
            self._read_inputs(output, owner, self.found[output])
