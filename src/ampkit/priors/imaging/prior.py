"""The recurrent image network as a prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ampkit.backend import checks
from ampkit.backend.devices import HOST, Device, get_device, to_numpy
from ampkit.backend.types import Array, NamedArrays, PathName, Shape
from ampkit.denoisers.base import prepare_constant_estimate
from ampkit.denoisers.planes import get_spatial_shape
from ampkit.io.tensors import read_tensors
from ampkit.noise.model import NoiseModel
from ampkit.noise.sensor import KnownNoise, Sensor, Units
from ampkit.operators.transforms import Mask
from ampkit.priors.base import LearnedPrior
from ampkit.priors.checkpoints import Checkpoint, open_checkpoint
from ampkit.priors.examples import Examples
from ampkit.priors.imaging.calibration import compute_features, predict_variance_factor
from ampkit.priors.imaging.denoising import PlaneNoise, denoise_planes
from ampkit.priors.imaging.layout import PlaneLayout, join_estimates
from ampkit.priors.imaging.network import MAX_PLANE_COUNT, STRIDE, Network, TiledNetwork
from ampkit.priors.imaging.run import ImageRun
from ampkit.priors.imaging.weights import (
    CALIBRATION_PREFIX,
    DENOISER_PREFIX,
    get_array_shapes,
    has_part,
    migrate_arrays,
    select_weights,
)
from ampkit.priors.numpy_backend import NumpyBackend
from ampkit.priors.unet import Backend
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

_SHIPPED_PATH = Path(__file__).parents[1] / "shipped" / "photo-best.safetensors"
# Passes of a prior without a plain denoiser on white noise: in `denoise`, and in each step behind a channel.
_STANDALONE_PASS_COUNT = 4
_STEP_PASS_COUNT = 2
_MAX_TRAINING_ENTRIES = 1 << 31  # `fit` keeps its images in memory: 8 GiB.


@dataclass(frozen=True, eq=False)
class ImagePrior(LearnedPrior[None]):
    """The family of `photo-best`: a network for grey, colour and complex images and volumes, behind any operator.

    It is trained inside its own solver, learns the noise level, and gives a variance for each pixel. Only `fit` needs
    PyTorch.

    Args:
        steps: Training batches in `fit`.
        learning_rate: The peak step size.
        seed: Seeds the training.
    """

    steps: int = 600
    learning_rate: float = 1e-4
    seed: int = 0

    @cached_property
    def traits(self) -> StepTraits:
        return StepTraits(
            is_resizable=True,
            is_spatial=True,
            is_network=True,
            is_recurrent=True,
            has_white_noise_form=has_part(self.arrays, DENOISER_PREFIX),
            single_precision=True,
            defaults=IterationDefaults(tolerance=0.08, min_error_bar=0.03, max_iterations=40),
            supports_devices=True,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_integer("steps", self.steps)
        checks.check_number("learning_rate", self.learning_rate, 0, ends="(]")
        checks.check_integer("seed", self.seed, 0)

    def fit(
        self,
        X: Any,
        *,
        channel_axis: int | None = None,
        checkpoint: PathName | Checkpoint | None = None,
        progress: bool | None = None,
        time_limit: float | None = None,
    ) -> Self:
        """Return this prior, or `photo-best` if this one is not fitted, fine-tuned on images. Needs the `neural` extra.

        The result is the version of the weights that did best on held-out images, which may be the initial one.

        Args:
            X: An iterable of at least 2 real images, which may differ in size.
            channel_axis: The axis of each image that holds three colours.
            checkpoint: A file to which training is saved as it goes, and from which it resumes.
            progress: Whether to show a progress bar. By default, only on a terminal.
            time_limit: Seconds after which the schedule ends, if `steps` have not ended it.

        Raises:
            ValueError: If the images are too few, too small, constant or not finite, or `checkpoint` is another job's.
            ImportError: If PyTorch or OpenCV is not installed.
        """
        images = _check_images(X, channel_axis)
        if time_limit is not None:
            checks.check_number("time_limit", time_limit, 0, ends="(]")
        try:
            from ampkit.priors.imaging.training.recurrent_task import create_fine_tuning_task
            from ampkit.priors.trainer import Schedule, train_network
        except ModuleNotFoundError as error:
            raise ImportError(f"fit needs {error.name}: install ampkit's 'neural' extra") from None
        weights = select_weights(self.arrays or read_tensors(_SHIPPED_PATH, "prior")[1], "")
        create_task = partial(create_fine_tuning_task, weights, images, self.seed)
        schedule = Schedule(self.steps, self.learning_rate, time_limit, validation_count=min(4, 1 + self.steps // 50))
        with open_checkpoint(checkpoint, lambda: (type(self), self.settings, weights, images)) as opened:
            weights = train_network(create_task, schedule, opened, progress)
        arrays = {name: values.astype(np.float16) for name, values in weights.items()}
        return replace(self, facts={"shape": list(images[0].shape[:2]), "unit": 1.0, "offset": 0.0}, arrays=arrays)

    def sample(self, count: int, seed: int = 0) -> Array:
        """Raise `ValueError`: it describes images of any size and brightness, so it cannot draw one."""
        raise ValueError("an ImagePrior describes images of any size and brightness, so it cannot draw signals")

    def _get_array_shapes(self, size: int) -> dict[str, Shape]:
        return get_array_shapes(self.arrays)

    def restore(self, facts: dict[str, Any], arrays: NamedArrays) -> Self:
        return super().restore(facts, migrate_arrays(arrays))

    def check(self, spec: SignalSpec) -> None:
        self._get_parameters()
        if len(spec.shape) - (spec.channel_axis is not None) == 1:
            raise ValueError(
                f"this prior describes images, but the signal has shape {spec.shape}: pass shape=(height, width)"
            )
        get_spatial_shape(spec, self)

    @cached_property
    def _networks(self) -> dict[str, Network]:
        return {}

    def get_network(self, device: Device = HOST, prefix: str = "") -> Network:
        """Return the recurrent network, or the denoiser for its `prefix`, on the host or on a PyTorch `device`."""
        if (key := prefix + str(device)) not in self._networks:
            backend: Backend = NumpyBackend()
            if device != HOST:
                from ampkit.priors.torch_backend import TorchBackend

                backend = TorchBackend(device.namespace.float32)
            self._networks[key] = TiledNetwork(device.move(select_weights(self.arrays, prefix)), backend)
        return self._networks[key]

    def initialize_state(self, batch: Batch) -> tuple[Estimate, None]:
        return batch.create_estimate(0.0, batch.power), None

    def prepare_initial_estimate(self, model: LinearModel) -> Callable[[Measurements], InitialEstimate]:
        return prepare_constant_estimate(model)

    def compute_variance_factor(self, run: ImageRun) -> float:
        """Return the calibration of a finished run. A prior that was fine-tuned on its user's images has none."""
        if not has_part(self.arrays, CALIBRATION_PREFIX):
            return 1.0
        weights = select_weights(self.arrays, CALIBRATION_PREFIX)
        return predict_variance_factor(weights, compute_features(run.summarize()))

    def apply_denoiser(self, noisy: Array, spec: SignalSpec, noises: list[PlaneNoise]) -> Estimate:
        """Return the plain denoiser's estimate of `(batch, N)` signals, each with its own noise."""
        layout = PlaneLayout(spec, get_device(noisy))
        network = self.get_network(layout.network_device, DENOISER_PREFIX)
        estimates = []
        for row, noise in enumerate(noises):
            planes = layout.to_planes(noisy[row : row + 1, :])
            estimates.append(layout.to_estimate(*denoise_planes(network, layout, planes, noise)))
        return join_estimates(estimates)

    def step(self, evidence: Evidence, batch: Batch, state: None) -> tuple[Estimate, None]:
        spec = batch.spec
        layout = PlaneLayout(spec, get_device(evidence.noisy))
        noise_vars = (1 / np.maximum(to_numpy(evidence.precision)[:, 0], 1e-12)).tolist()
        if self.traits.has_white_noise_form:
            noises = [PlaneNoise.create_white(layout, noise_var) for noise_var in noise_vars]
            return self.apply_denoiser(evidence.noisy, spec, noises), None
        identity = Mask(spec.size)
        estimates = []
        for row, noise_var in enumerate(noise_vars):
            noisy = evidence.noisy[row : row + 1, :]
            sensor = Sensor(identity, identity, noisy, Units(1.0, 1.0), KnownNoise(NoiseModel(0.0, noise_var)))
            run = ImageRun(self.get_network(layout.network_device), layout, sensor, 0 * noisy, batch.indices[row])
            for _ in range(_STANDALONE_PASS_COUNT if spec.standalone else _STEP_PASS_COUNT):
                run.run_linear_step(run.estimate.mean)
                run.run_network(noise_var)
            estimates.append(run.estimate)
        return join_estimates(estimates), None


