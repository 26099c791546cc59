"""The releases of vLLM that all the rules cover."""

from qconvert.servers.base import Release
from qconvert.servers.generated import part

# The generated tables have 0.9.0 too, but the rows of kernels and their faults begin here.
_OLDEST = Release(0, 9, 1)
RELEASES = tuple(release for release in part("vllm", "pins").releases if release >= _OLDEST)
NEWEST = RELEASES[-1]

# What `--server` meant by default in earlier releases of qconvert.
FORMER_DEFAULTS = ("vllm==0.35.0",)
