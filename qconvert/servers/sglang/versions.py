"""The releases of SGLang."""

from functools import partial

from qconvert.servers.base import Evidence, Release

sglang = partial(Release, name="sglang")
evidence = partial(Evidence, server="sglang")  # its sources lie under sglang/srt/

NEWEST = sglang(1, 0, 1)
RELEASES = (NEWEST,)
