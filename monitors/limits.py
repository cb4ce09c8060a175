"""Size limits of logs, as documented in docs/specs.md."""

from falsifier.errors import InputError

MAX_BYTES = 4 * 10**9
"""Of a text file; and of the columns that are used of a compressed one, once unpacked."""
MAX_ROWS = 20_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 100_000_000
"""In the columns that are used."""
MAX_LINE = 10_000_000


def check_size(*, size: int = 0, rows: int = 0, columns: int = 0, used_count: int = 1) -> None:
    """Raise an InputError if `size` in bytes, `rows`, `columns` or the cells in `used_count` columns exceed a limit."""
    for count, limit, quantity, remedy in (
        (size, MAX_BYTES, "bytes", "Split it, or leave out columns"),
        (rows, MAX_ROWS, "rows", "Split it"),
        (columns, MAX_COLUMNS, "columns", "Leave some out"),
        (
            rows * used_count,
            MAX_CELLS,
            f"cells in the {used_count} columns that are used",
            "Split it, or check fewer rules at once",
        ),
    ):
        if count > limit:
            raise InputError(f"It is past the limit of {limit:,} {quantity}. {remedy}.")
