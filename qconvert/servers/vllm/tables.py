"""vLLM's releases, kernels and faults."""

from qconvert.servers.interface import Tables
from qconvert.servers.vllm.attention_faults import CACHES
from qconvert.servers.vllm.kernels import kernel_rows, why_no_kernel
from qconvert.servers.vllm.known_faults import EXAMPLES, FAULTS
from qconvert.servers.vllm.versions import RELEASES

TABLES = Tables(RELEASES, kernel_rows, FAULTS, EXAMPLES, CACHES, why_no_kernel)
