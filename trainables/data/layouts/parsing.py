"""Directory traversal, and the reading of text and CSV files as spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from ...common.files import is_visible_file

MAX_DEPTH = 7

MAX_HEADER_LINE = 20  # a title may precede the header


def list_names(directory: Path) -> dict[str, str]:
    """Return the visible names in `directory` by lower case; none if it cannot be listed."""
    try:
        return {name.lower(): name for name in os.listdir(directory) if is_visible_file(name)}  # noqa: PTH208
    except OSError:
        return {}


def list_children(directory: Path) -> dict[str, Path]:
    """Return the paths in `directory` by lower-case name, sorted."""
    return {lower: directory / name for lower, name in sorted(list_names(directory).items())}


def find_directories(
    directory: Path,
    levels: re.Pattern[str],
    is_match: Callable[[Path], bool],
    depth: int = MAX_DEPTH,
) -> Iterator[Path]:
    """Yield the matches at or below `directory`, through `levels` and single subdirectories."""
    if is_match(directory):
        yield directory
    elif depth:
        directories = {
            name: path for name, path in list_children(directory).items() if path.is_dir()
        }
        for name, path in directories.items():
            if len(directories) == 1 or levels.fullmatch(name):
                yield from find_directories(path, levels, is_match, depth - 1)


def find_dataset_root(directory: Path, levels: re.Pattern[str]) -> Path:
    """Return the nearest directory at or above `directory` whose name does not match `levels`."""
    return next(
        path for path in (directory, *directory.parents) if not levels.fullmatch(path.name.lower())
    )


def read_text(path: Path, errors: list[str]) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        errors.append(f'{path}: is not UTF-8 text; save it as UTF-8 (in Excel: "CSV UTF-8")')
    except OSError as error:
        errors.append(f"{path}: cannot be read: {error.strerror}")
    return None


def normalize_whitespace(text: str) -> str:
    """Replace each run of whitespace, including line breaks and no-break spaces, by one space."""
    return " ".join(text.split())


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str], errors: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number, and its cells in the `required` and `optional` columns."""
    text = read_text(path, errors)
    if text is None:
        return
    match = _find_header(text, required)
    if match is None:
        errors.append(
            f"{path}: needs a header row with the columns {', '.join(required)}; "
            f"it starts with {text.lstrip()[:100].partition(chr(10))[0]!r}"
        )
        return
    header_index, delimiter, header = match
    columns = {name: header.index(name) for name in (*required, *optional) if name in header}
    if duplicates := [name for name in columns if header.count(name) > 1]:
        errors.append(f"{path}: has two columns called {duplicates[0]}")
        return
    lines = islice(io.StringIO(text), header_index + 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_index + 2
    try:
        for cells in reader:
            cells += [""] * (len(header) - len(cells))
            row = {name: cells[index].strip() for name, index in columns.items()}
            if "".join(cells[len(header) :]).strip():
                errors.append(
                    f"{path}, line {line}: has more cells than the header; quote a cell that "
                    f"contains {delimiter!r}"
                )
            elif any(row.values()):
                yield line, row
            line = header_index + 2 + reader.line_num
    except csv.Error as error:
        errors.append(f"{path}, line {line}: has unbalanced quotes ({error})")


def _find_header(text: str, required: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """Return the header's line index, the delimiter and the column names, or None."""
    for header_index, line in enumerate(islice(io.StringIO(text), MAX_HEADER_LINE)):
        for delimiter in ",;\t":
            start = line[: csv.field_size_limit()]
            (cells,) = csv.reader([start], delimiter=delimiter, skipinitialspace=True)
            header = [name.strip().lower() for name in cells]
            if set(required) <= set(header):
                return header_index, delimiter, header
    return None
