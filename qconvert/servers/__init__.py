"""What a release of a server runs on a GPU, and what it gets wrong."""
