"""A command's report on stdout, and its exit status."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import typer

EXIT_BAD_INPUT = 2
EXIT_NOT_CONVERGED = 3
_MAX_LISTED_FILE_COUNT = 4
_UNLIMITED_WIDTH = 100_000  # Prevents Rich from wrapping or truncating a cell.


def print_report(report: Mapping[str, object], as_json: bool) -> None:
    """Print the entries that are not None: as JSON, or one per line with each list of records as a table."""
    report = {name: value for name, value in report.items() if value is not None}
    if as_json:
        # Encoded twice, so that NaN and infinity, which strict parsers reject, become null.
        encoded = json.dumps(report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
        print(json.dumps(json.loads(encoded, parse_constant=lambda _: None)))
        return
    for name, value in report.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            _print_table(value)
        elif name == "learned" and isinstance(value, dict):
            print_report({f"learned {key}": item for key, item in value.items()}, False)
        elif name == "misfit_cause" and isinstance(value, dict):
            print_report({"likely cause": "; ".join(value)}, False)
        elif value not in ([], {}):
            print(f"{name.replace('_', ' ')}: {_format_value(value)}")


def report_recovery(summary: Mapping[str, Any], as_json: bool) -> None:
    """Print a recovery's summary without its preview, and exit with status 3 unless every signal converged."""
    files = summary.get("files")
    if files and not as_json and len(files) > _MAX_LISTED_FILE_COUNT:
        files = f"{files[0]} to {files[-1]}"
    print_report({**summary, "preview": None, "files": files}, as_json)
    if set(summary["status"]) not in ({"converged"}, {"preview"}):
        raise typer.Exit(EXIT_NOT_CONVERGED)


def _print_table(records: Sequence[Mapping[str, object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    keys = list(dict.fromkeys(key for record in records for key in record))
    table = Table(*(key.replace("_", " ") for key in keys), box=None, pad_edge=False)
    for record in records:
        table.add_row(*(_format_value(record.get(key, "")) for key in keys))
    Console(width=_UNLIMITED_WIDTH, markup=False, emoji=False, highlight=False).print(table)


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_format_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_format_value, value))})"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    # Escaped, so that a name in a file cannot send control sequences to the terminal.
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
