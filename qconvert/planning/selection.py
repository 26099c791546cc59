"""Which linears the user's `--ignore` patterns leave in 16 bits."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from qconvert.checkpoint.quantization_config import InvalidConfig, matches
from qconvert.errors import QconvertError
from qconvert.layout.model import HEAD, Layout


def resolve_ignore(layout: Layout, patterns: Sequence[str]) -> dict[str, list[str]]:
    """The decoder's linears for each pattern. A server fuses q, k and v, so one takes all three."""
    modules = [*layout.linears, *layout.other_matrices, HEAD]
    resolved = {}
    for pattern in patterns:
        hits = [module for module in modules if _selects(pattern, module)]
        if not hits:
            raise QconvertError(
                f"--ignore {pattern!r} matches no module",
                f"give a name such as {list(layout.linears)[-1]}, a glob such as '*.down_proj', "
                "or 're:' and a regular expression",
            )
        fused = {layout.linears[hit].fused_name for hit in hits if hit in layout.linears}
        resolved[pattern] = [x.name for x in layout.linears.values() if x.fused_name in fused]
    return resolved


def _selects(pattern: str, module: str) -> bool:
    if not pattern.startswith("re:"):
        return fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*")
    try:
        return matches(pattern, module)
    except InvalidConfig as error:
        raise QconvertError(f"--ignore: {error}", "correct the pattern") from error
