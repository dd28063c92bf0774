"""Delimited text files: the separator and the rows of cells."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import webencodings

from ampkit.backend.types import Array
from ampkit.io import tables
from ampkit.io.cells import COMMENT, DECIMAL_HINT, parse_number
from ampkit.io.entries import MAX_TEXT_BYTES
from ampkit.io.errors import ContentError
from ampkit.io.fast_csv import parse_regular_table
from ampkit.io.tables import Layout, Row, TableOptions

MIN_FAST_PATH_BYTES = 1 << 21  # From this size, pandas' parser repays the time to import it.


def _iterate_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = webencodings.decode(file.read(3), "utf-8")[1].name
    with path.open(encoding=encoding, errors="replace") as text:
        for line in (line.strip(" \n\x1a\ufeff") for line in text):
            if COMMENT.match(line.lstrip()):
                yield line.lstrip().replace('"', "")
            else:
                yield re.sub(r"(?<=\d)\s+#\s.*", "", line) if "#" in line else line


def _iterate_rows(path: Path, separator: str) -> Iterator[Row]:
    lines = (line.replace("\t", " ").strip() if separator == " " else line for line in _iterate_lines(path))
    reader = csv.reader((last_line := f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if cells and cells[-1].endswith("\n") and '"' not in last_line[-3:]:
            raise ContentError(f"expected a closing quote after {cells[-1][:30]!r}")
        yield Row(reader.line_num, list(map(str.strip, cells)), last_line[0] == '"' and last_line.count('"') == 2)


def _infer_separator(path: Path, decimal: str | None) -> str:
    """Return the delimiter of the data rows. A space stands for any run of whitespace."""
    sample = tables.take_sample(Row(number, [line]) for number, line in enumerate(_iterate_lines(path), 1))
    rows = [row for row in sample if re.search(r"\d", row.cells[0]) and not COMMENT.match(row.cells[0])]
    rows = tables.select_typical_rows(rows, lambda row: not re.search(r"[^\W\d]{2}", row.cells[0]))
    lines = [re.sub(r'"[^"]*"', "0", row.cells[0]) for row in rows]
    separator = next((mark for mark in ";|\t," if 2 * sum(mark in line.strip() for line in lines) > len(lines)), " ")
    if separator != "," or decimal == ".":
        return separator
    words = [line.split(maxsplit=20)[:20] for line in lines]
    if not all(parse_number(word, ",", True) is not None and word[-1] != "," for row in words for word in row):
        return ","
    if decimal == "," or all(len(row) > 1 for row in words):
        return " "
    # Each line is like 1,5. Two names or a point in each line mean two columns; no integer is written -0 or 05.
    preamble = [row.cells[0] for row in sample if re.search(r"[^\W\deE]", row.cells[0]) and row.line < rows[0].line]
    has_two_names = bool(preamble and re.fullmatch(r"[^,]*, *[^\d,][^,]*(?<! \d{4})", preamble[-1]))
    has_two_columns = has_two_names or all("." in line for line in lines)
    if has_two_columns == any(re.search(r"^-0,|,0\d", line) for line in lines):
        raise ContentError(f"{lines[0]!r} at line {rows[0].line} may be one number or two: {DECIMAL_HINT}")
    return "," if has_two_columns else " "


def infer_text_layout(path: Path, column: str | None, options: TableOptions) -> Layout:
    """Return the layout of a text file, from its first rows."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ContentError(f"the file exceeds the limit of {MAX_TEXT_BYTES >> 20} MB for text: save it as .npy or HDF5")
    separator = _infer_separator(path, options.decimal)
    return tables.infer_layout(_iterate_rows(path, separator), separator, column, options)


def read_text_table(path: Path, layout: Layout) -> Array:
    """Return the (rows, columns) numbers that `layout` selects."""
    if path.stat().st_size >= MIN_FAST_PATH_BYTES:
        with suppress(ValueError, LookupError):  # `parse_rows` accepts more, and names the line of an error.
            return parse_regular_table(path, layout)
    return tables.parse_rows(_iterate_rows(path, layout.separator), layout)
