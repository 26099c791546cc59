"""SGLang's releases, kernels and faults."""

from qconvert.servers.interface import Tables
from qconvert.servers.releases.faults import parser_faults
from qconvert.servers.sglang.attention_faults import CACHES
from qconvert.servers.sglang.kernels import kernel_rows, why_no_kernel
from qconvert.servers.sglang.known_faults import EXAMPLES, FAULTS
from qconvert.servers.sglang.versions import RELEASES

TABLES = Tables(
    RELEASES, kernel_rows, (*parser_faults("sglang"), *FAULTS), EXAMPLES, CACHES, why_no_kernel
)
