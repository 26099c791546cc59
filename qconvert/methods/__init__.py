"""Ways to choose the codes and scales of a checkpoint."""
