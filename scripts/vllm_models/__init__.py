"""Ask a release of vLLM how it builds and loads each architecture."""
