"""The layers that vLLM loads only in another form than one `[out, in]` matrix for each module.

A Conv1D's weight stays `[in, out]`. Some classes want experts in stacks, and gpt-oss wants each
expert transposed, with the rows of gate and up in turns.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from qconvert.checkpoint.arrangement import Arrangement, Piece
from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.models.experts import as_stacked
from qconvert.models.layout import Layout
from qconvert.models.names import Naming
from qconvert.models.roles import GATED
from qconvert.servers.vllm.architectures.table import Architecture, Form
from qconvert.servers.vllm.modules import architecture_of

_OF_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(\w+)\.(\w+)")
_OF_STACK = re.compile(r"(.*\.experts)\.([a-z]\w*)(?:\.(\w+))?")
_UNUSUAL = ("split transposed", "stacked")


def written_arrangement(layout: Layout, names: Iterable[str]) -> Arrangement:
    """`names` are the tensors of a view, which is to be written."""
    architecture = architecture_of(layout)
    pieces = dict(_transposed(architecture, names))
    form_of = cache(lambda owner: unusual_form(architecture, layout.naming, owner))
    for name in names if _has_unusual_experts(architecture) else ():
        found = _OF_EXPERT.fullmatch(name)
        if found and found[3] in GATED and (form := form_of(found[1])):
            owner, number, leaf, suffix = found.groups()
            pieces[name] = _piece(
                layout.naming, form, owner, int(number), leaf, suffix, layout.experts
            )
    return Arrangement(pieces)


def found_arrangement(
    stored: Checkpoint, architecture: Architecture, naming: Naming
) -> Arrangement:
    """Stacks in 16 bits are not meant: models/experts.py splits those of every family."""
    pieces = dict(
        _transposed(architecture, (x for x, y in stored.specs.items() if len(y.shape) == 2))
    )
    form_of = cache(lambda owner: unusual_form(architecture, naming, owner))
    for name in stored.specs if _has_unusual_experts(architecture) else ():
        found = _OF_EXPERT.fullmatch(name) or _OF_STACK.fullmatch(name)
        if found and (form := form_of(found[1])):
            pieces |= _pieces_in(stored, naming, form, found)
    return Arrangement(pieces)


def unusual_form(architecture: Architecture, naming: Naming, owner: str) -> Form | None:
    """None also for stacks whose names transformers does not know, and so not their order."""
    seen = architecture.experts(owner)
    if not seen or not (form := seen.best) or form.form not in _UNUSUAL:
        return None
    is_known = form.form != "stacked" or as_stacked(
        naming, naming.place(f"{owner}.{form.names[1]}")
    )
    return form if is_known else None


def _has_unusual_experts(architecture: Architecture) -> bool:
    forms = (form for row in architecture.row.get("experts", ()) for form in row["forms"])
    return any(form["form"] in _UNUSUAL for form in forms)


def _transposed(architecture: Architecture, names: Iterable[str]) -> Iterator[tuple[str, Piece]]:
    if any("transposed" in row for row in architecture.row.get("modules", {}).values()):
        for name in names:
            module, _, suffix = name.rpartition(".")
            if suffix == "weight" and architecture.module(module).is_transposed:
                yield name, Piece(name, is_transposed=True)


def _piece(
    naming: Naming, form: Form, owner: str, number: int, leaf: str, suffix: str, count: int
) -> Piece:
    is_down = leaf == GATED[2]
    part, parts = (0, 1) if is_down else (GATED.index(leaf), 2)
    stored_leaf = form.names[1 + is_down]
    if form.form != "stacked":
        return Piece(f"{owner}.{number}.{stored_leaf}.{suffix}", True, part, parts, True)
    stack = f"{owner}.{stored_leaf}"
    stacked = as_stacked(naming, naming.place(stack))
    whole = stack + form.names[0] if suffix == "weight" else f"{stack}.{suffix}"
    return Piece(whole, False, part, parts, bool(stacked and stacked.is_interleaved), number, count)


def _pieces_in(
    stored: Checkpoint, naming: Naming, form: Form, found: re.Match[str]
) -> Mapping[str, Piece]:
    name, owner, spec = found[0], found[1], stored.specs[found[0]]
    stored_leaf, suffix = found.groups()[-2:]
    if stored_leaf not in form.names[1:] or not spec.size:
        return {}
    if form.form == "stacked":
        is_codes = suffix in (None, "weight") and spec.dtype not in FLOAT_DTYPES
        is_meant = found.re is _OF_STACK and len(spec.shape) == 3
        numbers = range(spec.shape[0] if is_meant and (is_codes or suffix == "weight_scale") else 0)
    else:  # other tools store a down_proj too, but as a linear layer's, beside a gate_proj
        is_meant = found.re is _OF_EXPERT and len(spec.shape) in (1, 2)
        gates = (f"{owner}.{found[2]}.{GATED[0]}.{x}" for x in ("weight", "weight_packed"))
        is_meant = is_meant and not any(x in stored.specs for x in gates)
        numbers = range(int(found[2]), int(found[2]) + 1) if is_meant else range(0)
    leaves, suffix = GATED[2:] if stored_leaf == form.names[2] else GATED[:2], suffix or "weight"
    pieces = {
        f"{owner}.{number}.{leaf}.{suffix}": _piece(
            naming, form, owner, number, leaf, suffix, len(numbers)
        )._replace(whole=name)
        for number in numbers
        for leaf in leaves
    }
    is_even = all(x.whole_spec(x.own_spec(spec)) == spec for x in pieces.values())
    return pieces if is_even else {}
