"""The prefixes under which a release's loader finds the decoder's blocks, and a tower's."""

from collections.abc import Iterator

from qconvert import rules
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.models.layout import Layout, Stack
from qconvert.models.names import is_within
from qconvert.servers.base import Release
from qconvert.servers.loaders.table import table_of
from qconvert.servers.loaders.tensors import loader_of_layout
from qconvert.servers.vllm.architectures.names import is_same_but_for_wrappers
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.servers.vllm.architectures.table import table_release
from qconvert.servers.vllm.modules import architecture_of


def _unloaded(
    checkpoint: Checkpoint, layout: Layout, release: Release
) -> Iterator[tuple[Stack, str | None, bool]]:
    """Each stack that it does not find, where it looks, and whether transformers saves it so."""
    architecture = architecture_of(layout)
    if architecture.runner != "generate" or is_pooling(checkpoint):
        return
    row, is_vllm = architecture.row, release.name == table_release().name
    saved = row.get("saved_roots", ())
    for built, stack in layout.stacks.items():
        prefix, taken = stack.prefix, loader_of_layout(layout, release).roots(stack.prefix)
        is_refused = prefix in (*row.get("refused_roots", ()), *saved)  # by the newest vLLM
        if taken and prefix in taken:
            continue
        if is_refused and is_vllm:
            seen = (x.partition(".#")[0] for x in row["modules"] if ".#" in x)
            wanted = next((x for x in seen if is_same_but_for_wrappers(x, prefix)), None)
            yield stack, wanted, prefix in (built, *saved)
        elif taken:
            # Only a tower's inner wrapper can be added without renaming what lies beside it.
            wanted = next((x for x in taken if x.replace(".vision_model.", ".") == prefix), None)
            yield stack, wanted, not is_refused or prefix in (built, *saved)


def check_names(checkpoint: Checkpoint, layout: Layout, release: Release) -> Iterator[Finding]:
    """transformers finds tensors under more names than a server does."""
    name = architecture_of(layout).name
    for stack, wanted, is_saved_so in _unloaded(checkpoint, layout, release):
        message = f"{release.title} does not load {name}'s tensors from under {stack.prefix}"
        message += f", but from under {wanted}" if wanted else ""
        fix = "give its tensors the published names"
        if later := _first_to_find(stack.prefix, layout, release):
            fix = f"upgrade to {later.title} or later, or give its tensors the names that it loads"
        if is_saved_so:  # quantized or not
            code = "tower-unchecked" if stack.is_tower else "names-unpublished"
            yield rules.finding(code, stack.prefix, message, fix)
        else:
            yield rules.finding("server-cannot-load", stack.prefix, message, fix)


def _first_to_find(prefix: str, layout: Layout, after: Release) -> Release | None:
    def finds(release: Release) -> bool:
        return prefix in (loader_of_layout(layout, release).roots(prefix) or ())

    return table_of(after).first(finds, after)


def published_names(checkpoint: Checkpoint, layout: Layout, release: Release) -> dict[str, str]:
    """For tensors that transformers saves where it does not look: names that both take."""
    found: dict[str, str] = {}
    for stack, wanted, is_saved_so in _unloaded(checkpoint, layout, release):
        if not (wanted and is_saved_so):
            continue
        old, new = stack.prefix.split("."), wanted.split(".")
        while len(old) > 1 < len(new) and old[-1] == new[-1]:
            del old[-1], new[-1]
        if stack.is_tower and old[-1] == new[0]:  # it stays where it is, and gets a wrapper inside
            new = old[:-1] + new
        root, neutral = ".".join(old), layout.naming.neutral
        names = {
            x: ".".join(new) + x.removeprefix(root) for x in checkpoint.specs if is_within(x, root)
        }
        if all(neutral(k) == neutral(x) and x not in checkpoint.specs for k, x in names.items()):
            found |= names
    return found
