"""Options that the verbs share, checked before any work starts."""

from qconvert.errors import QconvertError
from qconvert.targets.gpus import TARGETS, Target, parse_target

DEFAULT_SEQ_LEN = 512
CALIBRATION_SAMPLES = 48

_CHOICES = {
    "kv_cache": ("auto", "fp8", "none"),
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16"),
}


def choice(option: str, value: str) -> str:
    chosen = value.strip().lower()
    if chosen not in _CHOICES[option]:
        flag = f"--{option.replace('_', '-')}"
        raise QconvertError(f"{flag} cannot be {value!r}", f"choose {', '.join(_CHOICES[option])}")
    return chosen


def at_least(flag: str, value: float | None, least: int) -> None:
    if value is not None and not value >= least:  # NaN fails too
        raise QconvertError(f"{flag} cannot be {value}", f"give {least} or more")


def check_counts(tp: int | None, samples: int | None, seq_len: int | None) -> None:
    at_least("--tp", tp, 1)
    at_least("--samples", samples, 1)
    at_least("--seq-len", seq_len, 2)
    for flag, count in (("--samples", samples), ("--seq-len", seq_len)):
        if count is not None and count >= 1 << 31:
            raise QconvertError(f"{flag} cannot be {count}", "give less than 2^31")


def exclude(flag: str, others: dict[str, object]) -> None:
    """Refuse options that `flag` would silently make meaningless."""
    for other, value in others.items():
        if value is not None and value is not False:
            raise QconvertError(f"{other} cannot be used with {flag}", "drop one of them")


def resolve_target(text: str, device: str) -> Target:
    if text.strip().lower() != "auto":
        return parse_target(text)
    from qconvert.kernels.devices import device_name, device_target, parse_devices
    from qconvert.kernels.readiness import unusable_gpu

    first = parse_devices(device)[0]
    if first.type == "cpu" and device.strip().lower() == "auto" and (trouble := unusable_gpu()):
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
