"""The names that data sets give their columns, and the user's own choice among them."""

from collections.abc import Sequence

from qconvert.errors import QconvertError

Columns = str | Sequence[str] | None


def parse_columns(columns: Columns) -> list[str] | None:
    """From `--columns A,B`, or from a list of names."""
    if columns is None:
        return None
    names = [name.strip() for name in (columns.split(",") if isinstance(columns, str) else columns)]
    if not names or not all(names):
        raise QconvertError(
            f"--columns cannot be {columns!r}", "name the columns that hold the text, such as A,B"
        )
    return names


def check_columns(columns: Columns, data: object, flag: str) -> list[str] | None:
    """As `parse_columns`. `flag` is the option that gives the `data` which they belong to."""
    if columns is not None and not data:
        raise QconvertError(f"--columns needs {flag}", "give your data, or drop --columns")
    return parse_columns(columns)
