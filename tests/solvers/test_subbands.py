import numpy as np
import pytest
from skimage.data import shepp_logan_phantom

import ampkit
from ampkit import operators


def test_subbands_beat_zero_filling_on_whole_lines(rng, error_db):
    photo = shepp_logan_phantom()[::2, ::2]
    lines = (rng.random(len(photo)) < 0.25) | (np.abs(np.fft.fftfreq(len(photo))) < 0.05)
    A = operators.Fourier(photo.shape, np.tile(lines[:, None], photo.shape[1]), complex_signal=True)
    result = ampkit.recover(A.forward(photo), A, basis="wavelet")
    assert result.converged
    assert error_db(result.mean, photo) < error_db(A.adjoint(A.forward(photo)), photo) - 0.5


@pytest.mark.parametrize("complex_signal", [False, True])
def test_subbands_beat_zero_filling_on_variable_density(complex_signal, photo, rng, error_db):
    radius = np.hypot(*np.ix_(*map(np.fft.fftfreq, photo.shape)))
    A = operators.Fourier(
        photo.shape, rng.random(photo.shape) < 0.015 / (radius + 0.02) ** 2, complex_signal=complex_signal
    )
    result = ampkit.recover(A.forward(photo), A, basis="wavelet")
    assert (result.solver, result.status) == ("vamp-subbands", "converged")
    zero_filled = operators.Fourier(photo.shape, A.indices, complex_signal=True).adjoint(A.forward(photo))
    assert error_db(result.mean, photo) < error_db(zero_filled, photo) - (0.3 if complex_signal else 1.5)
    assert 0.5 < result.variance.mean() / np.mean(np.abs(result.mean - photo) ** 2) < 2
