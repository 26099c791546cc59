"""One job on several workers."""
