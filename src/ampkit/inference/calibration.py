"""Error that a run cannot see. Each calibrator synthesises signals, measures and recovers them, and fits the error."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import ProbeStream, create_probe_rng, draw_gaussian_noise, select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.driver import run_solver
from ampkit.inference.initialization import Start
from ampkit.inference.outcome import Outcome, pool_draws, replace_rows
from ampkit.solvers.base import Solver
from ampkit.solvers.problem import Problem

_DRAW_INDEX_STRIDE = 1 << 40  # Keeps the seeds of further posterior draws apart from every signal's index.


class Trial(NamedTuple):
    """The recovery of synthetic signals, with a row for each."""

    outcome: Outcome
    scale: Array  # (batch, 1): converts the working units of `outcome` to those of the signals.
    errors: Array  # (batch, N): the squared errors, in the units of the signals.


class Calibrator:
    """Runs one solver, from any thread. This class calibrates nothing: a subclass defines the three hooks."""

    misfit_baseline = 1.0  # The misfit that this operator gives for signals that the prior describes.

    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self.problem = solver.problem

    def run(self, y: Array, indices: Array, start: Array | None, controls: Controls) -> Outcome:
        """Return the calibrated outcome of a chunk. The arguments are those of `run_solver`."""
        outcome = self.recover(y, indices, start, controls)
        rows = np.flatnonzero(self.needs_trial(outcome))
        if not len(rows):
            return outcome
        part, indices = select_rows((outcome, indices), rows)
        rngs = [create_probe_rng(self.problem.spec.seed, index, ProbeStream.CALIBRATION) for index in indices]
        copies = np.stack(list(map(self.synthesize_signals, part.mean, rngs, strict=True)))
        sources = np.arange(len(rows)).repeat(copies.shape[1])
        signals = copies.reshape(len(sources), -1)
        unit, noise_std, indices = select_rows((part.unit, part.noise_std, indices), sources)
        trial = self.run_trial(signals, unit, noise_std, [rngs[row] for row in sources], y, indices, controls)
        return replace_rows(outcome, rows, self.fit_variance(part, trial))

    def recover(self, y: Array, indices: Array, start: Start, controls: Controls) -> Outcome:
        """Return the outcome before calibration."""
        outcome = run_solver(self.solver, y, indices, start, controls, self.misfit_baseline)
        if self.solver.draw_count == 1:
            return outcome
        controls = replace(controls, callback=None)
        offsets = _DRAW_INDEX_STRIDE * np.arange(1, self.solver.draw_count)
        draws = [run_solver(self.solver, y, indices + offset, None, controls) for offset in offsets]
        return pool_draws([outcome, *draws])

    def run_trial(
        self,
        signals: Array,
        unit: Array,
        noise_std: Array,
        rngs: list[np.random.Generator],
        like: Array,
        indices: Array,
        controls: Controls,
    ) -> Trial:
        """Measure `signals * unit` with noise, in the precision of `like`, and recover them."""
        y = simulate_measurements(self.problem, signals * unit, noise_std, rngs, like)
        outcome = self.recover(y, indices, None, replace(controls, callback=None))
        scale = outcome.unit / unit
        return Trial(outcome, scale, square_magnitude(outcome.mean * scale - signals))

    def needs_trial(self, outcome: Outcome) -> Array:
        """Return whether each signal is calibrated on a trial of its own."""
        return np.zeros(len(outcome.mean), bool)

    def synthesize_signals(self, mean: Array, rng: np.random.Generator) -> Array:
        """Return (copies, N) signals whose errors should resemble that of the (N,) estimate `mean`."""
        raise NotImplementedError

    def fit_variance(self, outcome: Outcome, trial: Trial) -> Outcome:
        """Return `outcome` with the variance that `trial` implies. Each signal's copies are adjacent in `trial`."""
        raise NotImplementedError


def simulate_measurements(
    problem: Problem, signals: Array, noise_std: Array, rngs: list[np.random.Generator], like: Array
) -> Array:
    """Measure (batch, N) signals in the user's units and the precision of `like`, each with its own generator."""
    rows = []
    for clean, std, rng in zip(problem.source.apply(signals), noise_std, rngs, strict=True):
        noisy = clean + std * draw_gaussian_noise(rng, clean.shape, clean.dtype)
        rows.append(noisy if problem.channel is None else problem.channel.imitate(noisy, rng))
    y = np.stack(rows)
    return y.astype(np.result_type(like, np.complex64 if np.iscomplexobj(y) else np.float32))
