"""One decoder block, whose weights are in memory only while they are needed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qconvert.runtime.linear import StreamedLinear
from qconvert.runtime.walk import Call


class Block:
    """`read_state` gives its small tensors, such as norms. Its linears load themselves."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        device: torch.device,
        nbytes: int,
        read_state: Callable[[], dict[str, Tensor]],
    ) -> None:
        self.name = name
        self.device = device
        self.nbytes = nbytes
        self._module = module
        self._forward = module.forward
        self._read_state = read_state
        self._is_loaded = False

    def run(self, call: Call, hidden: Tensor | None = None) -> Any:
        """The block's output for `call`, or for other `hidden` states in the same place."""
        if not self._is_loaded:
            self._module.load_state_dict(self._read_state(), strict=False, assign=True)
            self._module.to(self.device)  # raises if any parameter was left without data
            self._is_loaded = True
        inputs = (call.hidden if hidden is None else hidden, call.args, call.kwargs)
        first, args, kwargs = _moved(inputs, self.device)
        return _moved(self._forward(first, *args, **kwargs), call.hidden.device)

    def unload(self) -> None:
        for module in self._module.modules():
            if isinstance(module, StreamedLinear):
                module.unload()
        empty = {name: tensor.to("meta") for name, tensor in self._module.named_parameters()}
        self._module.load_state_dict(empty, strict=False, assign=True)
        self._is_loaded = False


def hidden_of(output: Any) -> Tensor:
    """Some families' blocks return a tuple that starts with the hidden states."""
    return output if isinstance(output, Tensor) else output[0]


def _moved(values: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), values)
