"""How vLLM builds and loads each architecture: a generated table, and its reader."""
