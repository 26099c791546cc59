"""The targets, and the names that people give them."""

import re
from dataclasses import dataclass
from typing import Literal

from qconvert.errors import QconvertError

KvSupport = Literal["yes", "no", "unconfirmed"]


@dataclass(frozen=True)
class Target:
    """`fp8_queries`: whether vLLM's default attention backend also casts queries to fp8."""

    name: str
    cards: tuple[str, ...]
    fp8_kv: KvSupport = "yes"
    fp8_queries: bool = False
    per_head_kv: bool = False
    has_bf16: bool = True


def _rtx(*models: int) -> tuple[str, ...]:
    return tuple(f"RTX {model}" for model in models)


# From vLLM 0.35: v1/attention/backends/ and platforms/.
_ALL = (
    Target("sm75", ("T4", *_rtx(2060, 2070, 2080)), fp8_kv="no", has_bf16=False),
    Target("sm80", ("A100", "A800", "A30")),
    Target(
        "sm86",
        (
            "A10",
            "A10G",
            "A40",
            "RTX A4000",
            "RTX A5000",
            "RTX A6000",
            *_rtx(3060, 3070, 3080, 3090),
        ),
    ),
    Target("sm89", ("L4", "L20", "L40", "L40S", "RTX 6000 Ada", *_rtx(4060, 4070, 4080, 4090))),
    Target("sm90", ("H100", "H200", "H800", "H20", "GH200"), fp8_queries=True, per_head_kv=True),
    Target("sm100", ("B200", "GB200", "B100"), fp8_queries=True, per_head_kv=True),
    Target("sm103", ("B300", "GB300"), fp8_queries=True, per_head_kv=True),
    Target("sm120", ("RTX PRO 6000", "RTX PRO 5000", *_rtx(5090, 5080, 5070, 5060))),
    Target("sm121", ("DGX Spark", "GB10")),
    Target("gfx90a", ("MI210", "MI250", "MI250X"), fp8_kv="unconfirmed"),
    Target("gfx942", ("MI300X", "MI300A", "MI325X", "MI300"), fp8_queries=True),
    Target("gfx950", ("MI350X", "MI355X"), fp8_queries=True),
    Target("cpu", (), fp8_kv="unconfirmed"),  # the cache needs AVX-512 or AMX
)
TARGETS = {target.name: target for target in _ALL}

# Words around a card's name that do not change its architecture.
_DECORATION = re.compile(
    r"\b(nvidia|amd|geforce|tesla|instinct|ti|super|pcie|sxm\d?|nvl|hbm\d\w?|\d+ ?gb"
    r"|blackwell|workstation|server|edition|generation|max.q)\b"
)


def _key(text: str) -> str:
    words = _DECORATION.sub(" ", re.sub(r"[_-]", " ", text.lower()))
    key = re.sub(r"\s|rtx", "", words)
    if capability := re.fullmatch(r"(?:sm|compute)(\d+)\.?(\d)[af]?|(\d+)\.(\d)[af]?", key):
        return "sm" + "".join(filter(None, capability.groups()))
    return key


_BY_KEY = {_key(name): target for target in _ALL for name in (target.name, *target.cards)}


def find_target(text: str) -> Target | None:
    """The target for an architecture or card as people type it: `SM_120`, `12.0`, `h100`."""
    return _BY_KEY.get(_key(text))


def parse_target(text: str) -> Target:
    if target := find_target(text):
        return target
    raise QconvertError(
        f"unknown target {text!r}",
        f"choose auto, {', '.join(TARGETS)}, or name a card, such as h100",
    )


def card_memory(text: str) -> int | None:
    """Bytes on a named card; None for a bare architecture."""
    return {"h100": 80 << 30, "pro6000": 96 << 30}.get(_key(text))


def parse_memory(text: str) -> int:
    """Bytes for `--gpu-memory`."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:g|gb|gib)?", text.strip().lower()):
        return int(float(match[1]) * 2**30)
    raise QconvertError(f"cannot read the GPU memory {text!r}", "write it like 96GB")
