"""A trained denoising network as a prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ampkit.annealing import mix_noise
from ampkit.backend import checks
from ampkit.backend.arrays import cast_like, compute_row_mean
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array, NamedArrays, PathName, Shape
from ampkit.denoisers import planes
from ampkit.denoisers.base import prepare_constant_estimate
from ampkit.priors.base import LearnedPrior
from ampkit.priors.checkpoints import Checkpoint, open_checkpoint
from ampkit.priors.examples import Examples, as_training_examples
from ampkit.priors.imaging.prior import ImagePrior
from ampkit.priors.neural.data import TrainingData
from ampkit.priors.subspace import compute_covariance_factors
from ampkit.steps import (
    Batch,
    Estimate,
    Evidence,
    InitialEstimate,
    IterationDefaults,
    LinearModel,
    Measurements,
    SignalSpec,
    StepTraits,
)

if TYPE_CHECKING:
    from ampkit.priors.neural.networks import Architecture, Network

_WEIGHT_PREFIX = "network."
_MAX_VALIDATION_COUNT = 40
_MIN_EXAMPLE_COUNT = 10  # One in ten is for validation.
MAX_NONSTATIONARY_SIZE = 64  # Images with longer sides are taken to be photographs.
# At these noise levels, the array "usual_variance" stores the 95th percentile of the validation set's mean variance.
_REFERENCE_SIGMAS = np.geomspace(0.01, 10, 10, dtype=np.float32)


def has_torch() -> bool:
    """Return whether PyTorch is installed, without importing it."""
    return find_spec("torch") is not None


@dataclass(frozen=True, eq=False)
class Neural(LearnedPrior[None]):
    """A denoiser trained across noise levels, which gives its variance in the same pass. Needs the `neural` extra.

    Images get a convolutional network, which takes any size; other shapes get a dense one. Where the examples
    are often exactly zero, it also predicts that, so that a recovery can end in exact zeros.

    Args:
        widths: Channels at each resolution, or for a dense network one width.
        blocks: Residual blocks at each resolution, or for a dense network one count.
        stationary: Whether the images are like photographs, with no preferred position, brightness or scale.
            The default is yes above 64 pixels a side. `fit` then returns an `ImagePrior`, with that class's defaults.
        steps: Training batches. Training ends sooner if held-out examples stop improving.
        batch_size: Examples per batch.
        learning_rate: The peak step size.
        seed: Seeds the training.
    """

    widths: tuple[int, ...] | None = None
    blocks: tuple[int, ...] | None = None
    stationary: bool | None = None
    steps: int = 6000
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not has_torch():
            raise ImportError("priors.Neural needs PyTorch: install ampkit's 'neural' extra (pip install '.[neural]')")
        for name in ("widths", "blocks"):
            if getattr(self, name) is not None:
                checks.check_shape(name, getattr(self, name))
        checks.check_integer("steps", self.steps)
        checks.check_integer("batch_size", 1 if self.batch_size is None else self.batch_size)
        checks.check_number("learning_rate", 1 if self.learning_rate is None else self.learning_rate, 0, ends="(]")
        checks.check_integer("seed", self.seed, 0)

    def fit(
        self,
        X: Any,
        *,
        checkpoint: PathName | Checkpoint | None = None,
        progress: bool | None = None,
        time_limit: float | None = None,
    ) -> Self | ImagePrior:
        """Return a prior fitted to at least 10 examples, on a GPU if there is one.

        For stationary images it is `photo-best`, fine-tuned, unless `widths` or `blocks` asks for a new network.
        The arguments and errors are those of `GRBM.fit`.
        """
        from ampkit.priors.neural.networks import Architecture
        from ampkit.priors.neural.training import DenoisingTask
        from ampkit.priors.trainer import Schedule, train_network

        examples = as_training_examples(X, _MIN_EXAMPLE_COUNT)
        if time_limit is not None:
            checks.check_number("time_limit", time_limit, 0, ends="(]")
        design, batch_size, learning_rate = self._choose_design(examples)
        if design["stationary"] and self.widths is None and self.blocks is None:
            defaults = ImagePrior()
            steps = defaults.steps if self.steps == Neural.steps else self.steps
            prior = ImagePrior(steps, self.learning_rate or defaults.learning_rate, self.seed)
            return prior.fit(examples, checkpoint=checkpoint, progress=progress, time_limit=time_limit)
        with open_checkpoint(checkpoint, lambda: (type(self), self.settings, examples.fingerprint)) as opened:
            data = TrainingData(examples, design["stationary"], self.batch_size or batch_size, self.seed)
            has_spike = examples.is_sparse and not data.stationary
            design["spike"] = (examples.background - data.offset) / data.unit if has_spike else None
            design["spike_is_lowest"] = examples.low == examples.background
            validation_count = int(min(_MAX_VALIDATION_COUNT, 1 + self.steps // 50, 3 + (time_limit or np.inf) / 10))
            schedule = Schedule(self.steps, self.learning_rate or learning_rate, time_limit, validation_count)
            create_task = partial(DenoisingTask, Architecture(examples.shape, **design), data, self.seed)
            weights = train_network(create_task, schedule, opened, progress)
        return self._with_weights(data, design, weights)

    def _choose_design(self, examples: Examples) -> tuple[dict[str, Any], int, float]:
        """Return the network's layout as a file stores it, and the default batch size and learning rate."""
        is_image, stationary = len(examples.shape) == 2, self.stationary
        if stationary is None:
            stationary = is_image and min(examples.shape) > MAX_NONSTATIONARY_SIZE
        if stationary and not is_image:
            raise ValueError(f"stationary needs (height, width) images, got examples of shape {examples.shape}")
        widths: Shape
        blocks: Shape
        if stationary:
            widths, blocks, batch_size, learning_rate = (64, 128, 192), (2, 1, 1), 12, 2e-3
        elif is_image:
            widths, blocks, batch_size, learning_rate = (32, 64, 128), (1, 1, 2), 96, 3e-3
        else:
            widths, blocks, batch_size, learning_rate = (int(np.clip(4 * examples.size, 64, 768)),), (2,), 256, 1e-3
        widths = checks.check_shape("widths", self.widths or widths)
        default_blocks = blocks if len(blocks) == len(widths) else (1,) * len(widths)
        blocks = checks.check_shape("blocks", self.blocks or default_blocks)
        if len(blocks) != len(widths):
            raise ValueError(f"blocks must have one count per width, got {blocks} for {widths}")
        return {"widths": widths, "blocks": blocks, "stationary": stationary}, batch_size, learning_rate

    def _with_weights(self, data: TrainingData, design: dict[str, Any], weights: NamedArrays) -> Self:
        examples = data.examples
        arrays = {_WEIGHT_PREFIX + name: values.astype(np.float16) for name, values in weights.items()}
        prior = self._with_parameters(examples, data.unit, data.offset, arrays, design=design)
        if data.stationary:
            return prior
        rng, clean, percentiles = np.random.default_rng(self.seed), data.validation, []
        for sigma in _REFERENCE_SIGMAS:
            noisy = clean + sigma * rng.standard_normal(clean.shape, np.float32)
            variance = prior._network.denoise(noisy, np.full(len(noisy), sigma))[1]
            percentiles.append(np.quantile(variance.reshape(len(noisy), -1).mean(1), 0.95) + 1e-12)
        arrays = arrays | examples.compute_moment_arrays(data.offset, data.unit)
        arrays |= {"factors": compute_covariance_factors(examples, data.unit), "usual_variance": np.array(percentiles)}
        return self._with_parameters(examples, data.unit, data.offset, arrays, design=design)

    @property
    def _is_stationary(self) -> bool:
        return bool(self._get_parameters()[0]["design"]["stationary"])

    @cached_property
    def traits(self) -> StepTraits:
        # With a few dozen measurements the iterates keep moving within the error bar, so the tolerance is loose.
        defaults = IterationDefaults(tolerance=0.4, max_error_bar=0.07, max_iterations=60, misfit_limit=2.3)
        is_image = len(self.signal_shape) == 2
        traits = self._create_traits(
            defaults, is_resizable=is_image, is_network=True, thread_safe=False, supports_devices=True
        )
        if not self._is_stationary:
            return traits
        defaults = replace(traits.defaults, tolerance=0.11, max_error_bar=np.inf, misfit_limit=4.0)
        return replace(traits, signal_shape=None, unit=None, is_real=False, is_spatial=True, defaults=defaults)

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draw `count` signals by denoising at decreasing noise levels, as a `(count, *signal_shape)` array.

        Raises:
            ValueError: If the network is stationary.
        """
        if self._is_stationary or (prior := self.gaussian) is None:
            raise ValueError("a stationary network describes patches of any brightness, so it cannot draw signals")
        rng, spec = np.random.default_rng(seed), SignalSpec(self.signal_shape, np.dtype(np.float32))
        shape = checks.check_integer("count", count), spec.size
        mean = prior.mean + rng.standard_normal((count, len(prior.factors)), np.float32) @ prior.factors
        noise = rng.standard_normal(shape, np.float32)
        for sigma in prior.compute_noise_schedule():
            noisy = mean + sigma * noise
            mean = self._apply_network(noisy, np.full(count, sigma), spec).mean
            noise = mix_noise((noisy - mean) / sigma, rng.standard_normal(shape, np.float32))
        return self._denormalize(mean - self._shift)

    def _get_architecture(self) -> Architecture:
        from ampkit.priors.neural.networks import Architecture

        return Architecture(self.signal_shape, **self.facts["design"])

    def _get_array_shapes(self, size: int) -> dict[str, Shape]:
        from ampkit.priors.neural.networks import build_network

        weights = build_network(self._get_architecture()).state_dict()
        shapes = {_WEIGHT_PREFIX + name: tuple(weight.shape) for name, weight in weights.items()}
        if self._is_stationary:
            return shapes
        return shapes | super()._get_array_shapes(size) | {"usual_variance": _REFERENCE_SIGMAS.shape}

    def check(self, spec: SignalSpec) -> None:
        if self.traits.is_resizable and min(planes.get_image_shape(spec, self)) == 1 and len(spec.shape) == 1:
            raise ValueError(
                f"this prior describes images, but the signal has shape {spec.shape}: pass shape=(height, width)"
            )

    @cached_property
    def _network(self) -> Network:
        from ampkit.priors.neural.networks import load_network

        names = [name for name in self.arrays if name.startswith(_WEIGHT_PREFIX)]
        weights = {name.removeprefix(_WEIGHT_PREFIX): self.arrays[name] for name in names}
        return load_network(self._get_architecture(), weights)

    def initialize_state(self, batch: Batch) -> tuple[Estimate, None]:
        if batch.spec.shape == self.traits.signal_shape:
            return self._get_marginal_estimate(batch), None
        mean, variance = (0.0, batch.power) if self._is_stationary else (self._shift, 1.0)
        return batch.create_estimate(mean, variance), None

    def prepare_initial_estimate(self, model: LinearModel) -> Callable[[Measurements], InitialEstimate] | None:
        return prepare_constant_estimate(model) if self._is_stationary else super().prepare_initial_estimate(model)

    def step(self, evidence: Evidence, batch: Batch, state: None) -> tuple[Estimate, None]:
        xp = get_namespace(evidence.noisy)
        precision = xp.maximum(evidence.precision[:, 0] * (1 + batch.spec.is_complex), 1e-12)
        sigma = cast_like(precision**-0.5, evidence.noisy)
        estimate = self._apply_network(evidence.noisy, sigma, batch.spec)
        if self._is_stationary:
            return estimate, None
        # Piecewise-linear interpolation in the logarithms, as a sum of ramps.
        knots, levels = np.log(_REFERENCE_SIGMAS), np.log(self.arrays["usual_variance"])
        ramps = xp.clip((xp.log(sigma)[:, None] - cast_like(knots[:-1], sigma)) / float(knots[1] - knots[0]), 0.0, 1.0)
        reference = xp.exp(float(levels[0]) + ramps @ cast_like(np.diff(levels), sigma))
        return estimate._replace(anomaly_score=compute_row_mean(estimate.variance) / reference[:, None]), None

    def _apply_network(self, noisy: Array, sigma: Array, spec: SignalSpec) -> Estimate:
        if not self.traits.is_resizable:
            mean, variance = self._network.denoise(noisy - self._shift, sigma)
            return Estimate(mean + self._shift, variance)
        xp, stack = get_namespace(noisy), planes.to_planes(noisy, spec)
        rotation, shift, scale = np.eye(stack.shape[1], dtype=np.float32), self._shift, xp.ones_like(sigma)
        if self._is_stationary:  # Give each photograph the unit variance of the training set.
            rotation, shift = planes.compute_color_rotation(spec), 0.0
            scale = 1 / xp.maximum(xp.mean(xp.std(stack, axis=(2, 3)), axis=1), sigma)
        sigma, scale = xp.repeat(sigma * scale, len(rotation)), scale[:, None, None, None]
        images = xp.reshape(_mix_planes(rotation, stack) * scale - shift, (-1, *stack.shape[2:]))
        mean, variance = (xp.reshape(moment, stack.shape) for moment in self._network.denoise(images, sigma))
        return Estimate(
            planes.from_planes(_mix_planes(rotation.T, (mean + shift) / scale), spec),
            planes.variance_from_planes(_mix_planes(rotation.T**2, variance / scale**2), spec),
        )


def _mix_planes(matrix: Array, stack: Array) -> Array:
    if len(matrix) == 1:
        return stack
    xp = get_namespace(stack)
    return xp.reshape(cast_like(matrix, stack) @ xp.reshape(stack, (*stack.shape[:2], -1)), stack.shape)
