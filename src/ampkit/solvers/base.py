"""The contract of a measurement step."""

import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from ampkit.backend.types import Array, NamedArrays
from ampkit.solvers.problem import Problem
from ampkit.steps import Batch, Estimate, Evidence, InitialEstimate


class Observations(NamedTuple):
    """What stays constant during a run. It is in working units, and each scalar is a (batch, 1) column."""

    batch: Batch
    y: Array  # (batch, M). Behind a channel, a rough A x.
    unit: Array  # What the measurements were divided by.
    power: Array  # The expected mean of |A x|².
    noise_var: Array  # As given, or the first estimate if it is learned.
    min_noise_var: Array  # The given noise variance, or that of rounding.
    rough_noise_var: Array  # The further error variance of `y` behind a channel.
    channel_input: Array | None  # The user's measurements, as the channel takes them.


class Message(NamedTuple):
    """What a solver takes from an estimate. The driver damps every field."""

    mean: Array
    error: Array  # The expected squared error of `mean`.
    response: Array  # σ² times the divergence. For a posterior it is `error`.


class Fit(NamedTuple):
    """How well a message explains the measurements, as (batch, 1) columns."""

    noise_var: Array  # As given, or as learned so far.
    residual: Array  # The out-of-sample error that the solver observes.
    predicted: Array  # The part of `residual` that the message's error and the noise account for.
    signal_error: Array  # The message's part of `predicted`.
    in_sample_residual: Array | None = None  # The mean of |y - A mean|², if the solver has it for free.
    channel_state: object = None
    # From a solver that refits the operator, which the diagnosis then does not apply. Above 1 means "does not fit".
    model_error: Array | None = None
    # Noise that the measurements show directly, which cannot have absorbed a mistake.
    measured_noise_var: Array | None = None
    tolerance_factor: Array | None = None  # Above 1 where the steps that follow this one will add up to little.


class Solver[StateT = Any](ABC):
    """Turns the data into Gaussian evidence on the signal.

    One instance serves all chunks of a batch, from any thread, so whatever changes during a run is in its state: a
    `NamedTuple` that only the solver reads, whose arrays have one row per signal.
    """

    name: str  # For `Result.solver`.
    damping = 0.0
    min_iterations = 2
    default_max_iterations = sys.maxsize  # It can only lower the step's default.
    tolerance_range = 0.0, 1.0  # The default tolerance is the step's, clipped to this range.
    uses_initial_estimate = True  # Whether to start from the step's `prepare_initial_estimate`.
    has_fixed_schedule = False  # It runs `min_iterations` steps, whatever the start, tolerance and damping.
    is_oscillatory = False  # A run that does not converge moves among plausible answers, which are averaged.
    models_correlations = False  # Its variances allow for columns that resemble each other.
    reports_variance = True  # If not, its estimates carry a nominal variance, which calibration replaces.
    draw_count = 1  # If more, each run is one posterior draw, and the result pools that many.
    supports_devices = False  # Its methods take arrays of any library, on any device, if the step's do.

    def __init__(self, problem: Problem) -> None:
        self.problem, self.operator = problem, problem.operator

    @abstractmethod
    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, StateT]:
        """Return the first message and state, from an estimate that has seen no evidence."""

    @abstractmethod
    def measure(self, message: Message, data: Observations, state: StateT) -> tuple[Evidence, Fit, StateT]:
        """Return the evidence that the measurements add to `message`, its fit, and the next state."""

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: StateT, step_state: S
    ) -> tuple[Estimate, S]:
        """Run the signal step. A solver overrides this if its step needs more than the evidence."""
        return self.problem.step.step(evidence, data.batch, step_state)

    def compute_message(self, estimate: Estimate, evidence: Evidence | None = None) -> Message:
        """Return the next message, from the estimate that the signal step made of `evidence`."""
        error = self.problem.compute_seen_mean(estimate.variance)
        return Message(estimate.mean, error, error)

    def finalize(self, estimate: Estimate, data: Observations, state: StateT, step_state: object) -> Estimate:
        """Return the final estimate of signals that have stopped, in the signal step's coordinates."""
        return estimate

    def get_learned_parameters(self, data: Observations, state: StateT) -> NamedArrays:
        """Return entries of `Result.learned` for signals that have stopped, in the user's units.

        Each value has one row per signal: an array, or a list of numbers, strings or arrays of one shape. Every call
        must return the same keys.
        """
        return {}
