"""`quant_method: mxfp4`, in which gpt-oss is published: MXFP4 experts, and all else in 16 bits.

A layer's experts lie in stacks: `gate_up_proj_blocks` `[experts, rows, groups, 16]`, `_scales` and
`_bias`, with the rows of gate and up in turns, and the same for `down_proj`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from qconvert.checkpoint.arrangement import Arrangement, Piece
from qconvert.checkpoint.floats import as_floats
from qconvert.checkpoint.quantization.base import Dialect, Suffixes
from qconvert.checkpoint.quantization.config import method_of
from qconvert.checkpoint.quantization.declared import Quantization, UnknownFormat
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats.mx import MX_GROUP
from qconvert.formats.nvfp4 import MAGNITUDES
from qconvert.formats.schemes import MXFP4A16, Scheme, TensorSpec

MODEL_TYPE = "gpt_oss"
BLOCK_BYTES = MX_GROUP // 2
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

# By the suffix of an expert's own tensor: the end of its stack's name, and that one's axes.
_ENDS = {"weight_packed": ("_blocks", 4), "weight_scale": ("_scales", 3), "bias": ("_bias", 2)}
_OF_STACK = re.compile(rf"(.*\.experts)\.({'|'.join(STACKS)})(_blocks|_scales|_bias)")
_OF_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(\w+)")
_IN_16_BITS = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens")


class GptOss(Dialect):
    name, title = "mxfp4", "gpt-oss"
    deals_whole_groups = True

    @property
    def scheme(self) -> Scheme:
        return self.own(MXFP4A16)

    def claims(self, raw: Mapping[str, Any]) -> bool:
        return method_of(raw) in (self.name, "gpt-oss-mxfp4")  # vLLM's own name for it

    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        """Only transformers reads `modules_to_not_convert`. Servers quantize just the experts."""
        return Quantization(self, ((r"re:.*\.experts(\.|$)", self.scheme),))

    def check_names(self, stored: Checkpoint) -> None:
        if stored.config.get("model_type") != MODEL_TYPE:
            raise UnknownFormat("its quant_method is mxfp4, which is read only for gpt-oss")

    def suffixes(self, scheme: Scheme) -> Suffixes:
        return Suffixes("weight_packed")

    def with_stacks_split(self, stored: Checkpoint) -> Checkpoint:
        pieces: dict[str, Piece] = {}
        for name, spec in stored.specs.items():
            if not (found := _OF_STACK.fullmatch(name)) or not spec.size:
                continue
            owner, stack, end = found.groups()
            suffix, axes = next((k, axes) for k, (own, axes) in _ENDS.items() if own == end)
            if len(spec.shape) == axes and spec.shape[1] % len(STACKS[stack]) == 0:
                pieces |= {
                    f"{owner}.{number}.{leaf}.{suffix}": _piece(owner, leaf, suffix)._replace(
                        item=number, items=spec.shape[0]
                    )
                    for number in range(spec.shape[0])
                    for leaf in STACKS[stack]
                }
        return Arrangement(pieces).view(stored)

    def with_stacks_decoded(self, stored: Checkpoint, dtype: str) -> Checkpoint:
        """Always in bf16, which holds every value exactly, and is what servers compute in."""
        view, added, removed = self.with_stacks_split(stored), {}, []
        for name in (x for x in view.derived if x.endswith(".weight_packed")):
            module, stack = name.rpartition(".")[0], view.derived[name].stacked_in
            (rows, width), scale = view.specs[name].shape, view.specs.get(f"{module}.weight_scale")
            fits = scale == TensorSpec("U8", (rows, width // BLOCK_BYTES))
            if not fits or view.specs[name].dtype != "U8" or width % BLOCK_BYTES:
                raise UnknownFormat(f"{stack} has no scales that fit it")
            spec = TensorSpec("BF16", (rows, 2 * width))
            added[f"{module}.weight"] = Derived(spec, partial(_decode, view, module), None, stack)
            removed += [name, f"{module}.weight_scale"]
        if left := next((x for x in view.specs if _OF_STACK.fullmatch(x)), None):
            raise UnknownFormat(f"{left} has the shape {list(view.specs[left].shape)}")
        return view.with_tensors(added, removed)


GPT_OSS = GptOss()


def build() -> dict[str, Any]:
    return {"modules_to_not_convert": [*_IN_16_BITS, "lm_head"], "quant_method": GPT_OSS.name}


def stacked(names: Iterable[str]) -> Arrangement:
    """Where the experts' tensors of a view go. A 16-bit `weight` is as in transformers."""
    parts = [x for x in map(_OF_EXPERT.fullmatch, names) if x]
    counts = Counter(x.group(1, 3, 4) for x in parts)
    return Arrangement(
        {
            x[0]: _piece(x[1], x[3], x[4])._replace(item=int(x[2]), items=counts[x.group(1, 3, 4)])
            for x in parts
        }
    )


def _piece(owner: str, leaf: str, suffix: str) -> Piece:
    stack, leaves = next(x for x in STACKS.items() if leaf in x[1])
    end = _ENDS[suffix][0] if suffix in _ENDS else ""
    place = leaves.index(leaf), len(leaves)
    run = BLOCK_BYTES if end == "_blocks" else 0
    return Piece(f"{owner}.{stack}{end}", not end, *place, is_interleaved=True, run=run)


def _decode(view: Checkpoint, module: str) -> np.ndarray:
    codes, scales = (view.read(f"{module}.{x}") for x in ("weight_packed", "weight_scale"))
    index = (scales.astype(np.uint16) << 8)[:, None] | codes.reshape(-1, BLOCK_BYTES)
    return _pairs().take(index).ravel().view(np.uint8)


@cache
def _pairs() -> np.ndarray:
    """By a scale's byte and a byte of codes: the two values in bf16."""
    values = np.array([*MAGNITUDES, *(-x for x in MAGNITUDES)], np.float32)
    pairs = np.stack([np.tile(values, 16), np.repeat(values, 16)], 1)
    with np.errstate(over="ignore"):
        scaled = as_floats(np.arange(256, dtype=np.uint8), "F8_E8M0")[:, None, None] * pairs
    return (scaled.view(np.uint32) >> 16).astype(np.uint16).view(np.uint32).ravel()
