"""SGLang's releases, kernels and faults."""

from qconvert.servers.interface import Tables
from qconvert.servers.releases.faults import parser_faults
from qconvert.servers.sglang.attention_faults import CACHES
from qconvert.servers.sglang.kernels import kernel_rows, why_no_kernel
from qconvert.servers.sglang.versions import RELEASES

TABLES = Tables(RELEASES, kernel_rows, tuple(parser_faults("sglang")), (), CACHES, why_no_kernel)
