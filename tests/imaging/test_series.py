import numpy as np
import pytest
import skimage
from scipy import ndimage

from ampkit import imaging, operators
from ampkit.imaging import series
from ampkit.operators.stacked import Stacked

SIDE = 32
IMAGE = skimage.transform.resize(skimage.data.camera()[40:296, 130:386] / 255, (SIDE, SIDE))
POSITIONS = np.add.outer(np.linspace(-1, 1, SIDE), 1j * np.linspace(-1, 1, SIDE))
MAPS = 1 / (POSITIONS - 1.8 * np.array([1, 1j, -1, -1j])[:, None, None])
MAPS /= np.linalg.norm(MAPS, axis=0)
ENHANCING = IMAGE + np.hanning(12)[:, None, None] * (abs(POSITIONS - 0.3) < 0.3)
MOVING = np.stack([ndimage.shift(IMAGE, (0, 2 * np.sin(time / 2)), mode="nearest") for time in range(12)])


def draw_masks(rng):
    return (rng.random((12, SIDE, 1)) < 0.15) | (abs(np.arange(SIDE) - SIDE // 2) < 2)[:, None]


@pytest.mark.parametrize("is_cartesian", [False, True])
def test_components_solve_and_spectrum_match_dense_matrices(is_cartesian, rng, check_operator_on_device):
    sense = operators.Sense(rng.standard_normal((2, 3, 4, 6)).view(complex), has_sets=True)
    samplings = [
        (rng.random((4, 3)) < 0.6, None) if is_cartesian else (None, rng.random((9, 2)) - 0.5) for _ in range(3)
    ]
    frames = Stacked([sense.replace_sampling(*sampling) for sampling in samplings])
    operator = series.TemporalComponents(frames, np.linalg.qr(rng.standard_normal((3, 6)).view(complex))[0] * [1, 2, 3])
    assert operators.dot_test(operator) < 1e-7
    check_operator_on_device(operator)
    matrix = operator.to_array(complex)
    y = rng.standard_normal((1, 2 * len(matrix))).view(complex)
    expected = np.linalg.solve(matrix.conj().T @ matrix + np.eye(72), matrix.conj().T @ y[0])
    np.testing.assert_allclose(operator.solve_regularized(y, 1.0, 1e-9)[0], expected, atol=1e-6)
    waves = np.fft.ifft2(np.eye(12).reshape(12, 4, 3), norm="ortho")
    responses = frames.parts[0].forward(np.stack([waves, 0 * waves], 1))
    np.testing.assert_allclose(frames.parts[0].circulant_spectrum.ravel(), np.sum(abs(responses) ** 2, 1), rtol=1e-5)


def test_first_components_span_true_time_courses(rng):
    sense = operators.Sense(MAPS)
    frames = Stacked([sense.replace_sampling(mask) for mask in draw_masks(rng)])
    basis = np.linalg.qr(series.learn_components(frames, frames.forward(ENHANCING)).time_courses[:, :2])[0]
    enhancement = np.hanning(12)
    assert np.linalg.norm(basis.conj().T @ enhancement) > 0.99 * np.linalg.norm(enhancement)


@pytest.mark.parametrize("truth", [ENHANCING, MOVING], ids=["enhancing", "moving"])
def test_series_beats_separate_frames_within_its_error_bars(truth, rng):
    kspace = operators.Sense(MAPS).forward(truth).reshape(12, *MAPS.shape)
    kspace = (kspace + 0.01 * rng.standard_normal((12, 4, SIDE, 2 * SIDE)).view(complex)) * draw_masks(rng)[:, None]
    result = imaging.reconstruct_mri(kspace, maps=MAPS, ndim=3)
    error = np.mean(abs(result.mean - truth) ** 2)
    separate_error = np.mean(abs(imaging.reconstruct_mri(kspace[::4], maps=MAPS).mean - truth[::4]) ** 2)
    assert result.converged
    assert error < 0.4 * separate_error
    assert 0.1 < error / result.variance.mean() < 2  # The components' variance is conservative on so small an image.
