"""A result, and its forms: terminal, JSON, JUnit, HTML."""
