"""Reading large text files.

Each read runs in a new process, after the imports, so that its peak memory is its own.
"""

import io
import tempfile
from pathlib import Path

import numpy as np
from harness import make_row, run_in_subprocess, run_sections

FILE_BYTES = 100_000_000
# The number format, the column count, the separator and the decimal mark.
DIALECTS = [("%.18e", 100, ",", "."), ("%.6g", 10, ",", "."), ("%.8g", 2000, ",", "."), ("%.8g", 100, ";", ",")]
PROGRAM = """
import time, pandas
from ampkit.io import read_array
print(int(open('/proc/self/status').read().split('VmRSS:')[1].split()[0]) * 1024 / 1e9)
for _ in range(3):
    start = time.perf_counter()
    {call}
    print(time.perf_counter() - start)
"""


def measure_read(call, array_bytes, thread_count):
    """Return the least seconds of `call`, and its added peak memory over `array_bytes`."""
    initial_gb, *seconds, peak_gb = run_in_subprocess(PROGRAM.format(call=call), thread_count)
    return min(seconds), (peak_gb - initial_gb) * 1e9 / array_bytes


def benchmark_csv(options):
    for number_format, column_count, separator, decimal in DIALECTS:
        block = np.random.default_rng(0).standard_normal((40_000 // column_count, column_count))
        np.savetxt(buffer := io.StringIO(), block, number_format, separator)
        text = buffer.getvalue().replace(".", decimal)
        repeat_count = FILE_BYTES // len(text)
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "table.csv")).write_text(text * repeat_count)
            peer_call = f"pandas.read_csv({str(path)!r}, header=None, sep={separator!r}, decimal={decimal!r})"
            (seconds, memory), (peer_seconds, peer_memory) = (
                measure_read(call, block.nbytes * repeat_count, options.threads)
                for call in (f"read_array({str(path)!r})", peer_call)
            )
        label = f"100 MB CSV, {column_count:,} columns of `{number_format}`{', decimal commas' * (decimal == ',')}"
        yield make_row(f"{label}: time", seconds, {"`pandas.read_csv`": peer_seconds}, unit=" s", digits=2)
        yield make_row(
            f"{label}: memory over the array's", memory, {"`pandas.read_csv`": peer_memory}, unit="x", digits=2
        )


if __name__ == "__main__":
    run_sections(__doc__, benchmark_csv)
