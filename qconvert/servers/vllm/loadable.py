"""Whether the loader of vLLM's class for a checkpoint takes its tensors."""

from collections.abc import Container, Iterator, Mapping

from qconvert import rules
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import SCHEMES, Scheme
from qconvert.models.layout import Layout, Linear, Stack, grouped
from qconvert.models.names import is_within
from qconvert.servers.vllm.architectures.names import is_same_but_for_wrappers, pattern_of
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.servers.vllm.architectures.table import table_release
from qconvert.servers.vllm.kv_cache import KINDS, scale_name, written_scale
from qconvert.servers.vllm.modules import architecture_of, loads
from qconvert.servers.vllm.stored_forms import unusual_form

_SERVER = table_release().title


def check_loader(
    layout: Layout, schemes: Mapping[str, Scheme], kv_cache: bool
) -> Iterator[Finding]:
    """For compressed-tensors. `kv_cache` says whether the config has a kv_cache_scheme."""
    architecture = architecture_of(layout)
    if schemes and (refusal := architecture.row.get("refusal")):
        message = f"{_SERVER} takes no compressed-tensors for {architecture.name}: `{refusal}`"
        yield _cannot_load("architectures", message, "serve the original model")
    if kv_cache and (refusal := architecture.row.get("kv_refusal")):
        message = f"{_SERVER} takes no kv_cache_scheme for {architecture.name}: `{refusal}`"
        yield _cannot_load("kv_cache_scheme", message, "quantize or repair with --kv-cache none")
    leaders = [x.name for group in layout.served_groups.values() for x in group]
    for module in (x for x in (*leaders, *layout.other_matrices) if x in schemes):
        if not loads(layout, module, schemes[module]):
            message = (
                f"{_SERVER} cannot load {module} in {schemes[module].name}, or loads it wrongly"
            )
            others = " or ".join(x for x, other in SCHEMES.items() if loads(layout, module, other))
            fix = f"quantize the original again: this layer takes {others or 'only 16 bits'}"
            yield _cannot_load(module, message, fix)


def _unloaded(checkpoint: Checkpoint, layout: Layout) -> Iterator[tuple[Stack, str | None, bool]]:
    """Each stack that vLLM does not find, where it looks, and whether transformers saves it so."""
    architecture = architecture_of(layout)
    if architecture.runner != "generate" or is_pooling(checkpoint):
        return
    row = architecture.row
    saved = row.get("saved_roots", ())
    for built, stack in layout.stacks.items():
        if stack.prefix in (*row.get("refused_roots", ()), *saved):
            seen = (x.partition(".#")[0] for x in row["modules"] if ".#" in x)
            wanted = next((x for x in seen if is_same_but_for_wrappers(x, stack.prefix)), None)
            yield stack, wanted, stack.prefix in (built, *saved)


def check_names(checkpoint: Checkpoint, layout: Layout) -> Iterator[Finding]:
    """transformers finds tensors under more names than vLLM does."""
    name = architecture_of(layout).name
    for stack, wanted, is_saved_so in _unloaded(checkpoint, layout):
        message = f"{_SERVER} does not load {name}'s tensors from under {stack.prefix}"
        message += f", but from under {wanted}" if wanted else ""
        fix = "give its tensors the published names"
        if is_saved_so:  # quantized or not
            code = "tower-unchecked" if stack.is_tower else "names-unpublished"
            yield rules.finding(code, stack.prefix, message, fix)
        else:
            yield _cannot_load(stack.prefix, message, fix)


def published_names(checkpoint: Checkpoint, layout: Layout) -> dict[str, str]:
    """For tensors that transformers saves where vLLM does not look: names that both take."""
    found: dict[str, str] = {}
    for stack, wanted, is_saved_so in _unloaded(checkpoint, layout):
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


def check_stored_experts(stored: Container[str], layout: Layout) -> Iterator[Finding]:
    """Of those that are stored one by one. `stored` are the names in the files."""
    firsts = [x for group in layout.served_groups.values() for x in group if x.expert == 0]
    for linear, *_ in grouped(firsts, lambda x: x.unit).values():
        names = (f"{linear.name}.{suffix}" for suffix in ("weight", "weight_packed"))
        if any(x in stored for x in names):
            yield from _check_split(layout, linear)


def _check_split(layout: Layout, linear: Linear) -> Iterator[Finding]:
    """Whether a layer's experts load if they are stored under the names of this one."""
    architecture, leaf = architecture_of(layout), linear.path.rpartition(".")[2]
    if not (seen := architecture.experts(linear.unit)) or not (best := seen.best):
        return
    split = [x for x in seen.forms if x.form == "split"]
    same = (x for x in split if is_same_but_for_wrappers(x.names[0], pattern_of(linear.unit)))
    own = [x for x in same if leaf in x.names]
    if not own or any(x.schemes for x in own):
        return
    taken = next((x for x in split if x.schemes), best)
    wanted = f"{taken.names[0].partition('#.')[2]}.0.{taken.names[1]}" if taken.names else ""
    wanted = f"a stack named {taken.names[1]}" if taken.form == "stacked" else wanted
    message = f"{_SERVER} does not load experts from {linear.name}"
    message += f", but from {wanted}" if wanted else ""
    if taken.form == "stacked" and not unusual_form(architecture, layout.naming, linear.unit):
        yield rules.finding("names-unpublished", linear.unit, message)
    else:
        yield _cannot_load(linear.unit, message, "quantize the original model again")


def check_stored_kv_scales(names: Container[str], layout: Layout) -> Iterator[Finding]:
    architecture = architecture_of(layout)
    for attention in layout.attention_modules:
        fates = architecture.kv_scales(attention) or {}
        for kind in (x for x in KINDS if scale_name(attention, x) in names):
            name, fate = scale_name(attention, kind), fates.get(f"{kind.replace('v', 'k')}_scale")
            wanted = written_scale(layout, attention, kind)
            fix = "run `qconvert repair` with --kv-cache " + ("fp8" if wanted else "none")
            if fate == "error":
                message = f"{_SERVER} has no place for {name}, and stops"
                yield _cannot_load(name, message + f"; it wants {wanted}" * bool(wanted), fix)
            elif fate == "skipped" and kind == "k":
                message = f"{_SERVER} passes over {name}, so an fp8 cache would use 1.0"
                yield rules.finding("kv-scale-unused", name, message, fix)


def _cannot_load(where: str, message: str, fix: str) -> Finding:
    return rules.finding("server-cannot-load", where, message, fix)
