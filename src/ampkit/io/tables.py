"""The table of numbers among rows of cells, which may have titles, a header, units, row names and a footer."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.cells import (
    ANNOTATED_NUMBER,
    COMMENT,
    DECIMAL_HINT,
    END_MARKER,
    LABEL,
    SUMMARY_LABEL,
    UNIT,
    infer_decimal,
    is_number,
    is_value,
    parse_number,
)
from ampkit.io.errors import ContentError

# The layout is inferred from this much of a table: trades the longest preamble against the time to start.
_SAMPLE_CHARACTERS = 1 << 15
_MIN_SAMPLE_ROWS = 8


class TableOptions(NamedTuple):
    """What settles an ambiguous table."""

    decimal: str | None = None
    header: bool | None = None
    row_count: int | None = None  # The length of a column of measurements, if the caller knows it.


class Row(NamedTuple):
    """The stripped cells of one line, and its number from 1."""

    line: int
    cells: list[str]
    has_row_name: bool = False  # Only the first cell is quoted, as R writes it.

    @property
    def is_content(self) -> bool:
        return any(self.cells) and not COMMENT.match(self.cells[0])


class Layout(NamedTuple):
    """Where the numbers of a table are, and how they are written."""

    separator: str  # Empty for a spreadsheet.
    first_line: int
    width: int
    value_columns: list[int]  # The columns that contain values in a typical row.
    columns: list[int]  # The columns to read.
    empty_columns: list[int]  # Unread columns that must stay empty.
    names: list[str] | None  # One for each of `columns`.
    decimal: str
    has_grouping: bool


def take_sample(rows: Iterable[Row]) -> list[Row]:
    """Return the leading non-blank rows, from which the layout is inferred."""
    sample = []
    character_count = 0
    for row in rows:
        if any(row.cells):
            sample.append(row)
            character_count += sum(map(len, row.cells)) + len(row.cells)
            if character_count > _SAMPLE_CHARACTERS and len(sample) >= _MIN_SAMPLE_ROWS:
                break
    return sample


def select_typical_rows(rows: list[Row], has_no_words: Callable[[Row], bool]) -> list[Row]:
    """Return rows that are mostly data: those without words if they are not rare, or else the last two thirds."""
    numeric_rows = list(filter(has_no_words, rows))
    return numeric_rows if len(numeric_rows) > max(1, min(4, len(rows) // 20)) else rows[len(rows) // 3 :]


def _count_cells(cells: list[str]) -> int:
    """Count up to the last non-empty cell."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def _is_data(cells: list[str], width: int, value_columns: list[int]) -> bool:
    """Whether a row belongs to the table. A row with a stray word or a gap does, so that the fault is reported."""
    filled = [cell for cell in cells if cell]
    if all(map(is_number, filled)):
        return True
    if SUMMARY_LABEL.match(filled[0]):
        return False
    if len(value_columns) == 1 and ANNOTATED_NUMBER.fullmatch(" ".join(filter(None, cells[value_columns[0] :]))):
        return True
    values = [cells[index] for index in value_columns if index < len(cells) and cells[index]]
    value_count = sum(map(is_value, values))
    if _count_cells(cells) > width or len(cells) <= value_columns[-1]:
        return value_count == len(values) > 0 and any(map(is_number, values))
    return value_count == len(values) or 2 * value_count >= len(value_columns)


def _find_data_rows(sample: list[Row], column: str | None) -> tuple[list[Row], int, list[int]]:
    """Return the data rows of the sample, the table's width and its value columns."""
    rows = [row for row in sample if row.is_content]
    patterns = {row.line: tuple(index for index, cell in enumerate(row.cells) if is_number(cell)) for row in rows}
    typical_rows = select_typical_rows(
        [row for row in rows if patterns[row.line]], lambda row: len(patterns[row.line]) == sum(map(bool, row.cells))
    )
    if not typical_rows:
        raise ContentError("found no table of numbers" + (f"; the last row is {rows[-1].cells}"[:80] if rows else ""))
    counts = Counter(patterns[row.line] for row in typical_rows)
    pattern = max(counts, key=lambda pattern: counts[pattern] * len(pattern))
    matches = [row for row in typical_rows if patterns[row.line] == pattern]
    width = max(len(row.cells) for row in matches)
    value_columns = [index for index, cell in enumerate(matches[-1].cells) if is_value(cell)]
    is_data = [patterns[row.line] == pattern or _is_data(row.cells, width, value_columns) for row in rows]
    # The table starts at the first complete row below the named header, or at the faulty rows just above that.
    has_name = [column is not None and column.casefold() in map(str.casefold, row.cells) for row in rows]
    header_index = next((index for index in range(len(rows)) if has_name[index] and not is_data[index]), 0)
    complete = [index for index, row in enumerate(rows) if is_data[index] and set(pattern) <= set(patterns[row.line])]
    first = next((index for index in complete if index >= header_index), complete[0])
    while first and is_data[first - 1]:
        above, *below = rows[first - 1 : first + 2]
        is_set_apart = above.line + 1 < below[0].line == below[-1].line - 1
        if is_set_apart and not is_value(next(filter(None, above.cells))):
            break  # A preamble such as "Gain, 2", before a blank line.
        first -= 1
    return [row for row, keep in zip(rows[first:], is_data[first:], strict=True) if keep], width, value_columns