def _check_images(X: Any, channel_axis: int | None) -> list[Array]:
    """Return float32 images with colour last, scaled together to a peak magnitude of 1."""
    if isinstance(X, Examples):
        X = X.read_rows(slice(None)).reshape(-1, *X.shape)
    images, entry_count = [], 0
    for index, values in enumerate(X):
        image = checks.check_array(f"X[{index}]", values)
        if (entry_count := entry_count + image.size) > _MAX_TRAINING_ENTRIES:
            raise ValueError(f"X must have at most {_MAX_TRAINING_ENTRIES:,} entries in all, got more by image {index}")
        if (axis := checks.check_axis("channel_axis", channel_axis, image.shape)) is not None:
            image = np.moveaxis(image, axis, -1)
        expected = (*image.shape[:2], *[MAX_PLANE_COUNT] * (axis is not None))
        if image.ndim < 2 or image.shape != expected or min(expected[:2]) < STRIDE or np.iscomplexobj(image):
            raise ValueError(
                f"X[{index}] must be a real image of at least {STRIDE} pixels a side, grey or with 3 colours on "
                f"channel_axis, got shape {image.shape} and dtype {image.dtype} with channel_axis={channel_axis}"
            )
        images.append(image.astype(np.float32))
    if len(images) < 2 or not any(np.ptp(image) for image in images):
        raise ValueError(f"X must have at least 2 images, not all constant, got {len(images)} images")
    peak = max(abs(image).max() for image in images)
    return [np.divide(image, peak, out=image) for image in images]
