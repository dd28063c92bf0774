"""Single cells of a table: numbers as programs and spreadsheets write them, and the text around them."""

import re

from ampkit.io.errors import ContentError

DECIMAL_HINT = "say which character marks decimals, with --decimal , or --decimal ."
COMMENT = re.compile(r"(?!#[A-Z/0]+[!?]|#N/A)(#|%|```)")
SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|mean|average)\W*$", re.IGNORECASE)
END_MARKER = re.compile(r"^(end|eof)\b|\w\s+\w|[<>*=-]{3}", re.IGNORECASE)
ANNOTATED_NUMBER = re.compile(r"[^\W\d]+ [+-]?\d*[.,]\d+|[+-]?\d*[.,]\d+ ?[^\W\d]+")
LABEL = re.compile(r"\D*|.*\d[-/:]\d+[-/:]\d.*")  # A word or a timestamp.
UNIT = re.compile(r"[(\[].*|[-%1]|°.|a\.?u\.?|counts?|sec|deg|dB|[pnµμumckMG]?([smgVAKWNT]|Hz|Pa|eV)([\W\d].*)?")
_INVALID_VALUE = re.compile(r"#[A-Z/0]+[!?]|(?i:#?N/?A|null|none)|\W*\d[\d\WTZ]*")
_ASCII_FORMS = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}  # Full width, and minus.
_GROUPED_NUMBER = re.compile(r"([+-]?[1-9]\d{0,2}([.,'’\s])\d{3}(?:\2\d{3})*)([.,]\d+)?")
# Fortran writes 1.5D+03, and omits the letter before a three-digit exponent.
_FORTRAN_NUMBER = re.compile(r"([+-]?\d*\.\d*|[+-]?\d+(?=d[+-]))(?:d|(?=[+-][1-3]\d\d))([+-]?\d+)")


def parse_number(cell: str, decimal: str = ".", has_grouping: bool = False) -> float | complex | None:
    """Return the real or complex value of `cell`, or None if it is not a number.

    Args:
        cell: The text, without surrounding whitespace.
        decimal: The decimal mark, "." or ",".
        has_grouping: Whether the other of the two marks may group thousands. Spaces and apostrophes always may.
    """
    group_mark = "." if decimal == "," else ","
    if "_" in cell:  # Python would read 1_2 as 12.
        return None
    if group_mark not in cell:
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    cell = cell.translate(_ASCII_FORMS).lower()
    cell = f"-{cell[:-1]}" if cell.endswith("-") else cell  # Accounting programs put the sign last.
    match = _GROUPED_NUMBER.fullmatch(cell)
    if match and match[2] != decimal and (has_grouping or match[2] != group_mark):
        cell = match[1].replace(match[2], "") + (match[3] or "")
    if group_mark in cell or not re.search(r"\d", cell):
        return None
    cell = cell.replace(",", ".")
    try:
        if cell.rstrip(")").endswith(("i", "j")):  # Without this test, an accountant's (1.5) would be positive.
            return complex(cell.replace(" ", "").replace("i", "j"))
        return float("e".join(match.groups()) if (match := _FORTRAN_NUMBER.fullmatch(cell)) else cell)
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return bool(cell) and (parse_number(cell, ".", True) is not None or parse_number(cell, ",", True) is not None)


def is_value(cell: str) -> bool:
    """Return whether `cell` is data rather than a label: a number, a missing value, a date or a bound like <0.01."""
    return is_number(cell) or bool(_INVALID_VALUE.fullmatch(cell))


def infer_decimal(cells: list[tuple[int, str]]) -> tuple[str, bool]:
    """Return the `decimal` and `has_grouping` for `parse_number`, from cells and their line numbers.

    Raises:
        ContentError: If a comma may mark decimals or thousands.
    """
    commas = [(line, cell) for line, cell in cells if "," in cell and is_number(cell)]
    if not commas:
        return ".", False
    marked = [cell for _, cell in cells if ("," in cell or "." in cell) and is_number(cell)]
    marks = [mark for mark in ".," if all(parse_number(cell, mark, True) is not None for cell in marked)]
    has_grouping = any(cell.count(",") + cell.count(".") > 1 and cell[-1].isdigit() for _, cell in commas)
    if len(marks) != 1 or not (has_grouping or all("," in cell for cell in marked)):
        line, cell = commas[0]
        raise ContentError(f"the comma in {cell!r} at line {line} may mark decimals or thousands: {DECIMAL_HINT}")
    return marks[0], has_grouping
