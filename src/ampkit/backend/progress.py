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
def show_progress(label: str, total: float | None, show: bool | None) -> Iterator[Callable[[float], None]]:
    """Display a progress bar on stderr, and yield a function that advances it by an amount of work.

    Args:
        label: The text beside the bar.
        total: The amount of work at 100%, or None if it is unknown.
        show: Whether to display the bar. None displays it only on a terminal.
    """
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda amount: None
        return
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    with Progress(*columns, console=_get_console(), transient=show is None) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
