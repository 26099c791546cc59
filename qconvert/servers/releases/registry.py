"""Whether a release has a class for a model, and a transformers that can read its config.

For an architecture that its registry lacks, either server tries transformers' own code. That is
sure to fail only if it fails in every version of transformers that the release allows.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from qconvert import rules
from qconvert.findings import Finding
from qconvert.models.layout import Layout
from qconvert.models.sections import architectures_in
from qconvert.servers.base import Release
from qconvert.servers.generated import part
from qconvert.servers.interface import server_of
from qconvert.servers.releases.doubts import doubt_in, with_doubt
from qconvert.servers.releases.libraries import pin

# Keys of the part, beside those of the architectures.
SUFFIXES = "class suffixes"
REFUSES_FLOAT16 = "refuses float16"

_WHERE = "architectures"
_FALLBACK = "it falls back on transformers' code"


def row_of(release: Release, name: str) -> Mapping[str, Any]:
    """docs/extending.md describes its keys."""
    row = part(release.name, "registry").get(release, name)
    return row if isinstance(row, dict) and name != SUFFIXES else {}


def suffixes(release: Release) -> Mapping[str, str]:
    """The runner for each ending of a class's name, in the order in which they are tried."""
    found: Mapping[str, str] = part(release.name, "registry").get(release, SUFFIXES, {})
    return found


def listed_name(release: Release, names: Sequence[str]) -> tuple[str, str] | None:
    """The one of a config's `architectures` that is served, and the registry's name for it.

    They differ where vLLM makes a pooling model of another class.
    """
    if name := next((x for x in names if "class" in row_of(release, x)), None):
        return name, name
    bases = ((x, base) for x in names for base in _bases(release, x, "pooling"))
    return next(bases, None)


def runs_transformers(release: Release, names: Sequence[str]) -> bool:
    """Whether it serves the model through transformers' code, by its registry or for lack of it."""
    listed = listed_name(release, names)
    return not listed or bool(row_of(release, listed[1]).get("is_backend"))


def _bases(release: Release, name: str, runner: str) -> Iterator[str]:
    """The listed classes whose names differ only in their ending, if this one's means `runner`."""
    ends = suffixes(release)
    if (end := next((x for x in ends if name.endswith(x)), None)) and ends[end] == runner:
        others = (name.replace(end, other) for other in ends)
        yield from (x for x in others if "class" in row_of(release, x))


def check_registry(
    release: Release, config: Mapping[str, Any], layout: Layout | None
) -> Iterator[Finding]:
    """A format that qconvert cannot run has no layout."""
    if layout and layout.blueprint.draft:
        yield from _check_draft(release, layout.blueprint.architecture)
        return
    names = layout.architectures if layout else architectures_in(config)
    if _is_refused(release, config, names):
        yield _refusal(release, config, names)
        return
    if not listed_name(release, names):
        yield _unlisted(release, config, names)
    if needs := _type_row(release, config).get("needs"):
        message = (
            f"{release.title} reads the config of {config['model_type']} models only with "
            f"transformers {needs} or later, and it allows older ones"
        )
        fix = f"install 'transformers>={needs}' beside the server, if it has an older one"
        yield rules.finding("library-needed", "model_type", message, fix)


def _check_draft(release: Release, name: str) -> Iterator[Finding]:
    def takes_it(other: Release) -> bool:
        return bool(row_of(other, name).get("is_quantized_draft"))

    if not takes_it(release):
        later = part(release.name, "registry").first(takes_it, after=release)
        message = f"{release} is not known to serve {name} quantized"
        message += f"; {later} does" if later else ""
        fix = None if later else "serve the original draft"
        yield rules.finding("draft-unconfirmed", _WHERE, message, fix)


def _type_row(release: Release, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty for a model with code of its own, which takes the place of transformers'."""
    row = part(release.name, "model_types").get(release, str(config.get("model_type")))
    return row if isinstance(row, dict) and not config.get("auto_map") else {}


def _is_refused(release: Release, config: Mapping[str, Any], names: Sequence[str]) -> bool:
    row = _type_row(release, config)
    if row.get("is_lacking"):
        return True
    if not row.get("has_no_fallback") or listed_name(release, names) or not any(names):
        return False
    # The server may put another class in its place, or a plugin may bring one.
    has_towers = any(x.endswith("_config") and x != "quantization_config" for x in config)
    others = (row_of(release, base) for x in names for base in _bases(release, x, "generate"))
    if any(has_towers or not other.get("is_multimodal") for other in others):
        return False
    return not any(row_of(release, x).keys() & {"is_named", "plugin"} for x in names)


def _serves(config: Mapping[str, Any], names: Sequence[str], release: Release) -> bool:
    return bool(listed_name(release, names)) and not _is_refused(release, config, names)


def _other_release(release: Release, config: Mapping[str, Any], names: Sequence[str]) -> str | None:
    table, serves = part(release.name, "registry"), partial(_serves, config, names)
    if later := table.first(serves, after=release):
        return f"upgrade to {later.title} or later, and name that with --server"
    last = next((x for x in reversed(table.releases) if x < release and serves(x)), None)
    return f"serve it with {last.title}, and name that with --server" if last else None


def _refusal(release: Release, config: Mapping[str, Any], names: Sequence[str]) -> Finding:
    row, library = _type_row(release, config), pin(release, "transformers")
    fix = _other_release(release, config, names) or "serve it with another server"
    if listed_name(release, names):
        message = f"{release.title} comes with {library}, which lacks {config['model_type']} models"
        fix = f"install 'transformers>={row['needs']}' over it, or {fix}"
    else:
        message = f"{release.title} has no class for {config['model_type']} models ({names[0]})"
        message += f", and cannot fall back on the code of its {library}"
    if row.get("is_lacking"):
        message += ": `Transformers does not recognize this architecture`"
    table = part(release.name, "registry")
    doubt = doubt_in("registry", release, partial(_is_refused, config=config, names=names))
    if release > table.releases[-1]:  # each release adds families
        doubt = table.doubt(release)
    code = "architecture-unlisted" if doubt else "server-fault"
    return with_doubt(rules.finding(code, _WHERE, message, fix), doubt)


def _unlisted(release: Release, config: Mapping[str, Any], names: Sequence[str]) -> Finding:
    name = names[0]
    row, fix = row_of(release, name), _other_release(release, config, names)
    why = f"{release.title} does not list {name}" if name else "config.json names no architecture"
    if server_of(release).was_seen_to_load(names):
        message = f"{why}, so {_FALLBACK}, which may be slower"
        return rules.finding("architecture-fallback", _WHERE, message)
    if last := row.get("removed"):
        why = f"{release.product} dropped {name} after {last}"
    elif plugin := row.get("plugin"):
        why = f"{release.title} leaves {name} to a plugin"
        fix = f"install {plugin}, and test it there"
    elif (read := part(release.name, "registry").nearest(release)) != release and name:
        why = f"{release.title} was not read, and {read.version} does not list {name}"
    message = f"{why}; at best {_FALLBACK}, and nothing confirms that it then loads"
    return rules.finding("architecture-unlisted", _WHERE, message, fix)
