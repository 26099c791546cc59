"""Whether the loader of vLLM's class for a checkpoint takes its tensors."""

from collections.abc import Container, Iterator, Mapping

from qconvert import rules
from qconvert.findings import Finding
from qconvert.formats.schemes import SUGGESTED, Scheme
from qconvert.models.layout import Layout, Linear, grouped
from qconvert.servers.vllm.architectures.names import is_same_but_for_wrappers, pattern_of
from qconvert.servers.vllm.architectures.table import table_release
from qconvert.servers.vllm.modules import architecture_of, loads, tried_as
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
            yield _refused(layout, module, schemes[module])


def _refused(layout: Layout, module: str, scheme: Scheme) -> Finding:
    others = " or ".join(x.name for x in SUGGESTED if loads(layout, module, x))
    fix = f"quantize the original again: this layer takes {others or 'only 16 bits'}"
    if scheme.format.is_packed_in_words:
        message = (
            f"{_SERVER} may not load {module} in {scheme.name} (unconfirmed: it does not in "
            f"{tried_as(scheme)}, which is packed too)"
        )
        fix = f"try it with `qconvert verify --serve`, or {fix}"
        return rules.finding("server-fault", module, message, fix, severity="warning")
    message = f"{_SERVER} cannot load {module} in {scheme.name}, or loads it wrongly"
    return _cannot_load(module, message, fix)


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


def _cannot_load(where: str, message: str, fix: str) -> Finding:
    return rules.finding("server-cannot-load", where, message, fix)
