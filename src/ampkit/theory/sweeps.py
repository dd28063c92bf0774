"""Measured phase diagrams: recoveries over a grid of rates and densities, in parallel and resumable."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.progress import show_progress
from ampkit.backend.tasks import map_tasks
from ampkit.backend.threads import parallel_map
from ampkit.backend.types import Array, PathName
from ampkit.inference.validation import as_signal_step
from ampkit.metrics import compute_correlation, compute_mse
from ampkit.operators.ensembles import ENSEMBLES, random_matrix
from ampkit.priors.checkpoints import open_checkpoint
from ampkit.priors.scalar import GaussBernoulli
from ampkit.recovery import recover
from ampkit.steps import SignalStep, is_thread_safe

FIELDS = ("mse", "power", "correlation", "density")


@dataclass(frozen=True)
class PhaseDiagram:
    """Each recovery of a sweep, as (rates, signals) arrays. `density` is a signal's fraction of non-zero entries."""

    rates: Array
    mse: Array
    power: Array
    correlation: Array
    density: Array

    @property
    def success(self) -> Array:
        """Whether the error is under -40 dB."""
        return self.mse <= 1e-4 * self.power

    def grid(self, values: Array, edges: Any = None) -> tuple[Array, Array]:
        """Return the densities, and the (rates, densities) means of `values`. `edges` bins them; empty bins are NaN."""
        if edges is None:
            densities, column = np.unique(self.density[0], return_inverse=True)
        else:
            edges = np.asarray(edges)
            densities, column = (edges[1:] + edges[:-1]) / 2, np.digitize(self.density[0], edges) - 1
        members = column[:, None] == np.arange(len(densities))
        return densities, values.astype(float) @ members / np.where(members.any(0), members.sum(0), np.nan)


@dataclass(frozen=True)
class Trial:
    """Measures signals with a new random matrix and recovers them."""

    prior: SignalStep | None
    signals: Array | None
    size: int
    count: int
    matrix: str
    noise_var: float
    seed: int

    def __call__(self, cell: tuple[float, float | None]) -> Array:
        """`FIELDS` by signals, at one rate, for the given signals or for drawn ones of one density."""
        (rate, density), prior, signals = cell, self.prior, self.signals
        rows = max(1, round(rate * self.size))
        rng = np.random.default_rng([self.seed, rows, round(1e6 * (density or 0))])
        if signals is None:
            assert density is not None
            active = rng.random((self.count, self.size)).argsort(1) < max(1, round(density * self.size))
            signals = active * rng.standard_normal(active.shape)
            prior = GaussBernoulli(density) if prior is None else prior
        flat, A = signals.reshape(len(signals), -1), random_matrix(rows, self.size, self.matrix, rng)
        y = flat @ A.T + self.noise_var**0.5 * rng.standard_normal((len(flat), rows))
        mean = recover(y, A, prior, noise_var=self.noise_var, shape=signals.shape[1:], progress=False).mean.reshape(
            flat.shape
        )
        return np.stack(
            [compute_mse(mean, flat), compute_mse(0 * flat, flat), compute_correlation(mean, flat), (flat != 0).mean(1)]
        )


def phase_diagram(
    rates: Any,
    densities: Any = None,
    *,
    prior: Any = None,
    signals: Any = None,
    size: int = 500,
    trials: int = 20,
    matrix: str = "gaussian",
    noise_var: float = 0.0,
    checkpoint: PathName | None = None,
    client: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> PhaseDiagram:
    """Recover signals at each M/N in `rates`.

    Args:
        rates: The values of M/N.
        densities: The values of K/N, for drawn signals with Gaussian non-zero entries.
        prior: What recovers them. None is the true prior for drawn signals, and self-tuning for given ones.
        signals: Real signals to use instead, with the signals first.
        size: N, for drawn signals.
        trials: Drawn signals per cell. They share one matrix.
        matrix: "gaussian", "rademacher" (±1) or "sparse". Entries have variance 1/N.
        noise_var: The variance of the noise, which the solver is told.
        checkpoint: A file that keeps finished cells, and from which the sweep resumes.
        client: A `dask.distributed.Client` to run the cells on. By default they run on this machine's threads.
        progress: Whether to show a progress bar. By default, only on a terminal.
        seed: Seeds the signals, matrices and noise.

    Raises:
        ValueError: If both or neither of `densities` and `signals` are given, or `checkpoint` is another sweep's.
        OSError: If `checkpoint` is not writable, or another job is using it.
    """
    if (densities is None) == (signals is None):
        raise ValueError("phase_diagram takes either densities or signals")
    checks.check_choice("matrix", matrix, ENSEMBLES)
    rates = [
        checks.check_number("each rate", rate, 0, 10, "(]") for rate in np.ravel(checks.check_array("rates", rates))
    ]
    columns: list[float | None] = [None]
    if signals is None:
        columns = [
            checks.check_number("each density", value, 0, 1, "(]")
            for value in np.ravel(checks.check_array("densities", densities))
        ]
    else:
        signals = np.atleast_2d(checks.check_array("signals", signals))
        size = signals[0].size
    step = None if prior is None else as_signal_step(prior)
    trial = Trial(
        step,
        signals,
        checks.check_integer("size", size),
        checks.check_integer("trials", trials),
        matrix,
        checks.check_number("noise_var", noise_var, 0),
        seed,
    )
    cells = list(product(rates, columns))
    with (
        open_checkpoint(checkpoint, lambda: (trial, cells)) as opened,
        show_progress("Sweeping", len(cells), progress) as advance,
    ):
        finished, lock = snapshot.arrays if (snapshot := opened.load()) else {}, threading.Lock()
        advance(len(finished))

        def store_outcome(index: int, outcome: Array) -> None:
            with lock:
                finished[str(index)] = outcome
                opened.save({}, dict(finished))
                advance(1)

        pending = [index for index in range(len(cells)) if str(index) not in finished]
        _run_cells(trial, {index: cells[index] for index in pending}, store_outcome, client)
    table = np.stack([finished[str(index)] for index in range(len(cells))], 1).reshape(len(FIELDS), len(rates), -1)
    return PhaseDiagram(np.array(rates), *table)


def _run_cells(trial: Trial, cells: dict[int, Any], store_outcome: Callable[[int, Array], None], client: Any) -> None:
    if client is not None:
        with closing(map_tasks(client, trial, cells.items())) as outcomes:
            for index, outcome in outcomes:
                store_outcome(index, outcome)
    elif trial.prior is None or is_thread_safe(trial.prior):
        parallel_map(lambda index: store_outcome(index, trial(cells[index])), list(cells))
    else:
        for index, cell in cells.items():
            store_outcome(index, trial(cell))
