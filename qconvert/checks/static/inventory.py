"""Which tensors are stored: against what the config promises, and against the reference's."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from os.path import commonprefix

from qconvert import rules, thresholds
from qconvert.checkpoint.header import natural_order
from qconvert.checkpoint.quantization import config
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents, is_plain
from qconvert.checks.static.unexpected_tensors import check_unplaced, has_decoder_root
from qconvert.findings import QUANTIZE_AGAIN, Finding, Severity
from qconvert.models.config_limits import MTP_COUNTS
from qconvert.models.lookup import any_naming
from qconvert.models.names import Naming, is_mtp, split_block_name
from qconvert.models.sections import text_section
from qconvert.reports.text import size

_CODES = re.compile(r"\.(weight_packed|qweight)$")
_STACKED_CODES = ("experts.gate_up_proj_packed", "experts.down_proj_packed")
# Scales of a quantized reference, buffers, and a head that may be tied.
_DISPENSABLE = re.compile(
    r"(scale(s|_inv|_ub|_2)?|_zero_point|_shape|g_idx|qzeros)$"
    r"|inv_freq$|position_ids$|attn\.(masked_)?bias$|lm_head\."
)
_LARGEST_SHOWN = 3


def check_inventory(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Goes by names alone, so it also serves formats that qconvert cannot run."""
    text = text_section(checkpoint.config)
    key = next((key for key in MTP_COUNTS if text.get(key) or checkpoint.config.get(key)), None)
    if key and checkpoint.specs and not _speculative(checkpoint):
        yield _lost_mtp(key, f"config.json sets {key}, but no such layer is stored")
    for name in checkpoint.specs:
        if name.endswith(_STACKED_CODES):
            message = f"no server reads {name}: each expert's codes need a name of their own"
            yield rules.finding("tensor-unexpected", name, message, QUANTIZE_AGAIN)


def _lost_mtp(where: str, what: str) -> Finding:
    message = f"{what}: plain decoding works, but speculation with MTP will not"
    return rules.finding("mtp-missing", where, message)


def _speculative(checkpoint: Checkpoint) -> set[str]:
    text = text_section(checkpoint.config)
    first, count = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
    after = range(0)
    if type(first) is int:  # some families store them after the last block
        after = range(first, first + (min(count, 16) if type(count) is int else 0))
    naming, numbers = any_naming(checkpoint), tuple(f".{at}." for at in after)

    def is_after(name: str) -> bool:
        place = any(x in name for x in numbers) and split_block_name(name)
        return bool(place and place.layer in after and not naming.multimodal_part(name))

    return {name for name in checkpoint.specs if is_mtp(name) or is_after(name)}


def check_share(contents: Contents) -> Iterator[Finding]:
    """Embeddings, heads, towers and MTP layers are left out: they usually stay in 16 bits."""
    if contents.kv_strategy and not contents.schemes:  # the config is there for the cache alone
        return
    layout, checkpoint = contents.layout, contents.checkpoint
    modules = [name for name, x in layout.linears.items() if not x.stack.is_tower]
    total, plain = 0, defaultdict[str, int](int)
    for module in (*modules, *layout.unknown_matrices()):
        total += (count := math.prod(layout.shape_of(module)))
        if module not in contents.schemes and is_plain(checkpoint, module):
            plain[re.sub(r"\.\d+(?=\.)", ".*", module)] += count
    share = sum(plain.values()) / max(total, 1)
    if share <= thresholds.UNQUANTIZED_NOTE or not config.find(checkpoint.config):
        return
    largest = sorted(plain, key=plain.__getitem__, reverse=True)[:_LARGEST_SHOWN]
    message = (
        f"only {1 - share:.0%} of the weights in the decoder's blocks are quantized; the most in "
        f"16 bits are in {', '.join(f'{name} ({size(2 * plain[name])})' for name in largest)}"
    )
    severity: Severity = "warning" if share > thresholds.UNQUANTIZED_WARNING else "note"
    yield rules.finding("little-quantized", largest[0], message, severity=severity)


