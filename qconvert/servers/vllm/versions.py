"""The releases of vLLM, and which transformers and compressed-tensors come with each."""

from qconvert.servers.base import Evidence, Release

# The first and last releases whose code was read.
OLDEST = Release(0, 9, 1)
NEWEST = Release(0, 35)

_LAST_PATCH = {9: 2, 10: 2, 11: 2, 14: 1, 15: 1, 17: 1, 18: 1, 19: 1, 20: 2, 22: 1, 25: 1, 27: 1}
RELEASES = tuple(
    release
    for minor in range(OLDEST.minor, NEWEST.minor + 1)
    for patch in range(_LAST_PATCH.get(minor, 0) + 1)
    if (release := Release(0, minor, patch)) >= OLDEST
)

# The table of architectures is NEWEST's. Only these were looked up in every release's registry.
DATED_FAMILIES = (
    *("llama", "mistral", "mixtral", "phi", "phi3", "gemma", "gemma2", "gemma3", "gemma3_text"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next"),
    *("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("deepseek_v2", "deepseek_v3", "cohere", "glm4", "glm4_moe", "granite", "granitemoe"),
    *("nemotron", "olmo2", "olmoe", "starcoder2", "idefics3", "smolvlm", "llava", "llava_next"),
)

# Releases up to 0.11.0 set no upper bound, but were published before transformers 5.
HAS_TRANSFORMERS_4 = Evidence("METADATA", until=Release(0, 19, 1))
MAY_HAVE_TRANSFORMERS_4 = Evidence("METADATA", until=Release(0, 24))

# compressed-tensors 0.11.0 to 0.12.2 refuse the keys that 0.13 added; older ones pass over them.
STRICT_ARGUMENTS = Evidence("METADATA", Release(0, 10, 2), Release(0, 14))
