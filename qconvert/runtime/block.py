"""One block of a decoder or a tower, whose weights are in memory only while they are needed."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qconvert.runtime.experts import ExpertList, Experts
from qconvert.runtime.linear import linears_in, unload_linears
from qconvert.runtime.scheduler import Call, pause, schedule

_running: ContextVar[int] = ContextVar("running", default=0)


@dataclass(eq=False, repr=False)
class Block:
    """`name` is the one on disk. `read_state` gives its small tensors; its linears load alone.

    `parts` are its attention and its MLP, and `gates` its routers and gates, by name on disk.
    """

    name: str
    module: nn.Module
    device: torch.device
    nbytes: int
    read_state: Callable[[], dict[str, Tensor]]
    in_tower: bool
    parts: dict[str, nn.Module]
    gates: dict[str, nn.Module]

    def __post_init__(self) -> None:
        self.experts = [x for x in self.module.modules() if isinstance(x, Experts | ExpertList)]
        self._forward = self.module.forward
        self.is_loaded = False
        for linear in linears_in(self.module):
            linear.device = self.device

    def pause_at(self, index: int) -> None:
        """From now on a model that calls it waits, with each argument under its name."""
        first, *others = inspect.signature(self._forward).parameters

        def forward(*args: Any, **kwargs: Any) -> Any:
            kwargs |= zip((first, *others), args, strict=False)
            return pause(index, kwargs.pop(first), **kwargs)

        self.module.forward = forward

    def run(self, calls: Sequence[Call], together: bool = False) -> list[Any]:
        """The block's output for each call. It has a gradient if the call's input asks for one.

        Calls that run `together`, as they do where there are experts, can pause for each other.
        """
        if not self.is_loaded:
            self.module.load_state_dict(self.read_state(), strict=False, assign=True)
            self.module.to(self.device)  # raises if any parameter was left without data
            self.is_loaded = True
        outputs = self._run_all(calls, together or bool(self.experts and len(calls) > 1))
        for experts in self.experts:
            if isinstance(experts, ExpertList):
                experts.visit()
        return outputs

    def _run_all(self, calls: Sequence[Call], together: bool) -> list[Any]:
        if not together:
            return [self._run_one(*numbered) for numbered in enumerate(calls)]
        with schedule(
            [partial(self._run_one, *numbered) for numbered in enumerate(calls)]
        ) as passes:
            for waiting in passes:
                for module in dict.fromkeys(call.args[0] for call in waiting):
                    own = [call for call in waiting if call.args[0] is module]
                    with torch.set_grad_enabled(own[0].hidden.requires_grad):
                        outputs = module.run_together(own)
                    for call, output in zip(own, outputs, strict=True):
                        call.output = output
        return passes.finish()

    def _run_one(self, place: int, call: Call) -> Any:
        _running.set(place)
        with torch.set_grad_enabled(call.hidden.requires_grad):
            first, args, kwargs = _moved((call.hidden, call.args, call.kwargs), self.device)
            return _moved(self._forward(first, *args, **kwargs), call.hidden.device)

    def keep_experts_loaded(self) -> None:
        """Until the block is unloaded."""
        for experts in self.experts:
            experts.stay_loaded = True

    def unload(self) -> None:
        for experts in self.experts:
            experts.stay_loaded = False
        unload_linears(self.module)
        # A streamed table of embeddings has a parameter without values, which no file restores.
        empty = {name: x.to("meta") for name, x in self.module.named_parameters() if x.numel()}
        self.module.load_state_dict(empty, strict=False, assign=True)
        self.is_loaded = False


def running_place() -> int:
    """For a hook inside a block: the place, among the calls of `run`, of the one at hand."""
    return _running.get()


def hidden_of(output: Any) -> Tensor:
    """Some families' blocks return a tuple that starts with the hidden states."""
    return output if isinstance(output, Tensor) else output[0]


def _moved(values: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), values)
