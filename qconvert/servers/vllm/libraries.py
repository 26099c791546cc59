"""Which releases of transformers and compressed-tensors come with a release of vLLM."""

from qconvert.servers.versions import Evidence, Release

# Releases up to 0.11.0 set no upper bound, but were published before transformers 5.
HAS_TRANSFORMERS_4 = Evidence("METADATA", until=Release(0, 19, 1))
MAY_HAVE_TRANSFORMERS_4 = Evidence("METADATA", until=Release(0, 24))

# compressed-tensors 0.11.0 to 0.12.2 refuse the keys that 0.13 added; older ones pass over them.
STRICT_ARGUMENTS = Evidence("METADATA", Release(0, 10, 2), Release(0, 14))
