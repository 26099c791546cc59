"""The devices and the workers that `--device` and `--ray` ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from qconvert.options import QuantizeOptions, VerifyOptions
from qconvert.progress import say
from qconvert.runtime.spread.ray_cluster import LOCAL, joined, require_ray

if TYPE_CHECKING:
    from qconvert.runtime.model import Machine

_WORKERS_ON_A_CPU = 2


@contextmanager
def cluster_for(options: QuantizeOptions | VerifyOptions) -> Iterator[bool]:
    """Whether the job is spread. If so, this process is in the cluster until the end."""
    if options.ray is None and options.device.strip().lower() != "all":
        yield False
        return
    import torch

    from qconvert.kernels.devices import parse_devices

    on_cpu = options.device.strip().lower() == "cpu"
    gpus = 0 if on_cpu else sum(x.type != "cpu" for x in parse_devices("all"))
    if options.ray is None and gpus < 2:
        yield False
        return
    require_ray("--device all" if options.ray is None else "--ray")
    cpus = gpus or _WORKERS_ON_A_CPU * torch.get_num_threads()
    with joined(LOCAL if options.ray is None else options.ray, cpus, gpus):
        yield True


@contextmanager
def machine_for(options: QuantizeOptions | VerifyOptions) -> Iterator["Machine"]:
    """With workers, this process holds the paused samples, and one device does for that."""
    from qconvert.kernels.devices import parse_devices
    from qconvert.runtime.model import Machine

    devices, trusted = tuple(parse_devices(options.device)), options.trust_remote_code
    with cluster_for(options) as is_spread:
        if not is_spread:
            yield Machine(devices, trust_remote_code=trusted)
            return
        from qconvert.runtime.spread.ray_workers import RayWorkers

        workers = RayWorkers(wants_gpus=options.device.strip().lower() != "cpu")
        say(f"Ray: {workers.count} workers")
        yield Machine(devices[:1], trust_remote_code=trusted, workers=workers)
