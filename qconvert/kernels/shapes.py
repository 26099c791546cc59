"""Matrix shapes from real models. One list drives the kernel tests and the timings."""

from dataclasses import dataclass

# A product with at most this many input rows is bound by memory, as in generation.
DECODE_ROWS = 16


@dataclass(frozen=True)
class Shape:
    """An `[m, k]` input times the transpose of an `[n, k]` weight, as one rank sees it."""

    name: str
    m: int
    n: int
    k: int

    @property
    def is_decode(self) -> bool:
        return self.m <= DECODE_ROWS


# Name, N, K, and the values of M.
_MATRICES = (
    ("SmolLM2-135M k_proj", 192, 576, (6, 384)),
    ("SmolLM2-135M down_proj", 576, 1536, (6, 384)),
    ("Qwen3-30B-A3B expert gate_up_proj", 1536, 2048, (4, 256)),
    ("Llama-3.1-8B qkv_proj", 6144, 4096, (1, 16, 2048)),
    ("Llama-3.1-8B o_proj", 4096, 4096, (1, 16, 2048)),
    ("Llama-3.1-8B gate_up_proj", 28672, 4096, (1, 16, 2048)),
    ("Llama-3.1-8B down_proj", 4096, 14336, (1, 16, 2048)),
    ("Qwen2.5-72B down_proj", 8192, 29568, (8, 1024)),
    ("Qwen2.5-VL vision up_proj", 3420, 1280, (1024,)),
    ("Qwen2.5-VL vision down_proj", 1280, 3420, (1024,)),
    ("SigLIP fc1", 4304, 1152, (4096,)),
    ("SigLIP fc2", 1152, 4304, (4096,)),
)

SHAPES = [Shape(name, m, n, k) for name, n, k, batches in _MATRICES for m in batches]
