"""Timing, shared protocols and table output for the benchmarks.

A benchmark script is a list of sections. A section is a generator that takes the parsed options and yields `Row`s.
ampkit and its peers run in one process with the same thread count, so their time ratios are comparable across machines.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

import ampkit


class Row(NamedTuple):
    """One table row: the quantity, ampkit's value, and the name and value of the peer if there is one."""

    quantity: str
    ampkit: str
    peer: str = ""


def format_values(values: str | ArrayLike, unit: str = "", digits: int = 3) -> str:
    """Format a number or a sequence of numbers to `digits` significant digits. A string is returned unchanged."""
    if isinstance(values, str):
        return values
    return ", ".join(f"{float(f'{value:.{digits}g}'):,g}" for value in np.ravel(values)) + unit


def make_row(
    quantity: str,
    value: str | ArrayLike,
    peers: dict[str, str | ArrayLike] | None = None,
    *,
    unit: str = "",
    digits: int = 3,
) -> Row:
    """Build a row from ampkit's `value` and each peer's value by name, formatted by `format_values`."""
    peer_cells = (f"{name}: {format_values(values, unit, digits)}" for name, values in (peers or {}).items())
    return Row(quantity, format_values(value, unit, digits), "; ".join(peer_cells))


def parse_options(description: str, section_names: list[str]) -> argparse.Namespace:
    """Parse the command-line options that all benchmark scripts share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the directory that contains the data sets")
    parser.add_argument("--threads", type=int, default=1, help="the thread count for ampkit and its peers")
    parser.add_argument(
        "--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the Fashion-MNIST directory"
    )
    parser.add_argument("--only", nargs="+", choices=section_names, default=section_names, help="the sections to run")
    return parser.parse_args()


def run_sections(title: str, *sections: Callable[[argparse.Namespace], Iterable[Row]]) -> None:
    """Print the sections' rows as one Markdown table. `--only speed` selects the section `benchmark_speed`."""
    sections_by_name = {section.__name__.removeprefix("benchmark_"): section for section in sections}
    title = title.strip().splitlines()[0]
    options = parse_options(title, list(sections_by_name))
    print(f"\n### {title}\n\n| what | ampkit | peer |\n| --- | --- | --- |", flush=True)
    for name in options.only:
        with threadpool_limits(options.threads):
            for row in sections_by_name[name](options):
                print(f"| {' | '.join(row)} |", flush=True)


def time_call[T](function: Callable[[], T], repeat_count: int = 3, *, warm_up: bool = True) -> tuple[T, float]:
    """Return the last result and the minimum wall time in seconds of `repeat_count` calls of `function`."""
    if warm_up:
        function()
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return result, min(durations)


def time_reference_product() -> float:
    """Return the seconds for one float32 (1000, 784) by (784, 784) matrix product, a machine-independent time unit."""
    left, right = np.ones((1000, 784), np.float32), np.ones((784, 784), np.float32)
    return time_call(lambda: left @ right, 20)[1]


def run_in_subprocess(script: str, thread_count: int) -> list[float]:
    """Run Python source in a new process. Return the numbers that it prints, then its peak memory in GB (Linux)."""
    script += "\nprint(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024 / 1e9)"
    environment = os.environ | {"OMP_NUM_THREADS": str(thread_count), "OPENBLAS_NUM_THREADS": str(thread_count)}
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parent, text=True
    )
    return [float(token) for token in output.split()]


def compute_error_db(estimate: np.ndarray, truth: np.ndarray) -> float:
    """Return the squared error of `estimate` relative to the energy of `truth`, in dB."""
    return float(10 * np.log10(np.sum(np.abs(estimate - truth) ** 2) / np.sum(np.abs(truth) ** 2) + 1e-30))


def compute_gaussian_estimate(examples, y, A):
    """Return the noiseless posterior mean under the examples' mean and sample covariance."""
    mean, covariance = examples.mean(0), np.cov(examples.T)
    return mean + np.linalg.solve(A @ covariance @ A.T, (y - A @ mean).T).T @ A @ covariance


def compute_signal_mse(result: ampkit.Result, signals: np.ndarray) -> np.ndarray:
    """Return the mean squared error of `result.mean` for each row of `signals`."""
    return ((result.mean.reshape(signals.shape) - signals) ** 2).mean(1)


def load_test_images(directory: str | Path, count: int = 1000) -> np.ndarray:
    """Load the first `count` test images of MNIST or Fashion-MNIST, with shape (count, 784) and values in [0, 1]."""
    images = ampkit.io.read_array(Path(directory, "t10k-images-idx3-ubyte.gz"))
    return images[:count].reshape(count, -1).astype(float)


def simulate_measurements(signals: np.ndarray, row_count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return `y` and `A` by the protocol of Tramel et al. (2016): a Gaussian matrix and a noise variance of 1e-8."""
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((row_count, signals.shape[1])) / signals.shape[1] ** 0.5
    return signals @ A.T + 1e-4 * rng.standard_normal((len(signals), row_count)), A
