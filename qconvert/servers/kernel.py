"""What is known of one of vLLM's kernels, and the row that gives it to some targets."""

from dataclasses import dataclass
from typing import Literal

from qconvert.formats.base import Gemm
from qconvert.servers.versions import Evidence

Mode = Literal["native", "weight-only", "dequantized"]


@dataclass(frozen=True)
class ServingKernel:
    """Multiples apply to one rank's share, and a shape that misses a `needs_*` cannot run.

    Dense kernels state their needs for each fused matrix (rows, columns). Expert kernels state
    them for an expert's width and for the hidden size. `prefers` is the multiple to which a
    width is padded: it meets every need, and spares the server a slower kernel or a copy on each
    pass. `unconfirmed` says why the kernel may not run at all, and `shapes_unconfirmed` why its
    needs may not hold. `server_env` holds `NAME=value` settings that the server must be given.
    """

    name: str
    gemm: Gemm
    mode: Mode = "native"
    needs_rows: int = 1
    needs_columns: int = 1
    prefers: int = 16
    server_flags: tuple[str, ...] = ()
    unconfirmed: str = ""
    source: str = ""
    needs_width: int = 1
    needs_hidden: int = 1
    shapes_unconfirmed: str = ""
    server_env: tuple[str, ...] = ()
    versions: str = "all"


@dataclass(frozen=True)
class KernelRow:
    """`targets` are names with spaces between. The rule's doubt is about the kernel's needs."""

    targets: str
    kernel: ServingKernel
    rule: Evidence
