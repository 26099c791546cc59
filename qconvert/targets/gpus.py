"""The targets, their cards, and the names that people give them."""

import re
from dataclasses import dataclass
from typing import Literal

from qconvert.errors import QconvertError
from qconvert.servers.versions import Evidence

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


# Groups for the tables of kernels and faults.
BLACKWELL = "sm100 sm103 sm120 sm121"
ROCM = "gfx90a gfx942 gfx950"

# GiB on one device of each card, in its largest size. An MI250 shows as two devices.
_CARDS: dict[str, dict[str, int]] = {
    "sm75": {"T4": 16, "RTX 2060": 12, "RTX 2070": 8, "RTX 2080": 8},
    "sm80": {"A100": 80, "A800": 80, "A30": 24},
    "sm86": {
        **{"A10": 24, "A10G": 24, "A40": 48, "RTX A4000": 16, "RTX A5000": 24, "RTX A6000": 48},
        **{"RTX 3060": 12, "RTX 3070": 8, "RTX 3080": 12, "RTX 3090": 24},
    },
    "sm89": {
        **{"L4": 24, "L20": 48, "L40": 48, "L40S": 48, "RTX 6000 Ada": 48},
        **{"RTX 4060": 8, "RTX 4070": 12, "RTX 4080": 16, "RTX 4090": 24},
    },
    "sm90": {"H100": 80, "H200": 141, "H800": 80, "H20": 141, "GH200": 144},
    "sm100": {"B200": 180, "GB200": 186, "B100": 192},
    "sm103": {"B300": 288, "GB300": 288},
    "sm120": {
        **{"RTX PRO 6000": 96, "RTX PRO 5000": 72},
        **{"RTX 5090": 32, "RTX 5080": 16, "RTX 5070": 12, "RTX 5060": 8},
    },
    "sm121": {"DGX Spark": 128, "GB10": 128},
    "gfx90a": {"MI210": 64, "MI250": 64, "MI250X": 64},
    "gfx942": {"MI300X": 192, "MI300A": 128, "MI325X": 256, "MI300": 192},
    "gfx950": {"MI350X": 288, "MI355X": 288},
    "cpu": {},
}
# Editions whose memory differs from the plain card's.
_EDITIONS = {
    **{"H100 NVL": 94, "H800 NVL": 94, "RTX 2060 Super": 8, "RTX 2080 Ti": 11, "RTX 3060 Ti": 8},
    **{"RTX 4060 Ti": 16, "RTX 4070 Ti Super": 16, "RTX 5060 Ti": 16, "RTX 5070 Ti": 16},
}
# GiB that CUDA really has, where public logs show it. ECC and the driver take the rest.
_USABLE = {
    **dict.fromkeys(("L4", "A10", "A10G"), 22.0),
    **dict.fromkeys(("L20", "L40", "L40S", "A40"), 44.4),
    **{"T4": 15.0, "A100": 79.2, "H100": 79.2},
    **{"RTX 3090": 23.7, "RTX 4090": 23.5, "RTX 5090": 31.4, "RTX PRO 6000": 95.0, "B300": 267.7},
}

# Where the facts about the KV cache come from. Those of older releases are faults.
KV_RULE = Evidence("v1/attention/backends/, platforms/")


def _target(name: str, fp8_kv: KvSupport = "yes", **features: bool) -> Target:
    return Target(name, tuple(_CARDS[name]), fp8_kv, **features)


_ALL = (
    _target("sm75", "no", has_bf16=False),
    _target("sm80"),
    _target("sm86"),
    _target("sm89"),
    _target("sm90", fp8_queries=True, per_head_kv=True),
    _target("sm100", fp8_queries=True, per_head_kv=True),
    _target("sm103", fp8_queries=True, per_head_kv=True),
    _target("sm120"),
    _target("sm121"),
    _target("gfx90a", "unconfirmed"),
    _target("gfx942", fp8_queries=True),
    _target("gfx950", fp8_queries=True),
    _target("cpu", "unconfirmed"),  # the cache needs AVX-512 or AMX
)
TARGETS = {target.name: target for target in _ALL}

# Words around a card's name that do not change its architecture.
_DECORATION = re.compile(
    r"\b(nvidia|amd|geforce|tesla|instinct|ti|super|pcie|sxm\d?|nvl|hbm\d\w?|\d+ ?gi?b"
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


def is_same_gpu(one: str, other: str) -> bool:
    """As typed. An architecture stands for all its cards, but an H100 is no H200."""
    keys = {_key(one), _key(other)}
    return len(keys) == 1 or (
        find_target(one) == find_target(other) and bool(keys & TARGETS.keys())
    )


def _edition(text: str) -> tuple[str, ...]:
    return _key(text), *sorted(re.findall(r"(?<![a-z])(ti|super|nvl)(?![a-z])", text.lower()))


_GIB = 2**30
_MEMORY = {
    _edition(name): gib for cards in (*_CARDS.values(), _EDITIONS) for name, gib in cards.items()
}
_UNITS = {"m": 2**20, "g": _GIB, "t": 2**40}
_MOST_MEMORY = 4 * _UNITS["t"]  # more than this is a number of MiB or bytes with no unit


def card_memory(text: str) -> int | None:
    """Bytes on a card as typed: `h100`, `A100 40GB`. None where no card or size is named."""
    if find_target(text) is None:
        return None
    if typed := re.search(r"(?<![a-z\d])(\d+) ?gi?b(?![a-z\d])", text.lower()):
        return int(typed[1]) * _GIB or None
    gib = _MEMORY.get(_edition(text)) or _MEMORY.get((_key(text),))
    return gib * _GIB if gib else None


def usable_memory(text: str) -> int | None:
    """What a server finds on that card. For an edition with no known figure, its nominal size."""
    nominal = card_memory(text)
    alike = (x for x in _USABLE if _key(x) == _key(text) and card_memory(x) == nominal)
    return next((int(_USABLE[card] * _GIB) for card in alike), nominal)


def parse_memory(text: str) -> int:
    """Bytes for `--gpu-memory`. Units are binary, since a card sold as 96GB has 96 GiB."""
    hint = "give the memory of one GPU, such as 96GB or 81920MiB"
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([mgt])(?:i?b|i)?)?", text.strip().lower())
    if not match:
        raise QconvertError(f"cannot read the GPU memory {text!r}", hint)
    nbytes = int(float(match[1]) * _UNITS[match[2] or "g"])
    if not 0 < nbytes <= _MOST_MEMORY:
        raise QconvertError(f"no GPU has {text.strip()}{'' if match[2] else ' GB'} of memory", hint)
    return nbytes
