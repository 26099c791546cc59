"""`compare`: judges several checkpoints of one model alike, and recommends one."""

from qconvert.commands.compare.run import compare

__all__ = ["compare"]
