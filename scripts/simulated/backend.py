"""The device `sim`, as torch's spare backend. Its tensors wrap tensors of the CPU.

The solver's fused kernel counts as one operation, and its plain form computes it.
"""

from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves

from scripts.simulated import rules
from scripts.simulated.counts import COUNTS, asking_line

KIND, NAME = "sim", "a simulated device, which is no GPU"
DEVICES, MEMORY = 2, 80 << 30

_Generator, _tensor = torch.Generator, torch.tensor
_generators: dict[int, torch.Generator] = {}  # those of the device, kept so that no id is reused


class Simulated(Tensor):
    values_on_cpu: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, values: Tensor, device: torch.device) -> "Simulated":
        place = values.shape, values.stride(), values.storage_offset()
        made = Tensor._make_wrapper_subclass(cls, *place, dtype=values.dtype, device=device)
        made.values_on_cpu = values
        COUNTS.hold(values)
        return made

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        return _call(operator, *given, **named or {})

    # torch does the rest below its dispatcher, where it would take the wrapper for real memory.

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.cpu(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.values_on_cpu!r} on {self.device}"

    def new_tensor(self, data: Any, **named: Any) -> Tensor:  # type: ignore[override]
        return _make_tensor(data, **{"dtype": self.dtype, "device": self.device} | named)

    def __getitem__(self, index: Any) -> Tensor:
        return super().__getitem__(_without_lists(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        value = value if isinstance(value, Tensor) else _tensor(value, dtype=self.dtype)
        super().__setitem__(_without_lists(index), value)


def _without_lists(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_without_lists, index))
    if not isinstance(index, list):
        return index
    return _tensor(index) if index else torch.zeros(0, dtype=torch.long)


def _each_tensor(change: Callable[[Tensor], Any], value: Any) -> Any:
    """torch's own `tree_map` would take most of a run's time."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_each_tensor(change, x) for x in value)
    return change(value) if isinstance(value, Tensor) else value


def _call(operator: Any, /, *given: Any, **named: Any) -> Any:
    name = operator.overloadpacket.__name__
    if name == "_has_compatible_shallow_copy_type":
        return False
    tensors: list[Tensor] = []

    def unwrap(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor.values_on_cpu if isinstance(tensor, Simulated) else tensor

    inner, inner_named = (
        _each_tensor(unwrap, given),
        {k: _each_tensor(unwrap, x) for k, x in named.items()},
    )
    own = {id(x.values_on_cpu): x for x in tensors if isinstance(x, Simulated)}
    rules.check_devices(name, given, tensors)
    rules.count(operator, name, given, tensors)
    if (generator := named.get("generator")) and generator._cdata not in _generators:
        raise RuntimeError(f"Expected a generator of the device, not the CPU's at {asking_line()}")
    device = torch.device(named.get("device") or next(iter(own.values())).device)
    if name == "copy_":
        rules.count_copy(given[1], given[0].device, not any(given[2:]))
    elif name == "_to_copy":
        rules.count_copy(given[0], device, not named.get("non_blocking"))
    if device.type == KIND:
        device = torch.device(KIND, device.index or 0)
        inner_named |= {"device": "cpu"} if named.get("device") else {}
    if name in ("mm", "bmm", "addmm", "baddbmm") and inner[0].itemsize == 2:
        result = _in_fp32(operator.overloadpacket, inner, inner_named)
    else:
        result = operator(*inner, **inner_named)
    if name == "copy_" or device.type != KIND:
        return given[0] if name == "copy_" else result

    def wrap(values: Tensor) -> Tensor:
        if not operator._schema.is_mutable or (changed := own.get(id(values))) is None:
            return Simulated(values, device)
        if changed.shape != values.shape:  # as by unsqueeze_
            with torch._C._DisableTorchDispatch():
                changed.as_strided_(values.shape, values.stride(), values.storage_offset())
        return changed

    return _each_tensor(wrap, result)


def _in_fp32(product: Any, given: Any, named: Any) -> Tensor:
    """As a GPU sums. Most CPUs are slow in 16 bits, and none takes a type for the result."""
    dtype = next((x for x in given if isinstance(x, torch.dtype)), given[0].dtype)
    return product(*(x.float() for x in given if isinstance(x, Tensor)), **named).to(dtype)


def _make_tensor(data: Any, *, device: Any = None, **named: Any) -> Tensor:
    if device is None or torch.device(device).type != KIND:
        return _tensor(data, device=device, **named)
    if isinstance(data, Tensor):
        return data.detach().to(device, named.get("dtype"), copy=True)
    return _tensor(_each_tensor(lambda x: x.tolist(), data), **named).to(device)


def _round_fused(tiles: Any, start: int, element: Any) -> None:
    from qconvert.formats.number_types import round_to
    from qconvert.kernels.solver_step import Tiles, round_plainly

    given = list(vars(tiles).values())
    rules.check_devices("round_fused", (), [x for x in tree_leaves(given) if x is not None])
    COUNTS.add("operations")
    on_cpu = Tiles(*_each_tensor(attrgetter("values_on_cpu"), given))
    round_plainly(on_cpu, start, partial(round_to, kind=element))


def _backward_on_this_thread(*given: Any, **named: Any) -> Any:
    """Autograd has a thread for only the first device of a backend in Python."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.graph._engine_run_backward(*given, **named)


class _GeneratorType(type):
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        made = _Generator()
        if torch.device(device).type == KIND:
            _generators[made._cdata] = made  # type: ignore[attr-defined]
        return made

    def __instancecheck__(cls, other: object) -> bool:
        return isinstance(other, _Generator)


class _Module(backend_registration._DummyBackendModule):
    def device_count(self) -> int:
        return DEVICES

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]


@cache
def install() -> torch.library.Library:
    """From now on, and for good, this process's `--device` takes `sim:0` and `sim:1`."""
    from qconvert.kernels import devices, solver_step

    backend_registration._setup_privateuseone_for_python_backend(KIND, _Module())
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
    # These take no tensor of the device, so no wrapper would see them.
    for name in ("empty", "empty_strided", "zeros", "ones", "full", "scalar_tensor", "eye"):
        packet = getattr(aten, name)
        operator = packet.memory_format if name == "empty" else packet.default
        library.impl(operator, partial(_call, operator), "PrivateUse1")
    others = aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default
    for operator in (*others, aten.randint.generator, aten.randint.low_generator):
        library.impl(operator, partial(_call, operator), "PrivateUse1")
    copy = partial(_call, aten.copy_.default)
    library.impl("_copy_from", lambda source, to, *rest: copy(to, source, *rest), "PrivateUse1")

    parse = devices._parse_device
    replaced = [
        (torch, "tensor", _make_tensor),
        (torch.autograd, "_engine_run_backward", _backward_on_this_thread),
        (torch, "Generator", _GeneratorType("Generator", (), {})),
        (torch.cuda, "get_device_name", lambda _: NAME),
        (torch.cuda, "mem_get_info", lambda _: (MEMORY - COUNTS.held_bytes, MEMORY)),
        (solver_step, "round_fused", _round_fused),
        (devices, "ask_nvidia_smi", lambda _: ""),
        (devices, "_parse_device", lambda x: torch.device(x) if x.startswith(KIND) else parse(x)),
    ]
    for owner, name, value in replaced:
        setattr(owner, name, value)
    return library
