import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ampkit.priors.imaging.network import (
    INPUT_COUNT,
    STATISTIC_COUNT,
    Network,
    get_weight_shapes,
)
from ampkit.priors.imaging.numpy_backend import NumpyBackend


def convolve_directly(features, kernel):
    windows = sliding_window_view(np.pad(features.astype(float), ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    return np.einsum("bhwcij,oijc->bhwo", windows, kernel)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 9), (13, 18), (44, 40)])
def test_convolve_matches_definition(rng, height, width):
    backend, features = NumpyBackend(), rng.standard_normal((2, height, width, 32), np.float32)
    kernel, modulation = rng.standard_normal((48, 3, 3, 32), np.float32), rng.standard_normal((2, 96), np.float32)
    residual, expected = rng.standard_normal((2, height, width, 48), np.float32), convolve_directly(features, kernel)
    prepared = backend.prepare_kernel(kernel)
    np.testing.assert_allclose(backend.convolve(features, prepared, residual=residual), expected + residual, atol=2e-3)
    activated = np.maximum((1 + modulation[:, None, None, :48]) * expected + modulation[:, None, None, 48:], 0)
    np.testing.assert_allclose(backend.convolve(features, prepared, modulation=modulation), activated, atol=5e-3)


def test_network_matches_on_numpy_and_pytorch(rng):
    torch = pytest.importorskip("torch")
    from ampkit.priors.imaging.torch_backend import TorchBackend

    shapes = get_weight_shapes().items()
    weights = {name: rng.standard_normal(shape, np.float32) / int(np.prod(shape[1:])) ** 0.5 for name, shape in shapes}
    inputs = rng.standard_normal((2, INPUT_COUNT, 16, 24), np.float32)
    statistics = rng.standard_normal((2, STATISTIC_COUNT), np.float32) / 4
    outputs = []
    for backend, convert in ((NumpyBackend(), np.asarray), (TorchBackend(torch.float32), torch.from_numpy)):
        network = Network({name: convert(values) for name, values in weights.items()}, backend)
        outputs.append(np.asarray(network.evaluate(convert(inputs), network.compute_controls(convert(statistics))[1])))
    np.testing.assert_allclose(*outputs, atol=2e-4 * abs(outputs[0]).max())


def test_winograd_gradients_match_pytorch_convolution(rng):
    torch = pytest.importorskip("torch")
    from ampkit.priors.imaging.torch_backend import TorchBackend

    shapes, backend = [(2, 10, 13, 32), (16, 3, 3, 32), (2, 10, 13, 16)], TorchBackend(torch.float32)
    features, kernel, weights = (torch.tensor(rng.standard_normal(s, np.float32), requires_grad=True) for s in shapes)
    actual = backend.convolve(features, backend.prepare_kernel(kernel))
    expected = torch.nn.functional.conv2d(features.movedim(3, 1), kernel.movedim(3, 1), padding=1).movedim(1, 3)
    gradients = (torch.autograd.grad(outputs, (features, kernel), weights) for outputs in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)
