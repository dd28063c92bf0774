import numpy as np
import pytest
from scipy import ndimage

import ampkit
from ampkit import denoisers, operators
from ampkit.operators.parameters import SensorFit

SHAPE = (96, 128)


def build_operator(name):
    rng = np.random.default_rng(1)
    if name == "blur":
        return operators.Convolution(np.eye(9) / 9, SHAPE, "periodic")
    if name == "mask":
        return operators.Mask.random(SHAPE, 0.4)
    if name == "low-pass":
        return operators.DCT(SHAPE, np.add.outer(np.arange(96), np.arange(128)) < 60)
    return operators.Blockwise(rng.standard_normal((100, 256)) / 16, SHAPE, (16, 16))


def smooth_image(noisy, sigma):
    return ndimage.gaussian_filter(noisy, min(12 * sigma, 2))


@pytest.mark.parametrize("name", ["blur", "mask", "low-pass", "blocks"])
@pytest.mark.parametrize(
    "denoiser", [denoisers.TotalVariation(), denoisers.NonLocalMeans(), denoisers.WaveletShrinkage(), smooth_image]
)
def test_splitting_converges_with_honest_variance(photo, rng, name, denoiser):
    operator = build_operator(name)
    y = operator.forward(photo) + 0.01 * rng.standard_normal(operator.shape[0])
    result = ampkit.recover(y, operator, denoiser)
    mse = np.mean((result.mean - photo) ** 2)
    assert (result.solver, result.status) == ("splitting", "converged")
    assert mse < 0.12 * photo.var()
    assert 1 / 3 < mse / result.variance.mean() < 3


def test_splitting_learns_noise_and_scales_with_data(photo, rng):
    operator = build_operator("blur")
    y = operator.forward(photo) + 0.02 * rng.standard_normal(photo.size)
    result, scaled = (ampkit.recover(scale * y, operator, denoisers.TotalVariation()) for scale in (1, 1e6))
    assert result.noise_var == pytest.approx(0.02**2, rel=0.25)
    np.testing.assert_allclose(scaled.mean / 1e6, result.mean, atol=1e-3)


def test_splitting_weights_measurements_by_their_noise(photo, rng):
    operator, noise_var = build_operator("blur"), np.where(rng.random(photo.size) < 0.2, 1, 1e-4)
    y = operator.forward(photo) + noise_var**0.5 * rng.standard_normal(photo.size)
    weighted, unweighted = (
        np.mean((ampkit.recover(y, operator, denoisers.TotalVariation(), noise_var=variance).mean - photo) ** 2)
        for variance in (noise_var, noise_var.mean())
    )
    assert weighted < unweighted / 3


def test_splitting_variance_is_larger_on_missing_pixels(photo):
    operator = build_operator("mask")
    variance = ampkit.recover(operator.forward(photo), operator, denoisers.TotalVariation(), noise_var=0).variance
    is_measured = operator.adjoint(np.ones(operator.shape[0])) > 0
    assert variance[~is_measured].mean() > 5 * variance[is_measured].mean()


def test_splitting_recovers_volume(rng):
    x = 1.0 * (ndimage.gaussian_filter(rng.standard_normal((16, 24, 24)), 3) > 0)
    operator = operators.Convolution(np.ones((3, 3, 3)) / 27, x.shape, "periodic")
    y = operator.forward(x) + 0.02 * rng.standard_normal(x.size)
    result = ampkit.recover(y, operator, denoisers.TotalVariation())
    mse = np.mean((result.mean - x) ** 2)
    assert mse < 0.4 * np.mean((y - x.ravel()) ** 2)
    assert 1 / 4 < mse / result.variance.mean() < 2
    assert result.noise_var == pytest.approx(0.02**2, rel=0.3)


class StripedMask(operators.Mask):
    """Each column of the image has an unknown offset."""

    __module__ = "ampkit.operators"  # As a user's subclass, it would be wrapped.
    model_error = 0.0

    def fit_parameters(self, y, estimate):
        frame = y.reshape(SHAPE)
        offsets = np.median(frame - ndimage.median_filter(frame, (1, 9)), 0) * (estimate is not None)
        corrected = (frame - offsets).reshape(1, -1)
        return SensorFit(self, corrected, np.ones(y.size), model_error=self.model_error, learned={"offsets": offsets})


def test_splitting_fits_operator_parameters(photo, rng):
    offsets = 0.3 * (np.arange(SHAPE[1]) % 16 == 5)
    y = 100 * (photo + np.stack([offsets, -offsets])[:, None] + 0.02 * rng.standard_normal(SHAPE)).reshape(2, -1)
    operator = StripedMask(SHAPE)
    result = ampkit.recover(y, operator, denoisers.TotalVariation())
    np.testing.assert_allclose(result.learned["offsets"], [100 * offsets, -100 * offsets], atol=3)
    assert np.mean((result.mean / 100 - photo) ** 2) < 0.1 * np.mean(offsets**2)
    assert result.converged.all()
    operator.model_error = 1.5
    assert ampkit.recover(y[0], operator, denoisers.TotalVariation()).status == "does not fit"


def test_holdout_splitting_fills_mask_with_network(digits, error_db):
    pytest.importorskip("torch")
    x = digits[:4].reshape(2, 2, 28, 28).swapaxes(1, 2).reshape(56, 56)
    operator = operators.Mask.random(x.shape, 0.5)
    result = ampkit.recover(operator.forward(x), operator, "mnist-best")
    assert (result.solver, result.status) == ("splitting", "converged")
    assert error_db(result.mean, x) < -10  # ADMM gives -8.
    assert 1 / 5 < np.mean((result.mean - x) ** 2) / result.variance.mean() < 3
