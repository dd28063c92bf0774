import numpy as np

from ampkit import operators
from ampkit.imaging.scanner import Scanner
from ampkit.imaging.sinograms import prepare_slice

ANGLES = np.arange(40) * np.pi / 40
PROJECTOR = operators.FourierRadon(64, ANGLES)
IMAGE = np.exp(-np.sum((np.mgrid[:64, :64] - np.array([28, 35])[:, None, None]) ** 2, 0) / 120).reshape(1, -1)


def build_scanner(missing):
    sinogram = PROJECTOR.apply(IMAGE).reshape(40, 64)
    sinogram[missing] = np.nan
    return Scanner(PROJECTOR, [prepare_slice(sinogram, ANGLES, 32)])


def test_scanner_imputes_dead_element_without_estimates_smooth_error():
    scanner = build_scanner(np.s_[:, 27])
    expected = PROJECTOR.apply(IMAGE)
    fit = scanner.fit_parameters(scanner.measurements[None], 0.8 * IMAGE)
    np.testing.assert_allclose(fit.y, expected, atol=0.003 * expected.max())
    assert fit.learned["dead_element_count"] == 1


def test_scanner_drops_missing_views():
    scanner = build_scanner(np.s_[10:20])
    assert scanner.shape[0] == 30 * 64
    np.testing.assert_allclose(
        scanner.fit_parameters(scanner.measurements[None], IMAGE).y, scanner.apply(IMAGE), atol=0.01
    )
