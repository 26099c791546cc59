"""The releases of SGLang."""

from functools import partial

from qconvert.servers.base import Evidence, Release
from qconvert.servers.generated import part

sglang = partial(Release, name="sglang")
evidence = partial(Evidence, server="sglang")  # its sources lie under sglang/srt/

RELEASES = part("sglang", "pins").releases
NEWEST = RELEASES[-1]
