import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ampkit
from ampkit.priors import unet
from ampkit.priors.imaging.network import (
    INPUT_COUNT,
    NOISE_FEATURE_COUNT,
    STATISTIC_COUNT,
    Network,
    TiledNetwork,
    get_recurrent_shapes,
)
from ampkit.priors.imaging.weights import DENOISER_PREFIX, select_weights
from ampkit.priors.numpy_backend import NumpyBackend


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
    from ampkit.priors.torch_backend import TorchBackend

    shapes = get_recurrent_shapes().items()
    weights = {name: rng.standard_normal(shape, np.float32) / int(np.prod(shape[1:])) ** 0.5 for name, shape in shapes}
    inputs = rng.standard_normal((INPUT_COUNT, 2, 13, 24), np.float32)
    statistics = rng.standard_normal((2, STATISTIC_COUNT), np.float32) / 4
    outputs = []
    for backend, convert in ((NumpyBackend(), np.asarray), (TorchBackend(torch.float32), torch.from_numpy)):
        network = Network({name: convert(values) for name, values in weights.items()}, backend)
        embedding = network.compute_controls(convert(statistics))[1]
        outputs.append(np.asarray(network.evaluate(list(convert(inputs)), embedding)))
    np.testing.assert_allclose(*outputs, atol=2e-4 * abs(outputs[0]).max())


def test_winograd_gradients_match_pytorch_convolution(rng):
    torch = pytest.importorskip("torch")
    from ampkit.priors.torch_backend import TorchBackend

    shapes, backend = [(2, 10, 13, 32), (16, 3, 3, 32), (2, 10, 13, 16)], TorchBackend(torch.float32)
    features, kernel, weights = (torch.tensor(rng.standard_normal(s, np.float32), requires_grad=True) for s in shapes)
    actual = backend.convolve(features, backend.prepare_kernel(kernel))
    expected = torch.nn.functional.conv2d(features.movedim(3, 1), kernel.movedim(3, 1), padding=1).movedim(1, 3)
    gradients = (torch.autograd.grad(outputs, (features, kernel), weights) for outputs in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)


def test_tiles_match_whole_planes(monkeypatch, rng):
    weights = select_weights(ampkit.load_prior("photo-best").arrays, DENOISER_PREFIX)
    image = rng.standard_normal((2, 150, 171), np.float32)
    inputs = [image, np.ones_like(image), *[np.zeros_like(image)] * (INPUT_COUNT - 2)]
    embedding = np.zeros((2, NOISE_FEATURE_COUNT), np.float32)
    expected = Network(weights, NumpyBackend()).evaluate(inputs, embedding)
    monkeypatch.setattr(unet, "_MAX_TILE_SIDE", 64)
    actual = TiledNetwork(weights, NumpyBackend()).evaluate(inputs, embedding)
    assert np.sqrt(np.mean((actual - expected)[:, 0] ** 2)) < 0.01
