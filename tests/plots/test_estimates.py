import numpy as np
import pytest

from ampkit import plots
from ampkit.plots.estimates import compute_zero_filled


def get_drawn_images(figure):
    return [np.asarray(image.get_array()) for axes in figure.axes for image in axes.images]


@pytest.mark.parametrize("channel_axis", [0, -1])
def test_recoveries_draws_colour_along_channel_axis(rng, channel_axis):
    image = rng.random((5, 7, 3))
    mean = np.moveaxis(image, -1, channel_axis)[None]
    drawn, std = get_drawn_images(plots.recoveries({"a": (mean, np.full(mean.shape, 4.0))}, None, channel_axis))
    np.testing.assert_allclose(drawn, (image - image.min()) / np.ptp(image))
    np.testing.assert_allclose(std, np.full((5, 7), 2))


def test_draw_reconstruction_draws_magnitude_and_std():
    figure = plots.draw_reconstruction({"result": np.full((4, 6), 3 + 4j)}, np.full((4, 6), 9.0))
    np.testing.assert_allclose(get_drawn_images(figure), [np.full((4, 6), 5), np.full((4, 6), 3)])


def test_compute_zero_filled_inverts_fully_sampled_kspace(rng):
    image = rng.random((7, 6))
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image), norm="ortho"))[None]
    coordinates = (np.argwhere(image) - (3, 3)) / (7, 6)
    np.testing.assert_allclose(compute_zero_filled(kspace), image)
    np.testing.assert_allclose(compute_zero_filled(kspace.reshape(1, -1), coordinates, (7, 6)), image)
