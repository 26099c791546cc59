"""Steps on the nodes of a Ray cluster, which share the output folder."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from filelock import FileLock, Timeout

from qconvert.batch.steps import Perform, Step, answer, report_in
from qconvert.checkpoint.output.destination import LOCK_FILE, partial_of
from qconvert.errors import QconvertError, first_line
from qconvert.progress import say
from qconvert.reports.report import Report
from qconvert.runtime.spread.ray_cluster import joined
from qconvert.targets.gpus import parse_target
from qconvert.version import __version__

_ATTEMPTS = 3
_POLL_SECONDS = 1
_NODE_SECONDS = 120
_LOCK_SECONDS = 300  # a lost node's worker, or its lease on a network file system, lingers
_CARD = "accelerator_type:"


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: int
    target: str | None


def choose_nodes(nodes: Sequence[Node], step: Step) -> tuple[list[Node], int]:
    """Where the step may run, and how many GPUs it takes there."""
    device = step.arguments.get("device", "auto").strip().lower()
    wanted = 0 if device == "cpu" else device.count(",") + 1
    wanted = max(node.gpus for node in nodes) if device == "all" else wanted
    with_gpus = [node for node in nodes if wanted and node.gpus >= wanted]
    members = step.target.split(",") if step.target else [None]
    native = [x for x in with_gpus if x.target in members and step.kind != "quantize"]
    return (native or with_gpus, wanted) if with_gpus else (list(nodes), 0)


def on_booked(step: Step, gpus: int) -> Step:
    """Ray numbers the booked GPUs from 0. Named, one that is unusable is an error, not the CPU.

    The step keeps to what it has booked: workers of its own would wait for that to be free.
    """
    booked = ",".join(f"cuda:{x}" for x in range(gpus))
    arguments = {key: x for key, x in step.arguments.items() if key != "ray"}
    return replace(step, arguments=arguments | ({"device": booked} if gpus else {}))


def _describe(marker: str, asks_torch: bool) -> dict[str, Any]:
    """On a node."""
    from qconvert.version import __version__ as version

    facts: dict[str, Any] = {"version": version, "sees_output": Path(marker).exists()}
    if asks_torch:
        for hidden in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):  # it has booked no GPU
            os.environ.pop(hidden, None)
        from qconvert.kernels.devices import architecture_name, parse_devices

        facts["target"] = architecture_name(parse_devices("auto")[0])
    return facts


def _answer(step: Step, is_retry: bool) -> dict[str, Any]:
    """On a node."""
    lock = partial_of(Path(step.folder)) / LOCK_FILE
    if is_retry and lock.exists():
        with suppress(Timeout), FileLock(lock, timeout=_LOCK_SECONDS):
            pass
    say(f"{step.job}: {step.kind} on node {ray.get_runtime_context().get_node_id()[:8]}")
    return answer(step)


def _named_target(resources: Mapping[str, float]) -> str | None:
    """Ray's names for data-centre cards tell their architecture. `RTX` does not."""
    for card in (x.removeprefix(_CARD) for x in resources if x.startswith(_CARD)):
        with suppress(QconvertError):
            return parse_target(card.removeprefix("AMD-Instinct-").removesuffix("-OAM")).name
    return None


def _alive() -> dict[str, dict[str, float]]:
    return {x["NodeID"]: x["Resources"] for x in ray.nodes() if x["Alive"]}


class _Lost(Exception):
    """The worker, or every node that could have run it."""


class _Cluster:
    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self._known: dict[str, Node] = {}
        self._asking = threading.Lock()
        self.is_closing = False

    def nodes(self) -> list[Node]:
        with self._asking:
            known = [self._known.get(x) or self._ask(x, has) for x, has in self._workers().items()]
            self._known |= {x.id: x for x in known if isinstance(x, Node)}  # others are asked again
        for why in (x for x in known if isinstance(x, str)):
            say(f"A Ray node is left out: {why}")
        if usable := [x for x in known if isinstance(x, Node)]:
            return usable
        raise QconvertError(
            f"no node of the Ray cluster can work: {known[0] if known else 'none has a CPU'}",
            f"each needs qconvert {__version__}, and the output folder on a shared file system",
        )

    def _workers(self) -> dict[str, dict[str, float]]:
        """The only one may be restarting."""
        deadline = time.monotonic() + _NODE_SECONDS
        while not (found := {x: has for x, has in sorted(_alive().items()) if has.get("CPU")}):
            if self.is_closing or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        return found

    def _ask(self, node: str, resources: Mapping[str, float]) -> Node | str:
        """Or why it is of no use."""
        gpus, target = int(resources.get("GPU", 0)), _named_target(resources)
        try:
            facts = self._call(
                [node], 0, 0, _describe, str(self._marker), bool(gpus and not target)
            )
        except (_Lost, QconvertError) as error:
            return f"qconvert does not start there: {error}"
        if facts["version"] != __version__:
            return f"it has qconvert {facts['version']}"
        if not facts["sees_output"]:
            return f"it does not see {self._marker.parent}"
        return Node(node, resources["CPU"], gpus, facts.get("target", target))

    def perform(self, step: Step) -> Report:
        for attempt in range(_ATTEMPTS):
            nodes, gpus = choose_nodes(self.nodes(), step)
            # A step uses all the cores that it is given: a whole node's, or its GPUs' share.
            share = min(x.cpus * gpus / x.gpus if gpus else x.cpus for x in nodes)
            cpus, placed = int(share) or share, on_booked(step, gpus)
            try:
                return report_in(
                    self._call([x.id for x in nodes], cpus, gpus, _answer, placed, attempt > 0)
                )
            except _Lost as error:
                cause = str(error)
                say(f"{step.job}: its worker was lost: {cause}")
        message = f"the job's worker was lost {_ATTEMPTS} times: {cause}"
        raise QconvertError(message, "see Ray's logs; the next run resumes the job")

    def _call(self, nodes: list[str], cpus: float, gpus: int, function: Any, *args: Any) -> Any:
        # Retried here and not by Ray, since the choice of nodes may have changed.
        task = ray.remote(max_calls=1, max_retries=0)(function)
        place = {"ray.io/node-id": f"in({','.join(nodes)})"}
        result = task.options(num_cpus=cpus, num_gpus=gpus, label_selector=place).remote(*args)
        while not ray.wait([result], timeout=_POLL_SECONDS)[0]:
            if self.is_closing or not _alive().keys() & nodes:  # Ray would wait for ever
                ray.cancel(result, force=True)
                if self.is_closing:
                    raise QconvertError("the run was stopped", "run it again")
                raise _Lost("its node has gone")
        try:
            return ray.get(result)
        except ray.exceptions.RayTaskError as error:
            raise _Lost(first_line(error.cause)) from error
        except ray.exceptions.RayError as error:
            raise _Lost(first_line(error)) from error


@contextmanager
def ray_cluster(address: str, shared: Path, pool: Executor) -> Iterator[Perform]:
    """What it yields is for `pool`'s threads to call. The nodes must see the folder `shared`."""
    with ExitStack() as stack:
        stack.enter_context(joined(address))
        marker = shared / f"ray-{uuid4().hex}"
        marker.touch()
        stack.callback(marker.unlink)
        cluster = _Cluster(marker)
        stack.callback(pool.shutdown, cancel_futures=True)  # before Ray goes
        stack.callback(setattr, cluster, "is_closing", True)
        say(f"Ray: {len(cluster.nodes())} nodes")
        yield cluster.perform