def _get_names(row: Row, first: Row, separator: str) -> list[str]:
    """Return the cells of `row`, aligned as a header with the data row `first`."""
    names = row.cells
    if not row.is_content and (separator == " " or names[0] not in "#%"):
        text = ",".join(names).lstrip("#%, ")  # numpy.savetxt writes its header as a comment, with any delimiter.
        names = re.split(r"[,;]+ *" if re.search("[,;]", text) else r"\s+", text)
    has_row_name = first.has_row_name or not is_value(first.cells[0] or "0")
    return ["", *names] if has_row_name and len(names) == len(first.cells) - 1 else names


def _find_header(candidates: list[list[str]], filled_columns: list[int], column: str | None) -> list[str]:
    """Return the nearest row with the name `column`, or else the nearest with a name for each column; or []."""

    def is_complete(names: list[str]) -> bool:
        return _count_cells(names) > filled_columns[-1] and all(names[index] for index in filled_columns[1:])

    if column is not None and (matches := [c for c in candidates if column.casefold() in map(str.casefold, c)]):
        return max(reversed(matches), key=is_complete)
    if len(candidates) > 1 and is_complete(candidates[-2]) and all(map(UNIT.fullmatch, filter(None, candidates[-1]))):
        return candidates[-2]
    return next(filter(is_complete, reversed(candidates[-2:])), [])


def _has_numeric_header(rows: list[Row], first_column: int, separator: str, options: TableOptions) -> bool:
    """Whether the first row of numbers is a header, such as the 0, 1, 2 that pandas writes for unnamed columns."""
    if options.header is not None or len(rows) < 2:
        return bool(options.header) and len(rows) > 1
    cells = rows[0].cells[first_column : _count_cells(rows[0].cells)]
    labels = cells if cells[0] else cells[1:]
    if labels != list(map(str, range(len(labels)))):
        return False
    if not cells[0]:
        return True
    if options.row_count in (len(rows), len(rows) - 1) and options.row_count != len(cells):
        return options.row_count != len(rows)
    columns = zip(*(row.cells for row in rows[1:]), strict=False)
    if (
        separator
        and len(labels) < 3
        and any(len({v.lstrip("-").isdecimal() for v in values}) > 1 for values in columns)
    ):
        return False  # pandas never writes both 2 and 1.5 in one column.
    raise ContentError(
        f"line {rows[0].line} reads {','.join(cells)[:20]!r}, which may be a header or data: "
        "choose with --header or --no-header"
    )


def _find_column(header: list[str], column: str) -> int:
    indices = [index for index, name in enumerate(header) if name == column]
    indices = indices or [index for index, name in enumerate(header) if name.casefold() == column.casefold()]
    if len(indices) != 1:
        names = ", ".join(filter(None, header[:20])) or "no names"
        raise ContentError(f"expected one column {column!r}, found {len(indices)}; the header has {names}")
    return indices[0]


def _is_label(cell: str) -> bool:
    return bool(LABEL.fullmatch(cell)) and (any(map(str.isdigit, cell)) or not is_value(cell))


def _is_index_column(name: str, cells: Iterable[str]) -> bool:
    """Whether a leading column holds the row labels that pandas or R add."""
    return name.casefold() in ("", "unnamed: 0") or (name.casefold() == "index" and all(map(str.isdecimal, cells)))


