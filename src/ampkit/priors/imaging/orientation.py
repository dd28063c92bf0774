"""The recurrent network's run on the planes of one signal that lie across one axis."""

from ampkit.priors.imaging.layout import PlaneLayout
from ampkit.priors.imaging.network import Network
from ampkit.priors.imaging.pass_state import LinearResponse, PassContext, create_initial_state
from ampkit.priors.imaging.recurrence import apply_network
from ampkit.priors.unet import BackendArray


class Orientation:
    """Holds the network's state. Its arguments and results are planes of `layout`, and scalars are floats.

    Args:
        network: The recurrent network.
        layout: The signal's.
        axis: The planes lie across this axis of the volume.
        rate: Real measurements per real unknown.
        probe: Random ±1 entries.
        start: Aᴴ y and AᴴA 1.
    """

    def __init__(
        self,
        network: Network,
        layout: PlaneLayout,
        axis: int,
        rate: float,
        probe: BackendArray,
        start: tuple[BackendArray, BackendArray],
    ) -> None:
        self._network = network
        self._layout = layout
        self._axis = axis
        probe = self._to_batch(probe)
        plane_mask = network.backend.namespace.ones_like(probe[:, :, :1, :1])
        self._one = plane_mask[:, :1]
        self._context = PassContext(plane_mask, layout.plane_count * self._one, probe, rate * self._one, -self._one)
        self.state = create_initial_state(network.backend, self._context, *map(self._to_batch, start))

    def _to_batch(self, planes: BackendArray) -> BackendArray:
        turned = self._network.backend.namespace.moveaxis(planes, 1 + self._axis, 1)
        return turned.reshape(self._layout.plane_count, -1, *turned.shape[2:]).swapaxes(0, 1)

    def _from_batch(self, batch: BackendArray) -> BackendArray:
        turned = batch.swapaxes(0, 1).reshape(-1, self._layout.volume_shape[self._axis], *batch.shape[2:])
        return self._network.backend.namespace.moveaxis(turned, 1, 1 + self._axis)

    def get_estimate(self) -> tuple[BackendArray, BackendArray]:
        return self._from_batch(self.state.mean), self._from_batch(self.state.variance)

    def run_pass(self, mean: BackendArray, response: LinearResponse, log_gain: float, noise_std: float | None) -> None:
        """Advance from `mean`, whose linear step had `log_gain`. With no `noise_std` the network uses its own."""
        context = self._context._replace(known_noise_std=self._one * (-1.0 if noise_std is None else float(noise_std)))
        state = self.state._replace(mean=self._to_batch(mean), log_gain=log_gain * self._one)
        images = map(self._to_batch, response[:2])
        powers = (power * self._one for power in response[2:])
        self.state = apply_network(self._network, context, state, LinearResponse(*images, *powers))
