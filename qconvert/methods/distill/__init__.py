"""`--distill`: each matrix makes up for what has been lost before it."""
