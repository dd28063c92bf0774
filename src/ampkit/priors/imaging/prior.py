"""The recurrent image network as a prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from ampkit.backend import checks
from ampkit.backend.devices import HOST, Device, get_device, to_numpy
from ampkit.backend.types import Array, PathName, Shape
from ampkit.denoisers.base import prepare_constant_estimate
from ampkit.denoisers.planes import get_image_shape
from ampkit.io.tensors import read_tensors
from ampkit.operators.transforms import Mask
from ampkit.priors.base import LearnedPrior
from ampkit.priors.checkpoints import Checkpoint, open_checkpoint
from ampkit.priors.examples import Examples
from ampkit.priors.imaging.network import MAX_PLANE_COUNT, STRIDE, Backend, Network, get_weight_shapes
from ampkit.priors.imaging.numpy_backend import NumpyBackend
from ampkit.priors.imaging.passes import PassRunner, select_network_device
from ampkit.priors.imaging.white_noise import denoise_white_noise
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
# Passes on white noise of a known level: in `denoise`, and in each step behind a channel.
_STANDALONE_PASS_COUNT, _STEP_PASS_COUNT = 4, 2
# `photo-best` also stores its U-Net as trained on white noise alone, which is more accurate on such noise.
_WHITE_PREFIX = "white."
_MAX_TRAINING_ENTRIES = 1 << 31  # `fit` keeps its images in memory: 8 GiB.


@dataclass(frozen=True, eq=False)
class ImagePrior(LearnedPrior[None]):
    """The family of `photo-best`: a network for grey, colour and complex images of any size, behind any operator.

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
            has_white_noise_form=any(name.startswith(_WHITE_PREFIX) for name in self.arrays),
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
            from ampkit.priors.imaging.fine_tuning import fine_tune
        except ModuleNotFoundError as error:
            raise ImportError(f"fit needs {error.name}: install ampkit's 'neural' extra") from None
        initial = self.arrays or read_tensors(_SHIPPED_PATH, "prior")[1]
        weights = {name: initial[name] for name in get_weight_shapes()}
        with open_checkpoint(checkpoint, lambda: (type(self), self.settings, weights, images)) as opened:
            weights = fine_tune(
                weights, images, self.steps, self.learning_rate, time_limit, self.seed, opened, progress
            )
        arrays = {name: values.astype(np.float16) for name, values in weights.items()}
        return replace(self, facts={"shape": list(images[0].shape[:2]), "unit": 1.0, "offset": 0.0}, arrays=arrays)

    def sample(self, count: int, seed: int = 0) -> Array:
        """Raise `ValueError`: it describes images of any size and brightness, so it cannot draw one."""
        raise ValueError("an ImagePrior describes images of any size and brightness, so it cannot draw signals")

    def _get_array_shapes(self, size: int) -> dict[str, Shape]:
        shapes = get_weight_shapes()
        if not self.traits.has_white_noise_form:
            return shapes
        return shapes | {
            _WHITE_PREFIX + name: shapes[name] for name in shapes if name.endswith(("kernel", "projection"))
        }

    def check(self, spec: SignalSpec) -> None:
        self._get_parameters()
        if len(spec.shape) - (spec.channel_axis is not None) == 1:
            raise ValueError(
                f"this prior describes images, but the signal has shape {spec.shape}: pass shape=(height, width)"
            )
        get_image_shape(spec, self)

    @cached_property
    def _networks(self) -> dict[str, Network]:
        return {}

    def get_network(self, device: Device = HOST, prefix: str = "") -> Network:
        """Return the network on the host, or on a PyTorch `device`."""
        if (key := prefix + str(device)) not in self._networks:
            backend: Backend = NumpyBackend()
            if device != HOST:
                from ampkit.priors.imaging.torch_backend import TorchBackend

                backend = TorchBackend(device.namespace.float32)
            names = [name for name in get_weight_shapes() if prefix + name in self.arrays]
            weights = {name: device.convert(self.arrays[prefix + name].astype(np.float32)) for name in names}
            self._networks[key] = Network(weights, backend)
        return self._networks[key]

    def initialize_state(self, batch: Batch) -> tuple[Estimate, None]:
        return batch.create_estimate(0.0, batch.power), None

    def prepare_initial_estimate(self, model: LinearModel) -> Callable[[Measurements], InitialEstimate]:
        return prepare_constant_estimate(model)

    def _denoise_white_noise(self, evidence: Evidence, spec: SignalSpec) -> Estimate:
        device = get_device(evidence.noisy)
        devices = device, select_network_device(device)
        network = self.get_network(devices[1], _WHITE_PREFIX)
        sigmas = np.maximum(to_numpy(evidence.precision)[:, 0] * (1 + spec.is_complex), 1e-12) ** -0.5
        estimates = [
            denoise_white_noise(network, evidence.noisy[row : row + 1, :], sigma, spec, devices)[:2]
            for row, sigma in enumerate(sigmas.tolist())
        ]
        return Estimate(*(device.namespace.concat(parts) for parts in zip(*estimates, strict=True)))

    def step(self, evidence: Evidence, batch: Batch, state: None) -> tuple[Estimate, None]:
        spec, states = batch.spec, []
        if self.traits.has_white_noise_form:
            return self._denoise_white_noise(evidence, spec), None
        runner = PassRunner(self.get_network, Mask(spec.size), spec, get_device(evidence.noisy))
        for row, precision in enumerate(to_numpy(evidence.precision)[:, 0].tolist()):
            noisy = evidence.noisy[row : row + 1, :]
            image_state = runner.initialize_state(noisy, 0 * noisy, 1 / max(precision, 1e-12), batch.indices[row])
            for _ in range(_STANDALONE_PASS_COUNT if spec.standalone else _STEP_PASS_COUNT):
                image_state = runner.run_pass(image_state)
            states.append(image_state)
        return runner.get_estimates(states), None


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
