"""The benchmark of `verify`: sound checkpoints that must pass, and faults that must not."""
