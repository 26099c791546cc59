"""How much an fp8 KV cache would disturb each layer's attention scores."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median

import torch
from torch import Tensor

from qconvert import rules
from qconvert.findings import Finding

# Of the scores' own spread. docs/benchmarks.md has the measurements.
_MOST_NOISE = 0.15
KEY_NOISE_SAMPLES = 4

_E4M3_ERROR = 0.0265  # the root mean square of rounding's relative error
_TOKENS = 64


class KeyNoise:
    """An observer for the runtime. It looks at the first few samples.

    fp8 errs in proportion to a value, and the softmax ignores what all keys have in common. So a
    large bias in the keys adds noise and no signal.
    """

    def __init__(self) -> None:
        self._queries = torch.empty(0)  # a sample's come just before its keys
        self._shares: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(self, module: str, point: str, values: Tensor) -> None:
        if point not in ("q", "k") or len(self._shares[module]) >= KEY_NOISE_SAMPLES:
            return
        some = values[0, :, :: -(-values.shape[2] // _TOKENS)].float()
        if point == "q":
            self._queries = some
        else:
            self._shares[module].append(noise_share(self._queries, some))

    def add(self, later: "KeyNoise") -> None:
        for module, shares in later._shares.items():
            self._shares[module] = [*self._shares[module], *shares][:KEY_NOISE_SAMPLES]

    def by_module(self) -> dict[str, float]:
        return {name: median(x.item() for x in shares) for name, shares in self._shares.items()}


def check_key_noise(noise: Mapping[str, float]) -> Finding | None:
    """Why `--kv-cache auto` keeps a 16-bit cache, given `KeyNoise.by_module`."""
    worst = max(noise, key=noise.__getitem__)
    if noise[worst] <= _MOST_NOISE:
        return None
    message = (
        f"the KV cache stays in 16 bits: fp8 would change the attention scores of {worst} by "
        f"{noise[worst]:.0%}, since its keys are large and differ little, as under a large bias"
    )
    return rules.finding("kv-cache-kept", worst, message)


def noise_share(queries: Tensor, keys: Tensor) -> Tensor:
    """Both are `[heads, tokens, head size]`.

    This is the expected error. That of one scale can be far smaller by luck, until RoPE turns the
    bias past the next code in a longer text.
    """
    keys = keys.repeat_interleave(len(queries) // len(keys), dim=0)
    signal = (queries @ (keys - keys.mean(1, keepdim=True)).mT).square().sum((0, 2))
    noise = torch.einsum("hqc,hc->q", queries.square(), keys.square().sum(1))
    return _E4M3_ERROR * (noise / signal.clamp(min=1e-30)).sqrt().median()