def infer_layout(rows: Iterable[Row], separator: str, column: str | None, options: TableOptions) -> Layout:
    """Infer the layout of a table from its leading rows, to read the named `column` or else all of its numbers.

    Raises:
        ContentError: If there is no table, no such column, or an ambiguity that `options` does not settle.
    """
    sample = take_sample(rows)
    data, width, value_columns = _find_data_rows(sample, column)
    columns = [index for index in range(width) if any(any(row.cells[index : index + 1]) for row in data)]
    empty_columns = sorted(set(range(width)) - set(columns))
    candidates = [_get_names(row, data[0], separator) for row in sample if row.line < data[0].line]
    header = _find_header(candidates, columns, column)
    if not header and any(data[0].cells[:width]) and _has_numeric_header(data, columns[0], separator, options):
        header = data.pop(0).cells
    if column is not None:
        index = _find_column(header, column)
        if len(header) <= value_columns[-1] or (separator == " " and len(header) != width):
            raise ContentError(f"the header has {len(header)} names, but line {data[0].line} has {width} values")
        columns = [index]
        empty_columns = []
        width = max(width, len(header))
    elif len(columns) > 1 and len(header) > columns[-1]:
        first_cells = (cell for row in data for cell in row.cells[columns[0] : columns[0] + 1])
        columns = columns[_is_index_column(header[columns[0]], first_cells) :]
        unlabeled = [i for i in columns if not all(_is_label(cell) for row in data for cell in row.cells[i : i + 1])]
        columns = unlabeled if len(unlabeled) == 1 else columns  # The only column of numbers needs no name.
    cells = [(row.line, row.cells[index]) for row in data for index in columns if index < len(row.cells)]
    decimal, has_grouping = (options.decimal, True) if options.decimal else infer_decimal(cells)
    is_aligned = len(header) == width if separator == " " else len(header) > columns[-1]
    names = [header[index] for index in columns] if is_aligned else None
    return Layout(separator, data[0].line, width, value_columns, columns, empty_columns, names, decimal, has_grouping)


def _describe_fault(row: Row, layout: Layout) -> str:
    cells = row.cells + [""] * (layout.width - len(row.cells))
    extra_values = _count_cells(cells) > layout.width or any(cells[index] for index in layout.empty_columns)
    if not extra_values and len(row.cells) > layout.value_columns[-1]:
        for index in layout.columns:
            if parse_number(cell := cells[index], layout.decimal, layout.has_grouping) is None:
                hint = ""
                if is_number(cell):
                    hint = f": {DECIMAL_HINT}"
                elif row.line == layout.first_line and cell and _is_label(cell) and len(layout.columns) > 1:
                    hint = (
                        ": select a column as FILE:NAME" if layout.names else ": if the line is a header, add --header"
                    )
                got = repr(cell[:30]) if cell else "an empty cell"
                return f"expected a number at line {row.line}, column {index + 1}, got {got}{hint}"
        return f"expected a row of data at line {row.line}, got {next(filter(None, cells))[:30]!r}"
    return (
        f"the rows are ragged: line {row.line} has {sum(map(bool, cells))} values, "
        f"but others have {layout.width - len(layout.empty_columns)}"
    )


def _is_footer(row: Row, layout: Layout) -> bool:
    if _is_data(row.cells, layout.width, layout.value_columns):
        return False
    # Below a single column of values, one stray word is more likely a faulty value than a footer.
    filled = [cell for cell in row.cells if cell]
    is_in_column = len(layout.value_columns) == 1 and _count_cells(row.cells) == layout.value_columns[0] + 1
    return not is_in_column or bool(SUMMARY_LABEL.match(filled[0]) or END_MARKER.search(filled[0]))


def _iterate_values(rows: Iterable[Row], layout: Layout) -> Iterator[list[float | complex | None]]:
    footer = None
    min_length = max(layout.value_columns[-1], layout.columns[-1]) + 1
    for row in rows:
        if row.line < layout.first_line or not row.is_content:
            continue
        cells = row.cells
        if len(cells) >= min_length and not any(cells[layout.width :]):
            values = [parse_number(cells[index], layout.decimal, layout.has_grouping) for index in layout.columns]
            has_extra_values = any(cells[index] for index in layout.empty_columns if index < len(cells))
            if not (None in values or has_extra_values or SUMMARY_LABEL.match(cells[0])):
                if footer:
                    raise ContentError(_describe_fault(footer, layout))
                yield values
                continue
        if not (_is_footer(row, layout) or (footer and not is_value(next(filter(None, cells))))):
            raise ContentError(_describe_fault(footer or row, layout))
        footer = footer or row


def parse_rows(rows: Iterable[Row], layout: Layout) -> Array:
    """Return the (rows, columns) numbers that `layout` selects.

    Raises:
        ContentError: At the first row that is neither data, a comment nor part of a footer.
    """
    batches = batched(_iterate_values(rows, layout), 1 + (1 << 16) // len(layout.columns), strict=False)
    return np.concatenate([np.array(batch) for batch in batches] or [np.empty((0, len(layout.columns)))])