def check_against(
    ours: Checkpoint, theirs: Checkpoint, contents: Contents | None, reported: Collection[str]
) -> Iterator[Finding]:
    """`reported` are the places of the findings so far."""
    if not ours.specs:
        return
    naming = any_naming(theirs)
    mine, original = _by_meaning(ours, naming), _by_meaning(theirs, naming)
    said = {_meaning(name, naming) for name in reported}
    lost = [x for x in original if x not in mine and x not in said and not _DISPENSABLE.search(x)]
    new = [mine[x] for x in mine if x not in original and not _DISPENSABLE.search(x)]
    speculative = _speculative(theirs)
    gone = [original[x] for x in lost if original[x] in speculative]
    if gone and said.isdisjoint(MTP_COUNTS):
        what = f"{len(gone)} of the reference's tensors under {_prefix(gone)} are absent"
        yield _lost_mtp(_prefix(gone), what)
    groups = defaultdict(list)
    for name in (original[x] for x in lost if original[x] not in speculative):
        place = split_block_name(name)
        owner = naming.multimodal_part(name) or (place.prefix if place else name.rpartition(".")[0])
        groups[owner].append(name)
    for names in groups.values():
        # Formats that are not understood may fuse or split what the reference stores.
        needed = (x for x in map(naming.place, names) if x and not naming.is_optional(x.name))
        is_needed = any(needed) and (contents or not split_block_name(names[0]))
        yield _lost(sorted(names, key=natural_order), new, "error" if is_needed else "warning")
    yield from _check_root(ours, theirs, naming)
    if contents:
        yield from check_unplaced((x for x in new if x.endswith(".weight")), contents)
        padded = naming.blueprint.along_widths
        pairs = {mine[x]: original[x] for x in mine if x in original and x not in padded}
        yield from _check_vectors(ours, theirs, pairs)


def _meaning(name: str, naming: Naming) -> str:
    """Experts count as one: tools stack and split them, and `completeness` counts them."""
    name = _CODES.sub(".weight", name)
    place = naming.place(name) or naming.place(f"{name.rpartition('.')[0]}.weight")
    owner, experts, _ = (place.targets[0] if place else naming.neutral(name)).partition(".experts.")
    return f"{owner}.experts" if experts else naming.neutral(name)


def _by_meaning(checkpoint: Checkpoint, naming: Naming) -> dict[str, str]:
    firsts = {name.partition(".experts.")[0]: name for name in reversed(checkpoint.specs)}
    return {_meaning(name, naming): name for name in firsts.values()}


def _prefix(names: list[str]) -> str:
    shared = commonprefix([name.split(".") for name in names])  # noqa: RUF071 (of whole parts)
    return ".".join(shared) or names[0]


def _lost(names: list[str], new: list[str], severity: Severity) -> Finding:
    where = _prefix(names)
    what = f"{len(names)} tensors under {where}, such as {names[0]}" if names[1:] else names[0]
    tail = ".".join(names[0].split(".")[-4:])
    renamed = next((name for name in new if _CODES.sub(".weight", name).endswith(tail)), None)
    message = f"the checkpoint lacks the reference's {what}"
    if renamed:
        message += f"; it has {renamed} instead, which no server looks for"
    fix = "give them the reference's names" if renamed else QUANTIZE_AGAIN
    return rules.finding("tensor-missing", where, message, fix, severity=severity, count=len(names))


def _check_root(ours: Checkpoint, theirs: Checkpoint, naming: Naming) -> Iterator[Finding]:
    """Such as model.language_model.language_model, which means the same but does not load."""
    if has_decoder_root(theirs.specs, naming) and not has_decoder_root(ours.specs, naming):
        found = next(
            (name for name in ours.specs if split_block_name(name)), next(iter(ours.specs))
        )
        message = f"the decoder's tensors have names such as {found}, which no server looks for"
        yield rules.finding("tensor-unexpected", found, message, "give them the reference's names")


def _check_vectors(
    ours: Checkpoint, theirs: Checkpoint, pairs: dict[str, str]
) -> Iterator[Finding]:
    """Norms and the like, whose sizes neither padding nor quantizing changes."""
    for name, original in pairs.items():
        found, expected = list(ours.specs[name].shape), list(theirs.specs[original].shape)
        is_free = ".mlp." in name or ".experts." in name or _DISPENSABLE.search(name)
        if len(expected) == 1 and found != expected and not is_free:
            message = f"{name} has the shape {found}, and {expected} in the reference"
            yield rules.finding("tensor-shape", name, message)
