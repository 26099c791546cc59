"""Phrases that the findings on scales share."""


def times(factor: float) -> str:
    """Such as "2.0 times too large"."""
    size = max(factor, 1 / factor)
    number = f"{size:.1f}" if 1.95 <= size < 10 else f"{size:.3g}"
    return f"{number} times too {'large' if factor > 1 else 'small'}"
