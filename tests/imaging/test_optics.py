import numpy as np
import pytest
from scipy import signal, special

from ampkit.imaging import compute_psf


def test_low_aperture_matches_airy_pattern_and_axial_sinc():
    """Born and Wolf's paraxial intensities in the focal plane and on the axis."""
    psf = compute_psf((21, 40, 41), (10.0, 0.5, 0.4), 0.1, 0.5, 1.0)
    psf /= psf[10, 20, 20]
    v = 2 * np.pi * 0.1 / 0.5 * np.hypot(*np.ix_(0.5 * np.arange(-20, 20), 0.4 * np.arange(-20, 21))).clip(1e-9)
    u = 2 * np.pi * 0.1**2 / 0.5 * 10 * np.arange(-10, 11)
    np.testing.assert_allclose(psf[10], (2 * special.j1(v) / v) ** 2, atol=3e-3)
    np.testing.assert_allclose(psf[:, 20, 20], np.sinc(u / (4 * np.pi)) ** 2, atol=3e-3)


def test_high_aperture_matches_sum_of_plane_waves():
    """The Debye integral of an aplanatic lens, summed over a Cartesian pupil for both polarisations."""
    directions = np.linspace(-1.4, 1.4, 301) / 1.515
    sy, sx = np.meshgrid(directions, directions, indexing="ij")
    is_inside = np.hypot(sx, sy) < 1.4 / 1.515
    sz = np.sqrt(np.where(is_inside, 1 - sx**2 - sy**2, 1))
    wavenumber = 2 * np.pi * 1.515 / 0.52
    waves = np.exp(1j * wavenumber * np.outer(0.06 * np.arange(-8, 9), directions))
    field = np.stack([1 - sx**2 / (1 + sz), -sx * sy / (1 + sz), -sx]) * is_inside / np.sqrt(sz)
    planes = [abs(waves @ (field * np.exp(1j * wavenumber * z * sz)) @ waves.T) ** 2 for z in 0.2 * np.arange(-3, 4)]
    expected = np.sum(planes, 1) + np.sum(planes, 1).swapaxes(1, 2)
    psf = compute_psf((7, 17, 17), (0.2, 0.06, 0.06), 1.4, 0.52, 1.515)
    np.testing.assert_allclose(psf, expected / expected.sum(), atol=2e-3 * psf.max())


@pytest.mark.parametrize("pinhole", [0, 1, 2])
def test_confocal_is_excitation_times_emission_behind_pinhole(pinhole):
    grid = (5, 161, 161), (300, 10, 10), 1.2
    disc = np.hypot(*np.mgrid[-60:61, -60:61]) <= pinhole * 61 * 0.52 / 1.2
    detection = signal.fftconvolve(compute_psf(*grid, 520, 1.333), disc[None], "same")
    expected = (compute_psf(*grid, 488, 1.333) * detection)[:, 55:-55, 55:-55]
    psf = compute_psf(
        (5, 51, 51), *grid[1:], 520, 1.333, modality="confocal", excitation_wavelength=488, pinhole=pinhole
    )
    np.testing.assert_allclose(psf, expected / expected.sum(), atol=3e-3 * psf.max())


def test_large_pixels_keep_light_of_every_plane():
    plane_sums = compute_psf((7, 48, 48), (0.3, 0.6, 0.6), 1.2, 0.52, 1.333).sum((1, 2))
    np.testing.assert_allclose(plane_sums, 1 / 7, rtol=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((9, 9), 0.1, 1.4, 0.5, 1.33), "numerical_aperture must be below refractive_index"),
        (((9, 9), 0.1, 1.2, 520, 1.33), "same unit"),
        (((9, 9), 100, 1.2, 0.52, 1.33), "same unit"),
        (((9, 9, 9), (0.1, 0.1), 1.2, 0.52, 1.33), "voxel_size must be one positive length"),
        (((9,), 0.1, 1.2, 0.52, 1.33), "shape must be"),
    ],
)
def test_compute_psf_rejects_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_psf(*arguments)
