def targets() -> None:
    """Print what each GPU runs natively, by fallback, with a flag or not at all."""
