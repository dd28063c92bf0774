"""The generalized RBM prior of Tramel et al. (2016), and their baseline that models only the support."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import logit

from ampkit.backend import checks
from ampkit.backend.arrays import create_full
from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.types import Array, NamedArrays, PathName, Shape
from ampkit.priors.checkpoints import Checkpoint, open_checkpoint
from ampkit.priors.examples import Examples, as_training_examples
from ampkit.priors.factorized import Marginals, UnitPrior, fit_marginals
from ampkit.priors.rbm.machine import Machine, TAPState
from ampkit.priors.rbm.training import TrainingOptions, train_machine
from ampkit.priors.subspace import compute_covariance_factors
from ampkit.steps import (
    Batch,
    Estimate,
    Evidence,
    InitialEstimate,
    IterationDefaults,
    LinearModel,
    Measurements,
    StepTraits,
)
from ampkit.units.formulas import sigmoid
from ampkit.units.kernels import FIELD, LOG_ODDS, PRECISION
from ampkit.units.layer import KINDS, Layer, Moments, match_moments

MAX_WEIGHT_COUNT = 200_000_000  # Training then needs about 8 GB.
_MAX_DEFAULT_STEP_COUNT = 6000  # Accuracy against training time.
_HIDDEN_DAMPING = 0.5  # Stability of warm inference against its speed.
_RESTART_DAMPING = 0.5  # Of AMP under Algorithm 1.
_CHAIN_COUNT = 200  # Stored hidden states, from which sampling and the fixed points of ln Z start.
_BURN_IN_STEP_COUNT = 50  # Gibbs steps between an example and a stored state, so that no example is stored.


@dataclass(frozen=True, eq=False)
class _BoltzmannPrior(UnitPrior[TAPState]):
    hidden: int = 784
    hidden_units: str = "binary"
    inference: str = "warm"
    method: str = "tap"
    optimizer: str = "adam"
    epochs: float | None = None
    batch_size: int = 100
    learning_rate: float = 0.006
    weight_decay: float = 3e-4
    momentum: float = 0.5
    sweeps: int = 2
    least_precision: float | None = 8.0
    seed: int = 0

    _warm_damping: ClassVar[float] = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, minimum in (("hidden", 1), ("batch_size", 2), ("sweeps", 1), ("seed", 0)):
            checks.check_integer(name, getattr(self, name), minimum)
        checks.check_choice("hidden_units", self.hidden_units, KINDS)
        checks.check_choice("inference", self.inference, ("warm", "restart"))
        checks.check_choice("method", self.method, ("tap", "cd"))
        checks.check_choice("optimizer", self.optimizer, ("adam", "momentum"))
        checks.check_number("epochs", 1 if self.epochs is None else self.epochs, 0, ends="(]")
        checks.check_number("learning_rate", self.learning_rate, 0, ends="(]")
        checks.check_number("weight_decay", self.weight_decay, 0)
        checks.check_number("least_precision", self.least_precision or 0)
        checks.check_number("momentum", self.momentum, 0, 1, "[)")

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Return the settings of Tramel et al. (2016), Algorithm 1 and 150 epochs with momentum, with `changes`."""
        rate = 0.005 if cls is SupportRBM else 0.01
        settings = {"inference": "restart", "optimizer": "momentum", "epochs": 150, "learning_rate": rate}
        return cls(**{**settings, "weight_decay": 0.001, "sweeps": 5, "least_precision": None, **changes})

    @cached_property
    def traits(self) -> StepTraits:
        damping = _RESTART_DAMPING if self.inference == "restart" else self._warm_damping
        defaults = IterationDefaults(tolerance=0.1, max_iterations=150, damping=damping, misfit_limit=3.0)
        is_warm = self.inference == "warm"  # Algorithm 1 tests for convergence after each sweep.
        return self._create_traits(defaults, entry_precision=True, trusts_variance=True, supports_devices=is_warm)

    def _get_array_shapes(self, size: int) -> dict[str, Shape]:
        shapes = {"weights": (size,), "hidden": (3,), "seeds": (-1,), "hidden_start": ()}
        return super()._get_array_shapes(size) | {name: (*shape, self.hidden) for name, shape in shapes.items()}

    def fit(
        self,
        X: Any,
        *,
        checkpoint: PathName | Checkpoint | None = None,
        progress: bool | None = None,
        time_limit: float | None = None,
    ) -> Self:
        """Return a prior fitted to the examples, whose range it also learns.

        Args:
            X: `(examples, *signal_shape)`, at least 5 of them. It may be a memory map or an HDF5 dataset.
            checkpoint: A file that is written during training and on Ctrl-C. The same call resumes from it.
            progress: Whether to show a progress bar. By default, only on a terminal.
            time_limit: Seconds into which the schedule is compressed, if it would take longer.

        Raises:
            ValueError: If `X` is not finite or is too large, or `checkpoint` belongs to another job.
            OSError: If `checkpoint` is not writable, or another job is using it.
            FloatingPointError: If training diverges.
        """
        examples = as_training_examples(X)
        if examples.size * self.hidden > MAX_WEIGHT_COUNT:
            raise ValueError(
                f"{examples.size:,} entries by {self.hidden:,} hidden units exceeds the limit of "
                f"{MAX_WEIGHT_COUNT:,} weights"
            )
        if time_limit is not None:
            checks.check_number("time_limit", time_limit, 0, ends="(]")
        with open_checkpoint(checkpoint, lambda: (type(self), self.settings, examples.fingerprint)) as opened:
            marginals, visible, encode = self._initialize_visible(examples)
            arrays = self._train(examples, visible, encode, opened, progress, time_limit)
        arrays["factors"] = compute_covariance_factors(examples, marginals.unit)
        if visible is not marginals.layer:
            arrays["support"] = visible.parameters
        return self._with_marginals(examples, marginals, arrays)

    @abstractmethod
    def _initialize_visible(self, examples: Examples) -> tuple[Marginals, Layer, Callable[[Array], Array]]:
        """Return the marginals, the machine's visible layer, and the map from examples to that layer's values."""

    def _initialize_machine(self, visible: Layer, center: Array, rng: np.random.Generator) -> Machine:
        """Return a weakly coupled machine in which the coupling does not move either layer's mean."""
        weights, ones = 0.01 * rng.standard_normal((visible.size, self.hidden), np.float32), np.ones(self.hidden)
        hidden = match_moments(self.hidden_units, 0.2 * ones, 0.5 * ones, 0.06 * ones, 0, 1)
        if not hidden.is_bounded:
            hidden.parameters[[PRECISION, FIELD, LOG_ODDS]] = [[1], [0], [-2 * hidden.has_spike]]
        hidden.parameters[FIELD] -= center @ weights
        visible.parameters[FIELD] -= weights @ hidden.moments(0.0, center @ weights).mean[0]
        return Machine(visible, hidden, weights)

    def _train(
        self,
        examples: Examples,
        visible: Layer,
        encode: Callable[[Array], Array],
        checkpoint: Checkpoint,
        progress: bool | None,
        time_limit: float | None,
    ) -> NamedArrays:
        def draw_batch(rng: np.random.Generator) -> Array:
            rows, inverse = np.unique(rng.integers(examples.count, size=self.batch_size), return_inverse=True)
            return np.take(encode(examples.read_rows(rows)), rng.permutation(inverse), 0)

        step_count = min(_MAX_DEFAULT_STEP_COUNT, 300 + examples.count // 2)
        if self.epochs:
            step_count = max(1, round(self.epochs * examples.count / self.batch_size))
        settings: dict[str, Any] = self.settings | {"step_count": step_count, "time_limit": time_limit}
        options = TrainingOptions(**{item.name: settings[item.name] for item in fields(TrainingOptions)})
        rng, center = np.random.default_rng(self.seed), visible.moments().mean[0]
        machine = self._initialize_machine(visible, center, rng)
        machine = train_machine(machine, center, draw_batch, options, checkpoint, progress)
        samples = machine.run_gibbs(encode(examples.draw(_CHAIN_COUNT, rng)), _BURN_IN_STEP_COUNT, rng)
        return {
            "weights": machine.weights,
            "hidden": machine.hidden.parameters,
            "seeds": machine.clamp_visible(samples).hidden_mean.astype(np.float16),
            "hidden_start": machine.clamp_visible(encode(examples.draw(2000, rng))).hidden_mean.mean(0),
        }

    @abstractmethod
    def _get_machine_visible(self) -> Layer: ...

    @cached_property
    def machine(self) -> Machine:
        """The Boltzmann machine, over (x - offset) / unit."""
        arrays, bounds = self._get_parameters()[1], (0.0, 1.0) if self.hidden_units.startswith("truncated") else ()
        hidden = Layer(self.hidden_units, arrays["hidden"].copy(), *bounds)
        return Machine(self._get_machine_visible(), hidden, arrays["weights"])

    def initialize_state(self, batch: Batch) -> tuple[Estimate, TAPState]:
        hidden_mean = create_full((batch.shape[0], self.hidden), self.arrays["hidden_start"], np.float32, batch.unit)
        visible_mean = create_full(batch.shape, 0.0, np.float32, batch.unit)
        state = TAPState(visible_mean, hidden_mean, get_namespace(hidden_mean).zeros_like(hidden_mean))
        return self._get_marginal_estimate(batch), state

    def prepare_initial_estimate(self, model: LinearModel) -> Callable[[Measurements], InitialEstimate] | None:
        return None if self.inference == "restart" else super().prepare_initial_estimate(model)

    def _run_inference(
        self, precision: Array | float, field: Array, state: TAPState, to_fixed_point: bool
    ) -> tuple[Moments, TAPState]:
        machine = self.machine
        if self.inference == "restart":  # Algorithm 1.
            zeros = np.zeros_like(state.hidden_mean)
            state = TAPState(machine.visible.moments(precision, field).mean, zeros, zeros)
            max_sweeps, damping = (200, 0.5) if to_fixed_point else (20, 0.0)
            return machine.find_fixed_point(
                state, precision, field, max_sweeps=max_sweeps, tolerance=1e-3, damping=damping
            )
        if to_fixed_point:
            return machine.find_fixed_point(state, precision, field)
        visible = machine.update_visible(state, precision, field)
        return visible, machine.update_hidden(state, visible.mean, visible.variance, _HIDDEN_DAMPING)[1]

    @abstractmethod
    def _compute_posterior(
        self, evidence: Evidence, state: TAPState, to_fixed_point: bool
    ) -> tuple[Estimate, TAPState]: ...

    def step(self, evidence: Evidence, batch: Batch, state: TAPState) -> tuple[Estimate, TAPState]:
        return self._compute_posterior(evidence, state, False)

    def step_to_fixed_point(self, evidence: Evidence, batch: Batch, state: TAPState) -> Estimate:
        return self._compute_posterior(evidence, state, True)[0]

    def _compute_chain_starts(self) -> Array:
        machine = self.machine
        return machine.visible.moments(0.0, self.arrays["seeds"].astype(np.float32) @ machine.weights.T).mean

    def _sample_visible(self, count: int, steps: int, rng: np.random.Generator) -> Array:
        starts = self._compute_chain_starts()
        rows = rng.integers(len(starts), size=checks.check_integer("count", count))
        return self.machine.run_gibbs(starts[rows], checks.check_integer("steps", steps), rng)


@dataclass(frozen=True, eq=False)
class GRBM(_BoltzmannPrior):
    """A restricted Boltzmann machine over the signal's values, with any kind of unit on either layer.

    Args:
        hidden: The number of hidden units.
        hidden_units: Their kind, one of `units.KINDS`.
        inference: "warm" keeps the hidden layer and sweeps once per AMP step; "restart" is Algorithm 1 of
            Tramel et al. (2016).
        method: "tap", or "cd" for contrastive divergence.
        optimizer: "adam" (centered, with a decaying rate) or "momentum" (plain gradient ascent).
        epochs: Passes over the examples. The default is at most 6,000 batches.
        batch_size: Examples, and TAP fixed points, per step.
        learning_rate: The step size.
        weight_decay: The ℓ2 penalty on the weights.
        momentum: For the "momentum" optimizer.
        sweeps: TAP sweeps or Gibbs steps per batch.
        least_precision: A lower bound on the visible slabs' precision U, in units where the examples' standard
            deviation is 0.3. The most likely slabs for digits are U-shaped, and with those AMP does not converge.
            None sets no bound.
        seed: Seeds the training.
        visible: The visible units' kind. "auto" takes truncated Gauss-Bernoulli, or truncated Gaussian where the
            examples have few zeros.
    """

    visible: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("visible", self.visible, ("auto", *KINDS))

    def _initialize_visible(self, examples: Examples) -> tuple[Marginals, Layer, Callable[[Array], Array]]:
        marginals = fit_marginals(examples, self.visible, self.least_precision)
        return marginals, marginals.layer, marginals.normalize

    def _get_machine_visible(self) -> Layer:
        return self._visible

    def _compute_posterior(
        self, evidence: Evidence, state: TAPState, to_fixed_point: bool
    ) -> tuple[Estimate, TAPState]:
        visible, state = self._run_inference(*self._compute_natural_parameters(evidence), state, to_fixed_point)
        return self._create_estimate(visible.mean, visible.variance), state

    def compute_inclusion_probability(self, evidence: Evidence, batch: Batch, state: TAPState) -> Array | None:
        visible = self.machine.update_visible(state, *self._compute_natural_parameters(evidence))
        return sigmoid(visible.log_slab) if self._visible.has_spike else None

    def warm_start(self, mean: Array, state: TAPState) -> TAPState:
        low, high = self._visible.low, self._visible.high
        return self.machine.clamp_visible(get_namespace(mean).clip(mean - self._shift, low, high))

    @cached_property
    def _log_partition(self) -> float:
        _, state = self.machine.find_fixed_point(self.machine.clamp_visible(self._compute_chain_starts()))
        return float(self.machine.compute_log_partition(state).mean())

    def log_likelihood(self, X: Any) -> Array:
        """Return each signal's TAP log-likelihood, with ln Z averaged over fixed points.

        A non-zero entry counts as a density.

        Args:
            X: One signal, or a batch with the signals first.

        Raises:
            ValueError: If `X` is not finite, or its signals do not have the prior's shape.
        """
        values, layer = self._normalize(X), self._visible
        continuous = 0 if layer.kind == "binary" else np.count_nonzero(values, 1) if layer.has_spike else layer.size
        log_weight = self.machine.compute_log_weight(values)
        return np.asarray(log_weight - self._log_partition - continuous * np.log(self.unit))

    def sample(self, count: int, seed: int = 0, steps: int = 200) -> Array:
        """Draw `count` signals by `steps` Gibbs steps, as a `(count, *signal_shape)` array."""
        return self._denormalize(self._sample_visible(count, steps, np.random.default_rng(seed)))


@dataclass(frozen=True, eq=False)
class SupportRBM(_BoltzmannPrior):
    """BRBM-AMP of Tramel et al. (2016): a binary RBM models which entries are non-zero; their values are independent.

    It takes the arguments of `GRBM`, except `visible`.
    """

    learning_rate: float = 0.004
    least_precision: float | None = None

    _warm_damping = 0.25

    def _initialize_visible(self, examples: Examples) -> tuple[Marginals, Layer, Callable[[Array], Array]]:
        marginals = fit_marginals(examples, "truncated-gauss-bernoulli", self.least_precision)
        support = np.zeros((3, examples.size), np.float32)
        support[FIELD] = logit(((1 - examples.background_fraction) * examples.count + 0.1) / (examples.count + 0.2))
        return marginals, Layer("binary", support), lambda rows: (rows != examples.background).astype(np.float32)

    def _get_machine_visible(self) -> Layer:
        return Layer("binary", self.arrays["support"].copy())

    def _get_array_shapes(self, size: int) -> dict[str, Shape]:
        return super()._get_array_shapes(size) | {"support": (3, size)}

    @cached_property
    def _slab(self) -> Layer:
        return self._visible.slab()

    @cached_property
    def _slab_log_partition(self) -> Constant:
        return Constant(self._visible.moments().log_slab)

    def _compute_posterior(
        self, evidence: Evidence, state: TAPState, to_fixed_point: bool
    ) -> tuple[Estimate, TAPState]:
        log_slab, mean, variance = self._slab.moments(*self._compute_natural_parameters(evidence))
        # The evidence for a non-zero entry is the partition function of its normalised slab.
        field = log_slab - self._slab_log_partition.match(log_slab)
        support, state = self._run_inference(0.0, field, state, to_fixed_point)
        variance = support.mean * variance + support.variance * mean * mean
        return self._create_estimate(support.mean * mean, variance), state

    def compute_inclusion_probability(self, evidence: Evidence, batch: Batch, state: TAPState) -> Array:
        log_slab = self._slab.moments(*self._compute_natural_parameters(evidence)).log_slab
        return self.machine.update_visible(state, 0.0, log_slab - self._slab_log_partition.match(log_slab)).mean

    def sample(self, count: int, seed: int = 0, steps: int = 200) -> Array:
        """Draw `count` signals, their supports by `steps` Gibbs steps, as a `(count, *signal_shape)` array."""
        rng = np.random.default_rng(seed)
        support = self._sample_visible(count, steps, rng)
        return self._denormalize(support * self._slab.sample(np.zeros_like(support), rng))
