"""Workers as Ray's tasks. Ray places each, and runs it again if its worker is lost."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import ray
import torch
from ray import cloudpickle

from qconvert.errors import QconvertError, first_line
from qconvert.kernels.devices import device_name, parse_devices
from qconvert.numerics import pinned_numerics
from qconvert.runtime.spread.workers import Start, Task
from qconvert.version import versions

if TYPE_CHECKING:
    from qconvert.runtime.model import Machine

_RETRIES = 3
_ALIKE = "give each node this release of qconvert and its libraries, and the model at the same path"

_states: dict[str, Any] = {}  # on a worker, that of the latest pass


@dataclass(frozen=True)
class _Setting:
    """Sums depend on the number of threads, so a worker takes as many as the user's process."""

    has_gpu: bool
    threads: int
    versions: dict[str, str]


class RayWorkers:
    """One for each GPU of the cluster that this process has joined, or else for its CPUs."""

    def __init__(self, wants_gpus: bool) -> None:
        nodes = [x["Resources"] for x in ray.nodes() if x["Alive"]]
        gpus = sum(int(x.get("GPU", 0)) for x in nodes) * wants_gpus
        cores = [int(x["CPU"]) for x in nodes if x.get("CPU", 0) >= 1]
        if not (gpus or cores):
            raise QconvertError("--ray: no node of the cluster has a CPU or a GPU", "start one")
        self._setting = _Setting(bool(gpus), torch.get_num_threads(), versions())
        each = 0 if gpus else min(self._setting.threads, max(cores))
        self.count = gpus or sum(x // each for x in cores)
        # Threads that spin while they wait would starve those of other workers.
        threads = {"OMP_NUM_THREADS": str(self._setting.threads), "OMP_WAIT_POLICY": "PASSIVE"}
        options: dict[str, Any] = {"num_cpus": each, "num_gpus": int(bool(gpus))}
        options |= {"max_calls": 0, "max_retries": _RETRIES}  # a process keeps its model
        options["runtime_env"] = {"env_vars": threads}
        self._work = ray.remote(**options)(_work)
        # Asked at once, so that the workers import their libraries while this process does.
        describe = ray.remote(**options)(_describe)
        self._described = [describe.remote(self._setting) for _ in range(self.count)]

    @cached_property
    def hardware(self) -> Sequence[str]:
        return sorted({_fetch(x) for x in self._described})

    @contextmanager
    def sharing(self, make: Callable[["Machine"], Any], machine: "Machine") -> Iterator[Start]:
        # In a list, or Ray would hand over its value with every task.
        recipe = uuid4().hex, [ray.put(_packed((make, replace(machine, workers=None))))]
        unread: list[Any] = []

        def results(stream: Any) -> Iterator[Any]:
            for result in stream:
                yield _unpacked(_fetch(result), machine.devices[0])
            unread.remove(stream)

        def start(task: Task, *arguments: Any) -> Iterator[Any]:
            unread.append(self._work.remote(self._setting, *recipe, _packed((task, arguments))))
            return results(unread[-1])

        try:
            yield start
        finally:
            for stream in unread:
                ray.cancel(stream)


def _fetch(result: Any) -> Any:
    try:
        return ray.get(result)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, OSError | ImportError | ray.exceptions.RayError):
            message = f"--ray: a worker cannot do its part: {first_line(error.cause)}"
            raise QconvertError(message, _ALIKE) from error
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise QconvertError(
            f"--ray: no worker could finish a block: {first_line(error)}",
            "see Ray's logs, and the nodes' free memory; the same command resumes the work",
        ) from error


def _packed(value: Any) -> bytes:
    """torch's own format keeps strides, on which the rounding of a product can depend."""
    torch.save(value, buffer := io.BytesIO(), cloudpickle)
    return buffer.getvalue()


def _unpacked(raw: bytes, device: torch.device) -> Any:
    def placed(storage: Any, place: str) -> Any:
        return storage if place == "cpu" else storage.to(device=device)

    return torch.load(io.BytesIO(raw), placed, weights_only=False)


def _own_device(setting: _Setting) -> torch.device:
    """On a worker. Ray shows it only the GPU that it has booked."""
    if (own := versions()) != setting.versions:
        other = next(x for x in own if own[x] != setting.versions.get(x))
        message = f"--ray: {os.uname().nodename} has {other} {own[other]}"
        raise QconvertError(f"{message}, not {setting.versions.get(other)}", _ALIKE)
    torch.set_num_threads(setting.threads)
    return parse_devices("cuda" if setting.has_gpu else "cpu")[0]


def _describe(setting: _Setting) -> str:
    import_module("qconvert.runtime.model")
    return device_name(_own_device(setting))


def _work(setting: _Setting, name: str, recipe: list[Any], given: bytes) -> Iterator[bytes]:
    device = _own_device(setting)
    with pinned_numerics(), torch.no_grad():
        # Taken out while in use: a task that fails or is cancelled may leave it in any condition.
        state = _states.pop(name, None)
        _states.clear()
        if state is None:
            make, machine = _unpacked(ray.get(recipe[0]), device)
            state = make(replace(machine, devices=(device,)))
        task, arguments = _unpacked(given, device)
        for result in task(state, *arguments):
            yield _packed(result)
        _states[name] = state
