"""The methods, keys and values that a release takes in a `quantization_config`."""

from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization import compressed_tensors
from qconvert.checkpoint.quantization.config import find_object
from qconvert.findings import Finding
from qconvert.servers.base import Release
from qconvert.servers.generated import part
from qconvert.servers.releases.doubts import doubt_in, with_doubt
from qconvert.servers.releases.libraries import pin

ALGORITHMS = "ModelOpt algorithms"  # a key of the part methods
# Keys of the part config_keys. The second is followed by a form of arguments.
ONLY_KEYS = "takes only"
REFUSES = "refuses "

REPAIR = "`qconvert repair` with this --server does so"


def check_quantization(release: Release, config: Mapping[str, Any]) -> Iterator[Finding]:
    yield from _check_method(release, find_object(config))
    for where, arguments in compressed_tensors.sides(config):
        yield from _check_arguments(release, where, arguments)


def refused_keys(release: Release) -> set[str]:
    """Of those that the newest compressed-tensors takes in a group's arguments."""
    taken = part(release.name, "config_keys").get(release, ONLY_KEYS)
    return compressed_tensors.ARGUMENT_KEYS - set(taken) if taken else set()


def _check_arguments(
    release: Release, where: str, arguments: Mapping[str, Any]
) -> Iterator[Finding]:
    """What every release refuses is an invalid config, and is reported as that."""
    table, library = part(release.name, "config_keys"), pin(release, "compressed-tensors")
    refuses = f"{release.title} comes with {library}, which refuses"
    for key in sorted(arguments.keys() & refused_keys(release)):
        message = f"{refuses} the key {where}.{key}: `Extra inputs are not permitted`"
        fix = f"remove {' and '.join(sorted(refused_keys(release)))}: {REPAIR}"
        found = rules.finding("config-too-new", f"{where}.{key}", message, fix)
        yield with_doubt(found, doubt_in("config_keys", release, refused_keys))
    form = compressed_tensors.form_of(arguments)

    def is_refused(other: Release) -> bool:
        return bool(table.get(other, REFUSES + form))

    if is_refused(release) and (later := table.first(lambda x: not is_refused(x), release)):
        fix = f"upgrade to {later.title} or later, or quantize with another --scheme"
        found = rules.finding("config-too-new", where, f"{refuses} {form} in {where}", fix)
        yield with_doubt(found, doubt_in("config_keys", release, is_refused))


def _check_method(release: Release, raw: Mapping[str, Any]) -> Iterator[Finding]:
    """A method that no later release has may come from a plugin, so that only warns."""
    if not (method := loosely(raw, "quant_method", str).lower()):
        return
    table = part(release.name, "methods")
    spellings = {method, method.replace("_", "-")}
    algorithm = loosely(loosely(raw, "quantization", dict) or raw, "quant_algo", str).upper()

    def has_method(other: Release) -> bool:
        return method.startswith("modelopt") or any(table.get(other, x) for x in spellings)

    def has_algorithm(other: Release) -> bool:
        return algorithm in table.get(other, ALGORITHMS, [algorithm])

    if not has_method(release):
        has, message = has_method, f"has no quant_method {method!r:.60}"
        message += ": `Unknown quantization method`"
    elif method.startswith("modelopt") and algorithm and not has_algorithm(release):
        has, message = has_algorithm, f"has no ModelOpt quant_algo {algorithm!r:.60}"
        message += ": `ModelOpt currently only supports`"
    else:
        return
    message, where = f"{release.title} {message}", "quantization_config"
    if later := table.first(has, release):
        found = rules.finding("server-fault", where, message, f"upgrade to {later.title} or later")
        yield with_doubt(found, doubt_in("methods", release, lambda x: not has(x)))
        return
    last = next((x for x in reversed(table.releases) if x < release and has(x)), None)
    fix = "install a plugin that adds it, " + (f"serve it with {last.title}, " if last else "")
    fix += "or quantize the original model with qconvert"
    yield rules.finding("server-fault", where, message, fix, severity="warning")
