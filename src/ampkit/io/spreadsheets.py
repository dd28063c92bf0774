"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from ampkit.io.cells import is_number
from ampkit.io.errors import ContentError
from ampkit.io.tables import Row, take_sample


def _format_cell(cell: object, decimal: str | None) -> str:
    """Write a cell as a text file would, so that both kinds of table share one parser."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal or ".")
    return cell.value if isinstance(cell, CellError) else str(cell).strip()


def iterate_sheet_rows(sheet: CalamineSheet, decimal: str | None) -> Iterator[Row]:
    """Yield the rows of `sheet`, numbered as the spreadsheet shows them."""
    rows: Sequence[Sequence[object]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for number, cells in enumerate(rows, 1):
        yield Row(number, [_format_cell(cell, decimal) for cell in cells])


def select_sheets(path: Path, name: str | None) -> tuple[dict[str, CalamineSheet], str | None]:
    """Return the sheets that `name` (SHEET, SHEET/COLUMN, COLUMN or None) can refer to, and the column."""
    with CalamineWorkbook.from_path(path) as workbook:
        load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=False)
        metadata = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        sheet_name, _, column = (name or "").partition("/")
        for sheet in metadata:
            if sheet.name.casefold() == sheet_name.casefold():
                return {sheet.name: load_sheet(sheet.name)}, column or None
        sheets = {s.name: load_sheet(s.name) for s in metadata if s.visible == SheetVisibleEnum.Visible}

    def is_candidate(sheet: CalamineSheet) -> bool:
        cells = [cell for row in take_sample(iterate_sheet_rows(sheet, None)) for cell in row.cells]
        return any(map(is_number, cells)) and (name is None or name.casefold() in map(str.casefold, cells))

    if len(sheets) > 1 and not (sheets := {key: sheet for key, sheet in sheets.items() if is_candidate(sheet)}):
        expected = "table of numbers" if name is None else f"sheet or column {name!r}"
        raise ContentError(f"found no {expected}; the sheets are {', '.join(sheet.name for sheet in metadata)}")
    return sheets, name
