"""How signals enter the networks: as real planes, on the device where the networks run."""

from importlib import import_module
from importlib.util import find_spec
from math import prod

from ampkit.backend.devices import HOST, Device, get_namespace
from ampkit.backend.types import Array, Shape
from ampkit.denoisers.planes import from_planes, get_spatial_shape, to_planes, variance_from_planes
from ampkit.priors.imaging.network import MAX_PLANE_COUNT, STRIDE
from ampkit.priors.unet import BackendArray
from ampkit.steps import Estimate, SignalSpec


def select_network_device(device: Device) -> Device:
    """Return where the network runs for signals on `device`. PyTorch takes CuPy's arrays through DLPack."""
    if device.library == "cupy" and find_spec("torch") and (torch := import_module("torch")).cuda.is_available():
        return Device("torch", torch.device("cuda", device.handle.id))
    return device if device.library == "torch" else HOST


def list_normal_axes(spatial_shape: Shape) -> list[int]:
    """Return the axes of a volume across which its planes are large enough for a network, or else the best one."""
    sides = [min(spatial_shape[:axis] + spatial_shape[axis + 1 :]) for axis in range(len(spatial_shape))]
    return [axis for axis, side in enumerate(sides) if side >= STRIDE] or [sides.index(max(sides))]


class PlaneLayout:
    """Converts between one `(1, N)` signal on `device` and its `(channels, depth, height, width)` real planes.

    An image has a depth of one. The real parts of a complex signal's channels come before the imaginary ones.
    """

    def __init__(self, spec: SignalSpec, device: Device) -> None:
        self.spec = spec
        self.device = device
        self.network_device = select_network_device(device)
        self._spatial_shape = get_spatial_shape(spec, spec)
        self.volume_shape = (1, *self._spatial_shape)[-3:]
        self.normal_axes = list_normal_axes(self.volume_shape) if self.volume_shape[0] > 1 else [0]
        self.channel_count = spec.size // prod(self.volume_shape) * (1 + spec.is_complex)
        # The recurrent network takes a grey, complex or three-colour image whole, and other channels as a batch.
        is_color = spec.channel_axis is not None and spec.shape[spec.channel_axis] == MAX_PLANE_COUNT
        self.plane_count = MAX_PLANE_COUNT if is_color and not spec.is_complex else 1 + spec.is_complex

    def to_planes(self, signal: Array) -> BackendArray:
        return self.network_device.convert(to_planes(signal, self.spec)).reshape(-1, *self.volume_shape)

    def to_signal(self, planes: BackendArray) -> Array:
        return from_planes(self._to_batch(planes), self.spec)

    def to_estimate(self, mean: BackendArray, variance: BackendArray) -> Estimate:
        return Estimate(self.to_signal(mean), variance_from_planes(self._to_batch(variance), self.spec))

    def _to_batch(self, planes: BackendArray) -> Array:
        return self.device.convert(planes.reshape(1, -1, *self._spatial_shape))


def replace_unmeasured_planes(
    estimates: list[tuple[BackendArray, BackendArray]], are_measured: list[BackendArray]
) -> list[tuple[BackendArray, BackendArray]]:
    """Give each orientation's unmeasured planes the mean estimate of the orientations that measure them."""
    if all(bool(is_measured.all()) for is_measured in are_measured):
        return estimates
    ones = 0 * estimates[0][1] + 1
    weights = [is_measured * ones + 1e-6 for is_measured in are_measured]
    pairs = list(zip(weights, estimates, strict=True))
    mean, variance = (sum(weight * estimate[field] for weight, estimate in pairs) / sum(weights) for field in range(2))
    return [
        (is_measured * own_mean + ~is_measured * mean, is_measured * own_variance + ~is_measured * variance)
        for is_measured, (own_mean, own_variance) in zip(are_measured, estimates, strict=True)
    ]


def combine_orientations(estimates: list[tuple[BackendArray, BackendArray]]) -> tuple[BackendArray, BackendArray]:
    """Return the mean of a volume's estimates from each orientation, and its variance."""
    if len(estimates) == 1:
        return estimates[0]
    mean = sum(estimate[0] for estimate in estimates) / len(estimates)
    variance: BackendArray = sum(estimate[1] for estimate in estimates) / len(estimates)
    # Their mean squared error is that of their mean, plus their spread.
    spread = sum(((estimate[0] - mean) ** 2).mean() for estimate in estimates) / len(estimates)
    return mean, variance * (1 - spread / (variance.mean() + 1e-30)).clip(0.5, 1)


def join_estimates(estimates: list[Estimate]) -> Estimate:
    """Return the estimates of single signals as one batch."""
    if len(estimates) == 1:
        return estimates[0]
    xp = get_namespace(estimates[0].mean)
    return Estimate(*(xp.concat([estimate[field] for estimate in estimates]) for field in range(2)))
