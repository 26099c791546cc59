"""The limits by which a checkpoint is judged. Imports no torch."""

# Mean KL from the reference, in nats. These grade a loss; they never call a checkpoint broken.
TINY_KL = 0.01
SMALL_KL = 0.05
LARGE_KL = 0.15
MAX_PERPLEXITY_RISE = 1.5  # times the baseline's, unless a recipe says otherwise
