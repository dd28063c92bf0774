"""Large, regular text tables, through pandas' parser on several threads and in bounded memory."""

import io
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.cells import SUMMARY_LABEL
from ampkit.io.tables import Layout

# A chunk has about this many cells, which stay in cache. A wide table gets more, up to the second number, since the
# parser has an overhead for each column of each chunk.
CHUNK_CELLS = 1 << 17
MAX_CHUNK_CELLS = 1 << 20
MIN_CHUNK_ROWS = 320
_RETAINED_BYTES = 30 << 20
_MAX_THREAD_COUNT = 4  # Each thread has its own chunk in memory.


class _ByteRange(io.FileIO):
    """A file that ends at byte `stop`."""

    def __init__(self, path: Path, start: int, stop: int, rejects_comments: bool) -> None:
        super().__init__(path)
        self.stop = stop
        self.rejects_comments = rejects_comments
        self.seek(start)

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(min(self.stop - self.tell(), size if size and size > 0 else self.stop))
        if self.rejects_comments and (b"#" in data or b"%" in data):
            raise ValueError("a possible comment")
        return data

    read1 = read


def _count_lines(path: Path, start: int, stop: int) -> int:
    with _ByteRange(path, start, stop, rejects_comments=False) as file:
        count = 0
        data = b""
        for data in iter(partial(file.read, 1 << 18), b""):
            count += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return count + (not data.endswith(b"\n"))


def _parse_range(path: Path, layout: Layout, start: int, stop: int, output: Array) -> Array:
    """Parse the bytes from `start` to `stop` into the leading rows of `output`, and return those rows."""
    import pandas

    is_partial = len(layout.columns) < layout.width
    row_count = 0
    cell_count = min(max(CHUNK_CELLS, MIN_CHUNK_ROWS * layout.width), MAX_CHUNK_CELLS)
    with _ByteRange(path, start, stop, rejects_comments=is_partial) as file:
        for frame in pandas.read_csv(
            file,
            sep=r"\s+" if layout.separator == " " else layout.separator,
            decimal=layout.decimal,
            header=None,
            dtype=dict.fromkeys(range(layout.width), "S1") | dict.fromkeys(layout.columns, "f8")
            if is_partial
            else float,
            na_filter=False,
            low_memory=False,
            chunksize=1 + cell_count // layout.width,
        ):
            if frame.shape[1] != layout.width or any(any(frame[index]) for index in layout.empty_columns):
                raise ValueError("ragged rows")
            values = np.asarray(frame[layout.columns] if is_partial else frame, float)
            np.copyto(output[row_count : row_count + len(values)].reshape(values.shape), values)
            row_count += len(values)
    return output[:row_count]


def parse_regular_table(path: Path, layout: Layout) -> Array:
    """Return the numbers that `layout` selects. Raises `ValueError` unless every line is a plain data row."""
    size = path.stat().st_size
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)
    with path.open("rb") as file:
        if re.search(rb"\0|\r[^\n]", b"".join(islice(file, layout.first_line - 1)) + file.peek()[:256]):
            raise ValueError("UTF-16, or line ends that shift the line numbers")
        start = file.tell()
        offsets = {
            file.seek(offset) + len(file.readline())
            for offset in np.linspace(start, size, thread_count + 1)[1:].astype(int)
        }
        file.seek(max(start, size - 4096))
        labels = [line.partition(layout.separator)[0] for line in file.read().decode(errors="replace").splitlines()]
    # In a column that it does not convert, pandas notices neither a total nor a gap between spaces.
    if len(layout.columns) < layout.width and (layout.separator == " " or any(map(SUMMARY_LABEL.match, labels))):
        raise ValueError("irregular rows")
    # pandas frees its buffers after each chunk. Freeing one larger block first makes glibc keep them for reuse.
    np.empty(_RETAINED_BYTES, np.uint8)
    with ThreadPoolExecutor(thread_count) as pool:
        starts = sorted({start, *offsets})[:-1]
        stops = sorted(offsets)
        first_rows = np.cumsum([0, *pool.map(partial(_count_lines, path), starts, stops)])
        if first_rows[-1] * len(layout.columns) > size:
            raise ValueError("mostly blank lines")
        table = np.empty((first_rows[-1], len(layout.columns)))
        parts = list(pool.map(partial(_parse_range, path, layout), starts, stops, np.split(table, first_rows[1:-1])))
    row_count = sum(map(len, parts))
    has_gaps = row_count - len(parts[-1]) < first_rows[-2]  # Blank lines leave rows unused.
    return np.concatenate(parts) if has_gaps else table[:row_count]
