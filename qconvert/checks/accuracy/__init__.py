"""Accuracy on the user's own questions, or on tasks of lm-evaluation-harness."""
