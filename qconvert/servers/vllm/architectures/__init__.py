"""How vLLM builds and loads each architecture: the reader of its generated table."""
