"""The GPUs, as hardware: one row for each, and the names that people give them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from qconvert.errors import QconvertError

Generation = Literal[
    "turing",
    "ampere",
    "ada",
    "hopper",
    "blackwell-dc",
    "blackwell-rtx",
    "cdna2",
    "cdna3",
    "cdna4",
    "cpu",
]
# Groups of generations, for the tables of kernels and faults.
BLACKWELL = "blackwell-dc blackwell-rtx"
NVIDIA = f"turing ampere ada hopper {BLACKWELL}"
ROCM = "cdna2 cdna3 cdna4"


@dataclass(frozen=True)
class Target:
    """An architecture. All other tables know it by its `generation`.

    `shared_kib` is the shared memory that one block may ask for. `cards` gives the GiB on one
    device of each, in its largest size.
    """

    name: str
    generation: Generation
    shared_kib: int
    cards: Mapping[str, int] = field(compare=False)

    @property
    def has_bf16(self) -> bool:
        return self.generation != "turing"

    def is_in(self, group: str) -> bool:
        """`group` has generations with spaces between, or a name where a fact is one GPU's."""
        return not {self.generation, self.name}.isdisjoint(group.split())


_ROWS = (
    Target("sm75", "turing", 64, {"T4": 16, "RTX 2060": 12, "RTX 2070": 8, "RTX 2080": 8}),
    Target("sm80", "ampere", 163, {"A100": 80, "A800": 80, "A30": 24}),
    Target(
        "sm86",
        "ampere",
        99,
        {"A10": 24, "A10G": 24, "A40": 48, "RTX A4000": 16, "RTX A5000": 24, "RTX A6000": 48}
        | {"RTX 3060": 12, "RTX 3070": 8, "RTX 3080": 12, "RTX 3090": 24},
    ),
    Target(
        "sm89",
        "ada",
        99,
        {"L4": 24, "L20": 48, "L40": 48, "L40S": 48, "RTX 6000 Ada": 48}
        | {"RTX 4060": 8, "RTX 4070": 12, "RTX 4080": 16, "RTX 4090": 24},
    ),
    Target("sm90", "hopper", 227, {"H100": 80, "H200": 141, "H800": 80, "H20": 141, "GH200": 144}),
    Target("sm100", "blackwell-dc", 227, {"B200": 180, "GB200": 186, "B100": 192}),
    Target("sm103", "blackwell-dc", 227, {"B300": 288, "GB300": 288}),
    Target(
        "sm120",
        "blackwell-rtx",
        99,
        {"RTX PRO 6000": 96, "RTX PRO 5000": 72}
        | {"RTX 5090": 32, "RTX 5080": 16, "RTX 5070": 12, "RTX 5060": 8},
    ),
    Target("sm121", "blackwell-rtx", 99, {"DGX Spark": 128, "GB10": 128}),
    Target("gfx90a", "cdna2", 64, {"MI210": 64, "MI250": 64, "MI250X": 64}),  # MI250: two devices
    Target("gfx942", "cdna3", 64, {"MI300X": 192, "MI300A": 128, "MI325X": 256, "MI300": 192}),
    Target("gfx950", "cdna4", 160, {"MI350X": 288, "MI355X": 288}),
    Target("cpu", "cpu", 0, {}),
)
TARGETS = {target.name: target for target in _ROWS}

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


_BY_KEY = {_key(name): target for target in _ROWS for name in (target.name, *target.cards)}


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
_CARDS = {name: gib for target in _ROWS for name, gib in target.cards.items()} | _EDITIONS
_NAMES = {_edition(name): name for name in _CARDS}
_MEMORY = {_edition(name): gib for name, gib in _CARDS.items()}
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


def card_name(text: str) -> str:
    """One spelling for each card or architecture. It states a size that is not the usual one."""
    name = _NAMES.get(_edition(text)) or _NAMES.get((_key(text),)) or parse_target(text).name
    memory = card_memory(text)
    return f"{name} {memory // _GIB}GB" if memory and memory != card_memory(name) else name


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
