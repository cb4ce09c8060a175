"""The table of a run's episodes, as CSV."""

from pathlib import Path
from typing import Any

from falsifier.files import check_paths_absent, stage_directory_atomically
from falsifier.runs import Result


def export_csv(result: Result, out: str | Path) -> Path:
    """Write `result.to_frame()` as CSV, in UTF-8 with a byte-order mark so that spreadsheets detect the encoding.

    Args:
        result: The run to export.
        out: The output directory.

    Returns:
        The path of `out/episodes.csv`.

    Raises:
        InputError: The file exists, or cannot be written.
    """
    path = Path(out).expanduser() / "episodes.csv"
    check_paths_absent(path)
    frame = result.to_frame()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(_escape_formula)
    header = list(map(_escape_formula, frame.columns))
    with stage_directory_atomically(path.parent, [path.name]) as staging:
        options: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "replace", "lineterminator": "\r\n"}
        frame.to_csv(staging / path.name, index=False, header=header, **options)
    return path


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
