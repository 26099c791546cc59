"""Whether a model is the one that an adapter was trained on, where their shapes cannot tell.

Names prove little: a model is copied, renamed and mirrored. So the weights are compared.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePath

import numpy as np

from qconvert import rules, thresholds
from qconvert.adapters.changes import another_base
from qconvert.adapters.read import Adapter
from qconvert.checkpoint.floats import as_floats
from qconvert.checkpoint.header import natural_order
from qconvert.checkpoint.location import is_hub_id
from qconvert.checkpoint.output.redaction import public_source
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Source
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.schemes import DTYPE_BYTES, FLOAT_DTYPES
from qconvert.models.lookup import any_naming

_SAMPLE_VALUES = 4096
_LOCAL_TENSORS, _REMOTE_TENSORS = 64, 12
# QLoRA trains on a 4-bit copy, and its adapters are merged into the 16-bit model.
_QUANTIZED_COPY = re.compile(r"(-unsloth)?-bnb-[48]bit$")
_OVERRULE = "; to use it on this one all the same, set its base_model_name_or_path to null"


def check_base(
    adapter: Adapter, model: Checkpoint, only: Collection[str] | None = None
) -> Iterator[Finding]:
    """Refuses another base. `only` these tensors of `model` are the original's."""
    named, revision = adapter.settings.base_model_name_or_path, adapter.settings.revision
    if not named:
        return
    ours = public_source(Source(model.name, model.location.revision))
    is_same_repo = ours.revision and ours.model.lower() == named.lower()
    if is_same_repo and not model.merge and revision in ("", ours.revision):
        return
    base = open_named(f"{named}@{revision}" if revision and is_hub_id(named) else named)
    is_same = None if base is None else are_same(model, base, only)
    if is_same is False:
        why = f"it names {named:.200}, whose weights are not these"
        raise another_base(adapter, model.name, why, _OVERRULE)
    if is_same or (_short(named) == _short(ours.model) and not model.merge):
        return
    message = f"{adapter.name} names the base {named:.200}, whose weights could not be compared"
    yield rules.finding("adapter-base-unconfirmed", "base_model_name_or_path", message)


def open_named(name: str) -> Checkpoint | None:
    """A model that a file names, and that may be gone, private, or another machine's."""
    with suppress(QconvertError, OSError, ValueError, RuntimeError):
        if not is_hub_id(name) and not (name and Path(name).expanduser().exists()):
            name = str(public_source(Source(name, None)))  # a path in the Hub's cache tells the id
            if not is_hub_id(name):
                return None
        if not is_hub_id(name):
            return open_checkpoint(name)
        from qconvert.checkpoint.hub.download import is_readable

        return open_checkpoint(name) if is_readable(name) else None
    return None


def are_same(
    ours: Checkpoint, theirs: Checkpoint, only: Collection[str] | None = None
) -> bool | None:
    """But for a cast, by a sample of the tensors that neither has quantized. None if unknown."""
    is_one_folder = ours.location.root == theirs.location.root
    if is_one_folder and not (ours.merge or theirs.merge):
        return True
    mine, other = (any_naming(x).by_neutral(_floats_of(x)) for x in (ours, theirs))
    pairs = [(x, other[key]) for key, x in mine.items() if key in other]
    pairs = sorted(
        (x for x in pairs if only is None or x[0] in only), key=lambda x: natural_order(x[0])
    )
    if any(ours.specs[x].shape[1:] != theirs.specs[y].shape[1:] for x, y in pairs):
        return False
    is_remote = ours.bytes_to_download or theirs.bytes_to_download
    count = min(len(pairs), _REMOTE_TENSORS if is_remote else _LOCAL_TENSORS)
    taken = np.random.default_rng(0).permutation(len(pairs))[:count]  # a stride could miss a kind
    with suppress(QconvertError, OSError):
        for name, their_name in (pairs[at] for at in taken):
            size = min(ours.specs[name].size, theirs.specs[their_name].size, _SAMPLE_VALUES)
            first, second = _sample(ours, name, size), _sample(theirs, their_name, size)
            if (first == second).mean() < thresholds.SAME_BASE_VALUES:
                return False
        return True if pairs else None
    return None


def _floats_of(model: Checkpoint) -> Iterator[str]:
    """Not codes, which bitsandbytes may store as one column of floats."""
    for name, spec in model.specs.items():
        is_value = name.endswith((".weight", ".bias", "_proj")) and spec.shape[1:] != (1,)
        if is_value and spec.dtype in FLOAT_DTYPES and spec.size:
            yield name


def _sample(model: Checkpoint, name: str, count: int) -> np.ndarray:
    """The first values, rounded to bf16."""
    dtype, shard = model.specs[name].dtype, model.shard_of[name]
    size = count * DTYPE_BYTES[dtype]
    if name in model.derived or model.location.is_local(shard):
        raw = model.read(name, 0, size)
    else:
        from qconvert.checkpoint.hub.download import start_of_tensor

        raw = np.frombuffer(start_of_tensor(model.location, shard, name, size), np.uint8)
    bits = (as_floats(raw, dtype) + np.float32(0)).view(np.uint32)  # -0 becomes 0
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


def _short(name: str) -> str:
    return _QUANTIZED_COPY.sub("", PurePath(name.partition("@")[0]).name.lower())
