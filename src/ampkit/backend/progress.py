"""The progress bar of all long-running jobs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


@cache
def _get_console() -> Console:
    """Return the one console, on which nested bars stack instead of overwriting each other."""
    from rich.console import Console

    return Console(stderr=True)


@contextmanager
def show_progress(
    label: str, total: float | None, show: bool | None, show_count: bool = False
) -> Iterator[Callable[[float], None]]:
    """Display a progress bar on stderr, and yield a function that advances it by an amount of work.

    Args:
        label: The text beside the bar.
        total: The amount of work at 100%, or None if it is unknown.
        show: Whether to display the bar. None displays it only on a terminal.
        show_count: Whether to display the amount of finished work as a number.
    """
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda amount: None
        return
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), *[MofNCompleteColumn()] * show_count, TimeElapsedColumn()
    with Progress(*columns, console=_get_console(), transient=show is None) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
