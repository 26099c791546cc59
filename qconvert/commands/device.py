"""The devices and workers, as `--device`, `--ray`, `--target auto` and `--require-native` ask."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from qconvert.errors import QconvertError
from qconvert.options import QuantizeOptions, VerifyOptions
from qconvert.progress import say
from qconvert.runtime.spread.ray_cluster import LOCAL, joined, require_ray
from qconvert.targets.fleet import Member, fleet_of, is_auto, split_targets
from qconvert.targets.gpus import TARGETS, Target, parse_target

if TYPE_CHECKING:
    from qconvert.runtime.model import Machine

_WORKERS_ON_A_CPU = 2


def resolve_fleet(text: str, device: str) -> tuple[Member, ...]:
    """All that `--target` names: one GPU, or several."""
    names = split_targets(text)
    return fleet_of(resolve_target(x, device).name if is_auto(x) else x for x in names)


def resolve_target(text: str, device: str) -> Target:
    if text.strip().lower() != "auto":
        return parse_target(text)
    from qconvert.kernels.devices import device_name, device_target, parse_devices
    from qconvert.kernels.readiness import unusable_gpu

    first = parse_devices(device)[0]
    if (
        first.type == "cpu"
        and device.strip().lower() in ("auto", "all")
        and (trouble := unusable_gpu())
    ):
        hint = f"name the GPU that will serve it with --target, or {trouble.hint}"
        raise QconvertError(f"--target auto: {trouble.message}", hint)
    if target := device_target(first):
        return target
    raise QconvertError(
        f"{device_name(first)} is none of the known targets",
        f"pass --target with one of {', '.join(TARGETS)}",
    )


def check_machine(device: str, target: Target | None, require_native: bool) -> Target | None:
    """Check that `device` exists and will do. With no target given, its GPU is the target."""
    from qconvert.checks.self_test.kernel_choice import is_target_hardware
    from qconvert.kernels.devices import device_name, device_target, parse_devices

    devices = parse_devices(device)
    if target is None and devices[0].type != "cpu":
        target = device_target(devices[0])
    if require_native and not is_target_hardware(devices, target):
        raise QconvertError(
            f"--require-native: {device_name(devices[0])} can only emulate "
            f"{target.name if target else 'a GPU'}",
            "run on the target's GPU, or drop --require-native",
        )
    return target


def targets_to_run(
    device: str, targets: Sequence[Target | None], require_native: bool, ray: str | None = None
) -> list[Target | None]:
    """This machine's own comes first: its self-test must run before anything else uses the GPU."""
    if require_native and len(targets) > 1:
        raise QconvertError(
            "--require-native: no machine is every GPU of a fleet",
            "drop it, or verify on each GPU with its own --target",
        )
    is_required_here = require_native and ray is None  # a cluster's workers answer for themselves
    checked = [check_machine(device, target, is_required_here) for target in targets]
    own = check_machine(device, None, False)
    return sorted(checked, key=lambda target: target != own)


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

    devices, trusted = tuple(parse_devices(options.device)), options.trust_remote_code
    with cluster_for(options) as is_spread:
        workers = None
        if is_spread:
            from qconvert.runtime.spread.ray_workers import RayWorkers

            workers = RayWorkers(wants_gpus=options.device.strip().lower() != "cpu")
            say(f"Ray: {workers.count} workers")
        from qconvert.runtime.model import Machine  # only now, while the workers import it too

        yield Machine(
            devices[:1] if workers else devices, trust_remote_code=trusted, workers=workers
        )
