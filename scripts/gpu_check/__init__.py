"""`scripts/check_gpu`. Both files are run by their paths, so neither imports the other."""
